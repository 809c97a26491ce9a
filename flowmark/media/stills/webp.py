"""WebP, still and animated."""

import errno
import io
import struct
from collections.abc import Iterator
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import BinaryIO

from flowmark.media.reading.source import Source
from flowmark.media.stills import codecs
from flowmark.media.stills.picture_file import (
    CREDENTIALS,
    EXIF,
    ICC,
    XMP,
    FilePart,
    Frame,
    PictureFile,
    quoted,
    trailing_data,
)

MOST_PIXELS_A_SIDE = 16383
_SAMPLES = (b"ALPH", b"VP8 ", b"VP8L")
_OF_THE_ENCODING = (*_SAMPLES, b"VP8X", b"ANIM", b"ANMF")
_NAMES = {b"ICCP": ICC, b"EXIF": EXIF, b"XMP ": XMP, b"C2PA": CREDENTIALS}
_FLAGS = {b"ICCP": 0x20, b"EXIF": 0x08, b"XMP ": 0x04, b"ANIM": 0x02}
_ALPHA_FLAG, _NO_BLENDING = 0x10, b"\2"
_HEADER_BYTES, _FRAME_HEADER_BYTES = 12, 16
_QUALITY, _LOSSLESS_EFFORT = 100, 50


class WebP(PictureFile):
    kind, signature, suffixes = "WEBP", rb"RIFF....WEBP", (".webp",)
    animates = True

    def __init__(self, source: Source, file: BinaryIO) -> None:
        super().__init__(source, file)
        self._end = int.from_bytes(self.read(4, 4), "little") + 8
        self._background = bytes(4)
        self._chunks = list(self._walk(_HEADER_BYTES, self._end))
        for name, start, length in self._chunks:
            if name == b"ANIM":
                self._background, self.plays = self.read(start, 4), int.from_bytes(self.read(start + 4, 2), "little")
            elif name == b"ANMF" and start + length <= self.size:
                self.delays.append(Fraction(int.from_bytes(self.read(start + 12, 3), "little"), 1000))
            inner = self._walk(start + _FRAME_HEADER_BYTES, start + length) if name == b"ANMF" else ()
            self.lossy |= b"VP8 " in (name, *(each[0] for each in inner))

    def _walk(self, position: int, end: int) -> Iterator[tuple[bytes, int, int]]:
        """Each chunk's type, and the start and length of its content."""
        while position + 8 <= min(end, self.size):
            name, length = struct.unpack("<4sI", self.read(position, 8))
            yield name, position + 8, length
            position += 8 + length + length % 2

    def frames(self) -> Iterator[Frame]:
        truncated = self._end > self.size
        if truncated and not self.delays:
            self.source.report_damage("it ends before its picture does")
        image = codecs.open_image(self, io.BytesIO(self._mended()) if truncated else None)
        for number in range(self.frame_count):
            image.seek(number)
            frame = codecs.pillow_frame(self, image)
            frame.picture.damaged |= truncated and not self.delays
            yield frame
        if truncated and self.delays:
            self.source.report_damage(f"it ends early, after {self.frame_count} frames")

    def _mended(self) -> bytes:
        """The library reads only whole files: an animation's last whole frame ends it, and a still is padded."""
        chunks = [(name, self.read(start, length), length) for name, start, length in self._chunks]
        body = b"WEBP" + b"".join(
            _stored(name, codecs.padded(content, length - len(content)))
            for name, content, length in chunks
            if len(content) == length or name in _SAMPLES
        )
        return _stored(b"RIFF", body)

    def _metadata(self) -> Iterator[tuple[bytes, bytes]]:
        return ((name, self.read(start, size)) for name, start, size in self._chunks if name not in _OF_THE_ENCODING)

    def _parts(self) -> Iterator[FilePart]:
        for name, content in self._metadata():
            yield FilePart(_NAMES.get(name, f"WebP chunk {quoted(name)}"), content.removeprefix(b"Exif\0\0"))
        yield from trailing_data(self.read(self._end))

    @classmethod
    def write(cls, output: BinaryIO, original: PictureFile, frames: Iterator[Frame], *, lossless: bool) -> None:
        """Frames are encoded one by one. The library's animation encoder would hold them all, and merge equal ones."""
        lossless = lossless or not original.lossy
        ends = [round(1000 * end) for end in accumulate(original.delays, initial=Fraction(0))]
        milliseconds = [min(end - start, 2**24 - 1) for start, end in pairwise(ends)]
        for number, frame in enumerate(frames):
            size = b"".join(
                (n - 1).to_bytes(3, "little") for n in (frame.picture.frame.width, frame.picture.frame.height)
            )
            if number == 0:
                chunks = _carried(original, frame)
                flags = sum(_FLAGS.get(name, 0) for name in dict(chunks)) + _ALPHA_FLAG * frame.has_alpha
                output.write(b"RIFF\0\0\0\0WEBP" + _stored(b"VP8X", flags.to_bytes(4, "little") + size))
                output.writelines(_stored(*chunk) for chunk in chunks if chunk[0] in (b"ICCP", b"ANIM"))
            data = _encoded(frame, lossless)
            if original.animated:
                data = _stored(
                    b"ANMF", bytes(6) + size + milliseconds[number].to_bytes(3, "little") + _NO_BLENDING + data
                )
            output.write(data)
        output.writelines(_stored(*chunk) for chunk in chunks if chunk[0] not in (b"ICCP", b"ANIM"))
        if (length := output.tell() - 8) >= 2**32:
            raise OSError(errno.EFBIG, "a WebP file holds 4 GB at most")
        output.seek(4)
        output.write(length.to_bytes(4, "little"))


def _carried(original: PictureFile, first: Frame) -> list[tuple[bytes, bytes]]:
    if isinstance(original, WebP):
        chunks = [chunk for chunk in original._metadata() if _NAMES.get(chunk[0]) != CREDENTIALS]
    else:
        parts = original.portable(first.picture)
        chunks = [(chunk, parts[name]) for chunk, name in _NAMES.items() if name in parts]
    if original.animated:
        background = original._background if isinstance(original, WebP) else bytes(4)
        chunks.append((b"ANIM", background + min(original.plays, 0xFFFF).to_bytes(2, "little")))
    return chunks


def _encoded(frame: Frame, lossless: bool) -> bytes:
    quality = _LOSSLESS_EFFORT if lossless else _QUALITY
    file = io.BytesIO(codecs.pillow_encoded(frame.samples(), "WEBP", lossless=lossless, quality=quality, exact=True))
    webp = WebP(Source.of(file), file)
    return b"".join(_stored(name, webp.read(start, length)) for name, start, length in webp._chunks if name in _SAMPLES)


def _stored(name: bytes, content: bytes) -> bytes:
    return name + len(content).to_bytes(4, "little") + content + bytes(len(content) % 2)
