"""Starting and ending the processes that tests need."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub.constants
import psutil


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_healthy(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5):
            return True
    except OSError:
        return False


def wait_until_healthy(process, health_url):
    deadline = time.monotonic() + 180
    while process.poll() is None and not is_healthy(health_url):
        assert time.monotonic() < deadline, f"{process.args[0]} never became healthy"
        time.sleep(0.2)
    assert process.poll() is None, f"{process.args[0]} did not start"


def kill_family(process):
    """End a process and its descendants at once, as a power cut would."""
    if process.poll() is None:
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


@contextmanager
def started(command, environment, **options):
    process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        kill_family(process)


@contextmanager
def serving(command, health_url, environment, **options):
    """A server process, from when it is healthy."""
    with started(command, environment, **options) as process:
        wait_until_healthy(process, health_url)
        yield process


def user_environment(folder):
    """A new user's environment, without the settings that FlowMark must make for itself, but with cached models."""
    (folder / "home").mkdir()
    own = ("RAY_", "MLFLOW_", "FLOWMARK_", "AWS_", "GLOO_", "XDG_", "ORT_", "HF_HUB_DISABLE_TELEMETRY")
    return {name: value for name, value in os.environ.items() if not name.startswith(own)} | {
        "HOME": str(folder / "home"),
        "RAY_worker_niceness": "0",  # Or the tests crawl on a busy machine.
        "HF_HOME": huggingface_hub.constants.HF_HOME,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
