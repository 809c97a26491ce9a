"""Joining the user's Ray cluster, or starting a private one on this machine."""

import logging
import os
import secrets
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from flowmark.errors import FlowMarkError, InputError
from pipelines import private_ray, ray_internals
from pipelines.cores import usable_cores

_UNLIMITED_NODES = 1_000_000


@dataclass(frozen=True)
class NodeType:
    cpus: float
    gpus: float
    count: int


@dataclass(frozen=True)
class Cluster:
    """What may be asked of the connected Ray. On an autoscaling cluster these are its upper limits."""

    embedded: bool
    cpus: float
    gpus: float
    largest_node_cpus: float
    cores: int  # How many processes are worth keeping busy now.
    nodes: tuple[NodeType, ...] = ()


def this_machine() -> Cluster:
    """For work that does without Ray."""
    cores = usable_cores()
    cpus = private_ray.CPUS_PER_CORE * cores
    return Cluster(True, cpus, gpus=0, largest_node_cpus=cpus, cores=cores, nodes=(NodeType(cpus, 0, 1),))


@contextmanager
def connect() -> Iterator[Cluster]:
    """Use the cluster in RAY_ADDRESS (which Ray also sets inside a job), or else a private one."""
    address = os.environ.get("RAY_ADDRESS", "")
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {address}, but Ray Data and Ray Train must be driven from a node of the cluster. "
            "Use `ray job submit`, or on a node set it to `auto` or the head's HOST:PORT."
        )
    with _private() if address in ("", "local") else _users_own():
        yield connected()


def connected() -> Cluster:
    """The Ray that this process is part of already, as a driver, a task or a Serve replica."""
    import ray
    import ray.data

    alive = [node for node in ray.nodes() if node["Alive"]]
    embedded = is_private()
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL if embedded else logging.WARNING)

    present, most = Counter(_size(node["Resources"]) for node in alive), Counter[tuple[float, float]]()
    for group in ray_internals.autoscaler_groups():
        most[_size(group.resources)] += _UNLIMITED_NODES if group.max_count < 0 else group.max_count
    nodes = tuple(NodeType(*size, count) for size, count in (present | most).items())
    return Cluster(
        embedded,
        cpus=sum(node.cpus * node.count for node in nodes),
        gpus=sum(node.gpus * node.count for node in nodes),
        largest_node_cpus=max(node.cpus for node in nodes),
        cores=int(sum(cpus for cpus, _ in present.elements())) // (private_ray.CPUS_PER_CORE if embedded else 1),
        nodes=nodes,
    )


def is_private() -> bool:
    import ray

    return any(private_ray.LABEL in node["Labels"] for node in ray.nodes() if node["Alive"])


def _size(resources: Any) -> tuple[float, float]:
    return resources.get("CPU", 0), resources.get("GPU", 0)


@contextmanager
def _users_own() -> Iterator[None]:
    # Ray prints its warnings on stdout, which must hold only the command's result.
    with redirect_stdout(sys.stderr), _join(logging_level=logging.WARNING):
        yield


@contextmanager
def _private() -> Iterator[None]:
    """Ray's messages stay in its logs: nobody runs this cluster, and they call each actor that is ended a failure."""
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with (
        _environment(private_ray.LEAN_SETTINGS | private_ray.PRIVATE_SETTINGS | token),
        private_ray.private_head() as (address, scratch),
        Path(os.devnull).open("w") as nowhere,
        redirect_stdout(nowhere),
    ):
        ray_internals.reread_settings()
        workers = {"env_vars": {"HOME": str(Path.home()), "TMPDIR": scratch}}  # Home has credentials and model caches.
        # Ray's core logs a false error about each actor pool, and announces the setting that stops that.
        with _environment({"RAY_BACKEND_LOG_LEVEL": "fatal"}), _stderr_to(nowhere):
            context = _join(address=address, logging_level=logging.ERROR, log_to_driver=False, runtime_env=workers)
        with context:
            yield


def _join(**options: Any) -> Any:
    import ray

    ray_internals.leave_signals_alone()
    try:
        return ray.init(**options)
    except ray.exceptions.AuthenticationError as error:
        raise FlowMarkError(f"The Ray cluster needs its token: {error}") from error


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _stderr_to(file: TextIO) -> Iterator[None]:
    with os.fdopen(os.dup(2)) as stderr:
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
