"""How many workers a run gets, and what they tell of their progress."""

import math
from dataclasses import dataclass

from flowmark.errors import InputError
from pipelines.cluster import Cluster

_WORKERS_PER_GPU = 8
_MAX_WORKERS = 2000


@dataclass(frozen=True)
class Progress:
    """Of the files that needed work."""

    files: int
    done: int
    failed: int
    frames: int
    bytes: int
    bytes_done: int


@dataclass(frozen=True)
class Layout:
    workers: int
    threads: int
    gpu_share: float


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

    def __post_init__(self) -> None:
        for name in ("workers", "threads", "stall_seconds", "patience_seconds"):
            if (value := getattr(self, name)) is not None and not 0 < value < 1e6:
                raise InputError(f"The {name.replace('_', ' ')} must be above 0 and under a million, not {value}.")

    def layout(self, cluster: Cluster, files: int, gpu_on_every_node: bool) -> Layout:
        """One file to a core wastes least. Only a machine of our own with too few files gives each more."""
        cpus = cluster.cores if cluster.embedded else int(min(cluster.cpus, _MAX_WORKERS * (self.threads or 1)))
        if (self.threads or 1) > cluster.largest_node_cpus:
            raise InputError(
                f"No node has the {self.threads or 1} CPUs for a worker; the largest has {cluster.largest_node_cpus:g}."
            )
        if self.device == "cuda" and not cluster.gpus:
            raise InputError("The device is cuda, but the cluster has no GPU.")
        # Codecs take most of the time, so it would not pay to leave a node idle for want of a GPU.
        on_gpu = self.device == "cuda" or (self.device == "auto" and gpu_on_every_node)
        most = min(files, self.workers or (int(cluster.gpus * _WORKERS_PER_GPU) if on_gpu else files))
        threads = self.threads or (max(1, cpus // most) if cluster.embedded else 1)
        workers = most if self.workers else min(most, max(1, cpus // threads))
        # Ray counts in ten-thousandths.
        share = math.floor(1e4 / math.ceil(workers / cluster.gpus)) / 1e4 if on_gpu else 0
        return Layout(workers, threads, share)
