"""The actor through which a stage's processes find each other, and the reports that it passes to the driver."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy as np
import ray

from flowmark.training.recipe import Stage

TRAINER, EMBEDDER, DATA_WORKER = "trainer", "embedder", "data worker"
_HEADLINES = {"loss/total": "loss", "bit_accuracy": "bit accuracy", "psnr": "PSNR"}


@dataclass(frozen=True)
class StepReport:
    step: int
    metrics: dict[str, float] = field(default_factory=dict)
    validation: dict[str, float] = field(default_factory=dict)  # Comes with each checkpoint.
    pictures: dict[str, np.ndarray] = field(default_factory=dict)

    def describe(self, stage: Stage) -> str:
        place, metrics = f"stage {stage.number}, step {self.step}/{stage.steps}", self.metrics
        if self.validation:
            scores = ", ".join(f"{name.rpartition('/')[2]} {value:.3f}" for name, value in self.validation.items())
            return f"{place}: checkpoint saved; validation {scores}"
        if not metrics:
            return f"{place}: {'resumed' if self.step else 'started'}"
        speed = metrics["speed/steps_per_second"]
        figures = [f"{label} {metrics[name]:.3f}" for name, label in _HEADLINES.items() if name in metrics]
        figures += [f"{speed:.2f} steps/s", f"{metrics['data/wait_share']:.0%} waiting for data"]
        if metrics.get("data/stale_share"):
            figures.append(f"{metrics['data/stale_share']:.0%} of samples too stale")
        return f"{place}: {', '.join(figures)}, {timedelta(seconds=round((stage.steps - self.step) / speed))} left"


@dataclass(frozen=True)
class Snapshot:
    """A handle on the embedder's weights. They are one object, which each node fetches once, and not from the head."""

    step: int
    weights: "ray.ObjectRef[bytes]"


class Coordinator:
    def __init__(self) -> None:
        self._reports: asyncio.Queue[StepReport | str | None] = asyncio.Queue()
        self._begun = asyncio.Event()
        self._first_step = 0
        self._claimed: set[int] = set()
        self._started: Counter[str] = Counter()
        self._embedders: list[Any] = []
        self._snapshot: Snapshot | None = None

    async def arrive(self, role: str, gpu: str | None) -> None:
        self._started[role] += 1
        if gpu:
            await self.report(f"{role} on {gpu}")

    async def started(self) -> Counter[str]:
        return self._started

    async def add_embedder(self, embedder: Any) -> None:
        self._embedders.append(embedder)

    async def embedders(self) -> list[Any]:
        return self._embedders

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

    async def publish(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    async def snapshot(self) -> Snapshot | None:
        return self._snapshot

    async def report(self, report: StepReport | str | None) -> None:
        """None tells the reader that no more will come."""
        self._reports.put_nowait(report)

    async def next_report(self) -> StepReport | str | None:
        return await self._reports.get()


def announce(coordinator: Any, role: str) -> None:
    """Tell the coordinator that this process has got its resources, and which GPU."""
    gpus = ray.get_runtime_context().get_accelerator_ids()["GPU"]
    ray.get(coordinator.arrive.remote(role, f"GPU {gpus[0]} of {ray.util.get_node_ip_address()}" if gpus else None))


def on_this_node() -> dict[str, str]:
    """A label selector."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
