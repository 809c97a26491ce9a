"""Temporary folders that do not pile up when their processes are killed. They may hold whole masters.

Each is locked while in use, so one that can be locked is abandoned.
"""

import fcntl
import hashlib
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

DRAFT_SUFFIX = ".flowmark-part"
_SCRATCH_PREFIX = "flowmark-scratch-"
_FOREIGN_DRAFT_SECONDS = 24 * 3600


def scratch_folder() -> AbstractContextManager[Path]:
    remove_abandoned_scratch()
    return _held(Path(tempfile.gettempdir()), _SCRATCH_PREFIX, "")


def draft_folder(target: Path) -> AbstractContextManager[Path]:
    """A hidden folder beside `target`, from which a file can take that name in one step."""
    return _held(target.parent, f".{_tag(target.name)}-{_tag(os.uname().nodename)}-", DRAFT_SUFFIX)


def remove_abandoned_scratch() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*"):
        _remove_unless_held(folder)


def remove_abandoned_drafts(folder: Path) -> None:
    """A folder's lock does not reach across a network, so another machine's drafts must lie untouched for a day."""
    for draft in folder.glob(f".*{DRAFT_SUFFIX}"):
        with suppress(OSError):
            idle_seconds = time.time() - max(each.lstat().st_mtime for each in (draft, *draft.glob("*")))
            if f"-{_tag(os.uname().nodename)}-" in draft.name or idle_seconds > _FOREIGN_DRAFT_SECONDS:
                _remove_unless_held(draft)


def remove_drafts_of(target: Path) -> None:
    """For a caller who knows that an earlier writer of this file died, on whatever machine."""
    for draft in target.parent.glob(f".{_tag(target.name)}-*{DRAFT_SUFFIX}"):
        _remove_unless_held(draft)


def _tag(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


@contextmanager
def _held(parent: Path, prefix: str, suffix: str) -> Iterator[Path]:
    with ExitStack() as stack:
        while True:  # Until it is locked, another run may take a new folder for an abandoned one.
            folder = parent / f"{prefix}{secrets.token_hex(4)}{suffix}"
            folder.mkdir(0o700)
            with suppress(FileNotFoundError):
                stack.enter_context(_locked(folder, fcntl.LOCK_EX))
            if folder.is_dir():
                break
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def _remove_unless_held(path: Path) -> None:
    with suppress(OSError), _locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
        if path.is_dir():
            shutil.rmtree(path)
        else:  # Release 0.1 wrote its drafts as files.
            path.unlink()


@contextmanager
def _locked(path: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)
