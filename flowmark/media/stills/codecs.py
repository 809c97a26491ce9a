"""Calling Pillow and FFmpeg on single pictures."""

import io
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import av
import numpy as np

from flowmark.errors import InputError
from flowmark.media.errors import check_memory
from flowmark.media.orientation import Orientation
from flowmark.media.picture import Picture
from flowmark.media.planes import from_interleaved
from flowmark.media.stills.exif import ORIENTATION
from flowmark.media.stills.picture_file import Frame, PictureFile

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile


_MOST_PADDING_BYTES = 64 << 20


def open_image(owner: PictureFile, file: BinaryIO | None = None) -> "ImageFile":
    from PIL import Image

    owner.file.seek(0)
    image = Image.open(file or owner.file, formats=[owner.kind])
    owner.check_size(*image.size)
    return image


def load(owner: PictureFile, image: "ImageFile") -> bool:
    """Decode the current frame. False if that stopped part way, and the reader goes on with the rows that came."""
    from PIL.ImageFile import ImageFile

    row_by_row = image.format in ("JPEG", "MPO", "PNG", "BMP")
    if row_by_row:
        ImageFile.load_prepare(image)  # After an error, Pillow keeps the rows only in memory that was there before.
    try:
        image.load()
    except (OSError, SyntaxError) as error:
        check_memory(f"read {owner.source.name}", owner.pixels)
        owner.source.report_damage(str(error))
        image.tile = []  # What remains to be decoded.
        if not row_by_row or image.getbbox(alpha_only=False) is None:
            raise
        return False
    return True


def orientation_of(image: "ImageFile") -> Orientation:
    try:
        return Orientation.from_exif(image.getexif().get(ORIENTATION))
    except IndexError:  # The tag has no value.
        return Orientation()


def pillow_frame(owner: PictureFile, image: "ImageFile") -> Frame:
    """The current frame of `image`, as it is stored."""
    if image.mode in ("I", "F", "LAB"):
        raise InputError(
            f"{owner.source.name} has {image.mode} samples; grey, RGB and CMYK of up to 16 bits are supported"
        )
    # Loading a TIFF turns it upright and removes the tag, while a PNG may state its orientation after the samples.
    turned = orientation_of(image) if image.format == "TIFF" else None
    whole = load(owner, image)

    def stored(mode: str) -> np.ndarray:
        samples = np.asarray(image if image.mode == mode else image.convert(mode))
        return turned.stored(samples) if turned else samples

    colours = "L" if image.mode in ("1", "L", "LA") else "RGB"
    mode = image.mode if image.mode.startswith("I;16") else colours + "A" * image.has_transparency_data
    picture = Picture(from_interleaved(stored(mode)), orientation=turned or orientation_of(image), damaged=not whole)
    return Frame(picture, stored("CMYK") if image.mode == "CMYK" else None)


def pillow_encoded(samples: np.ndarray, kind: str, mode: str | None = None, **options: Any) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    mode = mode or ("L", "LA", "RGB", "RGBA")[samples.shape[2] - 1]
    Image.frombytes(mode, samples.shape[1::-1], samples.tobytes()).save(file, kind, **options)
    return file.getvalue()


def padded(data: bytes, missing: int) -> bytes:
    """Some decoders refuse data that is shorter than it claims, but make what they can of it with zeros added."""
    return data + bytes(min(missing, _MOST_PADDING_BYTES))


def decoder(name: str, configuration: bytes = b"", **options: str) -> av.VideoCodecContext:
    context = cast(av.VideoCodecContext, av.CodecContext.create(name, "r"))
    context.thread_count, context.options = 1, options
    if configuration:
        context.extradata = configuration
    return context


def decoded(context: av.VideoCodecContext, data: bytes) -> av.VideoFrame:
    packet = av.Packet(len(data))  # Allocated by FFmpeg, with the padding that its decoders read into.
    packet.update(data)
    frames = context.decode(packet) or context.decode(None)
    if not frames:
        raise ValueError("it holds no picture")
    return frames[-1]
