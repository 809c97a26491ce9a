"""Local folders and object storage behind one small type."""

import errno
import io
import json
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from flowmark.errors import InputError
from flowmark.storage import accounts, objects, s3
from flowmark.storage.attributes import Attributes
from flowmark.storage.listing import IRREGULAR, MISSING, state_of, walk
from flowmark.storage.scratch import draft_folder, remove_drafts_of, scratch_folder

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

SCHEMES = tuple(f"{scheme}://" for scheme in accounts.SERVICES)
_CHUNKS = 9000  # S3 and Google take 10,000 for an object.


@dataclass(frozen=True)
class Entry:
    """A file under a location. A changed file has another size or time."""

    name: str
    size: int
    modified_ns: int


@dataclass(frozen=True)
class Location:
    """A file or folder. No credentials travel with it."""

    uri: str

    @classmethod
    def parse(cls, name: "FileName") -> "Location":
        if isinstance(name, Location):
            return name
        text = os.fspath(name)
        if text.startswith(SCHEMES) and text.partition("://")[2].strip("/"):
            return cls(text.rstrip("/"))
        if "://" in text or "\0" in text:
            raise InputError(f"Cannot use {text!r}: give a local path, or BUCKET/PREFIX after s3://, gs:// or az://.")
        return cls(os.path.realpath(os.path.expanduser(text)))  # noqa: PTH111  pathlib raises on "~a.mp4" and on loops.

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.uri}/{name}")

    @property
    def is_local(self) -> bool:
        return not self.uri.startswith(SCHEMES)

    @property
    def scheme(self) -> str:
        """s3, gs or az, or empty if it is local."""
        return "" if self.is_local else self.uri.partition("://")[0]

    @property
    def path(self) -> str:
        """The name that `filesystem` knows this by."""
        return self.uri if self.is_local else self.uri.partition("://")[2]

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.uri.rpartition("/")[0])

    @property
    def bucket(self) -> str:
        return self.path.partition("/")[0]

    @property
    def key(self) -> str:
        """The name within the bucket."""
        return self.path.partition("/")[2]

    @property
    def filesystem(self) -> "FileSystem":
        """For Ray Train, which takes no other."""
        return _filesystem(self.scheme, "" if self.is_local else self.bucket)

    def is_file(self) -> bool:
        return bool((self.is_local or self.key) and state_of(self).version)

    def is_folder(self) -> bool:
        return Path(self.path).is_dir() if self.is_local else any(walk(self))

    def files(self) -> list[Entry]:
        """Every file at any depth, by relative name, in sorted order."""
        found = {name: state for name, state in walk(self) if state not in (MISSING, IRREGULAR)}
        return [Entry(name, found[name].size, found[name].modified_ns) for name in sorted(found)]

    def delete(self) -> None:
        """Remove this file, if it is there."""
        if self.is_local:
            Path(self.path).unlink(missing_ok=True)
        else:
            objects.delete(self)

    def delete_folder(self) -> None:
        """Remove all that is under this name, if anything is."""
        if self.is_local:
            shutil.rmtree(self.path, ignore_errors=True)
            return
        with ThreadPoolExecutor(objects.AT_ONCE) as threads:
            list(threads.map(Location.delete, [self / name for name, _ in walk(self)]))

    def open(self) -> BinaryIO:
        """To read and seek in. An object is fetched by ranges, and reading fails if it is replaced meanwhile."""
        return Path(self.path).open("rb") if self.is_local else io.BufferedReader(objects.RangedReader(self))

    def read_bytes(self) -> bytes:
        return Path(self.path).read_bytes() if self.is_local else objects.read(self)

    def read_json(self) -> Any:
        try:
            return json.loads(self.read_bytes())
        except ValueError as error:
            raise InputError(f"{self} is not valid JSON: {error}") from error

    def on_disk(self, copy: Path) -> Path:
        """This file if it is local. Otherwise it is downloaded to `copy`."""
        if self.is_local:
            return Path(self.path)
        with objects.RangedReader(self) as source, copy.open("wb") as file:
            shutil.copyfileobj(source, file, objects.CHUNK_BYTES)
        return copy

    @contextmanager
    def fetched(self) -> Iterator[Path]:
        """This file or folder on the local disk: itself, or a copy that lasts for the block."""
        if self.is_local:
            yield Path(self.path)
            return
        with scratch_folder() as scratch:
            copy = scratch / _short(self.name)
            names = [] if self.is_file() else [name for name, _ in walk(self) if {"", ".."}.isdisjoint(name.split("/"))]
            for source, target in [(self / name, copy / name) for name in names] or [(self, copy)]:
                target.parent.mkdir(parents=True, exist_ok=True)
                source.on_disk(target)
            yield copy

    @contextmanager
    def draft(self, name: str | None = None) -> Iterator[Path]:
        """A local path to write to and then `publish`. It is gone after the block."""
        with draft_folder(Path(self.path)) if self.is_local else scratch_folder() as folder:
            yield folder / _short(name or self.name)

    def publish(self, draft: Path, attributes: Attributes | None = None, *, overwrite: bool = True) -> None:
        """Give a draft this name. It appears whole or not at all, and survives a power cut once this returns."""
        if not self.is_local:
            size = draft.stat().st_size
            with draft.open("rb") as source, self.writing(attributes, overwrite=overwrite, most_bytes=size) as file:
                shutil.copyfileobj(source, file, objects.CHUNK_BYTES)
            return
        target = Path(self.path)
        try:
            _sync(draft)
            if overwrite:
                with suppress(OSError):
                    shutil.copymode(target, draft)
                draft.replace(target)
            else:
                _create(target, draft)
        except FileNotFoundError as error:
            raise InterruptedError(f"The draft of {self} was removed while it was being written.") from error
        with suppress(PermissionError):  # A drop folder may be written but not read.
            _sync(target.parent)

    @contextmanager
    def staged(self, attributes: Attributes | None = None, *, overwrite: bool = True) -> Iterator[Path]:
        """A draft that is published when the block succeeds. Missing folders are made."""
        if self.is_local:
            Path(self.path).parent.mkdir(parents=True, exist_ok=True)
        with self.draft() as draft:
            yield draft
            self.publish(draft, attributes, overwrite=overwrite)

    @contextmanager
    def writing(
        self, attributes: Attributes | None = None, *, overwrite: bool = True, most_bytes: int = 256 << 30
    ) -> Iterator[BinaryIO]:
        """A file to write from start to end, which is published when the block succeeds. An object takes no disk.

        It goes up in chunks of 8 MiB, or of a 9,000th of `most_bytes` if that is more.
        """
        if self.is_local:
            with self.staged(overwrite=overwrite) as draft, draft.open("wb") as local:
                yield local
            return
        headers = attributes.headers if attributes else {}
        uploading = s3.uploading if s3.is_needed(self, headers) else objects.uploading
        with uploading(self, headers, max(objects.CHUNK_BYTES, most_bytes // _CHUNKS), overwrite) as write:
            yield _Inlet(write)  # type: ignore[misc]

    def upload(self, path: Path, attributes: Attributes | None = None, *, overwrite: bool = True) -> None:
        """Copy a local file here. Without `overwrite`, FileExistsError tells all but one of several writers."""
        if not self.is_local:
            self.publish(path, attributes, overwrite=overwrite)
            return
        with self.staged(overwrite=overwrite) as draft:
            shutil.copyfile(path, draft)

    def write_json(self, value: Any) -> None:
        with self.staged() as draft:
            draft.write_text(json.dumps(value, indent=1) + "\n")

    def delete_drafts(self) -> None:
        """Remove what killed writers of this file left beside it."""
        if self.is_local:
            remove_drafts_of(Path(self.path))


class _Inlet(io.RawIOBase):
    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write, self._written = write, 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, data: Any) -> int:
        self._write(data := bytes(data))
        self._written += len(data)
        return len(data)


FileName = str | os.PathLike[str] | Location
"""A local path or an s3://, gs:// or az:// address."""


def data_folder() -> Path:
    """Where the ledger, runs and MLflow's database are kept unless the user names other places."""
    try:
        return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "flowmark"
    except RuntimeError:
        raise FileNotFoundError(errno.ENOENT, "this user has no home folder, and XDG_DATA_HOME is not set") from None


def _short(name: str) -> str:
    """An object's name may be longer than a file's, or be one that no file can have."""
    return os.fsdecode(os.fsencode(name)[-255:]) if name.strip(".") else "file"


def _create(target: Path, draft: Path) -> None:
    """Unlike a rename, a link cannot replace a file that appeared meanwhile. Some file systems have no links."""
    try:
        target.hardlink_to(draft)
    except OSError:
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target)) from None
        draft.replace(target)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@cache
def _filesystem(scheme: str, bucket: str) -> "FileSystem":
    from pyarrow import fs

    if not scheme:
        return fs.LocalFileSystem()
    if scheme == "az":
        options = accounts.options_for(scheme, bucket)
        return fs.AzureFileSystem(**{name: options.get(name) for name in ("account_name", "account_key", "sas_token")})
    # from_uri honours AWS_ENDPOINT_URL and otherwise finds the bucket's region.
    return fs.FileSystem.from_uri(f"{scheme}://{bucket}")[0]
