"""Hands out a worklist's files one at a time and counts progress. It runs as an actor on the driver's node."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipelines.archive.pool import Progress
from pipelines.archive.worklist import Result, Task, Worklist


@dataclass
class _Held:
    task: Task
    tries: int = 0
    frames: int = 0
    share_done: float = 0.0


class Dispatcher:
    """A *shift* is one Ray Data task, which takes files until none is left. Ray repeats it if its actor dies."""

    def __init__(self, worklist_path: Path) -> None:
        self._worklist = Worklist(worklist_path)
        self._files, self._bytes = self._worklist.waiting_totals()
        self._waiting = self._worklist.waiting()
        self._held: dict[int, _Held] = {}
        self._done = self._failed = self._frames = self._bytes_done = 0
        self._briefing: Any = None
        self._stopped: str | None = None

    def brief(self, briefing: object) -> None:
        """It holds the key. Ray stores and exports an actor's constructor arguments, but not those of a call."""
        self._briefing = briefing

    def briefing(self) -> Any:
        return self._briefing

    def take(self, shift: int) -> tuple[Task, int] | None:
        """The file that this shift left unfinished, or else the next, and which try at it this is."""
        if self._stopped:
            return None
        if shift not in self._held:
            if (task := next(self._waiting, None)) is None:
                return None
            self._held[shift] = _Held(task)
        held = self._held[shift]
        held.tries += 1
        return held.task, held.tries

    def report(self, shift: int, frames: int, share_done: float) -> None:
        if held := self._held.get(shift):
            held.frames, held.share_done = frames, share_done

    def finish(self, shift: int, number: int, result: Result) -> None:
        # A node that was given up for dead may still speak.
        if shift in self._held and self._held[shift].task.number == number:
            self._bytes_done += self._held.pop(shift).task.size
            self._done += 1
            self._failed += result.status == "failed"
            self._frames += result.details.get("frames", 0)
            self._worklist.finish(number, result)

    def stop(self, reason: str) -> None:
        self._stopped = self._stopped or reason

    def progress(self) -> Progress:
        frames = self._frames + sum(held.frames for held in self._held.values())
        done = self._bytes_done + sum(int(held.share_done * held.task.size) for held in self._held.values())
        return Progress(self._files, self._done, self._failed, frames, self._bytes, done)

    def close(self) -> str | None:
        """Save the results, and say why the run was stopped, if it was."""
        self._worklist.commit()
        return self._stopped
