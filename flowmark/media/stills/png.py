"""PNG, still and animated."""

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, count
from typing import BinaryIO, cast

import av
import numpy as np

from flowmark.media import planes
from flowmark.media.picture import Picture
from flowmark.media.reading.source import Source
from flowmark.media.stills import codecs, exif
from flowmark.media.stills.picture_file import (
    COLOUR_TAGS,
    CREDENTIALS,
    EXIF,
    ICC,
    PALETTE,
    PIXEL_ASPECT,
    XMP,
    FilePart,
    Frame,
    PictureFile,
    colour_tags,
    quoted,
    trailing_data,
)

Chunk = tuple[bytes, bytes]  # Type and content.

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_OF_THE_ENCODING = b"IHDR IDAT IEND PLTE tRNS sBIT hIST iDOT acTL fcTL fdAT".split()
_CREDENTIALS = b"caBX"
_XMP_KEYWORD, _EXIF_KEYWORD = b"XML:com.adobe.xmp", b"Raw profile type exif"
_SRGB_GAMMA, _SRGB_CHROMATICITIES = (45455,), (31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)
_MOST_INFLATED_BYTES = 64 << 20
_METRES_AN_INCH = 0.0254
_GREY, _INDEXED = 0, 3
_CLEAR, _RESTORE, _OVER = 1, 2, 1  # What follows a frame, and how it is drawn.


class Png(PictureFile):
    kind, signature, suffixes = "PNG", _SIGNATURE, (".png", ".apng")
    animates, most_bits = True, 16

    def __init__(self, source: Source, file: BinaryIO) -> None:
        super().__init__(source, file)
        self._header = self.read(16, 13).ljust(13, b"\0")
        self._depth, self._colour_type = self._header[8:10]
        self._frames_stated = 0
        for name, start, length in self._walk():
            if name == b"acTL" and length == 8 and start + length <= self.size:
                self._frames_stated, self.plays = struct.unpack(">II", self.read(start, length))
            elif name == b"IDAT" and not self._frames_stated:
                break
            elif name == b"fcTL" and self._frames_stated:
                delay = self.read(start + 20, 4)
                self.delays.append(Fraction(int.from_bytes(delay[:2]), int.from_bytes(delay[2:]) or 100))

    def _walk(self) -> Iterator[tuple[bytes, int, int]]:
        """Each chunk's type, and the start and length of its content."""
        position, name = len(_SIGNATURE), b""
        while name != b"IEND" and len(head := self.read(position, 8)) == 8:
            length, name = struct.unpack(">I4s", head)
            yield name, position + 8, length
            position += length + 12

    def frames(self) -> Iterator[Frame]:
        if self.delays:
            yield from self._animation()
            return
        frame = codecs.pillow_frame(self, codecs.open_image(self))
        if self._depth > 8 and not frame.picture.damaged:  # Pillow cuts colour to 8 bits.
            frame.picture.frame = codecs.decoded(codecs.decoder("png"), self.read())
        yield frame

    def _animation(self) -> Iterator[Frame]:
        """Each patch is a PNG of its own. They are composed here, since Pillow and FFmpeg blend only some depths."""
        width, height = struct.unpack(">II", self._header[:8])
        self.check_size(width, height)
        canvas = np.zeros(
            (height, width, 4 if self._colour_type & 2 else 2), np.uint16 if self._depth > 8 else np.uint8
        )
        orientation = exif.orientation(self.content(EXIF))
        for control, patch in self._patches():
            left, top, after, drawn = struct.unpack(">II4xBB", control[12:26])
            region = canvas[top : top + patch.shape[0], left : left + patch.shape[1]]
            before = region.copy() if after == _RESTORE else 0
            region[...] = _over(patch, region) if drawn == _OVER else patch
            yield Frame(Picture(planes.from_interleaved(canvas), orientation=orientation))
            if after in (_CLEAR, _RESTORE):
                region[...] = before
        if len(self.delays) < self._frames_stated:
            self.source.report_damage(f"it ends after {len(self.delays)} of {self._frames_stated} frames")

    def _patches(self) -> Iterator[tuple[bytes, np.ndarray]]:
        palette: list[Chunk] = []
        control, data = b"", []
        for name, start, length in chain(self._walk(), [(b"fcTL", 0, 0)]):
            if name in (b"PLTE", b"tRNS"):
                palette.append((name, self.read(start, length)))
            elif name in (b"IDAT", b"fdAT") and control:
                content = self.read(start, length)
                if _stored(name, content)[-4:] != self.read(start + length, 4):
                    raise ValueError("a frame is incomplete")
                data.append(content[4 if name == b"fdAT" else 0 :])
            elif name == b"fcTL":
                if control:
                    self.source.check_size(*struct.unpack(">II", control[4:12]))
                    header = (b"IHDR", control[4:12] + self._header[8:])
                    chunks = [header, *palette, (b"IDAT", b"".join(data)), (b"IEND", b"")]
                    yield control, self._with_alpha(_SIGNATURE + b"".join(_stored(*chunk) for chunk in chunks))
                control, data = self.read(start, length), []

    def _with_alpha(self, png: bytes) -> np.ndarray:
        frame = Picture.from_frame(codecs.decoded(codecs.decoder("png"), png)).frame
        samples = planes.interleaved(frame)
        if samples.shape[2] % 2:
            samples = np.dstack([samples, np.full_like(samples[..., 0], np.iinfo(samples.dtype).max)])
        return samples if self._colour_type & 2 else samples[..., [0, -1]]

    def _metadata(self) -> Iterator[Chunk]:
        for name, start, length in self._walk():
            if name not in _OF_THE_ENCODING and start + length <= self.size:
                content = self.read(start, length)
                yield name, self._background(content) if name == b"bKGD" else content

    def _background(self, colour: bytes) -> bytes:
        """As a copy must state it, which has no palette and at least 8 bits."""
        if self._colour_type == _INDEXED:
            start = next((start for name, start, _ in self._walk() if name == b"PLTE"), 0)
            return b"".join(level.to_bytes(2) for level in self.read(start + 3 * int.from_bytes(colour[:1]), 3))
        if self._colour_type == _GREY and 0 < self._depth < 8:
            return min(255, int.from_bytes(colour) * 255 // (2**self._depth - 1)).to_bytes(2)
        return colour

    def _parts(self) -> Iterator[FilePart]:
        for name, content in self._metadata():
            yield from _named(name, content)
        if self._colour_type == _INDEXED or self._depth == 1:
            yield FilePart(PALETTE)
        chunks = list(self._walk())
        if self.delays and next(name for name, _, _ in chunks if name in (b"IDAT", b"fcTL")) == b"IDAT":
            yield FilePart("the picture for viewers without animation, which is now the first frame")
        yield from trailing_data(self.read(chunks[-1][1] + chunks[-1][2] + 4))

    @property
    def dpi(self) -> tuple[float, float] | None:
        density = next((content for name, content in self._metadata() if name == b"pHYs"), b"")
        if density[8:] != b"\1":
            return super().dpi
        return int.from_bytes(density[:4]) * _METRES_AN_INCH, int.from_bytes(density[4:8]) * _METRES_AN_INCH

    @classmethod
    def write(cls, output: BinaryIO, original: PictureFile, frames: Iterator[Frame], *, lossless: bool) -> None:
        sequence = count()
        for number, frame in enumerate(frames):
            header, data = _encoded(frame.samples())
            chunks = []
            if number == 0:
                output.write(_SIGNATURE)
                chunks = [(b"IHDR", header), *_carried(original, frame.picture)]
                if original.animated:
                    chunks.append((b"acTL", struct.pack(">II", original.frame_count, original.plays)))
            if original.animated:
                delay = original.delays[number]
                if delay.numerator > 0xFFFF:
                    delay = Fraction(round(delay))
                control = struct.pack(">I8s8xHH2x", next(sequence), header, *delay.as_integer_ratio())
                chunks.append((b"fcTL", control))
            chunks.append((b"fdAT", next(sequence).to_bytes(4) + data) if number else (b"IDAT", data))
            output.writelines(_stored(*chunk) for chunk in chunks)
        output.write(_stored(b"IEND", b""))


def _named(name: bytes, content: bytes) -> Iterator[FilePart]:
    keyword, _, text = content.partition(b"\0")
    if name == b"eXIf":
        yield FilePart(EXIF, content.removeprefix(b"Exif\0\0"))
    elif name == b"iCCP":
        yield FilePart(ICC, _inflated(text[1:]))
    elif name in (b"tEXt", b"zTXt", b"iTXt"):
        yield _text(name, keyword, text)
    elif name == b"cICP":
        yield from colour_tags(*content.ljust(2)[:2])
    elif name in (b"gAMA", b"cHRM"):
        stated = [int.from_bytes(content[at : at + 4]) for at in range(0, len(content), 4)]
        usual = _SRGB_GAMMA if name == b"gAMA" else _SRGB_CHROMATICITIES
        if len(stated) != len(usual) or not np.allclose(stated, usual, atol=10):
            yield FilePart("the gamma and chromaticities", content)
    elif name == b"pHYs":
        if content[8:] != b"\1" and content[:4] != content[4:8]:
            yield FilePart(PIXEL_ASPECT, content)
    elif name != b"sRGB":  # Which is what a picture without tags is taken to be.
        yield FilePart(CREDENTIALS if name == _CREDENTIALS else f"PNG chunk {quoted(name)}", content)


def _text(name: bytes, keyword: bytes, text: bytes) -> FilePart:
    if keyword not in (_XMP_KEYWORD, _EXIF_KEYWORD):
        return FilePart(f"the text {quoted(keyword)}", text)
    if name == b"iTXt":
        compressed, text = text[:1] == b"\1", text[2:].split(b"\0", 2)[-1]
        text = _inflated(text) if compressed else text
    elif name == b"zTXt":
        text = _inflated(text[1:])
    if keyword == _XMP_KEYWORD:
        return FilePart(XMP, text)
    with suppress(ValueError):  # ImageMagick's form: a name, a length, and lines of hexadecimal.
        text = bytes.fromhex(text.split(b"\n", 3)[-1].decode())
    return FilePart(EXIF, text.removeprefix(b"Exif\0\0"))


def _inflated(data: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(data, _MOST_INFLATED_BYTES)
    except zlib.error:
        return data


def _carried(original: PictureFile, picture: Picture) -> Iterator[Chunk]:
    if isinstance(original, Png):
        yield from (chunk for chunk in original._metadata() if chunk[0] != _CREDENTIALS)
        return
    parts = original.portable(picture)
    if tags := original.content(COLOUR_TAGS):
        yield b"cICP", tags + b"\0\1"
    if ICC in parts:
        yield b"iCCP", b"ICC profile\0\0" + zlib.compress(parts[ICC])
    if EXIF in parts:
        yield b"eXIf", parts[EXIF]
    if XMP in parts:
        yield b"iTXt", _XMP_KEYWORD + bytes(5) + parts[XMP]
    if original.dpi:
        yield (
            b"pHYs",
            b"".join(min(round(dpi / _METRES_AN_INCH), 2**31 - 1).to_bytes(4) for dpi in original.dpi) + b"\1",
        )


def _over(patch: np.ndarray, region: np.ndarray) -> np.ndarray:
    top = np.float32(np.iinfo(patch.dtype).max)
    above = patch[..., -1:] / top
    below = region[..., -1:] / top * (1 - above)
    colours = (patch[..., :-1] * above + region[..., :-1] * below) / np.maximum(above + below, 1e-9)
    return np.dstack([colours, (above + below) * top]).round()


def _encoded(samples: np.ndarray) -> tuple[bytes, bytes]:
    """The header and the compressed samples. FFmpeg makes them, since Pillow has no 16-bit colour."""
    frame = planes.from_interleaved(samples)
    encoder = cast(av.VideoCodecContext, av.CodecContext.create("png", "w"))
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, frame.format.name
    encoder.thread_count, encoder.options = 1, {"pred": "paeth"}
    file = io.BytesIO(b"".join(bytes(packet) for packet in encoder.encode(frame) + encoder.encode(None)))
    png = Png(Source.of(file), file)
    return png._header, b"".join(png.read(start, length) for name, start, length in png._walk() if name == b"IDAT")


def _stored(name: bytes, content: bytes) -> bytes:
    return len(content).to_bytes(4) + name + content + zlib.crc32(content, zlib.crc32(name)).to_bytes(4)
