"""What each stage gets of the cluster. Ray would wait for ever for more than exists, so that is refused."""

from dataclasses import dataclass

from flowmark.errors import InputError
from flowmark.model.runtime import DEVICES
from flowmark.training.recipe import Stage
from pipelines.cluster import Cluster

EMBEDDER_GPU = 0.25
MOST_TRAINERS_UNASKED = 1024  # An autoscaler may have no limit.
# Data workers for each trainer. Beside a GPU they only decode and transcode; without one they also mark.
DECODING_WORKERS, TRANSCODING_WORKERS, MARKING_WORKERS = 3, 7, 16


@dataclass(frozen=True)
class Resources:
    workers: int
    device: str
    cpus_per_worker: float
    data_workers: int  # Each takes one CPU.
    trainer_gpu: float = 0
    embedder_gpu: float = 0  # The rest of each trainer's GPU, which marks clips for the codecs.

    def __str__(self) -> str:
        gpu = f" and {self.trainer_gpu:g} GPU" if self.trainer_gpu else ""
        embedders = f", {self.workers} embedder(s) with {self.embedder_gpu:g} GPU" if self.embedder_gpu else ""
        trainers = f"{self.workers} trainer(s) with {self.cpus_per_worker:g} CPU{gpu}"
        return f"{trainers}{embedders}, {self.data_workers} data worker(s)"


@dataclass(frozen=True)
class ResourceRequest:
    """What the user asked for; the rest follows from the cluster."""

    workers: int | None = None
    device: str = "auto"
    cpus_per_worker: float | None = None
    data_workers: tuple[int, ...] = ()  # From stage 1 on. The last serves the remaining stages.

    def __post_init__(self) -> None:
        if self.device not in DEVICES:
            raise InputError(f"--device is {self.device!r}; it must be one of {', '.join(DEVICES)}.")
        fewest = min(self.data_workers, default=None)
        for name, value in {
            "workers": self.workers,
            "cpus-per-worker": self.cpus_per_worker,
            "data-workers": fewest,
        }.items():
            if value is not None and not value > 0:
                raise InputError(f"--{name} is {value:g}; it must be above 0.")
        if self.cpus_per_worker and self.cpus_per_worker > 1 and self.cpus_per_worker % 1:
            raise InputError(f"--cpus-per-worker is {self.cpus_per_worker:g}; above 1 it must be a whole number.")

    def plan(self, cluster: Cluster, stage: Stage) -> Resources:
        use_gpu = self.device == "cuda" or (self.device == "auto" and cluster.gpus >= 1)
        workers = self.workers or (max(1, int(cluster.gpus)) if use_gpu else 1)
        if not self.workers and workers > MOST_TRAINERS_UNASKED:
            raise InputError(f"The cluster can grow to {workers} GPUs. Say how many to train on with --workers.")
        share = 1 if use_gpu else min(cluster.cores // 2 // workers, int(cluster.largest_node_cpus))
        cpus_per_worker = self.cpus_per_worker or max(1, share)
        spare = int((cluster.cores if cluster.embedded else cluster.cpus) - workers * cpus_per_worker)
        usual = (TRANSCODING_WORKERS if use_gpu else MARKING_WORKERS) if stage.uses_codecs else DECODING_WORKERS
        data_workers = (self.data_workers[: stage.number] or [max(1, min(spare, usual * workers))])[-1]
        embedder_gpu = EMBEDDER_GPU if use_gpu and stage.uses_codecs else 0
        device, trainer_gpu = ("cuda", 1 - embedder_gpu) if use_gpu else ("cpu", 0)
        resources = Resources(workers, device, cpus_per_worker, data_workers, trainer_gpu, embedder_gpu)
        _check(resources, cluster)
        return resources


def _check(resources: Resources, cluster: Cluster) -> None:
    place = "this machine" if cluster.embedded else "the cluster"
    if resources.trainer_gpu and resources.workers > cluster.gpus:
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
