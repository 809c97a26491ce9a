"""The outer chunks of an AVI file."""

import io
from collections.abc import Iterator
from typing import BinaryIO

_TRANSLATED = (b"hdrl", b"movi", b"odml", b"INFO", b"JUNK", b"JUNQ", b"idx1", b"PAD ")
_UNSTATED = 0xFFFFFFFF  # Written to a pipe, so the length was never filled in.


def declared_end(file: BinaryIO) -> int:
    return max((end for _, end in _riffs(file)), default=0)


def parts(file: BinaryIO) -> list[str]:
    """Names for the chunks that FFmpeg passes over, such as XMP and an editor's timecodes."""
    return [
        f"AVI chunk {kind.decode('latin-1')}"
        for start, end in _riffs(file)
        for kind, _, _ in _walk(file, start + 4, end)
        if kind not in _TRANSLATED and kind.decode("latin-1").isprintable()
    ]


def _riffs(file: BinaryIO) -> Iterator[tuple[int, int]]:
    for kind, start, length in _walk(file, 0, file.seek(0, io.SEEK_END)):
        if kind != b"RIFF" or length == _UNSTATED:
            return
        yield start, start + length


def _walk(file: BinaryIO, position: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's or list's type, and the start and length of its content."""
    while position + 8 <= end:
        file.seek(position)
        header = file.read(12)
        length = int.from_bytes(header[4:8], "little")
        yield header[8:] if header[:4] == b"LIST" else header[:4], position + 8, length
        position += 8 + length + length % 2
