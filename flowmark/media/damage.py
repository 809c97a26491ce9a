"""Finding truncation and broken structure, which FFmpeg's demuxers pass over in silence.

These checks compare bytes with what the container says about them. Frame counts and durations would raise false
alarms on edit lists, field-coded video and recordings that have neither.
"""

import io
from typing import BinaryIO

from av.container import InputContainer

from flowmark.media.source import Source, format_name

_SEGMENT, _CLUSTER = 0x18538067, 0x1F43B675
_TS_SYNC = 0x47


def check_structure(source: Source, container: InputContainer) -> None:
    """Raise DamagedMediaError if part of the file is missing. This moves an open file's position."""
    if not source.seekable:
        return
    with source.file() as file:
        size = file.seek(0, io.SEEK_END)
        match format_name(container):
            case "mov":
                cause = _missing(_indexed_end(container), size)
            case "avi":
                cause = _missing(_riff_end(file, size), size)
            case "matroska":
                cause = _matroska_fault(file, size)
            case "mpegts":
                cause = _transport_fault(file, size)
            case _:
                cause = None
    if cause:
        raise source.damaged(cause)


def _missing(promised: int, size: int) -> str | None:
    return f"it ends after {size:,} bytes, but describes at least {promised:,}" if promised > size else None


def _indexed_end(container: InputContainer) -> int:
    last_entries = [stream.index_entries[-1] for stream in container.streams if len(stream.index_entries)]
    return max((entry.pos + entry.size for entry in last_entries), default=0)


def _riff_end(file: BinaryIO, size: int) -> int:
    end = 0
    while end < size:
        file.seek(end)
        header = file.read(8)
        length = int.from_bytes(header[4:], "little")
        if header[:4] != b"RIFF" or length == 0xFFFFFFFF:  # Written to a pipe, so the length was never filled in.
            break
        end += 8 + length
    return end


def _matroska_fault(file: BinaryIO, size: int) -> str | None:
    """Step over every element down to the blocks: the demuxer would skip to the next cluster at a broken one."""
    position, end = 0, size
    while position < end:
        file.seek(position)
        header = file.read(12).ljust(12, b"\xff")
        id_bytes = 9 - header[0].bit_length()
        length_bytes = 9 - header[id_bytes].bit_length()
        if id_bytes > 4 or length_bytes > 8:
            return f"its structure is broken at byte {position:,}"
        element = int.from_bytes(header[:id_bytes])
        unknown = (1 << 7 * length_bytes) - 1
        length = int.from_bytes(header[id_bytes : id_bytes + length_bytes]) & unknown
        position += id_bytes + length_bytes
        if length == unknown:
            length = 0
        if position + length > end:
            return _missing(position + length, size) or f"its structure is broken at byte {position:,}"
        if element == _SEGMENT and length:
            end = position + length
        elif element not in (_SEGMENT, _CLUSTER):
            position += length
    return None


def _transport_fault(file: BinaryIO, size: int) -> str | None:
    file.seek(max(0, size - 1024))
    tail = file.read()
    # Packets are 188 bytes long, with 4 more in front on Blu-ray and 16 more behind in DVB captures.
    for last, stride in ((188, 188), (188, 192), (204, 204)):
        if set(tail[-last::-stride]) == {_TS_SYNC}:
            return None
    return "it ends in the middle of a transport packet"
