"""An encoded part as it is kept: its frames' facts and its packets, as the encoder took and gave them.

A record is a checksum, two lengths, a JSON list that starts with the record's kind, and bytes.
"""

import io
import json
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import av
from av.packet import PacketSideData, packet_sidedata_type_from_literal

from flowmark.errors import FlowMarkError
from flowmark.media.writing.track_writer import FrameFacts

PART_FORMAT = 1
_PREFIX = struct.Struct("<III")


class BrokenPartError(FlowMarkError):
    """A kept part is missing, cut short or altered."""


@dataclass(frozen=True)
class PartEnd:
    psnr: float
    """Of the change to its pictures, before the codec."""


@dataclass(frozen=True)
class Seam:
    """Both of two neighbours decode the later one's first frame, and must have seen the same."""

    checksum: int


Encoded = FrameFacts | av.Packet | Seam
Record = Encoded | PartEnd


def write_record(file: BinaryIO, record: Record) -> None:
    if isinstance(record, FrameFacts):
        fields = ["frame", record.pts, record.duration, record.is_keyframe, record.side_data]
        data = record.dolby_vision
    elif isinstance(record, av.Packet):
        side_data = list(record.iter_sidedata())  # VP8 and VP9 keep alpha there.
        fields = ["packet", record.pts, record.dts, record.is_keyframe, record.size]
        fields.append([(each.data_type, each.data_size) for each in side_data])
        data = b"".join(map(memoryview, (record, *side_data)))
    elif isinstance(record, Seam):
        fields, data = ["seam", record.checksum], b""
    else:
        fields, data = ["end", record.psnr], b""
    text = json.dumps(fields, separators=(",", ":")).encode()
    file.write(_prefix(text, data) + text)
    file.write(data)


def read_records(file: BinaryIO) -> Iterator[Record]:
    """Up to and including the end."""
    most = file.seek(0, io.SEEK_END)
    file.seek(0)
    while len(prefix := file.read(_PREFIX.size)) == _PREFIX.size:
        _, text_length, data_length = _PREFIX.unpack(prefix)
        text, data = file.read(min(text_length, most)), file.read(min(data_length, most))
        if not text or prefix != _prefix(text, data):
            break
        match json.loads(text):
            case ["frame", pts, duration, is_keyframe, side_data]:
                yield FrameFacts(pts, duration, is_keyframe, tuple(side_data), data)
            case ["packet", pts, dts, is_keyframe, size, side_data]:
                packet = _packet(data, size, side_data)
                packet.pts, packet.dts, packet.is_keyframe = pts, dts, is_keyframe
                yield packet
            case ["seam", checksum]:
                yield Seam(checksum)
            case ["end", psnr]:
                yield PartEnd(psnr)
                return
    raise BrokenPartError("a kept part is damaged")


def _packet(data: bytes, size: int, side_data: list[list]) -> av.Packet:
    packet, start = av.Packet(size), size
    packet.update(data[:size])
    for name, length in side_data:
        extra = PacketSideData(packet_sidedata_type_from_literal(name), length)  # type: ignore[call-arg]
        extra.update(data[start : start + length])
        packet.set_sidedata(extra)
        start += length
    return packet


def _prefix(text: bytes, data: bytes) -> bytes:
    return _PREFIX.pack(zlib.crc32(data, zlib.crc32(text)), len(text), len(data))
