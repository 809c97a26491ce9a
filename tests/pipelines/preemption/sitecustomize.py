"""Notes each part that a worker's child is about to keep, and kills both at those that $PREEMPTIONS names, once.

Python runs this if it is on PYTHONPATH. A part is named by its first frame.
"""

import os
import signal
import sys
from pathlib import Path


def _watch(event, arguments):
    if event == "os.rename" and "/.flowmark-parts/" in str(arguments[1]):
        folder, first_frame = Path(os.environ["PREEMPTIONS"]), int(Path(arguments[1]).name.partition("-")[0])
        with (folder / "marked").open("a") as log:
            print(first_frame, file=log)
        if (preemption := folder / str(first_frame)).exists():
            preemption.unlink()
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(_watch)
