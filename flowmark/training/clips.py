"""The rows of a corpus shard: a source cut into short compressed clips, or a still as it is."""

import io
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby, islice
from pathlib import Path
from typing import TypeVar

import av
import pyarrow as pa
from av.video.frame import PictureType
from av.video.reformatter import ColorRange, Colorspace

from flowmark.media.orientation import Orientation
from flowmark.media.picture import Picture
from flowmark.media.reader import is_still, read_pictures
from flowmark.media.round_trip import EXACT_CONVERSION

FORMAT_VERSION = 1
CLIP_FRAMES = 16
CLIP_STRIDE = 10
SCHEMA = pa.schema(
    [("source", pa.string()), ("first_frame", pa.int64()), ("frames", pa.int32()), ("data", pa.large_binary())],
    metadata={"flowmark_shard_format": str(FORMAT_VERSION)},
)

# Close to transparent, and quick to decode: training decodes each clip many times.
_ENCODING = {"qp": "12", "preset": "superfast", "tune": "fastdecode", "bf": "0"}
_KEPT_FORMATS = ("yuv420p", "yuvj420p", "yuv444p", "yuvj444p")
_USUAL_RATE = Fraction(24)

T = TypeVar("T")


@dataclass(frozen=True)
class Clip:
    """`data` is a whole file that `read_pictures` opens: an MP4 of `frames` frames, or a still's own bytes."""

    first_frame: int
    frames: int
    data: bytes

    def to_row(self, source: str) -> pa.RecordBatch:
        return pa.record_batch([[source], [self.first_frame], [self.frames], [self.data]], schema=SCHEMA)


def cut(path: Path, most: int | None = None) -> Iterator[Clip]:
    """Clips of 16 frames, one every 10. A shorter video is one shorter clip, and no clip spans a change of size.

    With `most`, no more than that many, evenly spread over the source.
    """
    if is_still(path) and len(list(islice(read_pictures(path), 2))) == 1:
        yield Clip(0, 1, path.read_bytes())
        return
    windows = _clip_frames(path)
    if most:
        total = sum(1 for _ in _clip_frames(path))  # A header's count may be missing or wrong.
        chosen = {(2 * n + 1) * total // (2 * most) for n in range(most)} if most < total else range(total)
        windows = (window for number, window in enumerate(windows) if number in chosen)
    for window in windows:
        numbers, seconds, frames = zip(*window, strict=True)
        yield Clip(numbers[0], len(window), _encode(frames, _rate(seconds)))


def first_clips(path: Path, count: int) -> list[bytes]:
    return [clip.data for clip in islice(cut(path), count)]


def _clip_frames(path: Path) -> Iterator[list[tuple[int, float, av.VideoFrame]]]:
    frames = ((number, picture.seconds, _encodable(picture)) for number, picture in enumerate(read_pictures(path)))
    for _, stretch in groupby(frames, lambda each: (each[2].width, each[2].height, each[2].format.name)):
        yield from _windows(stretch)


def _windows(items: Iterator[T]) -> Iterator[list[T]]:
    window: deque[T] = deque(maxlen=CLIP_FRAMES)
    for count, item in enumerate(items, 1):
        window.append(item)
        if count >= CLIP_FRAMES and (count - CLIP_FRAMES) % CLIP_STRIDE == 0:
            yield list(window)
    if len(window) < CLIP_FRAMES:
        yield list(window)


def _encodable(picture: Picture) -> av.VideoFrame:
    """The picture as displayed, in 8-bit YUV. Ordinary video is so already and is not converted."""
    frame = picture.frame
    is_as_displayed = picture.orientation == Orientation() and picture.pixel_aspect == 1
    is_even = frame.width % 2 == frame.height % 2 == 0
    if is_as_displayed and is_even and frame.format.name in _KEPT_FORMATS:
        return frame
    return av.VideoFrame.from_ndarray(picture.rgb(), format="rgb24").reformat(
        format="yuv444p",
        dst_colorspace=Colorspace.ITU601,
        dst_color_range=ColorRange.MPEG,
        interpolation=EXACT_CONVERSION,
        threads=1,
    )


def _rate(seconds: Sequence[float]) -> Fraction:
    span = seconds[-1] - seconds[0]
    return Fraction(min(max((len(seconds) - 1) / span, 1), 240)).limit_denominator(1001) if span > 0 else _USUAL_RATE


def _encode(frames: Sequence[av.VideoFrame], rate: Fraction) -> bytes:
    buffer, first = io.BytesIO(), frames[0]
    with av.open(buffer, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate, _ENCODING)
        stream.width, stream.height, stream.pix_fmt = first.width, first.height, first.format.name
        stream.thread_count = 1
        for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
            setattr(stream.codec_context, tag, getattr(first, tag))
        for position, frame in enumerate(frames):
            frame.pts, frame.time_base, frame.pict_type = position, 1 / rate, PictureType.NONE
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()
