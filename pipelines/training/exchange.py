"""The actor through which a stage's trainers reach its data workers and its driver."""

import asyncio
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Report:
    """Something for the driver to log and show."""

    step: int
    metrics: dict[str, float] = field(default_factory=dict)
    validation: dict[str, float] = field(default_factory=dict)  # Comes with each checkpoint.
    pictures: dict[str, np.ndarray] = field(default_factory=dict)


class Exchange:
    def __init__(self) -> None:
        self._reports: asyncio.Queue[Report | None] = asyncio.Queue()
        self._begun = asyncio.Event()
        self._first_step = 0
        self._claimed: set[int] = set()
        self._snapshot_step = -1
        self._snapshot: bytes | None = None

    async def begin(self, step: int) -> None:
        self._first_step = step
        self._begun.set()

    async def claim(self, task: int) -> int | None:
        """The step where training began or resumed, once there is a snapshot; None if the task was claimed before."""
        await self._begun.wait()
        if task in self._claimed:
            return None
        self._claimed.add(task)
        return self._first_step

    async def publish(self, step: int, snapshot: bytes) -> None:
        self._snapshot_step, self._snapshot = step, snapshot

    async def snapshot_after(self, step: int) -> tuple[int, bytes | None]:
        """The newest snapshot's step, and the snapshot unless the caller already has it."""
        return self._snapshot_step, self._snapshot if self._snapshot_step > step else None

    async def report(self, report: Report | None) -> None:
        """None tells the reader that no more will come."""
        self._reports.put_nowait(report)

    async def next_report(self) -> Report | None:
        return await self._reports.get()
