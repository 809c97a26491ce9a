"""Local folders and S3 prefixes behind one small type."""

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
    def filesystem(self) -> fs.FileSystem:
        return fs.LocalFileSystem() if self.is_local else _bucket(self.path.partition("/")[0])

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
        self.filesystem.delete_file(self.path)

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
                fs.copy_files(str(draft), self.path, fs.LocalFileSystem(), self.filesystem)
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
                fs.copy_files(source.path, str(target), self.filesystem, fs.LocalFileSystem())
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


@cache
def _bucket(name: str) -> fs.FileSystem:
    # from_uri honours AWS_ENDPOINT_URL and otherwise finds the bucket's region.
    return fs.FileSystem.from_uri(S3 + name)[0]
