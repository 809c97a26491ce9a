"""Working through a worklist on a Ray Data actor pool.

The dataset has a row for each slot in the pool, not for each file. A block for each file would cost the driver memory
for each, and blocks of many would leave workers idle behind a long one. So Ray Data places and restarts the actors, and
each takes its next file from the dispatcher when it is free. Ray repeats a slot's task if its actor dies.
"""

import logging
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any

import ray
import ray.data
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from flowmark.errors import FlowMarkError
from flowmark.storage.location import Location
from flowmark.storage.scratch import scratch_folder
from pipelines.archive.pool import OnProgress, Pool, PoolSize, RunProgress, StoppedError
from pipelines.archive.worker import OutageError, Work, Worker
from pipelines.archive.worklist import ListedFile, Worklist, WorkResult
from pipelines.isolation import BugError, StartError
from pipelines.model_files import ModelFiles
from pipelines.scheduling import PATIENCE_SECONDS, describe_wait, note

_GPU_NODE_LABEL = "flowmark/gpu"
_MAX_TRIES = 3
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class _WorkerSettings:
    work: Work
    model_files: ModelFiles
    root: Location | None
    pool: Pool
    size: PoolSize


@dataclass
class _InProgress:
    file: ListedFile
    tries: int = 0
    frames: int = 0
    share_done: float = 0.0


class Dispatcher:
    """Hands out a worklist's files one at a time and counts progress. It runs as an actor on the driver's node."""

    def __init__(self, worklist_path: Path) -> None:
        self._worklist = Worklist(worklist_path)
        self._files, self._bytes = self._worklist.waiting_totals()
        self._waiting = self._worklist.waiting()
        self._slots: dict[int, _InProgress] = {}
        self._done = self._failed = self._frames = self._bytes_done = 0
        self._settings: _WorkerSettings | None = None
        self._stopped: FlowMarkError | None = None

    def set_settings(self, settings: _WorkerSettings) -> None:
        """They hold the key. Ray stores and exports an actor's constructor arguments, but not those of a call."""
        self._settings = settings

    def settings(self) -> _WorkerSettings | None:
        return self._settings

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
            self._bytes_done += self._slots.pop(slot).file.size
            self._done += 1
            self._failed += result.status == "failed"
            self._frames += result.details.get("frames", 0)
            self._worklist.finish(number, result)

    def stop(self, error: FlowMarkError) -> None:
        self._stopped = self._stopped or error

    def progress(self) -> RunProgress:
        frames = self._frames + sum(held.frames for held in self._slots.values())
        done = self._bytes_done + sum(int(held.share_done * held.file.size) for held in self._slots.values())
        return RunProgress(self._files, len(self._slots), self._done, self._failed, frames, self._bytes, done)

    def close(self) -> FlowMarkError | None:
        """Save the results, and say why the run was stopped, if it was."""
        self._worklist.commit()
        return self._stopped


class ArchiveWorker:
    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        slot = int(row["item"])
        if taken := ray.get(self._dispatcher.take.remote(slot)):
            try:
                self._take_files(slot, taken)
            except ray.exceptions.RayError:
                raise
            except Exception as error:
                ray.get(self._dispatcher.stop.remote(_reason_to_stop(error)))
        return row

    def _take_files(self, slot: int, taken: Any) -> None:
        """The model is loaded once, here: if the actor is given another slot later, no file is left."""
        settings: _WorkerSettings = ray.get(self._dispatcher.settings.remote())
        work, pool, size = settings.work, settings.pool, settings.size

        def report(frames: int, share_done: float) -> None:
            ray.get(self._dispatcher.report.remote(slot, frames, share_done))  # Raises once the run is cancelled.

        with scratch_folder() as model_folder:
            settings.model_files.write(model_folder)
            device = pool.device if size.gpu_share else "cpu"
            with closing(work.child(model_folder, device, size.threads, pool.stall_seconds, report)) as child:
                worker = Worker(work, child, settings.root, pool.patience_seconds, report)
                while taken:
                    file, tries = taken
                    refusal = f"Its worker died {_MAX_TRIES} times, perhaps for lack of memory"
                    result = worker.process(file, refusal if tries > _MAX_TRIES else None)
                    self._dispatcher.finish.remote(slot, file.number, result)
                    taken = ray.get(self._dispatcher.take.remote(slot))


def _reason_to_stop(error: Exception) -> FlowMarkError:
    if isinstance(error, OutageError | StartError | OSError) and not isinstance(error.__cause__, BugError):
        return StoppedError(str(error))
    return BugError(f"A bug in FlowMark stopped the run: {error!r}", "".join(traceback.format_exception(error)))


@contextmanager
def _following(dispatcher: Any, size: PoolSize, on_progress: OnProgress) -> Iterator[None]:
    """Tell of progress from another thread until the block ends. If `on_progress` raises, that ends the run."""
    ended = Event()

    def follow() -> None:
        noted = time.monotonic()
        try:
            while not ended.wait(_POLL_SECONDS):
                on_progress(progress := ray.get(dispatcher.progress.remote()))
                if not (progress.done or progress.begun) and time.monotonic() - noted > PATIENCE_SECONDS:
                    note(describe_wait(f"a worker with {size.threads} CPUs and {size.gpu_share:g} GPUs"))
                    noted = time.monotonic()
            on_progress(ray.get(dispatcher.progress.remote()))
        except BaseException:
            ray.kill(dispatcher)
            raise

    with ThreadPoolExecutor(1) as thread:
        following = thread.submit(follow)
        try:
            yield
        finally:
            ended.set()
            following.result()


def run_actors(
    worklist: Worklist, work: Work, model_folder: Path, pool: Pool, size: PoolSize, on_progress: OnProgress
) -> None:
    worklist.commit()
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    dispatcher: Any = ray.remote(Dispatcher).options(num_cpus=0, scheduling_strategy=here).remote(worklist.path)
    slots = ray.data.from_items(list(range(size.workers)), override_num_blocks=size.workers).map(
        ArchiveWorker,  # type: ignore[arg-type]
        fn_constructor_args=[dispatcher],
        compute=ray.data.ActorPoolStrategy(size=size.workers, max_tasks_in_flight_per_actor=1),
        num_cpus=size.threads,
        num_gpus=size.gpu_share,
        label_selector={_GPU_NODE_LABEL: "!true"} if size.avoids_gpu_nodes else None,
    )
    try:
        settings = _WorkerSettings(work, ModelFiles.of(model_folder), worklist.root, pool, size)
        ray.get(dispatcher.set_settings.remote(settings))
        with _following(dispatcher, size, on_progress):
            slots.take_all()  # On this thread, so that Ray Data sees an interrupt and stops before Ray does.
        stopped = ray.get(dispatcher.close.remote())
    except ray.exceptions.RayError as error:
        stopped = StoppedError(f"Ray failed: {error}")
    finally:
        ray.kill(dispatcher)
    if isinstance(stopped, BugError):
        logging.getLogger(__name__).error("%s", "".join(stopped.__notes__))
    if stopped:
        raise stopped
