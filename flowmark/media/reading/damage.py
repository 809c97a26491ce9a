"""Finding truncation and broken structure, which FFmpeg's demuxers pass over in silence.

These checks compare bytes with what the container says about them. Frame counts and durations would raise false
alarms on edit lists, field-coded video and recordings that have neither.
"""

import io
from typing import BinaryIO

from av.container import InputContainer

from flowmark.media.containers import avi, boxes, matroska, transport
from flowmark.media.reading.source import Source, format_name


def check_structure(source: Source, container: InputContainer) -> None:
    """Report it if part of the file is missing. This moves an open file's position."""
    if cause := _fault(source, container) if source.seekable else source.fault_so_far(container):
        source.report_damage(cause)


def _fault(source: Source, container: InputContainer) -> str | None:
    with source.file() as file:
        size = file.seek(0, io.SEEK_END)
        match format_name(container):
            case "mov" if boxes.refers_elsewhere(file):
                return "a track's media lies in another file, and references are not followed"
            case "mov":
                return _missing(_indexed_end(container), size)
            case "avi":
                return _missing(avi.declared_end(file), size)
            case "flv":
                return _missing(_flv_end(file, size), size)
            case "matroska":
                return matroska.fault(file)
            case "mpegts":
                return transport.fault(file, [stream.id for stream in container.streams.video])
    return None


def _missing(promised: int, size: int) -> str | None:
    return f"it ends after {size:,} bytes, but describes at least {promised:,}" if promised > size else None


def _indexed_end(container: InputContainer) -> int:
    last_entries = [stream.index_entries[-1] for stream in container.streams if len(stream.index_entries)]
    return max((entry.pos + entry.size for entry in last_entries), default=0)


def _flv_end(file: BinaryIO, size: int) -> int:
    """Each tag has an 11-byte header, and follows 4 bytes that repeat the length of the one before."""
    end = 9
    while end + 4 < size:
        file.seek(end + 5)
        end += 4 + 11 + int.from_bytes(file.read(3))
    return end
