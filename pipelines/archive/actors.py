"""Working through a worklist on a Ray Data actor pool.

The dataset has a row for each slot in the pool, not for each file. A block for each file would cost the driver memory
for each, and blocks of many would leave workers idle behind a long one. So Ray Data places and restarts the actors, and
each takes its next file from the dispatcher when it is free. Ray repeats a slot's task if its actor dies.
"""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event
from typing import Any

import ray
import ray.data
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from flowmark.errors import FlowMarkError
from flowmark.storage.scratch import scratch_folder
from pipelines.archive.dispatcher import CalledOffError, Dispatcher, StoppedError, WorkerSettings, work_slot
from pipelines.archive.slots import POLL_SECONDS, OnProgress, PoolSize, StandIn
from pipelines.model_files import ModelFiles
from pipelines.scheduling import PATIENCE_SECONDS, describe_wait, note

_GPU_NODE_LABEL = "flowmark/gpu"


class ArchiveDispatcher(Dispatcher):
    def set_settings(self, settings: WorkerSettings, model_files: ModelFiles) -> None:
        """They hold the keys. Ray stores and exports an actor's constructor arguments, but not those of a call."""
        self._worker_settings = settings, model_files

    def settings(self) -> tuple[WorkerSettings, ModelFiles]:
        return self._worker_settings


class ArchiveWorker:
    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        dispatcher: Any = StandIn(self._call)
        with suppress(CalledOffError), scratch_folder() as model_folder:  # The driver knows why.
            settings, model_files = dispatcher.settings()
            model_files.write(model_folder)
            work_slot(dispatcher, int(row["item"]), settings, model_folder)
        return row

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            return ray.get(getattr(self._dispatcher, method).remote(*arguments))
        except ray.exceptions.RayError as error:
            raise CalledOffError(str(error)) from error


@contextmanager
def _following(dispatcher: Any, size: PoolSize, on_progress: OnProgress) -> Iterator[None]:
    """Tell of progress from another thread until the block ends. If `on_progress` raises, that ends the run."""
    ended = Event()

    def follow() -> None:
        noted = time.monotonic()
        try:
            while not ended.wait(POLL_SECONDS):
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
    worklist: Path, settings: WorkerSettings, model_folder: Path, size: PoolSize, on_progress: OnProgress
) -> FlowMarkError | None:
    """Returns why the run stopped early, if it did."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    dispatcher: Any = ray.remote(ArchiveDispatcher).options(num_cpus=0, scheduling_strategy=here).remote(worklist)
    slots = ray.data.from_items(list(range(size.workers)), override_num_blocks=size.workers).map(
        ArchiveWorker,  # type: ignore[arg-type]
        fn_constructor_args=[dispatcher],
        compute=ray.data.ActorPoolStrategy(size=size.workers, max_tasks_in_flight_per_actor=1),
        num_cpus=size.threads,
        num_gpus=size.gpu_share,
        label_selector={_GPU_NODE_LABEL: "!true"} if size.avoids_gpu_nodes else None,
    )
    try:
        ray.get(dispatcher.set_settings.remote(settings, ModelFiles.of(model_folder)))
        with _following(dispatcher, size, on_progress):
            slots.take_all()  # On this thread, so that Ray Data sees an interrupt and stops before Ray does.
        return ray.get(dispatcher.close.remote())
    except ray.exceptions.RayError as error:
        return StoppedError(f"Ray failed: {error}")
    finally:
        ray.kill(dispatcher)
