"""Which files there are, and their versions: in constant memory, and on S3 up to a thousand to a request."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from flowmark.storage.location import Location, s3_client

_PAGE = 1000
_ONE_FILE_ERRORS = {
    *(errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EISDIR, errno.EEXIST),
    *(errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ, errno.EFBIG, errno.EIO),
}


class State(NamedTuple):
    size: int = 0
    version: str | None = None
    """Changes when the file does: its size with its modification time, or on S3 its ETag."""
    problem: str | None = None
    """Why there is no version."""


MISSING = State(problem="does not exist")


def concerns_one_file(error: OSError) -> bool:
    """As opposed to a whole store that is down or full."""
    return error.errno in _ONE_FILE_ERRORS


def walk(root: Location, exclude: Location | None = None, *, deep: bool = True) -> Iterator[tuple[str, State]]:
    """Every file under `root` but outside the folder `exclude`, by relative name, in no order. Links are followed."""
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
    return _object_state(head["ContentLength"], head["ETag"])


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
            hits = {each["Key"]: _object_state(each["Size"], each["ETag"]) for each in objects if each["Key"] in wanted}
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
                    yield name, _object_state(each["Size"], each["ETag"])


def _walk_folder(path: str, prefix: str, barred: set[tuple[int, int]], deep: bool) -> Iterator[tuple[str, State]]:
    """The folders above are among the `barred`, so that a link to one of them makes no loop."""
    with os.scandir(path) as entries:
        for entry in entries:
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
        return State(problem="is not a regular file")
    return State(status.st_size, f"{status.st_size}-{status.st_mtime_ns}")


def _object_state(size: int, etag: str) -> State:
    return State(size, f"{size}-" + etag.strip('"'))


def _unreadable(error: OSError) -> State:
    if not concerns_one_file(error):
        raise error
    return MISSING if error.errno == errno.ENOENT else State(problem=f"cannot be read: {error.strerror}")
