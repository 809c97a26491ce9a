"""Writing a marked still or animation, as a picture file or as a video."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate, chain, pairwise
from pathlib import Path

import av
import numpy as np

from flowmark.errors import FlowMarkError, InputError
from flowmark.media import planes
from flowmark.media.containers.kinds import CONTAINERS
from flowmark.media.errors import OutOfMemoryError, UnfitError, check_memory
from flowmark.media.reading.source import Source, file_url
from flowmark.media.stills import audit, jpeg, webp
from flowmark.media.stills.gif import Gif
from flowmark.media.stills.heif import Avif, Heic
from flowmark.media.stills.picture_file import EXIF, XMP, Frame, PictureFile
from flowmark.media.stills.reading import FORMATS, errors_named, open_picture_file, read_frames
from flowmark.media.stills.tiff import Tiff
from flowmark.media.writing.encoders import Encoding
from flowmark.media.writing.result import PictureChange, Rewritten
from flowmark.media.writing.transcode import rewrite_video
from flowmark.storage.atomic import write_errors_named
from flowmark.storage.scratch import scratch_folder

STILL_SUFFIXES = {suffix: file_type for file_type in FORMATS for suffix in file_type.suffixes}

_MIN_PAPER = 64
_VIDEO_TICK = Fraction(1, 90000)
_BT709_PRIMARIES, _SRGB_TRANSFER, _BT601_MATRIX = 1, 13, 6


def output_suffixes(source: Source) -> list[str]:
    """A GIF of one frame may also become a video, so that a folder of them can go to one container."""
    with open_picture_file(source) as file:
        stills = [suffix for suffix, file_type in STILL_SUFFIXES.items() if file_type.animates or not file.animated]
        return [*stills, *CONTAINERS] if file.animated or isinstance(file, Gif) else stills


def rewrite_picture_file(
    source: Source, path: Path, destination: Path, make_marker: Callable[[], PictureChange], encoding: Encoding
) -> Rewritten:
    """Write to `path`, the stand-in for `destination`."""
    suffix = destination.suffix.lower()
    with open_picture_file(source) as original:
        frames = _frames(original)
        first = next(frames)
        frames = chain([first], frames)
        with errors_named(source, original):
            original.parts  # noqa: B018  Read now, so that damage in them is not taken for a failure to write.
            if original.frame_count > 1 and not original.animated:
                raise InputError(f"{source.name} has {original.frame_count} pages; save them as separate stills")
        if suffix in CONTAINERS:
            with scratch_folder() as folder:
                with write_errors_named(destination):
                    video = _as_video(original, frames, folder / "frames.mp4", exact=encoding.lossless)
                result = rewrite_video(
                    video, path, destination, CONTAINERS[suffix], make_marker, encoding, keep_codec=False
                )
            return replace(result, not_carried=audit.losses(original, None))

        file_type = STILL_SUFFIXES[suffix]
        if obstacle := _obstacle(original, first, file_type, encoding.lossless):
            raise UnfitError(
                f"{source.name} cannot be written as {destination.suffix} without losing {obstacle}; "
                f"write it as {'.png' if first.inks is None else '.tiff'} instead"
            )
        marker = make_marker()
        with write_errors_named(destination), _lack_of_memory_named(original), path.open("wb") as output:
            file_type.write(output, original, (_marked(frame, marker) for frame in frames), lossless=encoding.lossless)
        with open_picture_file(Source.of(path)) as copy, errors_named(copy.source):
            not_carried = audit.losses(original, copy)
        if (
            file_type is Avif
            and first.layout.bits > 8
            and first.layout.family != "grey"
            and first.layout.chroma_step != (2, 2)
        ):
            not_carried.append("colour detail beyond 4:2:0")
        return Rewritten([original.frame_count], file_type.kind.lower(), not_carried)


def _frames(original: PictureFile) -> Iterator[Frame]:
    """Animations and GIFs are composed with alpha. It is left out unless some frame uses it."""
    composed = original.delays and original.animates
    if not composed or any(_is_transparent(frame) for frame in read_frames(original)):
        yield from read_frames(original)
        return
    for frame in read_frames(original):
        if frame.has_alpha:
            frame.picture.frame = planes.from_interleaved(frame.samples()[..., :-1])
        yield frame


def _is_transparent(frame: Frame) -> bool:
    samples = frame.samples()
    return frame.has_alpha and bool(samples[..., -1].min() < np.iinfo(samples.dtype).max)


def _obstacle(original: PictureFile, frame: Frame, file_type: type[PictureFile], lossless: bool) -> str | None:
    bits, converts = frame.layout.bits, not isinstance(original, file_type)
    longest_side = max(frame.picture.frame.width, frame.picture.frame.height)
    obstacles = {
        "its alpha": frame.has_alpha and (file_type is jpeg.Jpeg or (file_type is Avif and converts and bits > 8)),
        f"its {bits}-bit depth": bits > file_type.most_bits,
        "its CMYK inks": frame.inks is not None and file_type not in (jpeg.Jpeg, Tiff),
        "its colours, as GIF has 256": file_type is Gif and converts,
        f"exactness, as {file_type.kind} has no lossless mode here": lossless
        and file_type in (jpeg.Jpeg, Gif, Heic, Avif),
        "its size": file_type is webp.WebP and longest_side > webp.MOST_PIXELS_A_SIDE,
        "its metadata of over 64 kB": file_type is jpeg.Jpeg
        and converts
        and max(len(original.content(name)) for name in (EXIF, XMP)) > jpeg.MOST_METADATA_BYTES,
    }
    return next((label for label, applies in obstacles.items() if applies), None)


@contextmanager
def _lack_of_memory_named(original: PictureFile) -> Iterator[None]:
    try:
        yield
    except FlowMarkError:
        raise
    except Exception as error:
        check_memory(f"mark {original.source.name}", original.pixels)
        if isinstance(error, MemoryError):
            raise OutOfMemoryError(f"not enough memory to mark {original.source.name}") from error
        raise


def _marked(frame: Frame, marker: PictureChange) -> Frame:
    if frame.inks is None:
        marker(frame.picture)
        return frame
    # The change is made with cyan, magenta and yellow. Under heavy black it would take too much ink, and fades.
    unmarked = planes.interleaved(frame.picture.frame).astype(np.float32)
    marker(frame.picture)
    change = planes.interleaved(frame.picture.frame) - unmarked
    paper = np.maximum(255 - frame.inks[..., 3:], _MIN_PAPER)
    inks = frame.inks.copy()
    inks[..., :3] = np.rint(inks[..., :3] - change * 255 / paper).clip(0, 255)
    return replace(frame, inks=inks)


def _as_video(original: PictureFile, frames: Iterator[Frame], path: Path, *, exact: bool) -> Source:
    """The unmarked frames as a lossless video, which is then marked like any other. Players want opaque ones as YUV."""
    ends = [round(end / _VIDEO_TICK) for end in accumulate(original.durations, initial=Fraction(0))]
    with av.open(file_url(path), "w", format="mp4") as container:
        stream = container.add_stream("ffv1", 1 / statistics.mode(original.durations))
        stream.time_base = stream.codec_context.time_base = _VIDEO_TICK
        for frame, (start, end) in zip(frames, pairwise(ends), strict=True):
            upright = planes.from_interleaved(frame.picture.orientation.displayed(frame.samples()))
            deep = frame.layout.bits > 8
            if exact or frame.has_alpha:
                name = ("gbrap16le" if deep else "bgra") if frame.has_alpha else ("gbrp16le" if deep else "bgr0")
                picture = upright.reformat(format=name, threads=1)
            else:
                picture = upright.reformat(
                    format="yuv420p10le" if deep else "yuv420p",
                    dst_colorspace="ITU601",
                    dst_color_range="MPEG",
                    interpolation=planes.ACCURATE,
                    threads=1,
                )
            if start == 0:
                context = stream.codec_context
                context.width, context.height, context.pix_fmt = picture.width, picture.height, picture.format.name
                context.color_primaries, context.color_trc = _BT709_PRIMARIES, _SRGB_TRANSFER
                context.colorspace, context.color_range = _BT601_MATRIX, picture.color_range
            picture.pts, picture.time_base = start, _VIDEO_TICK
            for packet in stream.encode(picture):
                packet.duration = end - start
                container.mux(packet)
    return replace(Source.of(path), name=original.source.name)
