"""Checking and naming the elements of a Matroska file, and stating a display shape, which PyAV cannot ask for.

For that the muxer is given a padded track name, and the track is then replaced in place, so that no offset moves.
"""

import io
import zlib
from collections.abc import Iterator
from fractions import Fraction
from typing import BinaryIO

from flowmark.media.openable import Openable

SIGNATURE = b"\x1a\x45\xdf\xa3"
NAME_PADDING = " " * 128

_SEGMENT, _CLUSTER, _CHAPTER = 0x18538067, 0x1F43B675, 0xB6
_TRACKS, _TRACK, _NAME, _VIDEO, _VOID, _CRC = 0x1654AE6B, 0xAE, 0x536E, 0xE0, 0xEC, 0xBF
_WIDTH, _HEIGHT, _DISPLAY_WIDTH, _DISPLAY_HEIGHT, _DISPLAY_UNIT = 0xB0, 0xBA, 0x54B0, 0x54BA, 0x54B2
_CROP_BOTTOM, _CROP_TOP, _CROP_LEFT, _CROP_RIGHT = 0x54AA, 0x54BB, 0x54CC, 0x54DD
_BLOCK_GROUP, _BLOCKS = 0xA0, (0xA1, 0xA3)
_LONGEST_HEADER, _DEEPEST = 12, 16

# Segment information, tracks, chapters with their editions, and tags.
_PARENTS = (0x1549A966, _TRACKS, _TRACK, _VIDEO, 0x1043A770, 0x45B9, _CHAPTER, 0x1254C367, 0x7373, 0x67C8)
_INDEXES_AND_SETTINGS = (
    "114D9B74 1C53BB6B 1F43B675 EC BF E7 A7 AB A0 A3 73A4 7384 2AD7B1 4489 4D80 5741 D7 73C5 83 B9 9C 6DE7 6DF8 23E383 "
    "234E7A 23314F 55EE 41E4 AA 6D80 86 63A2 258688 56AA 56BB 2383E3 2EB524 45BC 45DB 73C4 4598 5654 "
)
# FFmpeg turns these into properties of a frame, flags, chapters or tags, which are compared as such.
_TRANSLATED = (
    "1941A469 4461 7BA9 88 55AA 55AB 55AC 55AD 55AE 55AF 536E 22B59C 22B59D E1 9A 9D 53B8 53C0 B0 BA 54B0 54BA 54B2 "
    "54B3 55B0 7670 91 92 80 63C0 45A3 447A 447B 4484 44B4 4487"
)
_UNLISTED = frozenset(int(element, 16) for element in (_INDEXES_AND_SETTINGS + _TRANSLATED).split())
_NAMES = {
    0x3CB923: "the link to the previous file",
    0x3EB923: "the link to the next file",
    0x6E67: "chapters that play from other files",
    0x45DD: "the playing order of chapters",
    0x98: "the hiding of chapters",
    0x4485: "binary tags",
    **dict.fromkeys((_CROP_BOTTOM, _CROP_TOP, _CROP_LEFT, _CROP_RIGHT), "cropping"),
}


def fault(file: BinaryIO) -> str | None:
    """Step over every element down to the blocks: the demuxer would skip to the next cluster at a broken one."""
    position = 0
    end = size = file.seek(0, io.SEEK_END)
    while position < end:
        broken = f"its structure is broken at byte {position:,}"
        if not (header := _header_at(file, position)):
            return broken
        element, header_length, length = header
        position += header_length
        if position + length > size:
            return f"it ends after {size:,} bytes, but describes at least {position + length:,}"
        if position + length > end or (element in _BLOCKS and _read(file, (position, position + 1)) == b"\0"):
            return broken
        if element == _SEGMENT and length:
            end = position + length
        elif element not in (_SEGMENT, _CLUSTER, _BLOCK_GROUP):
            position += length
    return None


def step(header: bytes) -> tuple[int, int] | None:
    """The bytes from an element's start to the next header that matters, and to its end. None if it is no element."""
    if not (found := _header_at(io.BytesIO(header), 0)):
        return None
    element, header_length, length = found
    return header_length + (0 if element in (_SEGMENT, _CLUSTER) else length), header_length + length


def parts(file: BinaryIO) -> list[str]:
    """Names for the elements that hold something of their own."""
    return list(_names(file, _segment(file), _SEGMENT))


def _segment(file: BinaryIO) -> tuple[int, int]:
    """A stream leaves its length open, and a stream's opening ends before it."""
    size = file.seek(0, io.SEEK_END)
    start, end = next(span for element, span in _walk(file, (0, size)) if element == _SEGMENT)
    return start, min(end, size) if end > start else size


def _names(file: BinaryIO, span: tuple[int, int], parent: int, depth: int = 0) -> Iterator[str]:
    for element, (start, end) in _walk(file, span):
        if element == parent == _CHAPTER:
            yield "nested chapters"
        elif element in _PARENTS and depth < _DEEPEST:
            yield from _names(file, (start, end), element, depth + 1)
        elif element not in _UNLISTED and _read(file, (start, min(end, start + 16))).strip(b"\0"):  # Zero is "off".
            yield _NAMES.get(element, f"Matroska element {element:#x}")


def _header_at(file: BinaryIO, position: int) -> tuple[int, int, int] | None:
    """An element's ID, header length and content length (0 if it is left open), or None if it is no element."""
    file.seek(position)
    data = file.read(_LONGEST_HEADER).ljust(_LONGEST_HEADER, b"\xff")
    id_bytes = 9 - data[0].bit_length()
    length_bytes = 9 - data[id_bytes].bit_length()
    if id_bytes > 4 or length_bytes > 8:
        return None
    left_open = (1 << 7 * length_bytes) - 1
    length = int.from_bytes(data[id_bytes : id_bytes + length_bytes]) & left_open
    return int.from_bytes(data[:id_bytes]), id_bytes + length_bytes, 0 if length == left_open else length


def set_pixel_aspects(path: Openable, pixel_aspects: list[Fraction]) -> None:
    """One ratio for each video track. A track whose ratio is not 1 needs a name that ends in NAME_PADDING."""
    ratios = iter(pixel_aspects)
    with path.open("rb+") as file:
        tracks = next(span for element, span in _walk(file, _segment(file)) if element == _TRACKS)
        for element, track in _walk(file, tracks):
            if element == _TRACK and _VIDEO in _children(file, track) and (ratio := next(ratios)) != 1:
                _reshape(file, track, ratio)
        if checksum := _children(file, tracks).get(_CRC):
            covered = _read(file, (checksum[1], tracks[1]))
            file.seek(checksum[0])
            file.write(zlib.crc32(covered).to_bytes(4, "little"))


def _reshape(file: BinaryIO, track: tuple[int, int], ratio: Fraction) -> None:
    entries = [(element, _read(file, span)) for element, span in _walk(file, track) if element not in (_NAME, _VIDEO)]
    spans = _children(file, track)
    if name := _read(file, spans[_NAME])[: -len(NAME_PADDING)]:
        entries.append((_NAME, name))

    video = {element: _read(file, span) for element, span in _walk(file, spans[_VIDEO]) if element != _DISPLAY_UNIT}
    width, left, right, height, top, bottom = (
        int.from_bytes(video.get(element, b""))
        for element in (_WIDTH, _CROP_LEFT, _CROP_RIGHT, _HEIGHT, _CROP_TOP, _CROP_BOTTOM)
    )
    width, height = width - left - right, height - top - bottom
    scale = (width * ratio).denominator
    video[_DISPLAY_WIDTH] = int(width * ratio * scale).to_bytes(8)
    video[_DISPLAY_HEIGHT] = (height * scale).to_bytes(8)
    if scale > 1:
        video[_DISPLAY_UNIT] = b"\3"  # An aspect ratio, since the size is no whole number of pixels.
    entries.append((_VIDEO, b"".join(_element(*each) for each in video.items())))

    content = b"".join(_element(*each) for each in entries)
    file.seek(track[0])
    file.write(content + _element(_VOID, bytes(track[1] - track[0] - len(content) - 4), length_bytes=3))


def _element(element: int, content: bytes, length_bytes: int | None = None) -> bytes:
    length_bytes = length_bytes or ((len(content) + 1).bit_length() + 6) // 7
    length = (1 << 7 * length_bytes | len(content)).to_bytes(length_bytes)
    return element.to_bytes((element.bit_length() + 7) // 8) + length + content


def _walk(file: BinaryIO, span: tuple[int, int]) -> Iterator[tuple[int, tuple[int, int]]]:
    """Each element within `span`, with the start and end of its content."""
    position, end = span
    while position < end and (header := _header_at(file, position)):
        element, header_length, length = header
        start, position = position + header_length, position + header_length + length
        yield element, (start, position)


def _children(file: BinaryIO, span: tuple[int, int]) -> dict[int, tuple[int, int]]:
    return dict(_walk(file, span))


def _read(file: BinaryIO, span: tuple[int, int]) -> bytes:
    file.seek(span[0])
    return file.read(span[1] - span[0])
