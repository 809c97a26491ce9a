"""The extension that a file without a name should have."""

from pathlib import Path
from typing import BinaryIO

from flowmark.media.containers.kinds import CONTAINERS
from flowmark.media.reading.source import Source, format_name
from flowmark.media.stills.reading import picture_format

_TS_SYNC = b"\x47"


def own_suffix(path: Path | BinaryIO) -> str | None:
    """The extension under which a copy keeps the file's container, or None if that cannot be written."""
    source = Source.of(path)
    if file_type := picture_format(source):
        return next(iter(file_type.suffixes), None)
    with source.container() as container:
        demuxer = format_name(container)
    head = source.head
    match demuxer:
        case "mov" if head[4:8] != b"ftyp" or head[8:12] == b"qt  ":
            return ".mov"
        case "mov" if head[8:11] == b"3gp":
            return ".3gp"
        case "matroska" if b"webm" in head:
            return ".webm"
        case "mpegts" if head[4:5] == _TS_SYNC:  # Blu-ray puts four bytes before each packet.
            return ".m2ts"
    return next((suffix for suffix, kind in CONTAINERS.items() if kind.demuxer == demuxer), None)
