"""How many trainers and data workers a run gets. Ray would wait for ever for more than exist, so that is refused."""

from dataclasses import dataclass

from flowmark.errors import InputError
from pipelines.cluster import Cluster

DEVICES = ("auto", "cpu", "cuda")
USUAL_DATA_WORKERS_PER_TRAINER = 16


@dataclass(frozen=True)
class Resources:
    workers: int
    use_gpu: bool
    cpus_per_worker: float
    data_workers: int  # Each takes one CPU.

    def __str__(self) -> str:
        each = f"{self.cpus_per_worker:g} CPU" + (" and a GPU" if self.use_gpu else "")
        return f"{self.workers} trainer(s) with {each}, {self.data_workers} data worker(s)"


@dataclass(frozen=True)
class Request:
    """What the user asked for; the rest follows from the cluster."""

    workers: int | None = None
    device: str = "auto"
    cpus_per_worker: float | None = None
    data_workers: int | None = None

    def __post_init__(self) -> None:
        if self.device not in DEVICES:
            raise InputError(f"--device is {self.device!r}; it must be one of {', '.join(DEVICES)}.")
        for name in ("workers", "cpus_per_worker", "data_workers"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise InputError(f"--{name.replace('_', '-')} is {value:g}; it must be above 0.")
        if self.cpus_per_worker and self.cpus_per_worker > 1 and self.cpus_per_worker % 1:
            raise InputError(f"--cpus-per-worker is {self.cpus_per_worker:g}; above 1 it must be a whole number.")

    def plan(self, cluster: Cluster) -> Resources:
        use_gpu = self.device == "cuda" or (self.device == "auto" and cluster.gpus >= 1)
        workers = self.workers or (max(1, int(cluster.gpus)) if use_gpu else 1)
        share = 1 if use_gpu else min(cluster.cores // 2 // workers, int(cluster.largest_node_cpus))
        cpus_per_worker = self.cpus_per_worker or max(1, share)
        spare = int(cluster.cores - workers * cpus_per_worker)
        data_workers = self.data_workers or max(1, min(spare, USUAL_DATA_WORKERS_PER_TRAINER * workers))
        resources = Resources(workers, use_gpu, cpus_per_worker, data_workers)
        _check(resources, cluster)
        return resources


def _check(resources: Resources, cluster: Cluster) -> None:
    place = "this machine" if cluster.embedded else "the cluster"
    if resources.use_gpu and resources.workers > cluster.gpus:
        raise InputError(
            f"{resources.workers} trainer(s) need a GPU each, and {place} has {cluster.gpus:g}. "
            "Lower --workers, or use --device cpu."
        )
    needed = resources.workers * resources.cpus_per_worker + resources.data_workers
    if needed > cluster.cpus:
        raise InputError(
            f"{resources} need {needed:g} CPUs, and {place} offers {cluster.cpus:g}: the run would hang. "
            "Lower --workers, --cpus-per-worker or --data-workers."
        )
    if resources.cpus_per_worker > cluster.largest_node_cpus:
        raise InputError(
            f"--cpus-per-worker is {resources.cpus_per_worker:g}, and the largest node has "
            f"{cluster.largest_node_cpus:g} CPUs: the run would hang."
        )
