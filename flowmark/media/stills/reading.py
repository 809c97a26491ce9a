"""Decoding stills at their own depth, with their alpha and without a colour conversion."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import av
import numpy as np

from flowmark.errors import InputError
from flowmark.media.orientation import Orientation
from flowmark.media.picture import Picture
from flowmark.media.planes import from_interleaved
from flowmark.media.reading.source import MAX_PIXELS, Source

if TYPE_CHECKING:
    from PIL.Image import Image

_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM....\0\0\0\0",
    "AVIF": rb"....ftypavif",
}
_DECODERS = {"JPEG": "mjpeg", "PNG": "png", "TIFF": "tiff"}
_ORIENTATION_TAG = 274
_BITS_TAG = 258
_PNG_DEPTH_OFFSET = 24


@dataclass(frozen=True)
class Still:
    kind: str  # A key of _SIGNATURES.
    data: bytes
    image: "Image"  # For metadata.
    picture: Picture
    inks: np.ndarray | None  # The samples of a CMYK still, whose picture is RGB.


def still_kind(source: Source) -> str | None:
    if source.name.lower().endswith((".mjpeg", ".mjpg")):
        return None
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, source.head, re.DOTALL)), None)


def read_stills(source: Source) -> Iterator[Still]:
    """The still, or each page or frame of a file that has several."""
    from PIL import Image

    kind = cast(str, still_kind(source))
    with source.file() as file:
        data = file.read()
    with _errors_named(source):
        image, pixels = (Image.open(io.BytesIO(data), formats=[kind]) for _ in range(2))
        pages = page_count(image)
    for page in range(pages):
        with _errors_named(source):
            image.seek(page)
            pixels.seek(page)
            source.check_size(*image.size)
            still = _decode(source, kind, data, image, pixels)
        yield still


def page_count(image: "Image") -> int:
    # The further images of a camera's JPEG are previews, depth maps and gain maps.
    return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)


@contextmanager
def _errors_named(source: Source) -> Iterator[None]:
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"):  # About sizes within our limits, and about untidy EXIF.
            yield
    except Image.DecompressionBombError as error:
        raise source.too_large(f"over {MAX_PIXELS // 10**6} megapixels") from error
    except InputError:
        raise
    except Image.UnidentifiedImageError as error:
        raise source.damaged("its header is unreadable, or describes a kind of sample that is not supported") from error
    except (OSError, SyntaxError, ValueError, EOFError, av.FFmpegError) as error:
        raise source.damaged(str(error)) from error


def _decode(source: Source, kind: str, data: bytes, image: "Image", pixels: "Image") -> Still:
    """`pixels` is a second reader of the same page, since loading a TIFF removes tags from it."""
    if image.mode in ("I", "F", "LAB"):
        raise InputError(f"{source.name} has {image.mode} samples; grey, RGB and CMYK of up to 16 bits are supported")
    deep = _bits(kind, data, image) > 8
    if deep and image.mode == "CMYK":
        raise InputError(f"{source.name} is 16-bit CMYK; CMYK is supported at 8 bits")
    orientation = Orientation.from_exif(image.getexif().get(_ORIENTATION_TAG))

    def stored(mode: str) -> np.ndarray:
        samples = np.asarray(pixels.convert(mode))
        return orientation.stored(samples) if kind == "TIFF" else samples  # Pillow turns only TIFFs upright.

    inks = stored("CMYK") if image.mode == "CMYK" else None
    if kind == "JPEG" and inks is None:
        pixels.draft(None, (1, 1))
        pixels.load()  # At an eighth of the size, only to find truncation, which FFmpeg paints over.
        frame = _native_frame(kind, data)
    elif deep and image.tell() == 0:  # Pillow would cut colour to 8 bits; FFmpeg sees only the first page.
        frame = _native_frame(kind, data)
    elif image.mode.startswith("I;16"):
        frame = from_interleaved(stored(image.mode))
    else:
        colours = "L" if image.mode in ("1", "L", "LA") else "RGB"
        frame = from_interleaved(stored(colours + "A" * image.has_transparency_data))
    return Still(kind, data, image, Picture.from_frame(frame, orientation=orientation), inks)


def _bits(kind: str, data: bytes, image: "Image") -> int:
    if kind == "TIFF":
        return int(np.max(image.getexif().get(_BITS_TAG, 1)))
    return data[_PNG_DEPTH_OFFSET] if kind == "PNG" else 8


def _native_frame(kind: str, data: bytes) -> av.VideoFrame:
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(_DECODERS[kind], "r"))
    decoder.thread_count = 1
    packet = av.Packet(len(data))  # Allocated by FFmpeg, with the padding that its decoders read into.
    packet.update(data)
    frames = decoder.decode(packet) or decoder.decode(None)
    if not frames:
        raise ValueError("it holds no picture")
    return frames[0]
