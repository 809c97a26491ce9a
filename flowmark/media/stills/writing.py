"""Writing a marked still or animation, as a picture file or as a video."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

import av
import numpy as np

from flowmark.errors import InputError
from flowmark.media import planes
from flowmark.media.containers.kinds import CONTAINERS
from flowmark.media.errors import OutOfMemoryError, UnfitError, check_memory
from flowmark.media.reading.source import Source, file_url
from flowmark.media.stills import audit, jpeg, webp
from flowmark.media.stills.as_video import encode_as_video
from flowmark.media.stills.avif_animation import AvifAnimation
from flowmark.media.stills.gif import Gif
from flowmark.media.stills.heif import Avif
from flowmark.media.stills.picture_file import EXIF, XMP, Frame, PictureFile
from flowmark.media.stills.reading import FORMATS, errors_named, open_picture_file, read_frames
from flowmark.media.stills.tiff import Tiff
from flowmark.media.writing.encoders import Encoding
from flowmark.media.writing.transcode import PictureChange, Rewritten, rewrite_video
from flowmark.storage.atomic import write_errors_named
from flowmark.storage.scratch import scratch_folder

STILL_SUFFIXES = {
    suffix: file_type for file_type in FORMATS if file_type is not AvifAnimation for suffix in file_type.suffixes
}

_MIN_PAPER = 64


def output_suffixes(source: Source) -> list[str]:
    """A GIF of one frame may also become a video, so that a folder of them can go to one container."""
    with open_picture_file(source) as file:
        return [*_writers(file), *(CONTAINERS if file.animated or isinstance(file, Gif) else ())]


def _writers(original: PictureFile) -> dict[str, type[PictureFile]]:
    fitting = [each for each in FORMATS if each.animates] if original.animated else STILL_SUFFIXES.values()
    return {suffix: file_type for file_type in fitting for suffix in file_type.suffixes}


def rewrite_picture_file(
    source: Source, path: Path, destination: Path, make_marker: Callable[[], PictureChange], encoding: Encoding
) -> Rewritten:
    """Write to `path`, the stand-in for `destination`."""
    suffix = destination.suffix.lower()
    with open_picture_file(source) as original, _lack_of_memory_named(original):
        frames = _frames(original)
        first = next(frames)
        frames = chain([first], frames)
        with errors_named(source, original):  # The parts too are read now, lest their damage seem a failure to write.
            if original.frame_count > 1 and not original.animated:
                raise InputError(f"{source.name} has {original.frame_count} pages; save them as separate stills")
            all_lost = audit.losses(original, None)

        if kind := CONTAINERS.get(suffix):
            with scratch_folder() as folder:  # The unmarked frames become a lossless video, marked like any other.
                scratch = folder / "frames.mp4"
                exact = encoding.lossless or (first.has_alpha and suffix != ".webm")  # VP9 has alpha only in 4:2:0.
                with write_errors_named(destination), av.open(file_url(scratch), "w") as container:
                    encode_as_video(container, original, frames, "ffv1", {}, exact=exact)
                video = replace(Source.of(scratch), name=source.name)
                result = rewrite_video(video, path, destination, kind, make_marker, encoding, keep_codec=False)
            return replace(result, not_carried=all_lost)

        file_type = _writers(original)[suffix]
        if obstacle := _obstacle(original, first, file_type, encoding.lossless):
            raise UnfitError(
                f"{source.name} cannot be written as {destination.suffix} without losing {obstacle}; "
                f"write it as {'.png' if first.inks is None else '.tiff'} instead"
            )
        marker = make_marker()
        with write_errors_named(destination), path.open("wb") as output:
            file_type.write(output, original, (_marked(frame, marker) for frame in frames), lossless=encoding.lossless)
        with open_picture_file(Source.of(path)) as copy:
            not_carried = audit.losses(original, copy)
        layout = first.layout
        if file_type is Avif and layout.bits > 8 and layout.family != "grey" and layout.chroma_step != (2, 2):
            not_carried.append("colour detail beyond 4:2:0")
        return Rewritten([original.frame_count], file_type.kind.lower(), not_carried)


def _frames(original: PictureFile) -> Iterator[Frame]:
    """GIFs and animations are composed with alpha. It is left out unless some frame uses it."""
    unused = original.delays and not any(_is_transparent(frame) for frame in read_frames(original))
    for frame in read_frames(original):
        if unused and frame.has_alpha:
            frame.picture.frame = planes.from_interleaved(frame.samples()[..., :-1])
        yield frame


def _is_transparent(frame: Frame) -> bool:
    samples = frame.samples()
    return frame.has_alpha and bool(samples[..., -1].min() < np.iinfo(samples.dtype).max)


def _obstacle(original: PictureFile, frame: Frame, file_type: type[PictureFile], lossless: bool) -> str | None:
    bits, converts = frame.layout.bits, not isinstance(original, file_type)
    longest_side = max(frame.picture.frame.width, frame.picture.frame.height)
    obstacles = {
        "its alpha": frame.has_alpha
        and (file_type in (jpeg.Jpeg, AvifAnimation) or (file_type is Avif and converts and bits > 8)),
        f"its {bits}-bit depth": bits > file_type.most_bits,
        "its CMYK inks": frame.inks is not None and file_type not in (jpeg.Jpeg, Tiff),
        "its colours, as GIF has 256": file_type is Gif and converts,
        f"exactness, as {file_type.kind} has no lossless mode here": lossless and (file_type.lossy or file_type is Gif),
        "its size": file_type is webp.WebP and longest_side > webp.MOST_PIXELS_A_SIDE,
        "its metadata of over 64 kB": file_type is jpeg.Jpeg
        and converts
        and max(len(original.content(name)) for name in (EXIF, XMP)) > jpeg.MOST_METADATA_BYTES,
    }
    return next((label for label, applies in obstacles.items() if applies), None)


@contextmanager
def _lack_of_memory_named(original: PictureFile) -> Iterator[None]:
    """Encoders and OpenCV report it with all sorts of errors."""
    try:
        yield
    except (InputError, OutOfMemoryError):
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
