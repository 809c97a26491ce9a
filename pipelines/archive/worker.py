"""What marking and scanning share for each file: room on the disk, a local copy, a child to decode it, and patience."""

import os
import random
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from flowmark.errors import FlowMarkError
from flowmark.format.payload import KnownIds
from flowmark.keys import Key
from flowmark.ledger.rows import storable
from flowmark.media.scheduling import THREADS_VARIABLE
from flowmark.storage.files import errors_naming
from flowmark.storage.listing import concerns_one_file, state_of, walk
from flowmark.storage.location import Location
from flowmark.storage.scratch import scratch_folder
from pipelines.archive.child import Child
from pipelines.archive.request import suffix_of
from pipelines.archive.worklist import ListedFile, Worklist, WorkResult
from pipelines.isolation import BugError, Isolated, Report

DISK_VARIABLE = "FLOWMARK_DISK_BYTES"
MOST_SHARING = 8
"""So many copies of one source are begun together. More would make each task long, and the tasks few."""
_RESERVED = "flowmark-reserved-bytes-"
_SPARE_BYTES = 100_000_000
_MAX_PAUSE_SECONDS = 4
Done = TypeVar("Done")


class OutageError(Exception):
    """A store stays away. That is no fault of the file in hand, so the run stops and records nothing against it."""


class PreemptedError(Exception):
    """The task is to be handed out again, as if its worker had died."""


@dataclass(frozen=True)
class LocalSource:
    path: Path
    version: str
    scratch: Path


@dataclass(frozen=True)
class Task(ABC):
    """What a worker takes at a time. Its files have one source."""

    files: tuple[ListedFile, ...]
    share: ClassVar[float] = 0
    """Of all the work on each of them."""
    fans_out: ClassVar[bool] = False
    """Whether several tasks may follow, so that an idle worker should wait for them."""

    @abstractmethod
    def run(self, worker: "Worker") -> "Outcome": ...


@dataclass(frozen=True)
class Outcome:
    """A result or a new task for a file drops any other tasks that it had."""

    results: Mapping[int, WorkResult] = field(default_factory=dict)
    """By the files' numbers."""
    then: tuple[Task, ...] = ()
    after: tuple[Task, ...] = ()
    """Once all of `then` are done."""
    frames: int = 0


class Beginning(Task):
    fans_out = True

    def run(self, worker: "Worker") -> Outcome:
        return worker.work.begin(worker, self.files)


class WholeFile(Task):
    share = 1

    def run(self, worker: "Worker") -> Outcome:
        (file,) = self.files
        result = worker.process(file)
        return Outcome({file.number: result}, frames=result.details.get("frames", 0))


def each_whole(files: tuple[ListedFile, ...]) -> Outcome:
    return Outcome(then=tuple(WholeFile((file,)) for file in files))


@dataclass(frozen=True, kw_only=True)
class Work(ABC):
    """What is done to each file. It is made on the driver and copied to the workers."""

    keys: list[Key]
    known: tuple[KnownIds, ...] = ()
    written_per_source_byte: ClassVar[int] = 0

    def child(self, model_folder: Path, device: str, threads: int, stall_seconds: float, report: Report) -> Isolated:
        limits = {THREADS_VARIABLE: str(threads), "OPENBLAS_NUM_THREADS": "1"}
        arguments = (model_folder, device, self.keys, self.known)
        return Isolated(Child, *arguments, stall_seconds=stall_seconds, on_report=report, environment=limits)

    def units(self, worklist: Worklist, most: int) -> int:
        """How many workers the waiting files could keep busy. There are no more than `most`."""
        return worklist.waiting_totals()[0]

    def begin(self, worker: "Worker", files: tuple[ListedFile, ...]) -> Outcome:
        """The tasks for these files."""
        return each_whole(files)

    @abstractmethod
    def handle(self, worker: "Worker", file: ListedFile, source: LocalSource) -> WorkResult: ...

    def record(self, file: ListedFile, result: WorkResult) -> None:  # noqa: B027
        """Told of each file that failed or was ignored."""


@dataclass(frozen=True)
class Worker:
    work: Work
    child: Isolated
    root: Location | None
    """As in `Worklist`."""
    patience_seconds: float
    report: Report

    def process(self, file: ListedFile) -> WorkResult:
        """Work on a local copy of the whole file."""
        result = self.judged(file.source, lambda: self._handle(file))
        self.record(file, result)
        return result

    def record(self, file: ListedFile, result: WorkResult) -> None:
        if result.error:
            self.patiently(lambda: self.work.record(file, result), any_error=True)

    def ask_child(self, method: str, *arguments: object) -> Any:
        """For work on local files. Waiting would not help one that is too much for the disk."""
        try:
            return self.call_child(method, *arguments)
        except FlowMarkError:
            raise
        except OSError as error:
            raise FlowMarkError(str(error)) from error

    def call_child(self, method: str, *arguments: object) -> Any:
        try:
            return self.child.call(method, *arguments)
        except FlowMarkError:
            raise
        except MemoryError as error:
            raise FlowMarkError("There is not enough memory for it; a higher --threads runs fewer at once") from error

    def judged(self, source: Location, step: Callable[[], Done]) -> Done | WorkResult:
        """What `step` returns once storage allows, or the failure that is the file's own."""

        def attempt() -> Done | WorkResult:
            try:
                return step()
            except BugError as error:
                return WorkResult("failed", storable(str(error)), {"traceback": "".join(error.__notes__)})
            except FlowMarkError as error:
                reason = str(error)
            except OSError as error:
                if not concerns_one_file(error):
                    raise
                reason = f"{error.filename2 or error.filename or source}: {error.strerror}"
            _check_store(self.root or source.parent)
            return WorkResult("failed", storable(reason))

        return self.patiently(attempt)

    def patiently(self, step: Callable[[], Done], *, any_error: bool = False) -> Done:
        """Repeat `step` while a store is down or full."""
        pause, deadline = 0.5, None
        while True:
            try:
                return step()
            except OSError as error:
                if concerns_one_file(error) and not any_error:
                    raise
                deadline = deadline or time.monotonic() + self.patience_seconds
                if time.monotonic() >= deadline:
                    raise OutageError(f"Storage was unusable for {self.patience_seconds:g} s: {error}") from error
            time.sleep(pause)
            self.report(0, 0)  # Raises if the run has been called off.
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)

    def _handle(self, file: ListedFile) -> WorkResult:
        with self._fetched(file.source) as source, errors_naming(file.source, instead_of=source.path):
            if self.root and not self.ask_child("is_media", source.path, file.source.name):
                return WorkResult("ignored", "not a video or still")
            return self.work.handle(self, file, source)

    @contextmanager
    def _fetched(self, source: Location) -> Iterator[LocalSource]:
        state = state_of(source)
        if state.version is None:
            raise FlowMarkError(f"{source} {state.problem}")
        download = 0 if source.is_local else state.size
        with self.scratch(download + state.size * self.work.written_per_source_byte) as scratch:
            free = shutil.disk_usage(scratch).free
            if free < _SPARE_BYTES:
                raise OSError(f"The disk of {scratch.parent} is full; TMPDIR can name another")
            if download > min(free - _SPARE_BYTES, _disk_limit() or free):
                raise FlowMarkError(f"{source} does not fit in {scratch.parent}; TMPDIR can name a larger disk")
            path = source.on_disk(scratch / f"source{suffix_of(source.name)[:16]}")
            path.open("rb").close()  # A file that may not be read must not pass for one that is not media.
            yield LocalSource(path, state.version, scratch)

    @contextmanager
    def scratch(self, needed_bytes: int) -> Iterator[Path]:
        """A folder, once the other workers of this pod leave room for it.

        A pod sees its node's free space, but is evicted beyond its own limit. So each worker states its need in a
        file's name, and takes it back if the sum is too much.
        """
        limit = _disk_limit()
        while True:
            with scratch_folder() as scratch:
                if limit:
                    (scratch / f"{_RESERVED}{min(needed_bytes, limit)}").touch()
                reserved = scratch.parent.glob(f"flowmark-*/{_RESERVED}*") if limit else ()
                if sum(int(each.name.removeprefix(_RESERVED)) for each in reserved) <= limit:
                    yield scratch
                    return
            self.report(0, 0)
            time.sleep(random.uniform(0.2, 2))


def _disk_limit() -> int:
    """0 for none. A tenth is left for logs and Ray's own files."""
    text = os.environ.get(DISK_VARIABLE) or "0"
    if not text.isdecimal():
        raise OutageError(f"{DISK_VARIABLE} must be a number of bytes, not {text!r}")
    return int(text) * 9 // 10


def _check_store(folder: Location) -> None:
    """When a mount or a credential has gone, every file looks missing, forbidden or damaged."""
    try:
        present = any(walk(folder))
    except OSError as error:
        raise ConnectionError(f"Cannot list {folder}: {error.strerror or error}") from error
    if not present:
        raise ConnectionError(f"{folder} is empty or missing on a worker's node; every node must see the sources")
