"""The HEVC and AV1 pictures inside HEIC and AVIF files."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import ColorRange

from flowmark.media import planes
from flowmark.media.scheduling import codec_threads, open_encoder
from flowmark.media.stills import codecs
from flowmark.media.stills.heif_items import Item, Items, Property

BT601 = 6
_HEVC_QUANTISER, _AV1_QUANTISER, _AVIF_QUALITY = 14, 6, 95


def decode(item: Item) -> av.VideoFrame:
    if item.type == b"hvc1":
        context = codecs.decoder("hevc", item.find(b"hvcC"), err_detect="0" if item.missing else "explode")
    else:
        context = codecs.decoder("libdav1d")
    context.thread_count, context.thread_type = codec_threads(), "SLICE"
    return codecs.decoded(context, codecs.padded(item.data, item.missing))


def like(model: av.VideoFrame, width: int, height: int, pixel_format: str | None = None) -> av.VideoFrame:
    """A mid-grey frame with the format and colour tags of `model`."""
    frame = av.VideoFrame(width, height, pixel_format or model.format.name.replace("yuvj", "yuv"))
    frame.color_range = ColorRange.JPEG if planes.is_full_range(model) else ColorRange.MPEG
    frame.colorspace, frame.color_primaries, frame.color_trc = model.colorspace, model.color_primaries, model.color_trc
    for samples in planes.components(frame):
        samples[...] = 1 << planes.layout_of(frame.format.name).bits - 1
    return frame


def cut(frame: av.VideoFrame, left: int, top: int, width: int, height: int) -> av.VideoFrame:
    """A copy of a rectangle. Where that reaches beyond the frame, the last row and column repeat."""
    part = like(frame, width, height)
    for target, samples in zip(planes.components(part), _from(frame, left, top), strict=True):
        inside = samples[: target.shape[0], : target.shape[1]]
        target[...] = np.pad(
            inside, [(0, want - have) for want, have in zip(target.shape, inside.shape, strict=True)], "edge"
        )
    return part


def paste(frame: av.VideoFrame, part: av.VideoFrame, left: int, top: int) -> None:
    if planes.layout_of(frame.format.name) != planes.layout_of(part.format.name):
        raise ValueError("its tiles differ in format")
    for target, samples in zip(_from(frame, left, top), planes.components(part), strict=True):
        target[: samples.shape[0], : samples.shape[1]] = samples[: target.shape[0], : target.shape[1]]


def _from(frame: av.VideoFrame, left: int, top: int) -> list[np.ndarray]:
    across, down = planes.layout_of(frame.format.name).chroma_step
    first, *others = planes.components(frame)
    return [first[top:, left:], *(each[top // down :, left // across :] for each in others)]


def encodable(frame: av.VideoFrame, item_type: bytes, *, native: bool) -> av.VideoFrame:
    """The frame itself if it is `native` to the codec and an encoder takes it, or else one in BT.601 at full range.

    SVT-AV1 takes only 4:2:0 at 8 or 10 bits. Pillow's AV1 encoder has the other chroma formats, from 8-bit RGB.
    """
    layout = planes.layout_of(frame.format.name)
    if native and (item_type == b"hvc1" or layout.chroma_step == (2, 2)):
        return frame
    depth = "" if layout.bits == 8 else f"{layout.bits}le"
    if item_type == b"hvc1":
        name = ("gray" if layout.family == "grey" else "yuv420p") + depth
    else:
        name = "yuv420p10le" if depth else "gray" if layout.family == "grey" else "gbrp"
    converted = frame.reformat(
        format=name, dst_colorspace="ITU601", dst_color_range="JPEG", interpolation=planes.ACCURATE, threads=1
    )
    converted.colorspace, converted.color_range = BT601, ColorRange.JPEG
    return converted


def encode(
    frames: Iterable[av.VideoFrame], item_type: bytes, *, exact: bool = False
) -> Iterator[tuple[Property, bytes]]:
    """The decoder's configuration and the data, for each of some frames of one size and format."""
    if item_type == b"hvc1":
        yield from _hevc(iter(frames), exact)
        return
    for frame in frames:
        if planes.layout_of(frame.format.name).family == "yuv":
            yield from _through_mp4(frame, iter(()), "libsvtav1", svt_options(_AV1_QUANTISER, "avif=1"), b"av1C")
        else:
            samples = planes.interleaved(frame)
            settings: dict[str, Any] = {"subsampling": "4:4:4" if samples.shape[2] > 1 else "4:0:0", "speed": 8}
            if threads := codec_threads():
                settings["max_threads"] = threads
            file = Items.read(
                codecs.pillow_encoded(samples, "AVIF", quality=100 if exact else _AVIF_QUALITY, **settings)
            )
            yield Property(b"av1C", file[file.primary].find(b"av1C"), True), file[file.primary].data


def svt_options(crf: int, *params: str) -> dict[str, str]:
    return {"crf": str(crf), "preset": "8", "svtav1-params": ":".join([f"lp={codec_threads()}", *params])}


def _hevc(frames: Iterator[av.VideoFrame], exact: bool) -> Iterator[tuple[Property, bytes]]:
    """Keyframes are forced one by one: told that all are, x265 would claim a profile that phones do not decode."""
    first = next(frames)
    params = "log-level=none:info=0:bframes=0:rc-lookahead=0:open-gop=0:ipratio=1:frame-threads=1"
    params += ":lossless=1" if exact else f":qp={_HEVC_QUANTISER}"
    params += ":ctu=16" * (min(first.width, first.height) < 32) + f":pools={codec_threads() or '*'}"
    options = {"preset": "superfast", "tune": "psnr", "forced-idr": "1", "x265-params": params}
    return _through_mp4(first, frames, "libx265", options, b"hvcC")


def _through_mp4(
    first: av.VideoFrame, others: Iterator[av.VideoFrame], encoder: str, options: dict[str, str], kind: bytes
) -> Iterator[tuple[Property, bytes]]:
    """An item holds what a sample of MP4 does, so FFmpeg's muxer makes both it and its configuration."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream(encoder, 1, options)
        assert isinstance(stream, av.VideoStream)
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = first.width, first.height, first.format.name
        context.color_range, context.colorspace = first.color_range, first.colorspace
        context.color_primaries, context.color_trc = first.color_primaries, first.color_trc
        context.bit_rate = 0
        if encoder == "libx265":
            context.codec_tag = "hvc1"
        open_encoder(context)
        for number, frame in enumerate(chain([first], others)):
            frame.pts, frame.pict_type = number, PictureType.I
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    with av.open(file, "r", format="mp4") as written:
        configuration = Property(kind, bytes(written.streams.video[0].codec_context.extradata or b""), True)
        yield from ((configuration, bytes(packet)) for packet in written.demux() if packet.size)
