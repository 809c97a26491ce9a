"""Clips to compare, and what is done to them: local edits in Python, and everything else by the ffmpeg program."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np
from numpy.random import Generator

from flowmark.media.reader import read_pictures

Planes = list[np.ndarray]
"""Y, Cb and Cr of a 4:2:0 frame."""
ENCODERS = {
    "h264": "-c:v libx264 -preset medium",
    "h264 veryfast": "-c:v libx264 -preset veryfast",
    "h265": "-c:v libx265 -preset veryfast -x265-params log-level=none:pools=none:frame-threads=1",
    "vp9": "-c:v libvpx-vp9 -b:v 0 -deadline realtime -cpu-used 6",
    "av1": "-c:v libsvtav1 -preset 11 -svtav1-params lp=1",
}
# As root, SVT-AV1 would take real-time priority.
_UNPRIVILEGED = ["setpriv", "--bounding-set", "-sys_nice"] if os.geteuid() == 0 else []
_WORDS = [
    "def",
    "return",
    "frame",
    "mark",
    "ledger",
    "index",
    "if",
    "else",
    "for",
    "in",
    "Revenue",
    "Q3",
    "2031",
    "total",
    "14.2%",
    "plan",
    "=",
    "(",
    ")",
    "[0]",
    "import",
]


def ffmpeg(*arguments: object, feed: bytes | None = None) -> None:
    command = [*_UNPRIVILEGED, "ffmpeg", "-v", "error", "-y", "-filter_threads", "1", "-threads", "1", *arguments]
    subprocess.run(list(map(str, command)), input=feed or b"", check=True, env=os.environ | {"SVT_LOG": "1"})


def encode(frames: Sequence[Planes], path: Path, options: str, filters: str = "null", rate: float = 25) -> Path:
    height, width = frames[0][0].shape
    raw = ["-f", "rawvideo", "-pix_fmt", "yuv420p", "-s", f"{width}x{height}", "-r", rate, "-i", "-"]
    feed = b"".join(plane.tobytes() for planes in frames for plane in planes)
    ffmpeg(*raw, "-vf", filters, "-threads", "1", *options.split(), path, feed=feed)
    return path


def decode(path: Path, start: int = 0, count: int | None = None, short_side: int = 2160) -> list[Planes]:
    """Upright, with sides that are multiples of 4."""
    frames = []
    with closing(read_pictures(path)) as pictures:
        for picture in islice(pictures, start, count and start + count):
            frame = picture.frame
            scale = min(short_side / min(frame.width, frame.height), 1)
            width, height = (4 * int(side * scale / 4) for side in (frame.width, frame.height))
            frame = frame.reformat(width, height, "yuv420p")
            frames.append([picture.orientation.displayed(plane).copy() for plane in _planes(frame)])
    return frames


def _planes(frame: av.VideoFrame) -> Planes:
    samples = frame.to_ndarray()
    return [samples[: frame.height], *samples[frame.height :].reshape(2, frame.height // 2, -1)]


def drawn_screen(rng: Generator, count: int) -> list[Planes]:
    """A slide or an editor at 720p: held still, typed into, scrolled or turned over, with a pointer."""
    paper = rng.integers(0, 50, 3) if rng.random() < 0.5 else rng.integers(225, 256, 3)
    size, action = rng.choice([0.45, 0.6, 1.0, 1.5]), rng.choice(["held", "typed", "scrolled", "turned"])
    page = np.full((2160, 1280, 3), paper, np.uint8)
    for top in range(60, 2160, int(size * rng.integers(35, 80))):
        ink = np.abs(255 - paper - rng.integers(0, 120, 3) * rng.integers(2)).tolist()
        line = " ".join(rng.choice(_WORDS, rng.integers(1, 14)))
        cv2.putText(page, line, (40 + 30 * int(rng.integers(4)), top), 0, size, ink, 1 + int(size), cv2.LINE_AA)
    for x, y in rng.integers((600, 0), (1100, 2000), (rng.integers(6), 2)).tolist():
        cv2.rectangle(page, (x, y), (x + 150, y + int(rng.integers(30, 200))), rng.integers(0, 256, 3).tolist(), -1)
    frames, pointer, speed = [], rng.uniform(200, 600, 2), rng.normal(0, 4, 2) * rng.integers(2)
    for n in range(count):
        top = {"scrolled": min(max(n - 8, 0) * 9, 1440), "turned": 720 * (3 * n // count)}.get(action, 0)
        rgb = page[top : top + 720].copy()
        if action == "typed":
            rgb[300:400, 40 + 14 * (n // 2) :] = paper
        cv2.fillConvexPoly(rgb, (pointer + n * speed + [[0, 0], [0, 20], [14, 14]]).astype(np.int32), (128, 128, 128))
        frames.append(_planes(av.VideoFrame.from_ndarray(rgb).reformat(format="yuv420p")))
    return frames


@dataclass(frozen=True)
class Region:
    """In even pixels, and frames."""

    x: int
    y: int
    width: int
    height: int
    start: int
    end: int

    @classmethod
    def anywhere(cls, rng: Generator, shape: tuple[int, ...], share: float, start: int, end: int) -> "Region":
        width = np.sqrt(share * shape[0] * shape[1] * np.exp(rng.uniform(-0.5, 0.5)))
        sides = np.minimum([width, share * shape[0] * shape[1] / width], np.array(shape[::-1]) - 8) // 2 * 2
        x, y = (2 * int(rng.integers(1, (whole - side) // 2)) for whole, side in zip(shape[::-1], sides, strict=True))
        return cls(x, y, int(sides[0]), int(sides[1]), start, end)

    def of(self, planes: Planes) -> Planes:
        steps = zip(planes, (1, 2, 2), strict=True)
        return [
            p[self.y // s : (self.y + self.height) // s, self.x // s : (self.x + self.width) // s] for p, s in steps
        ]


def tamper(frames: list[Planes], region: Region, kind: str, other: Planes, rng: Generator) -> None:
    """In place. `kind` is replaced, painted, cloned, blurred, blended or captioned."""
    shape = frames[0][0].shape
    limits = zip((region.x, region.y), (region.width, region.height), shape[::-1], strict=True)
    x, y = ((at + side + 2 * int(rng.integers(side // 2))) % (whole - side) for at, side, whole in limits)
    twin = Region(x, y, region.width, region.height, 0, 0)
    elsewhere = Region.anywhere(rng, other[0].shape, 0.1, 0, 0).of(other)
    text = str(rng.choice(_WORDS[:5]))
    for planes in frames[region.start : region.end]:
        for plane, (patch, cloned, foreign) in enumerate(
            zip(region.of(planes), twin.of(planes), elsewhere, strict=True)
        ):
            height, width = patch.shape
            foreign = cv2.resize(foreign, (width, height), interpolation=cv2.INTER_AREA)
            if kind == "captioned":
                patch[...] = cv2.putText(
                    patch.copy(), text, (0, height * 2 // 3), 0, width / 90, 128 if plane else 235, 2
                )
            elif kind == "blended":
                opacity = np.minimum(3 * np.outer(np.hanning(height), np.hanning(width)), 1)
                patch[...] = (patch + opacity * (foreign - foreign.mean() + patch.mean() - patch)).clip(0, 255)
            elif kind == "blurred":
                patch[...] = cv2.blur(patch, (width // 5 | 1, height // 5 | 1))
            else:
                patch[...] = _painted(patch) if kind == "painted" else cloned.copy() if kind == "cloned" else foreign


def _painted(patch: np.ndarray) -> np.ndarray:
    """Filled in from its edges, as FFmpeg's delogo does."""
    height, width = patch.shape
    y, x = np.mgrid[:height, :width] + 0.5
    edges = (patch[:, :1], patch[:, -1:], patch[:1], patch[-1:])
    weights = (1 / x, 1 / (width - x), 1 / y, 1 / (height - y))
    return np.rint(sum(edge * weight for edge, weight in zip(edges, weights, strict=True)) / sum(weights))
