"""Getting work onto the connected Ray: choosing a device, running a task for each item, and saying what is awaited."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import ray
import ray.data
from ray import cloudpickle

from flowmark.errors import InputError
from flowmark.model.runtime import gpu_problem
from flowmark.text import printable
from pipelines import telemetry
from pipelines.cluster import Cluster

PATIENCE_SECONDS = 30

Item = TypeVar("Item")
Result = TypeVar("Result")


def note(text: str) -> None:
    """Progress goes to stderr as plain lines, which read as well in a job's log as in a terminal."""
    print(printable(text), file=sys.stderr, flush=True)


def describe_wait(what: str) -> str:
    present, free = ray.cluster_resources(), ray.available_resources()
    counts = (f"{free.get(name, 0):g} of {present.get(name, 0):g} {name}s" for name in ("CPU", "GPU"))
    return f"Waiting for {what}. Free now: {' and '.join(counts)}."


def usable_device(wanted: str, gpu_share: float) -> str:
    """`cuda` if torch can drive a GPU of the cluster. Otherwise `auto` becomes `cpu`, and `cuda` is refused."""
    problem = _run_when_free(gpu_problem, "a GPU", num_cpus=0, num_gpus=gpu_share)
    if problem and wanted == "cuda":
        raise InputError(f"--device is cuda, but {problem}.")
    if problem:
        note(f"Using CPUs, because {problem}.")
    return "cpu" if problem else "cuda"


def run_tasks(
    work: Callable[[Item], Result], items: Sequence[Item], cluster: Cluster, gpu_share: float = 0
) -> Iterator[Result]:
    """`work` of each item, in the order that they finish. A task has one CPU."""

    def run(row: dict[str, bytes]) -> dict[str, bytes]:
        telemetry.switch_off()
        # As bytes, or Ray Data would bend the values to fit Arrow's columns.
        return {"item": cloudpickle.dumps(work(cloudpickle.loads(row["item"])))}

    if not items:
        return
    _run_when_free(lambda: None, "a CPU and a GPU" if gpu_share else "a CPU", num_cpus=1, num_gpus=gpu_share)
    # GPU pods count only if they are up already, or the autoscaler would start them for their CPUs.
    cpus = sum(node.cpus * node.count for node in cluster.nodes if not node.gpus) or cluster.cpus
    at_once = cluster.gpus / gpu_share if gpu_share else cluster.cores if cluster.embedded else max(cpus, cluster.cores)
    pool = ray.data.TaskPoolStrategy(size=max(1, min(int(at_once), len(items))))
    tasks = ray.data.from_items([cloudpickle.dumps(item) for item in items], override_num_blocks=len(items))
    # Ray 2.61 has no other way to stop retrying a file that crashes the decoder.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        results = tasks.map(run, compute=pool, num_cpus=1, num_gpus=gpu_share, max_retries=2)
    for row in results.iter_rows():
        yield cloudpickle.loads(row["item"])


def _run_when_free(function: Callable[[], Any], what: str, num_cpus: float, num_gpus: float) -> Any:
    result = ray.remote(num_cpus=num_cpus, num_gpus=num_gpus)(function).remote()
    while not ray.wait([result], timeout=PATIENCE_SECONDS)[0]:
        note(describe_wait(what))
    return ray.get(result)
