"""The tag directories of EXIF and TIFF. Values stay as bytes with their types, which Pillow's writer would change."""

import io
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, Literal

from flowmark.media.orientation import Orientation

BYTE, SHORT, LONG, RATIONAL, UNDEFINED = 1, 3, 4, 5, 7
ORIENTATION, X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT = 274, 282, 283, 296
GPS = 34853
LAYOUT_TAGS = frozenset(
    {254, 255, 256, 257, 258, 259, 262, 263, 266, 273, 277, 278, 279, 280, 281, 284, 288, 289, 292, 293, 317, 320}
    | {322, 323, 324, 325, 338, 339, 340, 341, 347, 512, 513, 514, 515, 517, 518, 519, 520, 521, 529, 530, 531, 532}
)
"""These say how the samples were stored, so they are untrue of a copy."""

_SUBDIRECTORIES = {None: (34665, GPS), 34665: (40965,)}
_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 129: 1}
_POINTER_SIZES = {13: 4, 16: 8, 17: 8, 18: 8}  # Offsets into the old file, and BigTIFF's own types.
_UNITS_AN_INCH = {2: 1.0, 3: 2.54}


@dataclass(frozen=True)
class Tag:
    type: int
    value: "bytes | dict[int, Tag]"

    @property
    def movable(self) -> bool:
        return self.type in _SIZES


@dataclass
class Tags:
    """The first directory of a TIFF structure, with its EXIF and GPS directories."""

    order: Literal["little", "big"] = "big"
    main: dict[int, Tag] = field(default_factory=dict)
    continues: bool = False  # With a thumbnail or another page.

    @classmethod
    def read(cls, file: BinaryIO) -> "Tags":
        """What lies outside the file is skipped: cameras and editors leave much untidy EXIF."""
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        head = file.read(16)
        if head[:2] not in (b"II", b"MM"):
            return cls()
        tags = cls("little" if head[:2] == b"II" else "big")
        word = 8 if tags._number(head[2:4]) == 43 else 4  # BigTIFF.
        unread = 2 * size  # Values may overlap, but not without end.

        def fetch(start: int, length: int) -> bytes:
            nonlocal unread
            file.seek(min(start, size))
            data = file.read(max(0, min(length, size - start, unread)))
            unread -= len(data)
            return data

        def directory(start: int, parent: int | None) -> dict[int, Tag]:
            count_size, entry_size = (2, 12) if word == 4 else (8, 20)
            table = fetch(start + count_size, tags._number(fetch(start, count_size)) * entry_size + word)
            if parent is None:
                tags.continues = any(table[-word:])
            found = {}
            for at in range(0, len(table) - entry_size + 1, entry_size):
                number, kind = tags._number(table[at : at + 2]), tags._number(table[at + 2 : at + 4])
                length = tags._number(table[at + 4 : at + 4 + word]) * (_SIZES | _POINTER_SIZES).get(kind, 0)
                inline = table[at + 4 + word : at + entry_size]
                value = inline[:length] if length <= word else fetch(tags._number(inline), length)
                if number in _SUBDIRECTORIES.get(parent, ()):
                    found[number] = Tag(LONG, directory(tags._number(value), number))
                elif len(value) == length:
                    found[number] = Tag(kind, value)
            return found

        tags.main = directory(tags._number(head[word : 2 * word]), None)
        return tags

    @classmethod
    def of(cls, block: bytes) -> "Tags":
        return cls.read(io.BytesIO(block))

    def without(self, numbers: Iterable[int]) -> "Tags":
        return Tags(self.order, {number: self.main[number] for number in self.main.keys() - numbers})

    def to_bytes(self) -> bytes:
        block = bytearray(b"II*\0" if self.order == "little" else b"MM\0*") + (8).to_bytes(4, self.order)
        self._append(block, self.main)
        return bytes(block)

    def _append(self, block: bytearray, directory: dict[int, Tag]) -> None:
        entries = sorted((number, tag) for number, tag in directory.items() if tag.movable)
        at = len(block) + 2
        block += len(entries).to_bytes(2, self.order) + bytes(12 * len(entries) + 4)
        for number, tag in entries:
            inline, count = len(block).to_bytes(4, self.order), 1
            if isinstance(tag.value, dict):
                self._append(block, tag.value)
            else:
                count = len(tag.value) // _SIZES[tag.type]
                if len(tag.value) <= 4:
                    inline = tag.value
                else:
                    block += tag.value + bytes(len(tag.value) % 2)
            block[at : at + 12] = self.pack("HHI4s", number, tag.type, count, inline)
            at += 12

    def leaves(self) -> Iterator[tuple[int | None, int, Tag]]:
        """Each tag with a value: the tag that points to its directory, its own number, and itself."""
        pending: list[tuple[int | None, dict[int, Tag]]] = [(None, self.main)]
        for parent, directory in pending:
            for number, tag in directory.items():
                if isinstance(tag.value, dict):
                    pending.append((number, tag.value))
                else:
                    yield parent, number, tag

    def value(self, number: int) -> bytes:
        tag = self.main.get(number)
        return tag.value if tag and isinstance(tag.value, bytes) else b""

    def integer(self, number: int) -> int:
        return self._number(self.value(number))

    def ratio(self, number: int) -> float:
        value = self.value(number)
        return self._number(value[:4]) / (self._number(value[4:8]) or float("inf"))

    def put(self, number: int, kind: int, *integers: int) -> None:
        self.main[number] = Tag(kind, self.pack(("H" if kind == SHORT else "I") * len(integers), *integers))

    def pack(self, layout: str, *values: int | bytes) -> bytes:
        return struct.pack(("<" if self.order == "little" else ">") + layout, *values)

    def _number(self, data: bytes) -> int:
        return int.from_bytes(data, self.order)


def dpi(block: bytes) -> tuple[float, float] | None:
    tags = Tags.of(block)
    scale = _UNITS_AN_INCH.get(tags.integer(RESOLUTION_UNIT) or 2, 0)
    across, down = tags.ratio(X_RESOLUTION) * scale, tags.ratio(Y_RESOLUTION) * scale
    return (across, down) if across and down else None


def orientation(block: bytes) -> Orientation:
    return Orientation.from_exif(Tags.of(block).integer(ORIENTATION))


def oriented(block: bytes, wanted: Orientation, *, even_upright: bool = False) -> bytes:
    """The EXIF block, stating this orientation. No value moves, since maker notes hold offsets of their own."""
    tags = Tags.of(block)
    if orientation(block) == wanted and (ORIENTATION in tags.main or not even_upright):
        return block
    code = next(code for code in range(1, 9) if Orientation.from_exif(code) == wanted)
    if not tags.main:
        tags.put(ORIENTATION, SHORT, code)
        return tags.to_bytes()
    start = int.from_bytes(block[4:8], tags.order)
    end = start + 2 + 12 * int.from_bytes(block[start : start + 2], tags.order)
    entries = {int.from_bytes(block[at : at + 2], tags.order): block[at : at + 12] for at in range(start + 2, end, 12)}
    entries[ORIENTATION] = tags.pack("HHIHH", ORIENTATION, SHORT, 1, code, 0)
    table = tags.pack("H", len(entries)) + b"".join(entries[number] for number in sorted(entries))
    if len(table) == end - start:
        return block[:start] + table + block[end:]
    block += bytes(len(block) % 2)
    return block[:4] + tags.pack("I", len(block)) + block[8:] + table + block[end : end + 4]
