"""The container of HEIC and AVIF (ISO 23008-12): items of data, with their properties and references.

Picture libraries write a new file from one picture, and so lose gain maps, depth maps and the tiling. With the items
at hand, a copy can replace the picture's own and keep all others as they are.
"""

import io
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from flowmark.media.containers.boxes import IsoBox, join_boxes, split_boxes

HIDDEN = 1
_VERSION_0 = bytes(4)
_IN_FILE, _IN_HEADER = 0, 1
_READ_HERE = (b"pitm", b"iinf", b"iloc", b"iref", b"iprp", b"idat", b"grpl")


class Property(NamedTuple):
    kind: bytes
    content: bytes
    essential: bool = False


@dataclass(eq=False)
class Item:
    type: bytes
    extents: list[bytes | memoryview] = field(default_factory=list)
    properties: list[Property] = field(default_factory=list)
    references: list[tuple[bytes, list[int]]] = field(default_factory=list)
    label: bytes = b"\0"  # Its name, and then any MIME type.
    flags: int = 0
    missing: int = 0  # Bytes that lie beyond the end of the file.
    is_group: bool = False  # Groups share the items' numbers and properties. Their data lists the members.

    @property
    def data(self) -> bytes:
        return b"".join(self.extents)

    def find(self, kind: bytes, start: bytes | tuple[bytes, ...] = b"") -> bytes:
        return next((p.content for p in self.properties if p.kind == kind and p.content.startswith(start)), b"")

    def targets(self, *kinds: bytes) -> list[int]:
        return [number for kind, numbers in self.references if kind in kinds for number in numbers]

    @property
    def members(self) -> list[int]:
        listed = self.data[12:][: 4 * int.from_bytes(self.data[8:12])]
        return [int.from_bytes(listed[at : at + 4]) for at in range(0, len(listed), 4)]


class Fields(io.BytesIO):
    def take(self, size: int) -> bytes:
        if len(data := self.read(size)) < size:
            raise ValueError("its list of items is incomplete")
        return data

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size))


@dataclass
class Items:
    brands: bytes
    primary: int = 1
    items: dict[int, Item] = field(default_factory=dict)
    inner: list[IsoBox] = field(default_factory=lambda: [(b"hdlr", bytes(8) + b"pict" + bytes(13))])
    outer: list[IsoBox] = field(default_factory=list)
    """The other boxes, inside the list of items and beside it. The outer ones are not written."""

    def __getitem__(self, number: int) -> Item:
        if number not in self.items:
            raise ValueError(f"item {number} is missing")
        return self.items[number]

    def add(self, item: Item) -> int:
        self.items[number := max(self.items, default=0) + 1] = item
        return number

    @classmethod
    def read(cls, data: bytes) -> "Items":
        outer = split_boxes(data)
        inner = split_boxes(dict(outer).get(b"meta", b"")[4:])
        boxes = dict(inner)
        if not boxes.keys() >= {b"pitm", b"iinf", b"iloc", b"iprp"}:
            raise ValueError("its list of items is missing or incomplete")
        file = cls(dict(outer).get(b"ftyp", b""), int.from_bytes(boxes[b"pitm"][4:]))
        file.inner = [box for box in inner if box[0] not in _READ_HERE]
        file.outer = [box for box in outer if box[0] not in (b"ftyp", b"meta", b"mdat", b"free", b"skip")]
        for _, entry in split_boxes(boxes[b"iinf"][8 if any(boxes[b"iinf"][:1]) else 6 :]):
            fields = Fields(entry)
            version, flags = fields.number(1), fields.number(3)
            number, _protection = fields.number(4 if version > 2 else 2), fields.number(2)
            file.items[number] = Item(fields.take(4), label=fields.read(), flags=flags)
        for kind, group in split_boxes(boxes.get(b"grpl", b"")):
            file.items.setdefault(int.from_bytes(group[4:8]), Item(kind, [group], is_group=True))
        file._read_locations(Fields(boxes[b"iloc"]), {_IN_FILE: data, _IN_HEADER: boxes.get(b"idat", b"")})
        file._read_references(boxes.get(b"iref", _VERSION_0))
        file._read_properties(split_boxes(boxes[b"iprp"]))
        return file

    def _read_locations(self, fields: Fields, places: dict[int, bytes]) -> None:
        version = fields.number(4) >> 24
        (offset_size, length_size), (base_size, index_size) = (divmod(size, 16) for size in fields.take(2))
        id_size, unread = 4 if version > 1 else 2, 4 * len(places[_IN_FILE])  # Items may overlap, but not without end.
        for _ in range(fields.number(id_size)):
            item = self.items.get(fields.number(id_size), Item(b""))
            method, in_other_file = fields.number(2) & 15 if version else _IN_FILE, fields.number(2)
            place, base = memoryview(b"" if in_other_file else places.get(method, b"")), fields.number(base_size)
            for _ in range(fields.number(2)):
                fields.take(index_size if version else 0)
                start, length = base + fields.number(offset_size), fields.number(length_size)
                item.extents.append(extent := place[start : start + length if length else None])
                item.missing += max(0, max(length, 1) - len(extent))
                if (unread := unread - len(extent) - 1) < 0:
                    raise ValueError("its items overlap")

    def _read_references(self, box: bytes) -> None:
        id_size = 4 if any(box[:1]) else 2
        for kind, content in split_boxes(box[4:]):
            fields = Fields(content)
            item = self.items.get(fields.number(id_size), Item(b""))
            item.references.append((kind, [fields.number(id_size) for _ in range(fields.number(2))]))

    def _read_properties(self, boxes: list[IsoBox]) -> None:
        known = split_boxes(dict(boxes).get(b"ipco", b""))
        for fields in (Fields(content) for kind, content in boxes if kind == b"ipma"):
            id_size, index_size = 4 if fields.number(1) else 2, 1 + fields.number(3) % 2
            for _ in range(fields.number(4)):
                item = self.items.get(fields.number(id_size), Item(b""))
                for _ in range(fields.number(1)):
                    essential, index = divmod(fields.number(index_size), 1 << (8 * index_size - 1))
                    item.properties += [Property(*box, bool(essential)) for box in known[index - 1 : index] if index]

    def to_bytes(self) -> bytes:
        media = b"".join(item.data for item in self.items.values() if _place(item) == _IN_FILE and not item.is_group)
        return self._header(len(self._header(0)) + 8) + join_boxes([(b"mdat", media)])

    def _header(self, media_start: int) -> bytes:
        wide = max(self.items) > 0xFFFF
        id_size, version = (4, b"\1\0\0\0") if wide else (2, _VERSION_0)
        items = {number: item for number, item in self.items.items() if not item.is_group}
        entries, locations, references, ends = [], b"", [], {_IN_FILE: media_start, _IN_HEADER: 0}
        for number, item in items.items():
            name, place, length = number.to_bytes(id_size), _place(item), len(item.data)
            entries.append(
                (b"infe", bytes([2 + wide]) + item.flags.to_bytes(3) + name + bytes(2) + item.type + item.label)
            )
            locations += name + struct.pack(">HHHII", place, 0, 1, ends[place], length)
            ends[place] += length
            for kind, targets in item.references:
                listed = b"".join(target.to_bytes(id_size) for target in targets)
                references.append((kind, name + len(targets).to_bytes(2) + listed))
        count = len(items).to_bytes(id_size)
        boxes = [
            *self.inner,
            (b"pitm", version + self.primary.to_bytes(id_size)),
            (b"iinf", version + count + join_boxes(entries)),
            (b"iref", version + join_boxes(references) if references else b""),
            (b"iprp", self._properties(id_size)),
            (b"grpl", join_boxes([(item.type, item.data) for item in self.items.values() if item.is_group])),
            (b"idat", b"".join(item.data for item in items.values() if _place(item) == _IN_HEADER)),
            (b"iloc", bytes([1 + wide, 0, 0, 0, 0x44, 0]) + count + locations),
        ]
        return join_boxes(
            [(b"ftyp", self.brands), (b"meta", _VERSION_0 + join_boxes([box for box in boxes if box[1]]))]
        )

    def _properties(self, id_size: int) -> bytes:
        described = sorted((number, item.properties) for number, item in self.items.items() if item.properties)
        boxes = dict.fromkeys((each.kind, each.content) for _, properties in described for each in properties)
        indices = {box: index for index, box in enumerate(boxes, 1)}
        index_size = 1 if len(boxes) < 128 else 2
        table = bytes([id_size > 2, 0, 0, index_size > 1]) + len(described).to_bytes(4)
        for number, properties in described:
            table += number.to_bytes(id_size) + bytes([len(properties)])
            for kind, content, essential in properties:
                table += (essential << (8 * index_size - 1) | indices[kind, content]).to_bytes(index_size)
        return join_boxes([(b"ipco", join_boxes(list(boxes))), (b"ipma", table)])


def _place(item: Item) -> int:
    """Cameras put a grid's few bytes in the header, where some readers expect them."""
    return _IN_HEADER if item.type == b"grid" else _IN_FILE
