"""Objects on S3, Google Cloud Storage and Azure, all through OpenDAL. Its errors are raised as OSError."""

from __future__ import annotations

import errno
import io
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from flowmark.storage import accounts

if TYPE_CHECKING:
    from flowmark.storage.location import Location

PAGE = 1000
CHUNK_BYTES = 8 << 20
AT_ONCE = 4
"""Requests for one object."""
UNREACHABLE = "has a name with `//`, a `.` or `..` part, or a space at its end, which cannot be used"
_FIRST_WINDOW_BYTES = 256 << 10
_ANSWER_SECONDS = 60
_CHUNK_UPLOAD_SECONDS = 900
_ERRNO_BY_STATUS = {400: errno.EINVAL, 401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST}


def is_reachable(key: str) -> bool:
    """OpenDAL and HTTP would tidy any other name into that of another object."""
    return key == key.rstrip() and {"", ".", ".."}.isdisjoint(key.split("/"))


def stat(file: Location) -> Any:
    with os_errors(file):
        return _operator(file).stat(_path(file))


def read(file: Location, **options: Any) -> bytes:
    with os_errors(file):
        return _operator(file).read(_path(file), **options)


def delete(file: Location) -> None:
    with os_errors(file):
        _operator(file).delete(_path(file))


def pages(place: Location, prefix: str, *, deep: bool = True, size: int = PAGE, after: str = "") -> Iterator[list[Any]]:
    """The entries in the bucket of `place` whose keys start with `prefix`, in order. The last page is a short one."""
    import asyncio

    lister = None

    async def next_page() -> list[Any]:
        nonlocal lister
        if lister is None:
            operator = _operator(place).to_async_operator()
            lister = await operator.list(f"/{prefix}", recursive=deep, limit=size, start_after=after or None)
        page: list[Any] = []
        while len(page) < size and (entry := await anext(lister, None)):
            page.append(entry)
        return page

    while True:
        # OpenDAL's plain lister stops every other thread while it waits, and this one may have an event loop already.
        with os_errors(place), ThreadPoolExecutor(1) as thread:
            page = thread.submit(asyncio.run, next_page()).result()
        yield page
        if len(page) < size:
            return


class RangedReader(io.RawIOBase):
    """One version of an object. Requests grow while reading goes straight on, and start small again after a jump."""

    def __init__(self, file: Location) -> None:
        found = stat(file)
        self.name, self._file, self._size = file.uri, file, found.content_length
        self._etag = found.etag
        self._position, self._start, self._window = 0, 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, "Cannot seek before the start", self.name)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._start < len(self._window):
            self._fetch(len(buffer))
        found = memoryview(self._window)[self._position - self._start :][: len(buffer)]
        buffer[: len(found)] = found
        self._position += len(found)
        return len(found)

    def _fetch(self, wanted: int) -> None:
        goes_on = 0 <= self._position - self._start < 2 * len(self._window)
        size = max(wanted, 2 * len(self._window) if goes_on else 0, _FIRST_WINDOW_BYTES)
        size = min(size, AT_ONCE * CHUNK_BYTES, self._size - self._position)
        try:
            self._window = read(
                self._file, offset=self._position, size=size, chunk=CHUNK_BYTES, concurrent=AT_ONCE, if_match=self._etag
            )
        except FileExistsError:
            raise OSError(errno.EIO, "It changed while it was being read", self.name) from None
        self._start = self._position


@contextmanager
def uploading(
    file: Location, headers: dict[str, Any], chunk_bytes: int, overwrite: bool
) -> Iterator[Callable[[bytes], object]]:
    """Gives `write`. The object appears when the block succeeds."""

    def write(data: bytes) -> None:
        with os_errors(file):
            writer.write(data)

    with os_errors(file):
        options = {"chunk": chunk_bytes, "concurrent": AT_ONCE, "if_not_exists": not overwrite}
        writer = _operator(file, _CHUNK_UPLOAD_SECONDS).open(_path(file), "wb", **options, **headers)
    yield write
    with os_errors(file):
        writer.close()


@contextmanager
def os_errors(subject: object) -> Iterator[None]:
    """Also boto3's. OpenDAL's own text is left out, since the URL in it may hold a token."""
    try:
        yield
    except Exception as error:
        text, library = str(error), type(error).__module__.partition(".")[0]
        if answer := getattr(error, "response", None):
            status, reason = answer["ResponseMetadata"].get("HTTPStatusCode"), answer["Error"].get("Message") or text
        elif library == "opendal" or (type(error) is OSError and error.errno is None):  # The latter from its writers.
            status = int(found[1]) if (found := re.search(r"Parts \{ status: (\d+)", text)) else None
            said = (
                re.search(r'message: "([^"\\]+)', text)
                or re.search(r"Source:\s+(.+)", text)
                or re.search("=> (.+)", text)
            )
            reason = re.sub(r"\?\S+", "", said[1]) if said else f"status {status}" if status else type(error).__name__
        elif library in ("botocore", "s3transfer"):
            status, reason = None, text
        else:
            raise
        if "BlobAlreadyExists" in text:  # Azure's 409. On S3 that status means to try again.
            status = 412
        if status is None:
            raise ConnectionError(f"Cannot reach {subject}: {reason}") from None
        raise OSError(_ERRNO_BY_STATUS.get(status, errno.ECONNABORTED), reason, str(subject)) from None


def _path(file: Location) -> str:
    if not is_reachable(file.key):
        raise OSError(errno.EINVAL, f"It {UNREACHABLE}", file.uri)
    return f"/{file.key}"  # The slash keeps a leading space.


def _operator(place: Location, transfer_seconds: float = _ANSWER_SECONDS) -> Any:
    from opendal.layers import RetryLayer, TimeoutLayer

    operator = _connected(place.scheme, **accounts.options_for(place.scheme, place.bucket))
    retries = RetryLayer(accounts.attempts() - 1, jitter=True, min_delay=0.2)
    return operator.layer(TimeoutLayer(_ANSWER_SECONDS, transfer_seconds)).layer(retries)


@lru_cache(maxsize=64)
def _connected(scheme: str, **options: str) -> Any:
    from opendal import Operator

    operator = Operator(accounts.SERVICES[scheme], **options)
    on_amazon = scheme == "s3" and options.get("endpoint", ".amazonaws.com").endswith(".amazonaws.com")
    if on_amazon and (region := bucket_region(operator)) not in (None, options["region"]):
        options.pop("endpoint", None)
        return Operator("s3", **options | {"region": str(region)})
    return operator


def bucket_region(operator: Any) -> str | None:
    """Amazon answers for a bucket only in its own region, and elsewhere says which that is."""
    from opendal.layers import TimeoutLayer

    try:
        operator.layer(TimeoutLayer(_ANSWER_SECONDS)).stat("flowmark-region")
    except Exception as error:
        if "Parts { status" not in str(error):
            raise
        if found := re.search(r'"x-amz-bucket-region": "([\w-]+)"', str(error)):
            return found[1]
    return None
