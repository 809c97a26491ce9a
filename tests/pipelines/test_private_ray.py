"""However its driver ends, a private Ray leaves no process and no scratch."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.pipelines.processes import kill_family, user_environment

pytestmark = [pytest.mark.slow, pytest.mark.cluster]

DRIVER = """
import argparse, ctypes, sys, tempfile
from flowmark.cli import add_command, run
from pipelines.cluster import connect

def stuck(started):
    tempfile.mkstemp()
    open(started, "w").close()
    ctypes.PyDLL(None).sleep(600)  # Keeps the interpreter's lock, so that the worker cannot end itself.

def work(args):
    with connect():
        import ray
        ray.get(ray.remote(stuck).remote(sys.argv[1]))

parser = argparse.ArgumentParser()
add_command(parser.add_subparsers(dest="command"), "work", work, "")
sys.exit(run(parser, ["work"]))
"""


@pytest.mark.parametrize(
    ("ending", "code", "said"),
    [(signal.SIGHUP, 130, "flowmark: interrupted\n"), (signal.SIGKILL, -signal.SIGKILL, "")],
    ids=["hang-up", "kill"],
)
def test_nothing_outlives_the_driver(ending, code, said, tmp_path):
    os.mkfifo(started := tmp_path / "started")
    with tempfile.TemporaryDirectory() as temporary:  # Ray's sockets need a short path.
        environment = user_environment(tmp_path) | {"TMPDIR": temporary}
        command = [sys.executable, "-c", DRIVER, started]
        driver = psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True)
        try:
            subprocess.run(["cat", started], timeout=180, check=True)
            family = driver.children(recursive=True)
            assert any(each.cmdline()[0] == "ray::stuck" for each in family if each.cmdline())
            os.killpg(driver.pid, ending)  # As a terminal does.
            assert (driver.communicate(timeout=120)[1], driver.returncode) == (said, code)
        finally:
            kill_family(driver)
        assert not [each for each in psutil.wait_procs(family, 1)[1] if each.status() != psutil.STATUS_ZOMBIE]
        assert [path.name for path in Path(temporary).iterdir()] == ["ray"]  # Its logs.
