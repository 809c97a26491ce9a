"""GIF, still and animated."""

import struct
from collections.abc import Iterator
from fractions import Fraction
from typing import BinaryIO

import av
import numpy as np

from flowmark.media import planes
from flowmark.media.picture import Picture
from flowmark.media.reading.source import Source
from flowmark.media.stills import codecs
from flowmark.media.stills.picture_file import (
    COMMENT,
    CREDENTIALS,
    ICC,
    PIXEL_ASPECT,
    XMP,
    FilePart,
    Frame,
    PictureFile,
    quoted,
    trailing_data,
)

_IMAGE, _EXTENSION, _TRAILER = b",", b"!", b";"
_CONTROL, _COMMENT, _APPLICATION = b"!\xf9", b"!\xfe", b"!\xff"
_LOOP_APPLICATIONS = (b"NETSCAPE2.0", b"ANIMEXTS1.0")
_XMP_APPLICATION, _XMP_TRAILER_BYTES = b"XMP DataXMP", 258
_SQUARE_PIXELS = (b"\0", b"\x31")
_KEEP, _CLEAR = 1, 2
_TRANSPARENT_INDEX = 255  # Where FFmpeg's palettes have it.


class Gif(PictureFile):
    kind, signature, suffixes = "GIF", rb"GIF8[79]a", (".gif",)
    animates = True

    def __init__(self, source: Source, file: BinaryIO) -> None:
        super().__init__(source, file)
        self._header = self.read(0, 13 + _palette_bytes(self.read(10, 1)))
        self._frame_ends: list[int] = []
        self._extensions: list[bytes] = []
        position, delay = len(self._header), 0
        while (head := self.read(position, 10))[:1] in (_IMAGE, _EXTENSION):
            is_image = head[:1] == _IMAGE
            end = self._end_of_blocks(position + (11 + _palette_bytes(head[9:]) if is_image else 2))
            if is_image:
                self._frame_ends.append(end)
                self.delays.append(Fraction(delay, 100))
                delay = 0
            elif head[:2] == _CONTROL:
                delay = int.from_bytes(head[4:6], "little")
            else:
                self._extensions.append(extension := self.read(position, end - position))
                if extension[3:14] in _LOOP_APPLICATIONS and extension[15:16] == b"\1":
                    repeats = int.from_bytes(extension[16:18], "little")
                    self.plays = repeats and repeats + 1
            position = end
        self._end = position

    def _end_of_blocks(self, position: int) -> int:
        """Beyond the end of the file, if that comes first."""
        self.file.seek(position)
        while (length := self.file.read(1)) not in (b"", b"\0"):
            position = self.file.seek(length[0], 1)
        return position + 1

    def frames(self) -> Iterator[Frame]:
        """FFmpeg composes them as browsers do. Pillow loses transparency that begins after the first frame."""
        self.check_size(*struct.unpack("<HH", self._header[6:10]))
        decoder, start = codecs.decoder("gif"), 0
        for number, end in enumerate(self._frame_ends):
            if end > self.size:
                self.source.report_damage(f"it ends within frame {number + 1}")
            yield Frame(Picture(codecs.decoded(decoder, self.read(start, end - start)), damaged=end > self.size))
            start = end
        # Many sound files lack the trailer, but they end with a frame.
        if not start or (start < self.size and self.read(self._end, 1) != _TRAILER):
            raise ValueError(f"it breaks off after {len(self._frame_ends)} frames")

    def _parts(self) -> Iterator[FilePart]:
        yield from (part for extension in self._extensions if (part := _named(extension)))
        if self._header[12:13] not in _SQUARE_PIXELS:
            yield FilePart(PIXEL_ASPECT, self._header[12:13])
        yield from trailing_data(self.read(self._end + 1))

    @classmethod
    def write(cls, output: BinaryIO, original: PictureFile, frames: Iterator[Frame], *, lossless: bool) -> None:
        """Each frame is whole and has a palette of its own, since the mark changes all of it."""
        from PIL import GifImagePlugin, Image

        assert isinstance(original, Gif)
        output.write(b"GIF89a" + original._header[6:])
        for extension in original._extensions:
            if extension[:2] in (_COMMENT, _APPLICATION) and not extension.startswith(b"C2PA_GIF", 3):
                output.write(extension)
        for frame, delay in zip(frames, original.delays, strict=True):
            indices, palette = _dithered(frame.samples())
            image = Image.fromarray(indices)
            image.putpalette(palette[:, 1:].tobytes())
            flags = (_CLEAR if frame.has_alpha else _KEEP) << 2 | frame.has_alpha
            output.write(_CONTROL + struct.pack("<BBHBx", 4, flags, int(delay * 100), _TRANSPARENT_INDEX))
            output.writelines(GifImagePlugin.getdata(image, include_color_table=True))
        output.write(_TRAILER)


def _palette_bytes(flags: bytes) -> int:
    return 6 << (flags[0] & 7) if flags and flags[0] & 0x80 else 0


def _named(extension: bytes) -> FilePart | None:
    application = extension[3:14] if extension[:2] == _APPLICATION else b""
    if application in _LOOP_APPLICATIONS:
        return None
    if application == _XMP_APPLICATION:
        return FilePart(XMP, extension[14:-_XMP_TRAILER_BYTES])
    if application == b"ICCRGBG1012":
        position, blocks = 14, []
        while position < len(extension):
            blocks.append(extension[position + 1 : position + 1 + extension[position]])
            position += 1 + extension[position]
        return FilePart(ICC, b"".join(blocks))
    if application.startswith(b"C2PA_GIF"):
        return FilePart(CREDENTIALS, extension)
    return FilePart(
        COMMENT if extension[:2] == _COMMENT else f"GIF extension {quoted(application or extension[1:2])}", extension
    )


def _dithered(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Indices and an ARGB palette. The mark is finer than a palette's steps, and lives on in the diffused error.

    Pillow's dithering looks colours up at 6 bits, which is too coarse for that.
    """
    has_alpha = samples.shape[2] == 4
    if has_alpha:
        samples = samples * (samples[..., 3:] > 0)  # So that no entry is spent on colours that are not seen.
    frame = planes.from_interleaved(samples).reformat(format="bgra", threads=1)
    frame.pts, frame.time_base = 0, Fraction(1)
    graph = av.filter.Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=frame.time_base)
    split, mapper = graph.add("split"), graph.add("paletteuse", dither="floyd_steinberg")
    chooser = graph.add("palettegen", reserve_transparent=str(int(has_alpha)))
    source.link_to(split)
    split.link_to(mapper, 0, 0)
    split.link_to(chooser, 1, 0)
    chooser.link_to(mapper, 0, 1)
    mapper.link_to(graph.add("buffersink"))
    graph.configure()
    graph.vpush(frame)
    graph.vpush(None)
    indices, palette = graph.vpull().to_ndarray()
    return indices, palette
