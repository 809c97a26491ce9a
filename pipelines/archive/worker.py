"""What marking and scanning share for each file: a local copy, a child to decode it, and patience with the store."""

import shutil
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from flowmark.errors import FlowMarkError
from flowmark.format.payload import KnownIds
from flowmark.keys import Key
from flowmark.media.scheduling import THREADS_VARIABLE
from flowmark.storage.listing import concerns_one_file, state_of, walk
from flowmark.storage.location import Location
from pipelines.archive.decoding import MediaWork
from pipelines.archive.request import printable, suffix_of
from pipelines.archive.worklist import Result, Task
from pipelines.isolation import Isolated, Report

_SPARE_BYTES = 100_000_000
_MAX_PAUSE_SECONDS = 10
Done = TypeVar("Done")


class OutageError(Exception):
    """A store stays away. That is no fault of the file in hand, so the run stops and records nothing against it."""


@dataclass(frozen=True)
class Bench:
    """What a worker has to work with."""

    child: Isolated
    """Holds a `MediaWork`."""
    scratch: Path
    root: Location | None
    """As in `Worklist`."""
    patience_seconds: float


@dataclass(frozen=True)
class Fetched:
    path: Path
    version: str
    folder: Path
    """For this file's temporary ones."""


@dataclass(frozen=True, kw_only=True)
class Work(ABC):
    """What is done to each file. It is made on the driver and copied to the workers."""

    key: Key
    known: KnownIds | tuple[()] = ()

    def child(self, model_folder: Path, device: str, threads: int, stall_seconds: float, report: Report) -> Isolated:
        limits = {THREADS_VARIABLE: str(threads), "OPENBLAS_NUM_THREADS": "1"}
        arguments = (model_folder, device, self.key, self.known)
        return Isolated(MediaWork, *arguments, stall_seconds=stall_seconds, on_report=report, environment=limits)

    @abstractmethod
    def handle(self, bench: Bench, task: Task, source: Fetched) -> Result: ...

    def record(self, task: Task, result: Result) -> None:  # noqa: B027
        """Told of each file that failed or was ignored."""

    def process(self, bench: Bench, task: Task, refusal: str | None = None) -> Result:
        """With a `refusal`, the file fails for that reason, unopened."""
        result = Result("failed", refusal) if refusal else patiently(bench, lambda: self._attempt(bench, task))
        if result.error:
            patiently(bench, lambda: self.record(task, result), any_error=True)
        return result

    def _attempt(self, bench: Bench, task: Task) -> Result:
        try:
            with _fetched(bench, task) as source:
                try:
                    if bench.root and not bench.child.call("is_media", source.path, task.source.name):
                        return Result("ignored", "not a video or still")
                    return self.handle(bench, task, source)
                except FlowMarkError as error:
                    reason = str(error).replace(str(source.path), task.source.uri)
        except FlowMarkError as error:
            reason = str(error)
        except OSError as error:
            if not concerns_one_file(error):
                raise
            reason = f"{error.filename2 or error.filename or task.source}: {error.strerror}"
        _check_store(bench, task)
        return Result("failed", printable(reason))


def patiently(bench: Bench, step: Callable[[], Done], *, any_error: bool = False) -> Done:
    """Repeat `step` while a store is down or full."""
    pause, deadline = 0.5, None
    while True:
        try:
            return step()
        except OSError as error:
            if concerns_one_file(error) and not any_error:
                raise
            deadline = deadline or time.monotonic() + bench.patience_seconds
            if time.monotonic() >= deadline:
                raise OutageError(f"Storage was unusable for {bench.patience_seconds:g} s: {error}") from error
        time.sleep(pause)
        pause = min(2 * pause, _MAX_PAUSE_SECONDS)


def _check_store(bench: Bench, task: Task) -> None:
    """When a mount or a credential has gone, every file looks missing, forbidden or damaged."""
    folder = bench.root or task.source.parent
    try:
        present = any(walk(folder))
    except OSError as error:
        raise ConnectionError(f"Cannot list {folder}: {error.strerror or error}") from error
    if not present:
        raise ConnectionError(f"{folder} is empty or missing on a worker's node; every node must see the sources")


@contextmanager
def _fetched(bench: Bench, task: Task) -> Iterator[Fetched]:
    state = state_of(task.source)
    if state.version is None:
        raise FlowMarkError(f"{task.source} {state.problem}")
    free = shutil.disk_usage(bench.scratch).free
    if free < _SPARE_BYTES:
        raise OSError(f"The disk of {bench.scratch.parent} is full; TMPDIR can name another")
    if not task.source.is_local and free < state.size + _SPARE_BYTES:
        raise FlowMarkError(f"{task.source} does not fit in {bench.scratch.parent}; TMPDIR can name a larger disk")
    with tempfile.TemporaryDirectory(dir=bench.scratch) as folder:
        copy = Path(folder, f"source{suffix_of(task.source.name)[:16]}")
        path = task.source.on_disk(copy)
        path.open("rb").close()  # A file that may not be read must not pass for one that is not media.
        yield Fetched(path, state.version, Path(folder))
