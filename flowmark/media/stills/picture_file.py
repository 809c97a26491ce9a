"""What every picture format has in common: frames, and the parts that lie around them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import BinaryIO, ClassVar

import numpy as np

from flowmark.media import planes
from flowmark.media.picture import Picture
from flowmark.media.reading.source import Source
from flowmark.media.stills import exif, xmp

# The parts that several formats have, under the names by which their loss is listed.
EXIF, XMP, ICC = "EXIF", "XMP", "the ICC profile"
COLOUR_TAGS = "the colour space tags"  # Primaries and transfer function by H.273, where they do not say sRGB.
PIXEL_ASPECT = "the pixel aspect ratio"
COMMENT, IPTC = "comments", "IPTC tags and Photoshop resources"
PALETTE = "the palette: the still is now true colour"
GAIN_MAP, MOTION_VIDEO = "the HDR gain map", "the motion photo's video"
OTHER_PICTURES = "further pictures in the file, such as previews and second views"
CREDENTIALS = "content credentials (C2PA), which sign the unmarked bytes"

SRGB = bytes([1, 13])  # As the content of COLOUR_TAGS.
_SRGB_PRIMARIES, _SRGB_TRANSFERS = (1, 2), (1, 2, 6, 13)
_SHORTEST_DELAY, _DEFAULT_DELAY = Fraction(11, 1000), Fraction(1, 10)


@dataclass(frozen=True)
class FilePart:
    """Something in a file besides its picture. A copy has it if it has a part with the same name and content."""

    name: str
    content: bytes = b""


@dataclass
class Frame:
    picture: Picture
    inks: np.ndarray | None = None  # The samples of a CMYK still, whose picture is RGB.
    alpha: np.ndarray | None = None  # Where the file keeps it apart from the picture: [height, width], 0 to 1.
    premultiplied: bool = False

    @property
    def layout(self) -> planes.SampleLayout:
        return planes.layout_of(self.picture.frame.format.name)

    @property
    def has_alpha(self) -> bool:
        return self.layout.alpha or self.alpha is not None

    def samples(self) -> np.ndarray:
        """[height, width, channels] of inks, or of grey or RGB and then any alpha, in 8 or 16 bits."""
        if self.inks is not None:
            return self.inks
        samples = planes.interleaved(self.picture.frame)
        if self.alpha is None:
            return samples
        top = np.iinfo(samples.dtype).max
        colours = samples / np.maximum(self.alpha, 1 / top)[..., None] if self.premultiplied else samples
        return np.dstack([each.round().clip(0, top).astype(samples.dtype) for each in (colours, self.alpha * top)])


class PictureFile(ABC):
    """A still or animation, open for reading. There is a subclass for each format, which also writes it."""

    kind: ClassVar[str]
    signature: ClassVar[bytes]  # A regular expression for the first bytes.
    suffixes: ClassVar[tuple[str, ...]] = ()  # None, if it cannot be written.
    animates: ClassVar[bool] = False
    most_bits: ClassVar[int] = 8

    lossy = False
    plays = 1  # 0 is for ever.

    def __init__(self, source: Source, file: BinaryIO) -> None:
        self.source, self.file = source, file
        self.delays: list[Fraction] = []
        """The seconds that each frame of an animation states."""
        self.pixels = 0
        """Of a frame, once that is known."""

    @abstractmethod
    def frames(self) -> Iterator[Frame]:
        """Each whole frame or page, at its own depth and without a colour conversion."""

    @abstractmethod
    def _parts(self) -> Iterator[FilePart]:
        """Everything in the file but the picture and the description of its encoding, known to us or not."""

    @classmethod
    def write(cls, output: BinaryIO, original: "PictureFile", frames: Iterator[Frame], *, lossless: bool) -> None:
        """Write `frames`, with as many of the parts of `original` as this format can hold."""
        raise NotImplementedError

    @property
    def animated(self) -> bool:
        return len(self.delays) > 1

    @property
    def frame_count(self) -> int:
        return len(self.delays) or 1

    @property
    def durations(self) -> list[Fraction]:
        """How long browsers show each frame: they take a delay of 10 ms or less to mean 100 ms."""
        return [delay if delay >= _SHORTEST_DELAY else _DEFAULT_DELAY for delay in self.delays]

    @property
    def dpi(self) -> tuple[float, float] | None:
        return exif.dpi(self.content(EXIF))

    @cached_property
    def parts(self) -> list[FilePart]:
        return list(self._parts())

    def content(self, name: str) -> bytes:
        return next((part.content for part in self.parts if part.name == name), b"")

    def portable(self, picture: Picture) -> dict[str, bytes]:
        """The EXIF, XMP and ICC profile that a copy in another format should have."""
        contradicted = b"tiff:Orientation" in self.content(XMP)  # Some readers obey that if EXIF is silent.
        parts = {
            EXIF: exif.oriented(self.content(EXIF), picture.orientation, even_upright=contradicted),
            XMP: xmp.without_attachments(self.content(XMP)),
            ICC: self.content(ICC),
        }
        return {name: content for name, content in parts.items() if content}

    def check_size(self, width: int, height: int) -> None:
        self.source.check_size(width, height)
        self.pixels = width * height

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        """No more is allocated than the file has, whatever a damaged length says."""
        left = max(0, self.size - start)
        self.file.seek(min(start, self.size))
        return self.file.read(left if length is None else min(length, left))

    @cached_property
    def size(self) -> int:
        return self.file.seek(0, 2)


def colour_tags(primaries: int, transfer: int) -> Iterator[FilePart]:
    if primaries not in _SRGB_PRIMARIES or transfer not in _SRGB_TRANSFERS:
        yield FilePart(COLOUR_TAGS, bytes([primaries & 255, transfer & 255]))


def trailing_data(data: bytes) -> Iterator[FilePart]:
    if data.strip(b"\0\xff\r\n "):
        yield FilePart(MOTION_VIDEO if b"ftyp" in data else "data after the end of the picture", data)


def quoted(name: bytes) -> str:
    """A name from a file, short and safe to print."""
    return ascii(name[:60].decode("latin-1"))
