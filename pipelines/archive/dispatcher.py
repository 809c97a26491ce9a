"""Handing out a worklist as tasks, and the loop in which a worker takes them. Both work with and without Ray."""

import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count, groupby, islice
from pathlib import Path

from flowmark.errors import FlowMarkError
from flowmark.storage.location import Location
from pipelines.archive.worker import MOST_SHARING, Beginning, OutageError, Outcome, PreemptedError, Task, Work, Worker
from pipelines.archive.worklist import ListedFile, Worklist, WorkResult
from pipelines.isolation import BugError, StartError

MOST_DEATHS = 10
SILENT_SECONDS = 60
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 2


class StoppedError(FlowMarkError):
    """Storage or the cluster failed, through no fault of the files."""

    def __str__(self) -> str:
        return f"The run stopped early, and can be run again. {super().__str__()}"


class CalledOffError(Exception):
    """What any call to the dispatcher raises once the run is over."""


@dataclass(frozen=True)
class RunProgress:
    """Of the files that needed work."""

    files: int
    begun: int
    """But not yet done."""
    done: int
    failed: int
    frames: int
    bytes: int
    bytes_done: int
    finished: tuple[tuple[ListedFile, WorkResult], ...] = ()
    """Since the last time that progress was asked for."""


@dataclass(frozen=True)
class WorkerSettings:
    work: Work
    root: Location | None
    device: str
    threads: int
    stall_seconds: float
    patience_seconds: float


class NoTask(Enum):
    YET = auto()
    LEFT = auto()


@dataclass(eq=False)
class _Stage:
    """Tasks that can run at once, and those that follow them."""

    unfinished: int
    after: tuple[Task, ...] = ()
    share_done: float = 0.0


@dataclass
class _Entry:
    serial: int
    task: Task
    stage: _Stage
    deaths: int = 0
    frames: int = 0
    share_done: float = 0.0
    heard_at: float = field(default_factory=time.monotonic)


class Dispatcher:
    """Hands out tasks one at a time and counts progress. It runs on the driver's node, and never waits.

    A file is begun only when those in hand have no task ready, so that few parts are kept at any time.
    """

    def __init__(self, worklist_path: Path) -> None:
        self._worklist = Worklist(worklist_path)
        self._files, self._bytes = self._worklist.waiting_totals()
        self._waiting = self._worklist.waiting()
        self._beginnings = _beginnings(self._waiting)
        self._begun: dict[int, tuple[ListedFile, _Stage]] = {}
        self._ready = deque[_Entry]()
        self._slots: dict[int, _Entry] = {}
        self._serials = count()
        self._done = self._failed = self._frames = self._bytes_done = 0
        self._finished: list[tuple[ListedFile, WorkResult]] = []
        self._stopped: FlowMarkError | None = None
        self._put_aside: StoppedError | None = None

    def take(self, slot: int) -> tuple[int, Task] | NoTask:
        """The task that this slot left unfinished, or else the next, with its serial number."""
        if self._stopped:
            return NoTask.LEFT
        if (held := self._slots.pop(slot, None)) and self._is_wanted(held):
            self._died_on(held)
        if entry := self._next() or self._taken_over():
            entry.heard_at = time.monotonic()
            self._slots[slot] = entry
            return entry.serial, entry.task
        return NoTask.YET if any(each.task.fans_out for each in self._slots.values()) else NoTask.LEFT

    def report(self, slot: int, frames: int, share_done: float) -> None:
        if held := self._slots.get(slot):
            held.frames, held.share_done, held.heard_at = frames, share_done, time.monotonic()

    def finish(self, slot: int, serial: int, outcome: Outcome) -> None:
        # A node that was given up for dead may still speak.
        if slot not in self._slots or self._slots[slot].serial != serial:
            return
        entry = self._slots.pop(slot)
        if not self._is_wanted(entry):
            return
        self._frames += outcome.frames
        for number, result in outcome.results.items():
            self._finish_file(number, result)
        if outcome.then:
            self._add(outcome.then, outcome.after)
        elif not outcome.results:
            entry.stage.unfinished -= 1
            entry.stage.share_done += entry.task.share
            if not entry.stage.unfinished:
                self._add(entry.stage.after, share_done=1, first=True)

    def stop(self, error: FlowMarkError) -> None:
        self._stopped = self._stopped or error

    def progress(self) -> RunProgress:
        frames = self._frames + sum(held.frames for held in self._slots.values())
        done = sum(file.size * stage.share_done for file, stage in self._begun.values()) + sum(
            file.size * held.task.share * held.share_done for held in self._slots.values() for file in held.task.files
        )
        finished, self._finished = tuple(self._finished), []
        return RunProgress(
            self._files,
            len(self._begun),
            self._done,
            self._failed,
            frames,
            self._bytes,
            self._bytes_done + int(done),
            finished,
        )

    def close(self) -> FlowMarkError | None:
        """Save the results, and say why the run was stopped, if it was."""
        self._waiting.close()
        self._worklist.close()
        return self._stopped or self._put_aside

    def _next(self) -> _Entry | None:
        while self._ready:
            if self._is_wanted(entry := self._ready.popleft()):
                return entry
        if beginning := next(self._beginnings, None):
            self._add((beginning,))
            return self._ready.pop()
        return None

    def _taken_over(self) -> _Entry | None:
        """Ray restarts a slot only on a free worker. None would come free while all wait for that slot's task."""
        for slot, held in self._slots.items():
            if held.task.fans_out and time.monotonic() - held.heard_at > SILENT_SECONDS:
                if self._is_wanted(self._slots.pop(slot)):
                    self._died_on(held)
                return self._next()
        return None

    def _died_on(self, entry: _Entry) -> None:
        """Preemption cannot be told from a file that is too much for its node, so neither fails the file."""
        entry.deaths, entry.frames, entry.share_done = entry.deaths + 1, 0, 0
        if entry.deaths < MOST_DEATHS:
            self._ready.appendleft(entry)
            return
        for file in entry.task.files:
            del self._begun[file.number]
        self._put_aside = StoppedError(
            f"Workers died {MOST_DEATHS} times on {entry.task.files[0].source}, which was left unfinished. "
            "If they were not preempted, they may lack memory: a higher --threads runs fewer at once."
        )

    def _add(
        self, tasks: tuple[Task, ...], after: tuple[Task, ...] = (), share_done: float = 0, *, first: bool = False
    ) -> None:
        stage = _Stage(len(tasks), after, share_done)
        self._begun |= {file.number: (file, stage) for task in tasks for file in task.files}
        entries = [_Entry(next(self._serials), task, stage) for task in tasks]
        (self._ready.extendleft if first else self._ready.extend)(entries)

    def _is_wanted(self, entry: _Entry) -> bool:
        numbers = (file.number for file in entry.task.files)
        return all(number in self._begun and self._begun[number][1] is entry.stage for number in numbers)

    def _finish_file(self, number: int, result: WorkResult) -> None:
        file, _ = self._begun.pop(number)
        self._finished.append((file, result))
        self._bytes_done += file.size
        self._done += 1
        self._failed += result.status == "failed"
        self._worklist.finish(number, result)


def _beginnings(files: Iterator[ListedFile]) -> Iterator[Task]:
    for _, copies in groupby(files, lambda file: file.source):
        while together := tuple(islice(copies, MOST_SHARING)):
            yield Beginning(together)


def work_slot(dispatcher: Dispatcher, slot: int, settings: WorkerSettings, model_folder: Path) -> None:
    """Take tasks until none is left. `dispatcher` is a stand-in that passes each call to the real one."""

    def report(frames: int = 0, share_done: float = 0) -> None:
        dispatcher.report(slot, frames, share_done)

    work = settings.work
    try:
        with closing(
            work.child(model_folder, settings.device, settings.threads, settings.stall_seconds, report)
        ) as child:
            worker = Worker(work, child, settings.root, settings.patience_seconds, report)
            pause = _FIRST_PAUSE_SECONDS
            while (taken := dispatcher.take(slot)) is not NoTask.LEFT:
                if taken is NoTask.YET:
                    time.sleep(pause)
                    pause = min(1.2 * pause, _LONGEST_PAUSE_SECONDS)
                    continue
                (serial, task), pause = taken, _FIRST_PAUSE_SECONDS
                with suppress(PreemptedError):
                    dispatcher.finish(slot, serial, task.run(worker))
    except CalledOffError:
        raise
    except Exception as error:
        dispatcher.stop(_reason_to_stop(error))


def _reason_to_stop(error: Exception) -> FlowMarkError:
    if isinstance(error, OutageError | StartError | OSError) and not isinstance(error.__cause__, BugError):
        return StoppedError(str(error))
    return BugError(f"A bug in FlowMark stopped the run: {error!r}", "".join(traceback.format_exception(error)))
