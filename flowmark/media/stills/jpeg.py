"""JPEG, with the gain maps and other pictures that may follow the first."""

import re
import struct
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO

import av
import numpy as np

from flowmark.media import planes
from flowmark.media.errors import check_memory
from flowmark.media.picture import Picture
from flowmark.media.stills import codecs, xmp
from flowmark.media.stills.exif import LONG, UNDEFINED, Tag, Tags
from flowmark.media.stills.picture_file import (
    COMMENT,
    CREDENTIALS,
    EXIF,
    GAIN_MAP,
    ICC,
    IPTC,
    OTHER_PICTURES,
    PIXEL_ASPECT,
    XMP,
    FilePart,
    Frame,
    PictureFile,
    quoted,
    trailing_data,
)

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

JpegSegment = tuple[int, bytes]  # Marker and content.

MOST_METADATA_BYTES = 65533 - 32
# The coarsest step is then 5 and most are 1 or 2, which a pattern of half a level survives in luma and chroma.
_QUALITY = 98
_SUBSAMPLING = {(2, 2): "4:2:0", (2, 1): "4:2:2"}
_JFIF_MATRICES = (2, 5, 6)  # BT.601, or unstated.
_APP0, _APP1, _APP2, _APP11, _APP14, _APP15, _COMMENT = 0xE0, 0xE1, 0xE2, 0xEB, 0xEE, 0xEF, 0xFE
_PROGRESSIVE, _START, _END = 0xC2, 0xD8, 0xD9
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
_EXIF, _XMP, _ICC = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0", b"ICC_PROFILE\0"
_JFIF, _INDEX, _ISO_GAIN_MAP = b"JFIF\0", b"MPF\0", b"urn:iso:std:iso:ts:21496:-1"
_OF_THE_ENCODING = {_APP0: _JFIF, _APP2: _INDEX, _APP14: b"Adobe"}
_NAMES = {b"Photoshop 3.0\0": IPTC, b"http://ns.adobe.com/xmp/extension/": "extended XMP", _ISO_GAIN_MAP: GAIN_MAP}
_GAIN_MAP_SIGNS = re.compile(rb"ns\.adobe\.com/hdr-gain-map|ns\.apple\.com/HDRGainMap|" + _ISO_GAIN_MAP)
_DEPTH_SIGNS, _DEPTH_MAPS = b"ns.apple.com/pixeldatainfo", "depth maps and mattes"
_PRIMARY_PICTURE = 0x030000


class Jpeg(PictureFile):
    kind, signature, suffixes = "JPEG", rb"\xff\xd8\xff", (".jpg", ".jpeg")
    lossy = True

    def frames(self) -> Iterator[Frame]:
        image = codecs.open_image(self)
        if image.mode != "CMYK" and (native := self._native(image)):
            yield Frame(Picture.from_frame(native, orientation=codecs.orientation_of(image)))
            return
        frame = codecs.pillow_frame(self, codecs.open_image(self))
        frame.picture.damaged |= image.mode != "CMYK"
        yield frame

    def _native(self, image: "ImageFile") -> av.VideoFrame | None:
        """The stored samples, which Pillow does not give. None if they are damaged: Pillow then saves more of them."""
        image.draft(None, (1, 1))
        if not codecs.load(self, image):  # At an eighth of the size, only to find truncation, which FFmpeg paints over.
            return None
        try:
            return codecs.decoded(codecs.decoder("mjpeg", err_detect="explode"), self.read())
        except av.FFmpegError:
            check_memory(f"read {self.source.name}", self.pixels)
            self.source.report_damage("its picture cannot be decoded in full")
            return None

    @cached_property
    def _structure(self) -> tuple[list[JpegSegment], list[FilePart]]:
        """The first picture's segments, and what follows that picture.

        Further pictures are found by walking, since editors often leave the offsets in their index stale.
        """
        data = self.read()
        segments, position = _walk(data, 0)
        following, other = [], b""
        while (start := data.find(b"\xff\xd8\xff", position)) >= 0 and b"ftyp" not in data[position:start]:
            own, end = _walk(data, start)
            described = b"".join(content for marker, content in own if marker in (_APP1, _APP2))
            name = GAIN_MAP if _GAIN_MAP_SIGNS.search(described) else _DEPTH_MAPS if _DEPTH_SIGNS in described else None
            following.append(FilePart(name or OTHER_PICTURES, data[start:end]))
            other, position = other + data[position:start], end
        return segments, [*following, *trailing_data(other + data[position:])]

    def _metadata(self) -> Iterator[tuple[int, bytes, bool]]:
        """Each segment that is not about the encoding, and whether it belongs to content credentials."""
        segments = self._structure[0]
        signed = {content[:4] for marker, content in segments if marker == _APP11 and b"jumdc2pa" in content[:64]}
        for marker, content in segments:
            of_the_encoding = content.startswith(_OF_THE_ENCODING.get(marker, ()))
            if marker == _COMMENT or (_APP0 <= marker <= _APP15 and not of_the_encoding):
                yield marker, content, marker == _APP11 and content[:4] in signed

    def _parts(self) -> Iterator[FilePart]:
        profile = []
        for marker, content, is_credentials in self._metadata():
            if marker == _COMMENT or is_credentials:
                yield FilePart(CREDENTIALS if is_credentials else COMMENT, content)
            elif content.startswith(_ICC):
                profile.append(content.removeprefix(_ICC))
            elif content.startswith(_EXIF):
                yield FilePart(EXIF, content.removeprefix(_EXIF))
            elif content.startswith(_XMP):
                yield FilePart(XMP, content.removeprefix(_XMP))
            else:
                owner = re.split(rb"[^ -~]", content, maxsplit=1)[0]
                unknown = f"JPEG segment APP{marker - _APP0} {quoted(owner)}"
                yield FilePart(
                    next((name for start, name in _NAMES.items() if content.startswith(start)), unknown), content
                )
        if profile:
            yield FilePart(ICC, b"".join(piece[2:] for piece in sorted(profile)))
        if self._jfif[7:8] == b"\0" and self._jfif[8:10] != self._jfif[10:12]:
            yield FilePart(PIXEL_ASPECT, self._jfif[8:12])
        if self._jfif[14:]:
            yield FilePart("the JFIF thumbnail", self._jfif[12:])
        yield from self._structure[1]

    @property
    def _jfif(self) -> bytes:
        return next((content for _, content in self._structure[0] if content.startswith(_JFIF)), b"")

    @property
    def dpi(self) -> tuple[float, float] | None:
        scale = {b"\1": 1, b"\2": 2.54}.get(self._jfif[7:8], 0)
        across, down = int.from_bytes(self._jfif[8:10]) * scale, int.from_bytes(self._jfif[10:12]) * scale
        return (across, down) if across and down else super().dpi

    @classmethod
    def write(cls, output: BinaryIO, original: PictureFile, frames: Iterator[Frame], *, lossless: bool) -> None:
        frame = next(frames)
        samples, mode = _samples(frame)
        options: dict[str, Any] = {
            "quality": _QUALITY,
            "subsampling": _SUBSAMPLING.get(frame.layout.chroma_step, "4:4:4"),
        }
        if original.dpi:
            options["dpi"] = original.dpi
        if isinstance(original, Jpeg):
            output.write(original._copy(samples, mode, options))
        else:
            parts = original.portable(frame.picture)
            starts = {EXIF: _EXIF, XMP: _XMP}
            extra = b"".join(_stored(_APP1, start + parts[name]) for name, start in starts.items() if name in parts)
            output.write(
                codecs.pillow_encoded(samples, "JPEG", mode, extra=extra, icc_profile=parts.get(ICC), **options)
            )

    def _copy(self, samples: np.ndarray, mode: str | None, options: dict[str, Any]) -> bytes:
        """Gain maps and depth maps stay. Previews, second views and video would be unmarked copies of the picture."""
        segments, following = self._structure
        gain_maps, depth_maps = ([p.content for p in following if p.name == name] for name in (GAIN_MAP, _DEPTH_MAPS))
        attached = gain_maps + depth_maps
        corrected = xmp.with_gain_map_alone if gain_maps else xmp.without_attachments
        extra = b"".join(
            _stored(marker, corrected(content) if content.startswith(_XMP) else content)
            for marker, content, is_credentials in self._metadata()
            if not is_credentials
        )
        index = _index([0] * (1 + len(attached)), 0) if attached else b""
        progressive = _PROGRESSIVE in dict(segments)
        data = codecs.pillow_encoded(samples, "JPEG", mode, extra=extra + index, progressive=progressive, **options)
        if self._jfif and data[6:11] == _JFIF:  # Its density may be a pixel aspect ratio, which Pillow cannot write.
            data = data[:2] + _stored(_APP0, self._jfif) + data[20:]
        if not attached:
            return data
        start = data.index(extra + index) + len(extra)
        index = _index([len(data), *map(len, attached)], start)
        return b"".join([data[:start], index, data[start + len(index) :], *attached])


def _walk(data: bytes, start: int) -> tuple[list[JpegSegment], int]:
    """The segments of the picture that begins at `start`, and where it ends."""
    segments: list[JpegSegment] = []
    position = start + 2
    while found := _MARKER.search(data, position):
        marker, position = found[0][1], found.end()
        if marker == _END:
            return segments, position
        if marker != _START:
            end = position + max(2, int.from_bytes(data[position : position + 2]))
            segments.append((marker, data[position + 2 : end]))
            position = end
    return segments, len(data)


def _stored(marker: int, content: bytes) -> bytes:
    return bytes([0xFF, marker]) + (len(content) + 2).to_bytes(2) + content


def _index(lengths: list[int], position: int) -> bytes:
    """The multi-picture segment (CIPA DC-007) that stands at `position` in a file of pictures of these lengths."""
    origin = position + 4 + len(_INDEX)
    entries = struct.pack(">III4x", _PRIMARY_PICTURE, lengths[0], 0)
    for number in range(1, len(lengths)):
        entries += struct.pack(">III4x", 0, lengths[number], max(0, sum(lengths[:number]) - origin))
    tags = Tags("big", {0xB000: Tag(UNDEFINED, b"0100"), 0xB002: Tag(UNDEFINED, entries)})
    tags.put(0xB001, LONG, len(lengths))
    return _stored(_APP2, _INDEX + tags.to_bytes())


def _samples(frame: Frame) -> tuple[np.ndarray, str | None]:
    """With Pillow's name for them. Samples that are JPEG's own YCbCr do not pass through RGB."""
    native = frame.picture.frame
    if frame.layout.family != "yuv" or native.colorspace not in _JFIF_MATRICES or not planes.is_full_range(native):
        return frame.samples(), None if frame.inks is None else "CMYK"
    # The encoder averages each block of repeated chroma back to the very sample that we have.
    luma, *chroma = planes.components(native)
    across, down = frame.layout.chroma_step
    chroma = [each.repeat(down, 0).repeat(across, 1)[: native.height, : native.width] for each in chroma]
    return np.dstack([luma, *chroma]), "YCbCr"
