"""Finding truncation and broken structure, which FFmpeg's demuxers pass over in silence.

These checks compare bytes with what the container says about them. Frame counts and durations would raise false
alarms on edit lists, field-coded video and recordings that have neither.
"""

import io
from typing import BinaryIO

from av.container import InputContainer

from flowmark.media.containers import boxes, matroska
from flowmark.media.reading.source import Source, format_name

_TS_SYNC = 0x47


def check_structure(source: Source, container: InputContainer) -> None:
    """Report it if part of the file is missing. This moves an open file's position."""
    if not source.seekable:
        return
    with source.file() as file:
        size = file.seek(0, io.SEEK_END)
        cause: str | None
        match format_name(container):
            case "mov" if boxes.refers_elsewhere(file):
                cause = "a track's media lies in another file, and references are not followed"
            case "mov":
                cause = _missing(_indexed_end(container), size)
            case "avi":
                cause = _missing(_riff_end(file, size), size)
            case "flv":
                cause = _missing(_flv_end(file, size), size)
            case "matroska":
                cause = _matroska_fault(file, size)
            case "mpegts":
                cause = _transport_fault(file, size)
            case _:
                cause = None
    if cause:
        source.report_damage(cause)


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


def _flv_end(file: BinaryIO, size: int) -> int:
    """Each tag has an 11-byte header, and follows 4 bytes that repeat the length of the one before."""
    end = 9
    while end + 4 < size:
        file.seek(end + 5)
        end += 4 + 11 + int.from_bytes(file.read(3))
    return end


def _matroska_fault(file: BinaryIO, size: int) -> str | None:
    """Step over every element down to the blocks: the demuxer would skip to the next cluster at a broken one."""
    position, end = 0, size
    while position < end:
        header = matroska.header_at(file, position)
        if header is None:
            return f"its structure is broken at byte {position:,}"
        element, header_length, length = header
        position += header_length
        if position + length > end:
            return _missing(position + length, size) or f"its structure is broken at byte {position:,}"
        if element == matroska.SEGMENT and length:
            end = position + length
        elif element not in (matroska.SEGMENT, matroska.CLUSTER):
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
