"""Temporary folders that do not pile up when their processes are killed. They may hold whole masters."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "flowmark-scratch-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder that is locked while in use. Those that no process holds any more are removed first."""
    for abandoned in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), _locked(abandoned):
            shutil.rmtree(abandoned)
    unnamed = Path(tempfile.mkdtemp())
    with _locked(unnamed):
        folder = unnamed.rename(unnamed.with_name(_PREFIX + unnamed.name))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
