"""Local folders and S3 prefixes behind one small type."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pyarrow import fs

from flowmark.errors import InputError

S3 = "s3://"
DRAFT_SUFFIX = ".flowmark-part"
_ERRNO_BY_STATUS = {400: errno.EINVAL, 403: errno.EACCES, 404: errno.ENOENT}


@dataclass(frozen=True)
class Entry:
    """A file under a location. A changed file has another size or time."""

    name: str
    size: int
    modified_ns: int


@dataclass(frozen=True)
class Location:
    """A file or folder. Each process reaches S3 with its own AWS variables, so no credentials travel with this."""

    uri: str

    @classmethod
    def parse(cls, text: str | Path) -> "Location":
        text = str(text)
        if text.startswith(S3) and text.removeprefix(S3).strip("/"):
            return cls(text.rstrip("/"))
        if "://" in text:
            raise InputError(f"Cannot use {text!r}: give a local path or s3://BUCKET/PREFIX.")
        return cls(str(Path(text).expanduser().resolve()))

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.uri}/{name}")

    @property
    def is_local(self) -> bool:
        return not self.uri.startswith(S3)

    @property
    def path(self) -> str:
        """The name that `filesystem` knows this by."""
        return self.uri.removeprefix(S3)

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
    def filesystem(self) -> fs.FileSystem:
        return fs.LocalFileSystem() if self.is_local else _bucket(self.bucket)

    def is_file(self) -> bool:
        return self.filesystem.get_file_info(self.path).type == fs.FileType.File

    def is_folder(self) -> bool:
        return self.filesystem.get_file_info(self.path).type == fs.FileType.Directory

    def files(self) -> list[Entry]:
        """Every file at any depth, by relative name, in sorted order."""
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, recursive=True, allow_not_found=True))
        entries = (Entry(each.path[len(self.path) + 1 :], each.size, each.mtime_ns) for each in found if each.is_file)
        return sorted(entries, key=lambda entry: entry.name)

    def delete(self) -> None:
        """Remove this file, if it is there."""
        if self.is_local:
            Path(self.path).unlink(missing_ok=True)
            return
        with s3_client(self) as client:
            client.delete_object(Bucket=self.bucket, Key=self.key)

    def on_disk(self, copy: Path) -> Path:
        """This file if it is local. Otherwise it is downloaded to `copy`."""
        if self.is_local:
            return Path(self.path)
        with s3_client(self) as client, copy.open("wb") as file:
            client.download_fileobj(self.bucket, self.key, file)
        return copy

    def upload(self, path: Path) -> None:
        """Copy a local file here. It appears whole or not at all, and survives a power cut once this returns."""
        if not self.is_local:
            with s3_client(self) as client, path.open("rb") as file:
                client.upload_fileobj(file, self.bucket, self.key)
            return
        target = Path(self.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(self._draft_name(uuid.uuid4().hex))
        try:
            shutil.copyfile(path, draft)
            _sync(draft)
            draft.replace(target)
        except FileNotFoundError as error:
            raise InterruptedError(f"The draft of {self} was removed while it was being written.") from error
        finally:
            draft.unlink(missing_ok=True)
        _sync(target.parent)

    def delete_drafts(self) -> None:
        """Remove what killed uploads of this file left beside it."""
        if self.is_local:
            for draft in Path(self.path).parent.glob(self._draft_name("*")):
                draft.unlink(missing_ok=True)

    def _draft_name(self, token: str) -> str:
        return f".{hashlib.sha256(os.fsencode(self.name)).hexdigest()[:16]}-{token}{DRAFT_SUFFIX}"

    def read_json(self) -> Any:
        with self.filesystem.open_input_file(self.path) as stream:
            try:
                return json.loads(stream.read())
            except ValueError as error:
                raise InputError(f"{self} is not valid JSON: {error}") from error

    def write_json(self, value: Any) -> None:
        with self.staged() as draft:
            draft.write_text(json.dumps(value, indent=1) + "\n")

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A local path to write to. The file appears here whole when the block succeeds, and otherwise not at all."""
        target = Path(self.path)
        if self.is_local:
            target.parent.mkdir(parents=True, exist_ok=True)
        folder = target.parent if self.is_local else Path(tempfile.gettempdir())
        draft = folder / f".{uuid.uuid4().hex}{target.suffix}"
        try:
            yield draft
            if self.is_local:
                draft.replace(target)
            else:
                self.upload(draft)
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def fetched(self) -> Iterator[Path]:
        """This file or folder on the local disk: itself, or a copy that lasts for the block."""
        if self.is_local:
            yield Path(self.path)
            return
        scratch = Path(tempfile.mkdtemp(prefix="flowmark-"))
        try:
            copy = scratch / Path(self.path).name
            for source, target in self._copies(copy):
                target.parent.mkdir(parents=True, exist_ok=True)
                source.on_disk(target)
            yield copy
        finally:
            shutil.rmtree(scratch)

    def _copies(self, copy: Path) -> list[tuple["Location", Path]]:
        if not self.is_folder():
            return [(self, copy)]
        return [(self / entry.name, copy / entry.name) for entry in self.files() if ".." not in entry.name.split("/")]


def data_folder() -> Path:
    """Where runs and MLflow's database are kept unless the user names other places."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "flowmark"


@contextmanager
def s3_client(subject: Location) -> Iterator[Any]:
    """boto3's client, for what pyarrow lacks: paged listings, ETags and uploads of any size. It raises OSError."""
    from botocore.exceptions import BotoCoreError, ClientError
    from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError

    try:
        yield _client()
    except ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        reason = error.response.get("Error", {}).get("Message") or str(error)
        raise OSError(_ERRNO_BY_STATUS.get(status, errno.ECONNABORTED), reason, subject.uri) from error
    except (BotoCoreError, RetriesExceededError, S3DownloadFailedError) as error:
        raise ConnectionError(f"Cannot reach {subject}: {error}") from error


@cache
def _client() -> Any:
    import boto3
    from botocore.config import Config

    config = Config(connect_timeout=10, retries={"mode": "standard"}, max_pool_connections=32)
    return boto3.Session().client("s3", config=config)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@cache
def _bucket(name: str) -> fs.FileSystem:
    # from_uri honours AWS_ENDPOINT_URL and otherwise finds the bucket's region.
    return fs.FileSystem.from_uri(S3 + name)[0]
