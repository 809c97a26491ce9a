"""Which files there are, and their versions: in constant memory, and on S3 up to a thousand to a request."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowmark.storage.s3 import s3_client
from flowmark.storage.scratch import DRAFT_SUFFIX

if TYPE_CHECKING:
    from flowmark.storage.location import Location

_PAGE = 1000
_ONE_FILE_ERRORS = {
    *(errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EISDIR, errno.EEXIST),
    *(errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ, errno.EFBIG, errno.EIO),
}


@dataclass(frozen=True, slots=True)
class State:
    size: int = 0
    version: str | None = None
    """Changes when the file does: its size with its modification time, or on S3 its ETag."""
    problem: str | None = None
    """Why there is no version."""
    modified_ns: int = field(default=0, compare=False)


MISSING = State(problem="does not exist")
IRREGULAR = State(problem="is not a regular file")


def concerns_one_file(error: OSError) -> bool:
    """As opposed to a whole store that is down or full."""
    return error.errno in _ONE_FILE_ERRORS


def walk(root: Location, exclude: Location | None = None, *, deep: bool = True) -> Iterator[tuple[str, State]]:
    """Every file under `root` but drafts and those in `exclude`, by relative name, in no order. Links are followed."""
    if not root.is_local:
        return _walk_bucket(root, exclude, deep)
    folders = [Path(each.path) for each in (root, exclude) if each and each.is_local and Path(each.path).is_dir()]
    if Path(root.path) not in folders:
        return iter(())
    return _walk_folder(root.path, "", {_identity(folder.stat()) for folder in folders}, deep)


def state_of(file: Location) -> State:
    if file.is_local:
        try:
            return _local_state(Path(file.path).stat())
        except OSError as error:
            return _unreadable(error)
    try:
        with s3_client(file) as client:
            head = client.head_object(Bucket=file.bucket, Key=file.key)
    except FileNotFoundError:
        return MISSING
    except PermissionError:  # S3's answer for a missing object too, to those who may list only some prefixes.
        return next(states_of([file]))
    return _object_state(head["ContentLength"], head["ETag"], head["LastModified"])


def states_of(files: Iterable[Location]) -> Iterator[State]:
    """`state_of` each file. They must come sorted."""
    for bucket, group in groupby(files, lambda file: None if file.is_local else file.bucket):
        if bucket is None:
            yield from map(state_of, group)
            continue
        while chunk := list(islice(group, _PAGE)):
            found = _find_objects(chunk)
            yield from (found.get(file.key, MISSING) for file in chunk)


def _find_objects(files: list[Location]) -> dict[str, State]:
    """Lists the stretches of a bucket in which the files lie, in pages that shrink where they are far apart."""
    wanted = {file.key for file in files}
    waiting, found = sorted(wanted, reverse=True), dict[str, State]()
    prefix, listed_to, page_size = os.path.commonprefix(waiting), "", _PAGE  # noqa: RUF071
    with suppress(FileNotFoundError), s3_client(files[0]) as client:
        while waiting:
            start = max(listed_to, waiting[-1][:-1], prefix[:-1])
            after = {"StartAfter": start} if start.startswith(prefix) else {}
            page = client.list_objects_v2(Bucket=files[0].bucket, Prefix=prefix, MaxKeys=page_size, **after)
            objects = page.get("Contents", [])
            hits = {each["Key"]: _listed_state(each) for each in objects if each["Key"] in wanted}
            found |= hits
            if not page["IsTruncated"]:
                break
            listed_to = objects[-1]["Key"] if objects else listed_to
            page_size = min(_PAGE, 50 * (len(hits) + 1)) if objects else _PAGE
            while waiting and waiting[-1] <= listed_to:
                waiting.pop()
    return found


def _walk_bucket(root: Location, exclude: Location | None, deep: bool) -> Iterator[tuple[str, State]]:
    prefix = f"{root.key}/" if root.key else ""
    excluded = exclude.uri.removeprefix(f"{root}/") + "/" if exclude else None
    options: dict[str, Any] = {} if deep else {"Delimiter": "/"}
    with suppress(FileNotFoundError), s3_client(root) as client:
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=root.bucket, Prefix=prefix, **options):
            for each in page.get("Contents", []):
                name = each["Key"].removeprefix(prefix)
                stands_for_folder = each["Key"].endswith("/") and not each["Size"]
                if not stands_for_folder and not (excluded and name.startswith(excluded)):
                    yield name, _listed_state(each)


def _walk_folder(path: str, prefix: str, barred: set[tuple[int, int]], deep: bool) -> Iterator[tuple[str, State]]:
    """The folders above are among the `barred`, so that a link to one of them makes no loop."""
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.name.endswith(DRAFT_SUFFIX):
                continue
            name = prefix + entry.name
            try:
                status = entry.stat()
                if not stat.S_ISDIR(status.st_mode):
                    yield name, _local_state(status)
                elif deep and _identity(status) not in barred:
                    yield from _walk_folder(entry.path, f"{name}/", barred | {_identity(status)}, deep)
            except OSError as error:
                yield name, _unreadable(error)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _local_state(status: os.stat_result) -> State:
    if not stat.S_ISREG(status.st_mode):
        return IRREGULAR
    return State(status.st_size, f"{status.st_size}-{status.st_mtime_ns}", None, status.st_mtime_ns)


def _listed_state(listed: dict[str, Any]) -> State:
    return _object_state(listed["Size"], listed["ETag"], listed["LastModified"])


def _object_state(size: int, etag: str, modified: datetime) -> State:
    return State(size, f"{size}-" + etag.strip('"'), None, round(modified.timestamp() * 1000) * 1_000_000)


def _unreadable(error: OSError) -> State:
    if not concerns_one_file(error):
        raise error
    return MISSING if error.errno == errno.ENOENT else State(problem=f"cannot be read: {error.strerror}")
