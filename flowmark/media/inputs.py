"""What a user may give as media to read: a file, an object, a pipe or a playlist."""

import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from flowmark.errors import InputError
from flowmark.media.playlists.joining import PLAYLIST_READERS, join_playlist
from flowmark.storage.files import errors_naming, fetched
from flowmark.storage.location import FileName, Location
from flowmark.storage.scratch import scratch_folder

MediaName = FileName | BinaryIO
"""The text "-" is standard input or output. A Path of that name is a file."""


def is_open_file(name: MediaName) -> bool:
    return name == "-" or not isinstance(name, str | os.PathLike | Location)


def is_piped_in(name: MediaName) -> bool:
    """Whether it can be read only once, in order. A shell's `<(command)` and /dev/stdin are named pipes."""
    with suppress(OSError, TypeError, ValueError):
        return is_open_file(name) or stat.S_ISFIFO(os.stat(cast(str, name)).st_mode)  # noqa: PTH116
    return False


def shown_name(name: MediaName) -> str:
    return "standard input" if name == "-" else "the input" if is_open_file(name) else str(name)


@contextmanager
def opened_pipe(name: MediaName) -> Iterator[BinaryIO]:
    if name == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError('"-" stands for standard input, but nothing is piped to it.')
        yield sys.stdin.buffer
    elif is_open_file(name):
        yield cast(BinaryIO, name)
    else:
        with Path(cast(str, name)).open("rb") as file:
            yield file


@contextmanager
def as_file(name: MediaName, *, sound: bool = True) -> Iterator[Path]:
    """A local file that lasts for the block. Without `sound`, a playlist's separate sound is left out."""
    if is_piped_in(name):
        with scratch_folder() as scratch:
            with opened_pipe(name) as pipe, (path := scratch / "piped input").open("wb") as file:
                shutil.copyfileobj(pipe, file)
            with errors_naming(shown_name(name), instead_of=path):
                yield path
        return
    with fetched(name := cast(FileName, name)) as path:
        if path.suffix.lower() in PLAYLIST_READERS and Location.parse(name).is_local and path.is_file():
            with scratch_folder() as scratch:
                joined = join_playlist(path, scratch, sound=sound)
                with errors_naming(name, instead_of=joined):
                    yield joined
        else:
            yield path
