"""Makes real processes crash, raise, hang, die or wait at an exact step. Python runs this if it is on PYTHONPATH.

A fault is a file in $FAULTS named STEP-FILENAME that holds an action. The steps are `decode` (the child opens a
source), `publish` (an output is about to take its name) and `record` (the row after that is about to be written).
"""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

_IN_CHILD = "pipelines.isolation" in sys.orig_argv
_published = []


def _strike(step, name):
    fault = Path(os.environ["FAULTS"], f"{step}-{name}")
    if not fault.exists():
        return
    action = fault.read_text()
    if action == "crash":
        ctypes.string_at(1)
    elif action == "bug":
        raise KeyError(name)
    elif action == "hang":
        ctypes.PyDLL(None).sleep(600)  # Keeps the interpreter's lock, as a spinning decoder may.
    elif action == "die once":
        fault.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "wait":
        Path(f"{fault}.reached").write_text(str(os.getpid()))
        while fault.exists():
            time.sleep(0.05)


def _watch(event, arguments):
    if event == "open" and _IN_CHILD and str(arguments[0]).endswith((".mp4", ".mov")):
        _strike("decode", Path(arguments[0]).name)
    elif event in ("os.rename", "os.link") and not _IN_CHILD:
        name = Path(arguments[1]).name
        if name.endswith(".mp4"):
            _strike("publish", name)
            _published.append(name)
        elif name.startswith("journal-") and _published:
            _strike("record", _published.pop())


sys.addaudithook(_watch)
