"""Files that need not fit on this machine's disk, as video code opens them."""

import hashlib
import io
import math
import tempfile
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Self

from flowmark.storage.location import Location

PAGE_BYTES = 16 << 20
_PAGES_HELD, _TRANSFERS = 10, 4
_BLOCK_BYTES = 256 << 10
_LONGEST_SKIP_BYTES = 64 << 20


class LargeFile(ABC):
    """`on_access` shows that work goes on, through the hours that one call of a muxer or a signer can take."""

    def __init__(self, name: str, size: int, on_access: Callable[[], object]) -> None:
        self.name, self.size, self.on_access = name, size, on_access
        self._failure: OSError | None = None
        self._given_up = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self.check()

    def __str__(self) -> str:
        return self.name

    def open(self, _mode: str = "rb", /) -> Any:
        return io.BytesIO() if self._given_up else _Cursor(self)

    def unlink(self) -> None:
        """It is given up, so there is nothing to read back. Whoever chose its place clears that."""
        self._given_up = True

    def sha256(self) -> str:
        return hashlib.file_digest(self.open(), "sha256").hexdigest()

    def check(self) -> None:
        """Raise what storage raised. C libraries take a failed read for the file's end, or for damage."""
        if self._failure:
            raise self._failure

    @contextmanager
    def accessed(self) -> Iterator[None]:
        self.on_access()
        try:
            yield
        except OSError as error:
            self._failure = self._failure or error
            raise

    def store(self) -> None:  # noqa: B027
        """Call it before another process reads what was written."""

    @abstractmethod
    def read_at(self, position: int, length: int) -> bytes:
        """At least one of these bytes, which all lie within the file."""

    def write_at(self, position: int, data: memoryview) -> int:
        """Returns how many bytes were taken."""
        raise io.UnsupportedOperation(f"{self.name} is only read")

    def close(self) -> None:  # noqa: B027
        pass


class _Cursor(io.RawIOBase):
    def __init__(self, file: LargeFile) -> None:
        self._file, self._position, self.name = file, 0, file.name

    def readable(self) -> bool:
        return True

    writable = seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        end = min(start + len(view), self._file.size)
        with self._file.accessed():
            while self._position < end and (data := self._file.read_at(self._position, end - self._position)):
                view[self._position - start :][: len(data)] = data
                self._position += len(data)
        return self._position - start

    def write(self, data: Any, /) -> int:
        view, start = memoryview(data).cast("B"), self._position
        with self._file.accessed():
            while rest := view[self._position - start :]:
                self._position += self._file.write_at(self._position, rest)
                self._file.size = max(self._file.size, self._position)
        return len(view)


class SharedFile(LargeFile):
    """One open file, so that all who read an object read the same version of it."""

    def __init__(self, name: str, file: BinaryIO, on_access: Callable[[], object]) -> None:
        super().__init__(name, file.seek(0, io.SEEK_END), on_access)
        self._file = file

    def read_at(self, position: int, length: int) -> bytes:
        self._file.seek(position)
        return self._file.read(length)

    def write_at(self, position: int, data: memoryview) -> int:
        self._file.seek(position)
        return self._file.write(data)

    def close(self) -> None:
        self._file.close()


class HashedFile(LargeFile):
    """Hashes what is read in order, so that a reader of the whole file leaves little for `sha256` to fetch."""

    def __init__(self, file: LargeFile) -> None:
        super().__init__(file.name, file.size, file.on_access)
        self._file, self._hash, self._hashed = file, hashlib.sha256(), 0

    def read_at(self, position: int, length: int) -> bytes:
        if position - self._hashed < _LONGEST_SKIP_BYTES:
            self._hash_to(position)
        data = self._file.read_at(position, length)
        if position <= self._hashed < position + len(data):
            self._hash.update(data[self._hashed - position :])
            self._hashed = position + len(data)
        return data

    def sha256(self) -> str:
        self._hash_to(self.size)
        return self._hash.hexdigest()

    def _hash_to(self, end: int) -> None:
        while self._hashed < end and (data := self._file.read_at(self._hashed, min(end - self._hashed, _BLOCK_BYTES))):
            self.on_access()
            self._hash.update(data)
            self._hashed += len(data)


class SpooledFile(LargeFile):
    """Keeps what it has read in `folder`, so that reading it again fetches nothing."""

    def __init__(self, remote: LargeFile, folder: Path) -> None:
        super().__init__(remote.name, remote.size, remote.on_access)
        self._remote, self._places = remote, dict[int, int]()
        self._spool = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def read_at(self, position: int, length: int) -> bytes:
        block, offset = divmod(position, _BLOCK_BYTES)
        if block not in self._places:
            fetching = self._remote.open()
            fetching.seek(position - offset)
            self._places[block] = self._spool.seek(0, io.SEEK_END)
            self._spool.write(fetching.read(_BLOCK_BYTES))
        self._spool.seek(self._places[block] + offset)
        return self._spool.read(min(length, _BLOCK_BYTES - offset))

    def close(self) -> None:
        self._spool.close()


class PagedFile(LargeFile):
    """A draft in object storage, as an object for each page. Muxers and signers go back to change what they wrote.

    A few pages are in memory, and others are sent and fetched ahead meanwhile. Give the `size` of one that exists.
    """

    def __init__(self, folder: Location, on_access: Callable[[], object], size: int = 0) -> None:
        super().__init__(folder.uri, size, on_access)
        self._folder, self._page_bytes = folder, PAGE_BYTES
        self._stored = set(self._numbers())
        self._held = OrderedDict[int, Future[bytearray]]()
        self._changed = set[int]()
        self._sending: dict[int, Future[None]] = {}
        self._transfers = ThreadPoolExecutor(_TRANSFERS)

    def read_at(self, position: int, length: int) -> bytes:
        number, offset = divmod(position, self._page_bytes)
        if not offset and number - 1 in self._held:
            for ahead in self._stored.intersection(range(number, number + _TRANSFERS)):
                self._hold(ahead)
        length = min(length, self._page_bytes - offset)
        return bytes(memoryview(self._hold(number).result())[offset : offset + length]).ljust(length, b"\0")

    def write_at(self, position: int, data: memoryview) -> int:
        number, offset = divmod(position, self._page_bytes)
        page, data = self._hold(number).result(), data[: self._page_bytes - offset]
        page += bytes(max(0, offset - len(page)))
        page[offset : offset + len(data)] = data
        self._changed.add(number)
        return len(data)

    def store(self) -> None:
        for skipped in set(self._numbers()) - self._stored - self._changed:
            self._hold(skipped)
            self._changed.add(skipped)
        while self._held:
            self._release_oldest()
        while self._sending:
            self._sending.popitem()[1].result()

    def close(self) -> None:
        self._transfers.shutdown(cancel_futures=True)
        self._held.clear()

    def _numbers(self) -> range:
        return range(math.ceil(self.size / self._page_bytes))

    def _hold(self, number: int) -> Future[bytearray]:
        if number not in self._held:
            if len(self._held) == _PAGES_HELD:
                self._release_oldest()
            if number in self._sending:
                self._sending.pop(number).result()
            fetch = (self._folder / str(number)).read_bytes if number in self._stored else bytes
            self._held[number] = self._transfers.submit(lambda: bytearray(fetch()))
        self._held.move_to_end(number)
        return self._held[number]

    def _release_oldest(self) -> None:
        number, page = self._held.popitem(last=False)
        if number in self._changed:
            if len(self._sending) == _TRANSFERS:
                self._sending.pop(next(iter(self._sending))).result()
            self._sending[number] = self._transfers.submit(self._send, number, page.result())
            self._changed.remove(number)
            self._stored.add(number)

    def _send(self, number: int, page: bytearray) -> None:
        with (self._folder / str(number)).writing(most_bytes=len(page)) as file:
            file.write(page)
