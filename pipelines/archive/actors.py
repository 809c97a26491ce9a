"""Working through a worklist on a Ray Data actor pool.

The dataset's rows are shifts, not files. A block for each file would cost the driver memory for each, and blocks of
many would leave workers idle behind a long one. So Ray Data places, scales and restarts the actors, and each takes its
next file from the dispatcher when it is free.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import ray.data
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from flowmark.errors import FlowMarkError
from flowmark.storage.location import Location
from flowmark.storage.scratch import scratch_folder
from pipelines.archive.dispatcher import Dispatcher
from pipelines.archive.pool import Layout, Pool, Progress
from pipelines.archive.worker import Bench, OutageError, Work
from pipelines.archive.worklist import Worklist
from pipelines.cluster import Cluster
from pipelines.isolation import Isolated, StartError
from pipelines.model_files import ModelFiles

_MAX_TRIES = 3
_POLL_SECONDS = 0.5
_LEAVING_SECONDS = 15


@dataclass(frozen=True)
class _Briefing:
    work: Work
    model_files: ModelFiles
    root: Location | None
    pool: Pool
    layout: Layout


class ArchiveWorker:
    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        shift = int(row["item"])
        if taken := ray.get(self._dispatcher.take.remote(shift)):
            try:
                self._work_shift(shift, taken)
            except (OutageError, StartError, OSError) as error:
                ray.get(self._dispatcher.stop.remote(str(error)))
        return row

    def _work_shift(self, shift: int, taken: Any) -> None:
        """The model is loaded once, here: an actor's later shifts find no file left."""
        briefing: _Briefing = ray.get(self._dispatcher.briefing.remote())

        def report(frames: int, share_done: float) -> None:
            ray.get(self._dispatcher.report.remote(shift, frames, share_done))  # Raises once the run is cancelled.

        with scratch_folder() as scratch, closing(_child(briefing, scratch, report)) as child:
            bench = Bench(child, scratch, briefing.root, briefing.pool.patience_seconds)
            while taken:
                task, tries = taken
                refusal = (
                    f"Its worker died {_MAX_TRIES} times, perhaps for lack of memory" if tries > _MAX_TRIES else None
                )
                self._dispatcher.finish.remote(shift, task.number, briefing.work.process(bench, task, refusal))
                taken = ray.get(self._dispatcher.take.remote(shift))


def _child(briefing: _Briefing, scratch: Path, report: Callable[[int, float], None]) -> Isolated:
    (model_folder := scratch / "model").mkdir()
    briefing.model_files.write(model_folder)
    device = "cuda" if briefing.layout.gpu_share else "cpu"
    return briefing.work.child(model_folder, device, briefing.layout.threads, briefing.pool.stall_seconds, report)


def run_actors(
    cluster: Cluster,
    worklist: Worklist,
    work: Work,
    model_folder: Path,
    pool: Pool,
    on_progress: Callable[[Progress], None],
) -> None:
    working = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    gpu_on_every_node = bool(working) and all(resources.get("GPU") for resources in working)
    layout = pool.layout(cluster, worklist.waiting_totals()[0], gpu_on_every_node)
    worklist.commit()
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    dispatcher: Any = ray.remote(Dispatcher).options(num_cpus=0, scheduling_strategy=here).remote(worklist.path)
    shifts = ray.data.from_items(list(range(layout.workers)), override_num_blocks=layout.workers).map(
        ArchiveWorker,  # type: ignore[arg-type]
        fn_constructor_args=[dispatcher],
        compute=ray.data.ActorPoolStrategy(size=layout.workers, max_tasks_in_flight_per_actor=1),
        num_cpus=layout.threads,
        num_gpus=layout.gpu_share,
    )
    thread = ThreadPoolExecutor(1)
    running = None
    try:
        briefing = _Briefing(work, ModelFiles.of(model_folder), worklist.root, pool, layout)
        briefed = dispatcher.brief.remote(briefing)

        def execute() -> None:
            ray.get(briefed)
            shifts.take_all()

        running = thread.submit(execute)
        while not wait([running], _POLL_SECONDS).done:
            on_progress(ray.get(dispatcher.progress.remote()))
        running.result()
        on_progress(ray.get(dispatcher.progress.remote()))
        stopped = ray.get(dispatcher.close.remote())
    except ray.exceptions.RayError as error:
        stopped = f"Ray failed: {error}"
    finally:
        ray.kill(dispatcher)
        wait([running] if running else [], _LEAVING_SECONDS)
        thread.shutdown(wait=False)
    if stopped:
        raise FlowMarkError(f"The run stopped early, and can be run again. {stopped}")
