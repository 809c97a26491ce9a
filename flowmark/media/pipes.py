"""Streams that pass once. The start of each is kept on disk, where it can be planned for and audited like a file."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

from av.container import InputContainer

from flowmark.errors import InputError
from flowmark.media.containers.framing import Framing
from flowmark.media.reading.source import HEAD_BYTES, Source, format_name
from flowmark.storage.scratch import scratch_folder

OPENING_BYTES = 128 << 20
_FRAMES_FOR_THE_RATE = "10"  # FFmpeg would wait for up to 40.


class Inlet:
    """The reading end. Any number of readers may start, and one may go beyond the opening."""

    def __init__(self, pipe: BinaryIO, name: str, opening: BinaryIO) -> None:
        self.sha256 = hashlib.sha256()
        self.opening = Path(opening.name)
        self.failure: BaseException | None = None
        self._name, self._kept = name, opening
        self._read: Callable[[int], bytes] = getattr(pipe, "read1", pipe.read)  # `read` would wait for a full buffer.
        self._size = self._kept_size = 0
        self._has_ended = False
        self.head = b""
        while len(self.head) < HEAD_BYTES and (more := self._read(HEAD_BYTES - len(self.head))):
            self.head += more
        self._framing = Framing(self.head)
        self._note(self.head)

    def read_at(self, position: int, size: int) -> bytes:
        """It runs inside FFmpeg, which would swallow Ctrl-C. So any failure is kept, and shows there as the end."""
        try:
            if position < self._kept_size:
                return os.pread(self._kept.fileno(), size, position)
            if position < self._size:
                raise InputError(f"{self._name} shows no picture in its first {OPENING_BYTES >> 20} MB")
            if self._has_ended or self.failure or self._framing.broken:
                return b""
            self._note(data := self._read(size))
            return data
        except BaseException as error:
            self.failure = self.failure or error
            return b""

    def fault(self, demuxer: str) -> str | None:
        if self.failure:
            raise self.failure
        return self._framing.fault_at_end(demuxer) if self._has_ended else self._framing.broken

    def _note(self, data: bytes) -> None:
        if self._size < OPENING_BYTES:
            self._kept.write(data)
            self._kept.flush()
            self._kept_size += len(data)
        self._size += len(data)
        self._has_ended = not data
        self.sha256.update(data)
        self._framing.add(data)


class _Reader:
    def __init__(self, inlet: Inlet) -> None:
        self._inlet, self._position = inlet, 0

    def read(self, size: int) -> bytes:
        data = self._inlet.read_at(self._position, size)
        self._position += len(data)
        return data


@dataclass(frozen=True, kw_only=True)
class PipedSource(Source):
    """Its `file` is the opening, and its containers read on into the pipe."""

    inlet: Inlet

    def container(self, **more_options: str) -> InputContainer:
        options = {"fpsprobesize": _FRAMES_FOR_THE_RATE, **more_options}
        return self._open(cast(BinaryIO, _Reader(self.inlet)), "none", options)

    def fault_so_far(self, container: InputContainer) -> str | None:
        return self.inlet.fault(format_name(container))


@contextmanager
def piped_source(pipe: BinaryIO, name: str) -> Iterator[PipedSource]:
    with scratch_folder() as scratch, (scratch / "opening").open("w+b") as opening:
        inlet = Inlet(pipe, name, opening)
        if not inlet.head:
            raise InputError(f"{name} is empty")
        try:
            yield PipedSource(inlet.opening, name, inlet.head, False, inlet=inlet)
        except Exception:
            if inlet.failure:
                raise inlet.failure from None
            raise


class Outlet:
    """The writing end, as a Draft. Nothing is sent before `release`, so the header can still be changed."""

    def __init__(self, pipe: BinaryIO, opening: Path, on_release: Callable[[], None]) -> None:
        self.sha256 = hashlib.sha256()
        self._pipe, self._opening, self._on_release = pipe, opening, on_release
        self._size = 0
        self._is_sending = False

    def open(self, mode: str) -> Any:
        return self if mode == "wb" else self._opening.open(mode)

    def write(self, data: bytes) -> None:
        if self._size < OPENING_BYTES or not self._is_sending:
            with self._opening.open("ab") as opening:
                self._size += opening.write(data)
        if self._is_sending:
            self._send(data)

    def release(self) -> None:
        self._on_release()
        self._is_sending = True
        self._opening.touch()
        self._send(self._opening.read_bytes())

    def unlink(self) -> None:
        """What was sent cannot be taken back, but it gets no ending that would make it look whole."""
        self._is_sending = False

    def _send(self, data: bytes) -> None:
        self.sha256.update(data)
        while data:
            data = data[self._pipe.write(data) or len(data) :]
        self._pipe.flush()
