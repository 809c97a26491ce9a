"""Following the sizes that a stream states as its bytes pass. Demuxers take a cut for the end."""

import io

from flowmark.media.containers import boxes, matroska, transport
from flowmark.media.errors import UnfitError

_HEADER_BYTES = 16
_TAIL_BYTES = 1024


class Framing:
    def __init__(self, head: bytes) -> None:
        is_matroska, is_movie = head.startswith(matroska.SIGNATURE), head[4:8] == b"ftyp"
        self._step = matroska.step if is_matroska else self._box_step if is_movie else None
        self._size = 0
        self._next = 0  # Where the next header starts.
        self._promised = 0
        self._tail = b""
        self._has_index = False
        self.broken: str | None = None

    def add(self, data: bytes) -> None:
        self._size += len(data)
        self._follow(recent := self._tail + data, _HEADER_BYTES)
        self._tail = recent[-_TAIL_BYTES:]

    def fault_at_end(self, demuxer: str) -> str | None:
        if demuxer == "mpegts":
            return transport.fault(io.BytesIO(self._tail), [])
        self._follow(self._tail, 1)
        if self._promised > self._size:
            return f"it ends after {self._size:,} bytes, but describes at least {self._promised:,}"
        return self.broken

    def _follow(self, recent: bytes, least_bytes: int) -> None:
        while self._step and not self.broken and (left := self._size - self._next) >= least_bytes:
            if sizes := self._step(recent[len(recent) - left :][:_HEADER_BYTES]):
                self._promised = max(self._promised, self._next + sizes[1])
                self._next += sizes[0]
            else:
                self.broken = f"its structure is broken at byte {self._next:,}"

    def _box_step(self, header: bytes) -> tuple[int, int] | None:
        self._has_index |= header[4:8] == b"moov"
        if header[4:8] == b"mdat" and not self._has_index:
            raise UnfitError(
                "this MP4 has its index at the end, so it cannot be marked from a pipe; give its name, or have FFmpeg "
                "write it with -movflags frag_keyframe+empty_moov"
            )
        return boxes.step(header)
