"""The folder of a playlist, outside which nothing is opened."""

import os
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from flowmark.errors import InputError

_ELSEWHERE = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*:|/")
_MOST_PLAYLIST_BYTES = 64 << 20


@dataclass(frozen=True)
class Piece:
    """A segment or its header: a file, or a range of one."""

    address: str
    start: int = 0
    length: int | None = None


@dataclass(frozen=True)
class Renditions:
    """Each is worked out as it is read, and raises InputError then if it cannot be used."""

    videos: list[Iterable[Piece]]  # The best first.
    sounds: list[Iterable[Piece]]


def join(base: str, reference: str) -> str:
    """The address that `reference` means in the document at `base`. Unlike urljoin, it keeps a `..` that leads out."""
    reference = re.split("[?#]", reference.strip())[0]
    return reference if _ELSEWHERE.match(reference) else posixpath.join(posixpath.dirname(base), reference)


class Folder:
    def __init__(self, path: Path) -> None:
        self._root = path.resolve()

    def file(self, address: str) -> Path:
        name = unquote(address, errors="surrogateescape")
        is_relative = not _ELSEWHERE.match(address) and "\0" not in name
        if not is_relative or not (path := Path(os.path.realpath(self._root / name))).is_relative_to(self._root):
            raise InputError(f"it names {address}, which is outside its folder and so is not followed")
        if not os.path.isfile(path):  # noqa: PTH113  pathlib raises on a long name.
            raise InputError(f"it names {address}, which is not in its folder")
        return path

    def has(self, address: str) -> bool:
        try:
            return bool(self.file(address))
        except InputError:
            return False


def playlist_bytes(path: Path) -> bytes:
    if path.stat().st_size > _MOST_PLAYLIST_BYTES:
        raise InputError(f"{path.name} is too large for a playlist")
    return path.read_bytes()
