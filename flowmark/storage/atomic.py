"""Writing a file so that it appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import av

from flowmark.errors import FlowMarkError, InputError


@contextmanager
def atomic_output(source: Path, destination: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a hidden file beside `destination`, which takes its place if the block ends without an exception."""
    target = Path(os.path.realpath(destination))
    temporary = target.with_name(f".flowmark-{secrets.token_hex(8)}{destination.suffix}")
    try:
        try:
            _check_destination(source, destination, overwrite)
            temporary.touch(exist_ok=False)
        except OSError as error:
            raise InputError(f"cannot write {destination}: {error.strerror}") from error
        yield temporary
        with write_errors_named(destination):
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            if overwrite and target.exists():
                shutil.copymode(target, temporary)
            if overwrite or not _linked(temporary, target):
                _check_destination(source, destination, overwrite)
                temporary.replace(target)
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def write_errors_named(destination: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, av.FFmpegError) as error:
        raise FlowMarkError(f"could not write {destination}: {error.strerror or error}") from error


def _check_destination(source: Path, destination: Path, overwrite: bool) -> None:
    if not destination.parent.is_dir():
        raise InputError(f"cannot write {destination}: the folder {destination.parent} does not exist")
    if not destination.exists():
        return
    if destination.samefile(source):
        raise InputError(f"{destination} is the source itself, which is never written over; choose another name")
    if not destination.is_file():
        raise InputError(f"{destination} is not a regular file; give the name of the file to write")
    if not overwrite:
        raise InputError(f"{destination} already exists; choose another name, or ask to overwrite it")


def _linked(temporary: Path, target: Path) -> bool:
    """Unlike a rename, a link cannot replace a file that appeared meanwhile. Some file systems have no links."""
    try:
        target.hardlink_to(temporary)
    except OSError:
        return False
    return True
