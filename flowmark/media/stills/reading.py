"""Recognising picture files, and reading them with errors that name the true cause."""

import io
import itertools
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import av

from flowmark.errors import DamagedMediaError, FlowMarkError
from flowmark.media.errors import OutOfMemoryError, check_memory
from flowmark.media.reading.source import MAX_PIXELS, Source
from flowmark.media.stills.avif_animation import AvifAnimation
from flowmark.media.stills.gif import Gif
from flowmark.media.stills.heif import Avif, Heic
from flowmark.media.stills.jpeg import Jpeg
from flowmark.media.stills.picture_file import Frame, PictureFile
from flowmark.media.stills.png import Png
from flowmark.media.stills.tiff import Bmp, Tiff
from flowmark.media.stills.webp import WebP

FORMATS: tuple[type[PictureFile], ...] = (Jpeg, Png, WebP, Tiff, Gif, Avif, AvifAnimation, Heic, Bmp)


def picture_format(source: Source) -> type[PictureFile] | None:
    """The format of a still or animation, by its content. None for anything else."""
    if source.name.lower().endswith((".mjpeg", ".mjpg")):
        return None
    return next((each for each in FORMATS if re.match(each.signature, source.head, re.DOTALL)), None)


@contextmanager
def open_picture_file(source: Source) -> Iterator[PictureFile]:
    file_type = picture_format(source)
    assert file_type
    with source.file() as file:
        with errors_named(source):
            opened = file_type(source, file if source.seekable else io.BytesIO(file.read()))
        yield opened


def read_frames(file: PictureFile) -> Iterator[Frame]:
    """The still, or each page, or each frame at its time. Damage after the first is reported, and ends them."""
    frames, times = file.frames(), itertools.accumulate(file.durations, initial=0)
    for number in itertools.count():
        try:
            with errors_named(file.source, file):
                frame = next(frames, None)
        except DamagedMediaError as error:
            if number == 0 or file.source.damage is None:
                raise
            file.source.damage.append(str(error))
            return
        if frame is None:
            return
        frame.picture.seconds = float(next(times, 0))
        yield frame


@contextmanager
def errors_named(source: Source, file: PictureFile | None = None) -> Iterator[None]:
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"):  # About sizes within our limits, and about untidy EXIF.
            yield
    except Image.DecompressionBombError as error:
        raise source.too_large(f"over {MAX_PIXELS // 10**6} megapixels") from error
    except FlowMarkError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError, struct.error, av.FFmpegError) as error:
        check_memory(f"read {source.name}", file.pixels if file else 0)
        if isinstance(error, Image.UnidentifiedImageError):
            raise source.damaged(
                "its header is unreadable, or describes a kind of sample that is not supported"
            ) from error
        raise source.damaged(error.strerror or "" if isinstance(error, av.FFmpegError) else str(error)) from error
    except MemoryError as error:
        raise OutOfMemoryError(f"not enough memory to read {source.name}") from error
