"""The packets and tables of an MPEG transport stream, which FFmpeg reads but PyAV does not show."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

_SYNC, _PACKET_BYTES = 0x47, 188
_PACKETS_A_CHUNK = 16384
# Packets have 4 more bytes in front on Blu-ray, and 16 more behind in DVB captures.
_LAST_BYTES_AND_STRIDES = ((188, 188), (188, 192), (204, 204))
_PAT, _SDT, _SIT, _NULL = 0x00, 0x11, 0x1F, 0x1FFF
_TABLES = {0x01: "conditional access table", 0x10: "network table", 0x12: "programme guide", 0x14: "time table"}
_SERVICE_DESCRIPTOR = 0x48
_UNNAMED = (b"", b"FFmpeg", b"Service01")  # What the muxer writes when it is given no names.
# These describe a track's coding and buffers, or come back from its language and disposition.
_RESTATED_DESCRIPTORS = frozenset(
    bytes.fromhex("02 03 05 06 07 0a 0b 0c 0e 0f 10 11 1b 1c 1e 1f 25 26 27 28 2a 2b 38 52 56 59 6a 7a 7b 7c 7f 80 81")
    + bytes.fromhex("86 88 b0 cc")
)


@dataclass
class Programme:
    number: int
    map_pid: int
    service_type: int = 1
    provider: bytes = b""  # Both in DVB's own encoding.
    name: bytes = b""
    descriptors: set[int] = field(default_factory=set)


@dataclass
class Tables:
    """The first version of each table, and the PIDs that carry anything."""

    stream_id: int = 1
    network_id: int | None = None
    programmes: dict[int, Programme] = field(default_factory=dict)
    pids: set[int] = field(default_factory=set)

    @classmethod
    def read(cls, file: BinaryIO) -> "Tables":
        tables, sections = cls(), _Sections()
        for _, packets in _chunks(file):
            pids = _pids(packets)
            tables.pids.update(np.unique(pids[packets[:, 3] & 0x10 > 0]).tolist())
            if not tables.programmes:
                tables._add_programmes(sections.first(packets[pids == _PAT], _PAT, 0x00))
            tables._add_names(sections.first(packets[pids == _SDT], _SDT, 0x42))
            for pid in {programme.map_pid for programme in tables.programmes.values()}:
                tables._add_descriptors(sections.first(packets[pids == pid], pid, 0x02))
        return tables

    @property
    def main(self) -> Programme | None:
        """A recording of one channel often keeps the whole multiplex's list of programmes."""
        return next(iter(self._present()), None)

    def muxer_options(self) -> dict[str, str]:
        options = {"mpegts_transport_stream_id": self.stream_id, "mpegts_original_network_id": self.network_id}
        if main := self.main:
            options |= {"mpegts_service_id": main.number, "mpegts_service_type": main.service_type}
            if 0x20 <= main.map_pid <= 0x1FFA:
                options["mpegts_pmt_start_pid"] = main.map_pid
        return {key: str(value) for key, value in options.items() if value}

    def muxer_tags(self) -> dict[str, str]:
        names = {"service_name": self.main.name, "service_provider": self.main.provider} if self.main else {}
        # PyAV ends a tag at a zero byte, which only the longer form of a choice of ISO 8859 has.
        return {
            key: (_text(name) if b"\0" in name else name.decode(errors="surrogateescape"))
            for key, name in names.items()
            if name
        }

    def parts(self, track_pids: set[int], *, same_container: bool) -> list[str]:
        """Names for all but the tracks. A lone programme's number means something only in a transport stream."""
        present, parts = self._present(), []
        for programme in present:
            names = [_text(name) for name in (programme.name, programme.provider) if name not in _UNNAMED]
            if names or same_container or len(present) > 1:
                parts.append(f"programme {programme.number}" + (f" ({', '.join(names)})" if names else ""))
            parts += [f"descriptor {tag:#04x}" for tag in sorted(programme.descriptors - _RESTATED_DESCRIPTORS)]
        others = self.pids - track_pids - {_PAT, _SDT, _SIT, _NULL} - {each.map_pid for each in present}
        return parts + [f"{_TABLES.get(pid, 'packets')} (PID {pid:#x})" for pid in sorted(others)]

    def _present(self) -> list[Programme]:
        return [programme for programme in self.programmes.values() if programme.map_pid in self.pids]

    def _add_programmes(self, section: bytes) -> None:
        self.stream_id = int.from_bytes(section[3:5])
        for at in range(8, len(section) - 3, 4):
            if number := int.from_bytes(section[at : at + 2]):  # Number 0 points to the network table.
                self.programmes[number] = Programme(number, int.from_bytes(section[at + 2 : at + 4]) & 0x1FFF)

    def _add_names(self, section: bytes) -> None:
        if section:
            self.network_id = int.from_bytes(section[8:10])
        for entry, descriptors in _entries(section[11:]):
            programme, service = self.programmes.get(int.from_bytes(entry[:2])), descriptors.get(_SERVICE_DESCRIPTOR)
            if programme and service and len(service) > 2:
                end = 2 + service[1]
                programme.service_type, programme.provider, programme.name = (
                    service[0],
                    service[2:end],
                    service[end + 1 :],
                )

    def _add_descriptors(self, section: bytes) -> None:
        if programme := self.programmes.get(int.from_bytes(section[3:5])):
            for _, descriptors in _entries(section[7:]):  # The programme's own have the same form as a track's.
                programme.descriptors.update(descriptors)


def fault(file: BinaryIO, video_pids: list[int]) -> str | None:
    """A cut, a hole, or packets that are lost from within a frame: H.264 and HEVC decoders often notice nothing.

    Packets are counted modulo 16. The count may jump between frames, where healthy segments were joined.
    """
    if not (framing := _framing(file)):
        return "it ends in the middle of a transport packet"
    last_counts: dict[int, np.ndarray] = {}
    seen = np.zeros(0, int)
    for positions, packets in _chunks(file):
        seen = np.concatenate([seen[-1:], positions])
        if (holes := np.diff(seen) > framing[1]).any():
            return f"its structure is broken at byte {seen[holes.argmax()] + framing[1]:,}"
        for pid in video_pids:
            chosen = (_pids(packets) == pid) & (packets[:, 3] & 0x10 > 0)
            headers = packets[chosen, :6]
            if len(headers):
                counts = headers[:, 3]
                jumps = np.diff(counts, prepend=last_counts.get(pid, counts[:1])) & 15 > 1
                announced = (headers[:, 3] & 0x20 > 0) & (headers[:, 4] > 0) & (headers[:, 5] & 0x80 > 0)
                lost = jumps & ~announced & (headers[:, 1] & 0x40 == 0)
                if lost.any():
                    return f"transport packets are missing before byte {positions[chosen][lost.argmax()]:,}"
                last_counts[pid] = counts[-1:]
    return None


def _framing(file: BinaryIO) -> tuple[int, int] | None:
    """Where the first whole packet starts, and the step to the next. A capture may begin anywhere, so the end tells."""
    size = file.seek(0, io.SEEK_END)
    file.seek(max(0, size - 1024))
    tail = file.read()
    for last, stride in _LAST_BYTES_AND_STRIDES:
        if set(tail[-last::-stride]) == {_SYNC}:
            return (size - last) % stride, stride
    return None


def _framing_at_start(file: BinaryIO) -> tuple[int, int]:
    """For a file that ends anywhere, as the opening of a stream does."""
    file.seek(0)
    head = file.read(2048)
    choices = ((start, stride) for _, stride in _LAST_BYTES_AND_STRIDES for start in range(stride))
    return next(
        ((start, stride) for start, stride in choices if set(head[start::stride]) == {_SYNC}), (0, _PACKET_BYTES)
    )


def _chunks(file: BinaryIO) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The positions and bytes of the packets that begin as they should, a row each."""
    position, stride = _framing(file) or _framing_at_start(file)
    file.seek(position)
    while data := file.read(stride * _PACKETS_A_CHUNK):
        rows = np.frombuffer(data + bytes(-len(data) % stride), np.uint8).reshape(-1, stride)
        whole = np.flatnonzero(rows[:, 0] == _SYNC)
        yield position + stride * whole, rows[whole, :_PACKET_BYTES]
        position += len(data)


def _pids(packets: np.ndarray) -> np.ndarray:
    """A packet that the receiver flagged as faulty belongs nowhere."""
    return np.where(packets[:, 1] & 0x80, _NULL, (packets[:, 1].astype(np.uint16) & 0x1F) << 8 | packets[:, 2])


class _Sections:
    """Puts together the first section of a table, which may span packets and chunks."""

    def __init__(self) -> None:
        self._begun: dict[int, bytes] = {}
        self._done: set[int] = set()

    def first(self, packets: np.ndarray, pid: int, table: int) -> bytes:
        """The section without its checksum, once it is whole. Before and after that, nothing."""
        for packet in () if pid in self._done else map(bytes, packets):
            payload = packet[5 + packet[4] :] if packet[3] & 0x20 else packet[4:]
            starts = bool(packet[1] & 0x40 and payload)
            pieces = [(False, payload[1:]), (True, payload[1 + payload[0] :])] if starts else [(False, payload)]
            for anew, piece in pieces:
                if anew or pid in self._begun:
                    section = self._begun[pid] = piece if anew else self._begun[pid] + piece
                    length = 3 + (int.from_bytes(section[1:3]) & 0xFFF)
                    if section[:1] == bytes([table]) and len(section) >= length:
                        self._done.add(pid)
                        return section[: length - 4]
        return b""


def _entries(data: bytes) -> Iterator[tuple[bytes, dict[int, bytes]]]:
    """Five-byte entries that end in the length of their descriptors, with those by tag."""
    while len(data) >= 5:
        end = 5 + (int.from_bytes(data[3:5]) & 0xFFF)
        rest, descriptors = data[5:end], {}
        while len(rest) >= 2:
            descriptors[rest[0]], rest = rest[2 : 2 + rest[1]], rest[2 + rest[1] :]
        yield data[:5], descriptors
        data = data[end:]


def _text(name: bytes) -> str:
    """A first byte under 32 chooses the character set."""
    if name[:1] == b"\x15":
        return name[1:].decode(errors="replace")
    if name[:1] == b"\x11":
        return name[1:].decode("utf-16-be", "replace")
    part, start = (int.from_bytes(name[1:3]), 3) if name[0] == 0x10 else (name[0] + 4, 1) if name[0] < 0x20 else (1, 0)
    text = name[start:].decode(f"iso8859-{part if 1 <= part <= 15 and part != 12 else 1}", "replace")
    return "".join(filter(str.isprintable, text))
