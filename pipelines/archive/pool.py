"""How many workers a run gets, and where they run."""

import logging
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from flowmark.errors import FlowMarkError, InputError
from flowmark.model.runtime import gpu_problem
from pipelines.archive.dispatcher import WorkerSettings
from pipelines.archive.slots import OnProgress, PoolSize, run_threads
from pipelines.archive.worker import Work
from pipelines.archive.worklist import Worklist
from pipelines.cluster import Cluster, connect, connected, this_machine
from pipelines.isolation import BugError

_WORKERS_PER_GPU = 8
_MAX_WORKERS = 2000


@dataclass(frozen=True)
class Pool:
    workers: int | None = None
    threads: int | None = None
    """The CPUs that each worker reserves, and to which its codecs keep."""
    device: str = "auto"
    stall_seconds: float = 600
    """A file fails when no frame of it has been finished for so long."""
    patience_seconds: float = 120
    """The run stops when a store has been away for so long."""
    spare_cpus: float = 0
    """Left for others, such as a service's replicas. The run still gets one worker."""
    share: float = 1
    """Of the CPUs that are left then."""
    alone: bool = False
    """This machine is all there is, although the process is part of a Ray."""

    def __post_init__(self) -> None:
        for name in ("workers", "threads", "stall_seconds", "patience_seconds"):
            if (value := getattr(self, name)) is not None and not 0 < value < 1e6:
                raise InputError(f"The {name.replace('_', ' ')} must be above 0 and under a million, not {value}.")

    def size(self, cluster: Cluster, files: int) -> PoolSize:
        """One file to a core wastes least. Only a machine of our own with too few files gives each more."""
        with_gpus = [node for node in cluster.nodes if node.cpus and node.gpus]
        without = [node for node in cluster.nodes if node.cpus and not node.gpus]
        if self.device == "cuda" and not with_gpus:
            raise InputError("The device is cuda, but the cluster has no GPU.")
        # Codecs take most of the time, so GPU nodes are used only when asked for, or when there are no others.
        on_gpu = self.device == "cuda" or (self.device == "auto" and not without)
        nodes = with_gpus if on_gpu or not without else without
        largest = max((node.cpus for node in nodes), default=0)
        if (self.threads or 1) > largest:
            raise InputError(f"No node has the {self.threads or 1} CPUs for a worker; the largest has {largest:g}.")

        workers = min(files, self.workers or (int(cluster.gpus * _WORKERS_PER_GPU) if on_gpu else _MAX_WORKERS))
        threads = self.threads or (max(1, cluster.cores // workers) if cluster.embedded else 1)
        if cluster.embedded and not self.workers:
            workers = min(workers, cluster.cores // threads)
        room = sum(node.cpus // threads * node.count for node in nodes) - self.spare_cpus / threads
        workers = max(1, min(workers, int(room * self.share)))
        # Ray counts in ten-thousandths.
        share = math.floor(1e4 / math.ceil(workers / cluster.gpus)) / 1e4 if on_gpu else 0
        return PoolSize(workers, threads, share, avoids_gpu_nodes=nodes is without)

    def run(self, worklist: Worklist, work: Work, model_folder: Path, on_progress: OnProgress | None) -> None:
        """Give every waiting file a result. If `on_progress` raises, that ends the run."""
        if not worklist.waiting_totals()[0]:
            return
        worklist.commit()
        with self._machines() as (cluster, run_slots):
            size = self.size(cluster, work.units(worklist, self.size(cluster, _MAX_WORKERS).workers))
            device = self.device if size.gpu_share else "cpu"
            settings = WorkerSettings(
                work, worklist.root, device, size.threads, self.stall_seconds, self.patience_seconds
            )
            stopped = run_slots(worklist.path, settings, model_folder, size, on_progress or (lambda _: None))
        log = logging.getLogger(__name__)
        for trace, source in worklist.tracebacks():
            log.error("A bug in FlowMark, met while working on %r:\n%s", source, trace)
        if isinstance(stopped, BugError):
            log.error("%s", "".join(stopped.__notes__))
        if stopped:
            raise stopped

    @contextmanager
    def _machines(self) -> Iterator[tuple[Cluster, Callable[..., FlowMarkError | None]]]:
        """Ray is only imported where there are several machines, or GPUs to share out."""
        on_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        alone = self.alone or not (on_ray or os.environ.get("RAY_ADDRESS"))
        if alone and (self.device == "cpu" or gpu_problem()):
            yield this_machine(), run_threads
            return
        with nullcontext(connected()) if on_ray else connect() as cluster:
            from pipelines.archive.actors import run_actors

            yield cluster, run_actors
