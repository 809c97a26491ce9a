"""Joining the user's Ray cluster, or starting a private one on this machine."""

import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from flowmark.errors import FlowMarkError, InputError

_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_EMBEDDED_LABEL = "flowmark/embedded"
_CPUS_PER_CORE = 2  # Trainers and their feeders wait for each other, so on an embedded Ray they may share cores.

PRIVATE_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this pins the node to 127.0.0.1 on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # Ray would otherwise report that reporting is off.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
}

# Nothing reads an embedded Ray's metrics, and its idle processes would take CPU from the work.
LEAN_SETTINGS = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}


@dataclass(frozen=True)
class Cluster:
    """What may be asked of the connected Ray. On an autoscaling cluster these are its upper limits."""

    embedded: bool
    cpus: float
    gpus: float
    largest_node_cpus: float
    cores: int  # How many processes are worth keeping busy now.


@contextmanager
def connect() -> Iterator[Cluster]:
    """Use the cluster in RAY_ADDRESS (which Ray also sets inside a job), or else an embedded one."""
    address = os.environ.get("RAY_ADDRESS", "")
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {address}, but Ray Data and Ray Train must be driven from a node of the cluster. "
            "Use `ray job submit`, or on a node set it to `auto` or the head's HOST:PORT."
        )
    # Ray prints some warnings on stdout, which must hold only the command's result.
    with redirect_stdout(sys.stderr), _embedded() if address in ("", "local") else _joined():
        yield connected()


def connected() -> Cluster:
    """The Ray that this process is part of already, as a driver, a task or a Serve replica."""
    import ray
    from ray._private.state import state

    _quieten()
    present = ray.cluster_resources()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    node_cpus = [node["Resources"].get("CPU", 0) for node in nodes]
    limits = state.get_max_resources_from_cluster_config() or {}
    if limits:
        node_cpus += [group.resources.get("CPU", 0) for group in state.get_cluster_config().node_group_configs]
    cpus, gpus = (max(present.get(name, 0), limits.get(name, 0)) for name in ("CPU", "GPU"))
    embedded = any(_EMBEDDED_LABEL in node["Labels"] for node in nodes)
    cores = int(present.get("CPU", 0)) // (_CPUS_PER_CORE if embedded else 1)
    return Cluster(embedded, cpus, gpus, largest_node_cpus=max(node_cpus), cores=cores)


def private_home(folder: Path) -> dict[str, str]:
    """The environment for starting a Ray head that talks to no other machine.

    A head asks three clouds' metadata addresses where it runs, unless its home folder has a cluster config.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {**PRIVATE_SETTINGS, "HOME": str(folder)}


def reread_settings() -> None:
    """Have Ray take up a private head's environment. It reads that on import, which may have come earlier."""
    from ray._private import ray_constants
    from ray._private.authentication.authentication_token_setup import AuthenticationTokenLoader

    ray_constants.ENABLE_RAY_CLUSTER = False
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _joined() -> Iterator[None]:
    import ray

    try:
        context = ray.init(logging_level=logging.ERROR, log_to_driver=False)
    except ray.exceptions.AuthenticationError as error:
        raise FlowMarkError(f"The Ray cluster needs its token: {error}") from error
    with context:
        yield


@contextmanager
def _embedded() -> Iterator[None]:
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with (
        tempfile.TemporaryDirectory(prefix="fm", ignore_cleanup_errors=True) as scratch,
        _environment({**LEAN_SETTINGS, **PRIVATE_SETTINGS, **token}),
    ):
        import ray
        from ray._private.utils import get_num_cpus

        reread_settings()
        cores = max(1, int(get_num_cpus()))  # Unlike os.cpu_count, this respects a container's limit.
        workers_environment = {"HOME": str(Path.home())}  # For credentials and model caches.
        with _environment(private_home(Path(scratch))), _core_log_off():
            context = ray.init(
                address="local",
                num_cpus=_CPUS_PER_CORE * cores,
                labels={_EMBEDDED_LABEL: "true"},
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                runtime_env={"env_vars": workers_environment},
            )
        with context:
            yield


@contextmanager
def _core_log_off() -> Iterator[None]:
    """Ray's core logs a false error about each actor pool of Ray Data, and when told not to, logs that instead."""
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere, _environment({"RAY_BACKEND_LOG_LEVEL": "fatal"}):
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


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


def _quieten() -> None:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    _hide_deliberate_kills()


@cache
def _hide_deliberate_kills() -> None:
    """Ray Data ends an endless stream by killing its actors, and Ray reports that as a failure. Others still show."""
    from ray._private import worker

    show = worker.print_to_stdstream

    def show_others(data: dict[str, Any], ignore_prefix: bool) -> None:
        if not any("it was killed by `ray.kill`" in line for line in data["lines"]):
            show(data, ignore_prefix)

    worker.print_to_stdstream = show_others
