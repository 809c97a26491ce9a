"""A small master, which is long for parts of PART_SECONDS."""

from functools import cache
from pathlib import Path

import flowmark
from tests.footage import frames_of, write_video

FRAMES, PARTS, PART_SECONDS = 36, 3, 0.48


@cache
def _footage():
    return frames_of(Path(flowmark.__file__).parent / "sample/big_buck_bunny.mp4", FRAMES, (384, 216))


def write_master(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_video(path, _footage(), faststart=True, preset="ultrafast", crf="12", g="6", bf="2", sc_threshold="0")
