"""TIFF, and BMP, which is only read."""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, BinaryIO

import cv2
import numpy as np

from flowmark.errors import InputError
from flowmark.media import planes
from flowmark.media.picture import Picture
from flowmark.media.stills import codecs
from flowmark.media.stills.exif import (
    BYTE,
    LAYOUT_TAGS,
    LONG,
    RATIONAL,
    RESOLUTION_UNIT,
    SHORT,
    UNDEFINED,
    X_RESOLUTION,
    Y_RESOLUTION,
    Tag,
    Tags,
)
from flowmark.media.stills.picture_file import (
    CREDENTIALS,
    EXIF,
    ICC,
    IPTC,
    OTHER_PICTURES,
    PALETTE,
    XMP,
    FilePart,
    Frame,
    PictureFile,
)

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_XMP_TAG, _ICC_TAG = 700, 34675
_CARRIED = {_XMP_TAG: XMP, _ICC_TAG: ICC, 33723: IPTC, 34377: IPTC}
_LEFT_OUT = {330: OTHER_PICTURES, 37724: "Photoshop's layers, which are unmarked", 52545: CREDENTIALS}


class Tiff(PictureFile):
    kind, signature, suffixes = "TIFF", rb"II[*+]\0|MM\0[*+]", (".tif", ".tiff")
    most_bits = 16

    @cached_property
    def frame_count(self) -> int:
        return sum(1 for _ in self._pages())

    def _pages(self) -> Iterator["ImageFile"]:
        image = codecs.open_image(self)
        for page in count():
            try:
                image.seek(page)
            except EOFError:
                return
            except (TypeError, KeyError) as error:
                raise ValueError(f"page {page + 1} has no valid description") from error
            self.check_size(*image.size)
            yield image

    def frames(self) -> Iterator[Frame]:
        from PIL.ExifTags import Base

        for page, image in enumerate(self._pages()):
            tags = dict(image.getexif())
            bits = int(np.max(tags.get(Base.BitsPerSample, 1)))
            if bits > 8 and image.mode == "CMYK":
                raise InputError(f"{self.source.name} is 16-bit CMYK; CMYK is supported at 8 bits")
            frame = codecs.pillow_frame(self, image)
            if bits > 8 and frame.layout.bits > 8:
                frame.picture.frame = planes.from_interleaved(frame.samples() << 16 - bits)
            elif bits > 8 and page == 0 and not frame.picture.damaged:
                frame = self._deep(frame, Base.TileWidth in tags, tags.get(Base.ExtraSamples) in (1, (1,)))
            yield frame

    def _deep(self, shallow: Frame, tiled: bool, premultiplied: bool) -> Frame:
        """The first page with the low bytes of its colour, which Pillow cuts off.

        FFmpeg leaves tiles black and OpenCV jumbles planes, both without an error, so the high bytes are checked.
        """
        if tiled:
            samples = cv2.imdecode(np.frombuffer(self.read(), np.uint8), cv2.IMREAD_UNCHANGED)
            samples = (
                np.zeros((1, 1, 3), np.uint16) if samples is None else samples[..., [2, 1, 0, 3][: samples.shape[2]]]
            )
        else:
            samples = planes.interleaved(codecs.decoded(codecs.decoder("tiff"), self.read()))
        frame = Frame(replace(shallow.picture, frame=planes.from_interleaved(samples)))
        if premultiplied:
            frame = Frame(frame.picture, alpha=samples[..., -1] / np.float32(65535), premultiplied=True)
            frame.picture.frame = planes.from_interleaved(samples[..., :-1])
        expected, found = shallow.samples(), frame.samples() >> 8
        seen = expected[::4, ::4, -1:] / 255 if shallow.has_alpha else 1
        if found.shape != expected.shape or np.mean(cv2.absdiff(expected, found.astype(np.uint8))[::4, ::4] * seen) > 2:
            raise InputError(
                f"{self.source.name} has 16-bit samples in a layout that is not supported; save it in strips"
            )
        return frame

    def _parts(self) -> Iterator[FilePart]:
        from PIL.ExifTags import Base

        tags = Tags.read(self.file)
        yield from (FilePart(name, tags.value(tag)) for tag, name in (_CARRIED | _LEFT_OUT).items() if tag in tags.main)
        if Base.ColorMap in tags.main or tags.integer(Base.BitsPerSample) <= 1:
            yield FilePart(PALETTE)
        if tags.integer(Base.SamplesPerPixel) > len(codecs.open_image(self).getbands()):
            yield FilePart("extra channels, such as spot colours and saved selections")
        described = tags.without(LAYOUT_TAGS.union(_CARRIED, _LEFT_OUT))
        if described.main:
            yield FilePart(EXIF, described.to_bytes())
        yield from (FilePart(f"TIFF tag {number}") for _, number, tag in described.leaves() if not tag.movable)

    @classmethod
    def write(cls, output: BinaryIO, original: PictureFile, frames: Iterator[Frame], *, lossless: bool) -> None:
        """One deflated strip after the tags. Pillow's writer has no 16-bit colour, and changes the types of tags."""
        from PIL.ExifTags import Base

        frame = next(frames)
        samples, tags = frame.samples(), _carried(original, frame.picture)
        height, width, channels = samples.shape
        differences = np.diff(samples, axis=1, prepend=np.zeros_like(samples[:, :1]))
        strip = zlib.compress(differences.astype(samples.dtype.newbyteorder(tags.order)).tobytes())
        tags.put(Base.ImageWidth, LONG, width)
        tags.put(Base.ImageLength, LONG, height)
        tags.put(Base.BitsPerSample, SHORT, *[samples.itemsize * 8] * channels)
        tags.put(Base.Compression, SHORT, 8)
        tags.put(Base.PhotometricInterpretation, SHORT, 5 if frame.inks is not None else 2 if channels > 2 else 1)
        tags.put(Base.SamplesPerPixel, SHORT, channels)
        tags.put(Base.RowsPerStrip, LONG, height)
        tags.put(Base.StripByteCounts, LONG, len(strip))
        tags.put(Base.Predictor, SHORT, 2)
        if frame.has_alpha:
            tags.put(Base.ExtraSamples, SHORT, 2)
        tags.put(Base.StripOffsets, LONG, 0)
        tags.put(Base.StripOffsets, LONG, len(tags.to_bytes()))
        output.writelines([tags.to_bytes(), strip])


class Bmp(PictureFile):
    kind, signature = "BMP", rb"BM....\0\0\0\0"

    def frames(self) -> Iterator[Frame]:
        yield codecs.pillow_frame(self, codecs.open_image(self))

    def _parts(self) -> Iterator[FilePart]:
        if codecs.open_image(self).mode in ("1", "P"):
            yield FilePart(PALETTE)
        if int.from_bytes(self.read(14, 4), "little") == 124 and self.read(70, 4) == b"DEBM":  # A version 5 header.
            start, length = struct.unpack("<II", self.read(126, 8))
            yield FilePart(ICC, self.read(14 + start, length))

    @property
    def dpi(self) -> tuple[float, float] | None:
        dpi = codecs.open_image(self).info.get("dpi")
        return dpi if dpi and min(dpi) > 0 else None


def _carried(original: PictureFile, picture: Picture) -> Tags:
    if isinstance(original, Tiff):
        return Tags.read(original.file).without(LAYOUT_TAGS.union(_LEFT_OUT))
    parts = original.portable(picture)
    tags = Tags.of(parts.get(EXIF, b"")).without(LAYOUT_TAGS.union(_LEFT_OUT))
    for number, kind in ((_XMP_TAG, BYTE), (_ICC_TAG, UNDEFINED)):
        if _CARRIED[number] in parts:
            tags.main[number] = Tag(kind, parts[_CARRIED[number]])
    if original.dpi and X_RESOLUTION not in tags.main:
        for number, dpi in zip((X_RESOLUTION, Y_RESOLUTION), original.dpi, strict=True):
            tags.put(number, RATIONAL, min(round(dpi * 100), 2**32 - 1), 100)
        tags.put(RESOLUTION_UNIT, SHORT, 2)
    return tags
