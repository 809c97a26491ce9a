"""Stating a track's display shape in a finished Matroska file, which PyAV cannot ask the muxer to do.

The muxer is given a padded track name, and the track is then replaced in place, so that no offset moves.
"""

import zlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

NAME_PADDING = " " * 128
SEGMENT, CLUSTER = 0x18538067, 0x1F43B675

_TRACKS, _TRACK, _NAME, _VIDEO, _VOID, _CRC = 0x1654AE6B, 0xAE, 0x536E, 0xE0, 0xEC, 0xBF
_WIDTH, _HEIGHT, _DISPLAY_WIDTH, _DISPLAY_HEIGHT, _DISPLAY_UNIT = 0xB0, 0xBA, 0x54B0, 0x54BA, 0x54B2
_CROP_BOTTOM, _CROP_TOP, _CROP_LEFT, _CROP_RIGHT = 0x54AA, 0x54BB, 0x54CC, 0x54DD
_LONGEST_HEADER = 12


def header_at(file: BinaryIO, position: int) -> tuple[int, int, int] | None:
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


def set_pixel_aspects(path: Path, pixel_aspects: list[Fraction]) -> None:
    """One ratio for each video track. A track whose ratio is not 1 needs a name that ends in NAME_PADDING."""
    ratios = iter(pixel_aspects)
    with path.open("rb+") as file:
        segment = _children(file, (0, path.stat().st_size))[SEGMENT]
        tracks = next(span for element, span in _walk(file, segment) if element == _TRACKS)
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
    while position < end and (header := header_at(file, position)):
        element, header_length, length = header
        start, position = position + header_length, position + header_length + length
        yield element, (start, position)


def _children(file: BinaryIO, span: tuple[int, int]) -> dict[int, tuple[int, int]]:
    return dict(_walk(file, span))


def _read(file: BinaryIO, span: tuple[int, int]) -> bytes:
    file.seek(span[0])
    return file.read(span[1] - span[0])
