"""Which files there are, and their versions: in constant memory, and in a bucket up to a thousand to a request."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowmark.storage import objects
from flowmark.storage.scratch import DRAFT_SUFFIX

if TYPE_CHECKING:
    from flowmark.storage.location import Location

PARTS_FOLDER = ".flowmark-parts"
"""In an archive's destination, the finished parts of long files."""
_PAGE = objects.PAGE
_LOOK_UPS_AT_ONCE = 32
_ONE_FILE_ERRORS = {
    *(errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EISDIR, errno.EEXIST),
    *(errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ, errno.EFBIG, errno.EIO),
}


@dataclass(frozen=True, slots=True)
class State:
    size: int = 0
    version: str | None = None
    """Changes when the file does: its size with its modification time, or an object's ETag."""
    problem: str | None = None
    """Why there is no version."""
    modified_ns: int = field(default=0, compare=False)


MISSING = State(problem="does not exist")
IRREGULAR = State(problem="is not a regular file")


def concerns_one_file(error: OSError) -> bool:
    """As opposed to a whole store that is down or full."""
    return error.errno in _ONE_FILE_ERRORS


def walk(root: Location, exclude: Location | None = None, *, deep: bool = True) -> Iterator[tuple[str, State]]:
    """Every file under `root` but drafts, parts and those in `exclude`, by relative name. Links are followed."""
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
    if not objects.is_reachable(file.key):
        return State(problem=objects.UNREACHABLE)
    try:
        return _object_state(objects.stat(file))
    except FileNotFoundError:
        return MISSING
    except PermissionError:  # S3's answer for a missing object too, to those who may list only some prefixes.
        if file.scheme != "s3":
            raise
        return next(states_of([file]))


def states_of(files: Iterable[Location]) -> Iterator[State]:
    """`state_of` each file. They must come sorted."""
    for (scheme, _), group in groupby(files, lambda file: (file.scheme, file.scheme and file.bucket)):
        if not scheme:
            yield from map(state_of, group)
            continue
        while chunk := list(islice(group, _PAGE)):
            if scheme == "az":  # Its listings cannot start at a name.
                with ThreadPoolExecutor(_LOOK_UPS_AT_ONCE) as threads:
                    states = list(threads.map(state_of, chunk))
                yield from states
                continue
            found = _find_objects(chunk[0], {file.key for file in chunk if objects.is_reachable(file.key)})
            yield from (found.get(file.key) or state_of(file) for file in chunk)


def _find_objects(place: Location, wanted: set[str]) -> dict[str, State]:
    """Lists the stretches of a bucket in which the keys lie, in pages that shrink where they are far apart."""
    waiting, found = sorted(wanted, reverse=True), dict.fromkeys(wanted, MISSING)
    prefix, listed_to, page_size = os.path.commonprefix(waiting), "", _PAGE  # noqa: RUF071
    with suppress(FileNotFoundError):
        while waiting:
            start = max(listed_to, waiting[-1][:-1])
            page = next(objects.pages(place, prefix, size=page_size, after=start if start.startswith(prefix) else ""))
            hits = {each.path: _object_state(each.metadata) for each in page if each.path in wanted}
            found |= hits
            if len(page) < page_size:
                break
            listed_to, page_size = page[-1].path, min(_PAGE, 50 * (len(hits) + 1))
            while waiting and waiting[-1] <= listed_to:
                waiting.pop()
    return found


def _walk_bucket(root: Location, exclude: Location | None, deep: bool) -> Iterator[tuple[str, State]]:
    if root.key and not objects.is_reachable(f"{root.key}/name"):
        raise OSError(errno.EINVAL, f"It {objects.UNREACHABLE}", root.uri)
    prefix = f"{root.key}/" if root.key else ""
    excluded = exclude.uri.removeprefix(f"{root}/") + "/" if exclude else None
    with suppress(FileNotFoundError):
        for each in chain.from_iterable(objects.pages(root, prefix, deep=deep)):
            name = each.path.removeprefix(prefix)
            stands_for_folder = each.path.endswith("/") and not each.metadata.content_length
            if not (stands_for_folder or (excluded and name.startswith(excluded)) or f"/{PARTS_FOLDER}/" in f"/{name}"):
                yield name, _object_state(each.metadata) if objects.is_reachable(each.path) else state_of(root / name)


def _walk_folder(path: str, prefix: str, barred: set[tuple[int, int]], deep: bool) -> Iterator[tuple[str, State]]:
    """The folders above are among the `barred`, so that a link to one of them makes no loop."""
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.name.endswith(DRAFT_SUFFIX) or entry.name == PARTS_FOLDER:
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


def _object_state(found: Any) -> State:
    size, modified_ns = found.content_length, round(found.last_modified.timestamp() * 1000) * 1_000_000
    return State(size, f"{size}-" + found.etag.strip('"'), None, modified_ns)


def _unreadable(error: OSError) -> State:
    if not concerns_one_file(error):
        raise error
    return MISSING if error.errno == errno.ENOENT else State(problem=f"cannot be read: {error.strerror}")
