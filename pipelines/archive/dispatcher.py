"""Handing out a worklist's files, and the loop in which a worker takes them. Both are the same with and without Ray."""

import traceback
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from flowmark.errors import FlowMarkError
from flowmark.storage.location import Location
from pipelines.archive.worker import OutageError, Work, Worker
from pipelines.archive.worklist import ListedFile, Worklist, WorkResult
from pipelines.isolation import BugError, StartError

_MAX_TRIES = 3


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


@dataclass
class _InProgress:
    file: ListedFile
    tries: int = 0
    frames: int = 0
    share_done: float = 0.0


class Dispatcher:
    """Hands out a worklist's files one at a time and counts progress. It runs on the driver's node, and never waits."""

    def __init__(self, worklist_path: Path) -> None:
        self._worklist = Worklist(worklist_path)
        self._files, self._bytes = self._worklist.waiting_totals()
        self._waiting = self._worklist.waiting()
        self._slots: dict[int, _InProgress] = {}
        self._done = self._failed = self._frames = self._bytes_done = 0
        self._finished: list[tuple[ListedFile, WorkResult]] = []
        self._stopped: FlowMarkError | None = None

    def take(self, slot: int) -> tuple[ListedFile, int] | None:
        """The file that this slot left unfinished, or else the next, and which try at it this is."""
        if self._stopped:
            return None
        if slot not in self._slots:
            if (file := next(self._waiting, None)) is None:
                return None
            self._slots[slot] = _InProgress(file)
        held = self._slots[slot]
        held.tries += 1
        return held.file, held.tries

    def report(self, slot: int, frames: int, share_done: float) -> None:
        if held := self._slots.get(slot):
            held.frames, held.share_done = frames, share_done

    def finish(self, slot: int, number: int, result: WorkResult) -> None:
        # A node that was given up for dead may still speak.
        if slot in self._slots and self._slots[slot].file.number == number:
            file = self._slots.pop(slot).file
            self._finished.append((file, result))
            self._bytes_done += file.size
            self._done += 1
            self._failed += result.status == "failed"
            self._frames += result.details.get("frames", 0)
            self._worklist.finish(number, result)

    def stop(self, error: FlowMarkError) -> None:
        self._stopped = self._stopped or error

    def progress(self) -> RunProgress:
        frames = self._frames + sum(held.frames for held in self._slots.values())
        done = self._bytes_done + sum(int(held.share_done * held.file.size) for held in self._slots.values())
        finished, self._finished = tuple(self._finished), []
        return RunProgress(self._files, len(self._slots), self._done, self._failed, frames, self._bytes, done, finished)

    def close(self) -> FlowMarkError | None:
        """Save the results, and say why the run was stopped, if it was."""
        self._waiting.close()
        self._worklist.close()
        return self._stopped


def work_slot(dispatcher: Dispatcher, slot: int, settings: WorkerSettings, model_folder: Path) -> None:
    """Take files until none is left. `dispatcher` is a stand-in that passes each call to the real one."""

    def report(frames: int = 0, share_done: float = 0) -> None:
        dispatcher.report(slot, frames, share_done)

    work = settings.work
    try:
        with closing(
            work.child(model_folder, settings.device, settings.threads, settings.stall_seconds, report)
        ) as child:
            worker = Worker(work, child, settings.root, settings.patience_seconds, report)
            while taken := dispatcher.take(slot):
                file, tries = taken
                refusal = f"Its worker died {_MAX_TRIES} times, perhaps for lack of memory"
                dispatcher.finish(slot, file.number, worker.process(file, refusal if tries > _MAX_TRIES else None))
    except CalledOffError:
        raise
    except Exception as error:
        dispatcher.stop(_reason_to_stop(error))


def _reason_to_stop(error: Exception) -> FlowMarkError:
    if isinstance(error, OutageError | StartError | OSError) and not isinstance(error.__cause__, BugError):
        return StoppedError(str(error))
    return BugError(f"A bug in FlowMark stopped the run: {error!r}", "".join(traceback.format_exception(error)))
