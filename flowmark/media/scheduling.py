"""Running codecs without letting them take over the machine.

Run as root, as in most containers, SVT-AV1 switches its caller and its own threads to real-time scheduling. They then
starve every other process, and can spin for minutes waiting for each other.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

import av

from flowmark.errors import InputError

THREADS_VARIABLE = "FLOWMARK_CODEC_THREADS"
_MOST_LIVE_THREADS = 6


def codec_threads(*, live: bool = False) -> int:
    """How many threads each codec may use. With 0 it takes one for each core. Each delays a live stream by a frame."""
    text = os.environ.get(THREADS_VARIABLE) or "0"
    if not text.isdecimal():
        raise InputError(f"{THREADS_VARIABLE} must be a number of threads, or 0 for all cores, not {text!r}")
    return int(text) or (min(os.cpu_count() or 1, _MOST_LIVE_THREADS) if live else 0)


def open_encoder(context: av.CodecContext) -> None:
    os.environ.setdefault("SVT_LOG", "1")  # SVT-AV1 prints a banner otherwise.
    try:
        context.open()
    finally:
        if context.name == "libsvtav1":
            leave_real_time()


def leave_real_time() -> None:
    if sys.platform != "linux":
        return
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            if os.sched_getscheduler(int(thread.name)) == os.SCHED_FIFO:
                os.sched_setscheduler(int(thread.name), os.SCHED_OTHER, os.sched_param(0))
