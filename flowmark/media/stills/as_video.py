"""Putting an animation's frames, at their times, through one of FFmpeg's video encoders."""

import statistics
from collections.abc import Iterator
from fractions import Fraction
from itertools import accumulate, pairwise

import av
from av.container import OutputContainer

from flowmark.media import planes
from flowmark.media.scheduling import open_encoder
from flowmark.media.stills.picture_file import COLOUR_TAGS, SRGB, Frame, PictureFile

_TICK = Fraction(1, 90000)
_BT601 = 6


def encode_as_video(
    container: OutputContainer,
    original: PictureFile,
    frames: Iterator[Frame],
    encoder: str,
    options: dict[str, str],
    *,
    exact: bool = False,
) -> None:
    """The frames go in upright, and as 4:2:0, which players want, unless they must be `exact`."""
    starts = [round(end / _TICK) for end in accumulate(original.durations, initial=Fraction(0))]
    lengths = {start: end - start for start, end in pairwise(starts)}
    stream = container.add_stream(encoder, 1 / statistics.mode(original.durations), options)
    assert isinstance(stream, av.VideoStream)
    context = stream.codec_context
    stream.time_base = context.time_base = _TICK

    def mux(packets: list[av.Packet]) -> None:
        for packet in packets:
            packet.duration = lengths[packet.pts or 0]
            container.mux(packet)

    for frame, start in zip(frames, lengths, strict=True):
        picture = _converted(frame, exact)
        if start == 0:
            context.width, context.height, context.pix_fmt = picture.width, picture.height, picture.format.name
            context.color_primaries, context.color_trc = original.content(COLOUR_TAGS) or SRGB
            context.colorspace, context.color_range, context.bit_rate = _BT601, picture.color_range, 0
            open_encoder(context)
        picture.pts, picture.time_base = start, _TICK
        mux(stream.encode(picture))
    mux(stream.encode(None))


def _converted(frame: Frame, exact: bool) -> av.VideoFrame:
    upright = planes.from_interleaved(frame.picture.orientation.displayed(frame.samples()))
    deep = frame.layout.bits > 8
    alpha = "a" if frame.has_alpha else ""
    if exact:
        return upright.reformat(format=f"gbr{alpha}p16le" if deep else f"bgr{alpha or 0}", threads=1)
    name = f"yuv{alpha}420p{'10le' if deep else ''}"
    return upright.reformat(
        format=name, dst_colorspace="ITU601", dst_color_range="MPEG", interpolation=planes.ACCURATE, threads=1
    )
