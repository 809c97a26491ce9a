"""Compress frames with a real video codec and decode them again, in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Literal, cast

import av
import numpy as np
from av.video.frame import PictureType
from av.video.plane import VideoPlane
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

from flowmark.errors import InputError
from flowmark.media.scheduling import open_encoder

CodecName = Literal["h264", "h264rgb", "h265", "vp9", "av1"]


@dataclass(frozen=True)
class _Codec:
    encoder: str
    decoder: str
    max_crf: int
    default_preset: str


_CODECS: dict[CodecName, _Codec] = {
    "h264": _Codec("libx264", "h264", 51, "medium"),
    "h264rgb": _Codec("libx264rgb", "h264", 51, "medium"),
    "h265": _Codec("libx265", "hevc", 51, "medium"),
    "vp9": _Codec("libvpx-vp9", "vp9", 63, "6"),
    "av1": _Codec("libsvtav1", "libdav1d", 63, "10"),
}

_FRAME_RATE = Fraction(24)
_SMALLEST_SIDE = 16
_VP9_REALTIME_SPEED = 6
# swscale's quick paths are off by a level or more, which is more than the mark.
EXACT_CONVERSION = (
    Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
)


@dataclass(frozen=True)
class RoundTrip:
    frames: list[av.VideoFrame]
    size_bytes: int


def round_trip(
    frames: Sequence[av.VideoFrame],
    codec: CodecName,
    crf: float,
    *,
    preset: str | None = None,
    bitrate: int | None = None,
) -> RoundTrip:
    """Encode frames of one size and decode them, on one thread, so that the result can be repeated.

    The frames come back at their own size, as yuv420p (gbrp from "h264rgb"), with the first one's colour tags and
    rotation; RGB is coded as limited-range BT.601. `preset` is a name for H.264 and H.265, and a speed such as "8" for
    VP9 and AV1, which also round `crf`. `bitrate`, in bits a second, is a cap: quality falls below `crf` where the clip
    would exceed it.
    """
    if codec not in _CODECS:
        raise InputError(f"Unknown codec {codec!r}; choose from {', '.join(_CODECS)}.")
    if not 0 <= crf <= _CODECS[codec].max_crf:
        raise InputError(f"CRF {crf} is outside 0 to {_CODECS[codec].max_crf}, the range of {codec}.")
    sizes = {(frame.width, frame.height) for frame in frames}
    if len(sizes) != 1:
        raise InputError(f"A round trip needs one or more frames of one size, but got sizes {sorted(sizes)}.")
    width, height = (max(side + side % 2, _SMALLEST_SIDE) for side in sizes.pop())

    reformatter = VideoReformatter()
    model = _convert(frames[0], codec, reformatter)
    encoder = cast(av.VideoCodecContext, av.CodecContext.create(_CODECS[codec].encoder, "w"))
    encoder.width, encoder.height, encoder.pix_fmt = width, height, model.format.name
    encoder.framerate, encoder.time_base = _FRAME_RATE, 1 / _FRAME_RATE
    encoder.options = _options(codec, crf, preset or _CODECS[codec].default_preset, bitrate)
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(_CODECS[codec].decoder, "r"))
    encoder.thread_count = decoder.thread_count = 1

    open_encoder(encoder)

    packets = []
    for position, frame in enumerate(frames):
        # Always a copy, so that the caller's timestamp and picture type neither matter nor change.
        padded = _fill(av.VideoFrame(width, height, model.format.name), _convert(frame, codec, reformatter))
        padded.pts = position
        packets += encoder.encode(padded)
    packets += encoder.encode(None)

    blanks = _blanks_like(model, "gbrp" if codec == "h264rgb" else "yuv420p")
    decoded = [_fill(next(blanks), frame) for packet in [*packets, None] for frame in decoder.decode(packet)]
    for position, frame in enumerate(decoded):
        frame.pts, frame.time_base, frame.pict_type = position, 1 / _FRAME_RATE, PictureType.NONE
    return RoundTrip(decoded, sum(packet.size for packet in packets))


def _options(codec: CodecName, crf: float, preset: str, bitrate: int | None) -> dict[str, str]:
    if codec == "vp9":
        deadline = "realtime" if int(preset) >= _VP9_REALTIME_SPEED else "good"
        return {"crf": str(round(crf)), "b": str(bitrate or 0), "cpu-used": preset, "deadline": deadline}
    options = {"crf": str(crf), "preset": preset}
    if bitrate:
        options |= {"maxrate": str(bitrate), "bufsize": str(bitrate)}
    if codec == "h265":
        options["x265-params"] = "log-level=none:info=0:frame-threads=1:pools=none"
    if codec == "av1":
        # FFmpeg reads a CRF of 0 as "not set".
        options |= {"crf": str(max(round(crf), 1)), "svtav1-params": "lp=1"}
    return options


def _convert(frame: av.VideoFrame, codec: CodecName, reformatter: VideoReformatter) -> av.VideoFrame:
    """The frame in the pixel format that the codec takes. YUV keeps its matrix and range."""
    if codec == "h264rgb":
        return reformatter.reformat(frame, format="rgb24", interpolation=EXACT_CONVERSION, threads=1)
    if frame.format.name == "yuv420p":
        return frame
    from_rgb = frame.format.is_rgb or frame.format.has_palette
    return reformatter.reformat(
        frame,
        format="yuv420p",
        dst_colorspace=Colorspace.ITU601 if from_rgb else None,
        dst_color_range=ColorRange.MPEG if from_rgb else None,
        interpolation=EXACT_CONVERSION,
        threads=1,
    )


def _blanks_like(model: av.VideoFrame, pixel_format: str) -> Iterator[av.VideoFrame]:
    """New frames with the model's size and tags. PyAV cannot set chroma siting or rotation, but scaling copies them."""
    scale = partial(VideoReformatter().reformat, format=pixel_format, interpolation=Interpolation.POINT, threads=1)
    thumbnail = scale(model, 32 if model.width == 16 else 16, 16)  # Scaling to the same size would make no new frame.
    while True:
        yield scale(thumbnail, model.width, model.height)


def _fill(canvas: av.VideoFrame, frame: av.VideoFrame) -> av.VideoFrame:
    """Copy an 8-bit frame's samples to `canvas`, cut to size or extended by repeating the last row and column."""
    channels = len(frame.format.components) // len(frame.planes)
    for source, target in zip(frame.planes, canvas.planes, strict=True):
        kept = _samples(source, channels)[: target.height, : target.width]
        missing = ((0, target.height - kept.shape[0]), (0, target.width - kept.shape[1]), (0, 0))
        _samples(target, channels)[:] = np.pad(kept, missing, mode="edge")
    return canvas


def _samples(plane: VideoPlane, channels: int) -> np.ndarray:
    shape, strides = (plane.height, plane.width, channels), (plane.line_size, channels, 1)
    return np.ndarray(shape, np.uint8, memoryview(plane), strides=strides)
