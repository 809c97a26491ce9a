"""A Ray head on loopback that ends with the process that asked for it, however that ends.

Ray's own shutdown misses workers that are busy or stuck. So the head runs under a keeper, in a session of its own. When
the keeper's standard input closes, it kills the whole session. Signals from the terminal reach only the driver.
"""

import logging
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from flowmark.errors import FlowMarkError
from flowmark.storage.scratch import scratch_folder
from pipelines.cores import usable_cores

LABEL = "flowmark/embedded"
CPUS_PER_CORE = 2  # Trainers and their feeders wait for each other, so here they may share cores.
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"

PRIVATE_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this pins the node to 127.0.0.1 on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # Ray would otherwise report that reporting is off.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
}

# Nothing reads a private Ray's metrics, and its idle processes would take CPU from the work.
LEAN_SETTINGS = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}


def private_home(folder: Path) -> dict[str, str]:
    """The environment for starting a Ray head that talks to no other machine.

    A head asks three clouds' metadata addresses where it runs, unless its home folder has a cluster config.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {**PRIVATE_SETTINGS, "HOME": str(folder)}


@contextmanager
def private_head() -> Iterator[tuple[str, str]]:
    """The head's address, and a folder for its workers' temporary files that is removed with it."""
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    ) as keeper:
        assert keeper.stdin and keeper.stdout
        try:
            import ray  # noqa: F401 - while the head starts.

            address, _, scratch = os.fsdecode(keeper.stdout.readline()).rstrip("\n").partition(" ")
            if not address:
                raise FlowMarkError("Ray did not start on this machine.")
            yield address, scratch
        finally:
            keeper.stdin.close()
            keeper.wait()


def _keep() -> None:
    with scratch_folder() as scratch:
        if os.fork() == 0:  # Ray ends a driver whose head has died, so the keeper must not be one.
            try:
                _hold_head(scratch)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)
        _drop_stdout()
        sys.stdin.buffer.read()
        while members := list(_others_in_session()):
            for pid in members:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)
        os.wait()


def _hold_head(scratch: Path) -> None:
    with os.fdopen(os.dup(1), "wb") as answer:
        _drop_stdout()
        os.environ.update(private_home(scratch))
        import ray

        ray.init(
            address="local",
            num_cpus=CPUS_PER_CORE * usable_cores(),
            labels={LABEL: "true"},
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
        answer.write(os.fsencode(f"{ray.get_runtime_context().gcs_address} {scratch}\n"))
    while True:
        signal.pause()


def _drop_stdout() -> None:
    """The driver learns of a failed start when the last copy of that pipe closes."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _others_in_session() -> Iterator[int]:
    for pid in set(psutil.pids()) - {0, os.getpid()}:
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) == os.getpid() and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                yield pid


if __name__ == "__main__":
    # A service manager signals every process at once. The keeper must outlast the others.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    _keep()
