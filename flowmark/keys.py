"""The secret key: where it is kept, and the byte streams that the mark derives from it."""

import hashlib
import os
import re
import secrets
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from flowmark.errors import InputError
from flowmark.storage.location import Location

if TYPE_CHECKING:
    import numpy as np

KEY_BYTES = 32
KEY_VARIABLE = "FLOWMARK_KEY"
_FILE_HEADER = "# flowmark key, format 1"
_MAX_FILE_BYTES = 4096
# Three quarters of a key or more, however it is spaced. IDs, UUIDs and MD5 hashes are shorter.
_KEY_LIKE = re.compile(r"(?:[0-9a-fA-F](?:[\s:_-]|\\[nrt])*){47,}[0-9a-fA-F]")


@dataclass(frozen=True)
class Key:
    """256 secret bits. Only the fingerprint is ever shown."""

    secret: bytes = field(repr=False)

    def __post_init__(self) -> None:
        if len(self.secret) != KEY_BYTES:
            raise InputError(f"A key has {KEY_BYTES} bytes, not {len(self.secret)}.")

    def __repr__(self) -> str:
        return f"Key(fingerprint={self.fingerprint})"

    @classmethod
    def generate(cls) -> "Key":
        return cls(secrets.token_bytes(KEY_BYTES))

    @classmethod
    def parse(cls, text: str, origin: str = "The key") -> "Key":
        """Read 64 hex digits, ignoring `#` lines and white space. Errors never quote the text."""
        digits = re.sub(r"\s", "", re.sub(r"(?m)^\s*#.*$", "", text)).lower().removeprefix("0x")
        if not re.fullmatch(f"[0-9a-f]{{{2 * KEY_BYTES}}}", digits):
            raise InputError(f"{origin} must hold exactly {2 * KEY_BYTES} hex digits.")
        return cls(bytes.fromhex(digits))

    @property
    def fingerprint(self) -> str:
        return self.stream("fingerprint", 8).hex()

    def appears_in(self, text: str) -> bool:
        return self.secret.hex() in re.sub(r"[\s:_-]", "", text).lower()

    def stream(self, label: str, length: int, context: bytes = b"") -> bytes:
        return hashlib.shake_256(b"flowmark/1/" + label.encode() + b"\0" + self.secret + context).digest(length)

    def bits(self, label: str, count: int, context: bytes = b"") -> "np.ndarray":
        """`count` bits (a multiple of 8) of a stream, most significant first."""
        import numpy as np

        return np.unpackbits(np.frombuffer(self.stream(label, count // 8, context), np.uint8))


def default_key_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "flowmark" / "key"


def load_key(key_file: str | os.PathLike[str] | None = None, *, create: bool = False) -> Key:
    """The key in `key_file`, else in FLOWMARK_KEY, else in the user's config folder.

    With `create`, the last is made if missing. A named file is never made: a typing slip would start a second key.
    """
    if key_file is not None:
        return _read(Path(key_file))
    if KEY_VARIABLE in os.environ:
        return Key.parse(os.environ[KEY_VARIABLE], KEY_VARIABLE)
    path = default_key_path()
    if not path.exists():
        if not create:
            raise InputError(f"No key: pass --key-file, set {KEY_VARIABLE}, or put the marking key in {path}.")
        _create(path)
    return _read(path)


def _read(path: Path) -> Key:
    if _KEY_LIKE.search(str(path)) and not os.path.exists(path):  # noqa: PTH110  pathlib raises on a long name.
        raise InputError(f"The key file's name looks like a key. Put the key in a file or in {KEY_VARIABLE}.")
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return Key.parse(file.read(_MAX_FILE_BYTES), f"The key file {path}")
    except OSError as error:
        raise InputError(f"Cannot read the key file {path}: {error.strerror}.") from error


def _create(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    try:
        with Location.parse(path).staged(overwrite=False) as draft:
            draft.touch(0o600)
            draft.write_text(f"{_FILE_HEADER}\n{Key.generate().secret.hex()}\n")
    except FileExistsError:  # Two first runs end up with the same key.
        return
    print(f"Created a new key in {path}. Back it up: marks cannot be read without it.", file=sys.stderr)


KeySource = Key | str | os.PathLike[str] | None
"""A key, the path of a key file, or None for the usual places."""
KeySources = KeySource | Iterable[KeySource]


def resolve_key(source: KeySource, *, create: bool = False) -> Key:
    return source if isinstance(source, Key) else load_key(source, create=create)


def resolve_keys(sources: KeySources) -> list[Key]:
    """Each different key once, in the order given."""
    each = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]
    return list(dict.fromkeys(map(resolve_key, each or [None])))


def is_key_file(path: Path) -> bool:
    with suppress(InputError, OSError):
        return path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES and bool(_read(path))
    return False


def hide_keys(text: str) -> str:
    """For messages that quote what the user typed, which may have been a key in the wrong place."""
    return _KEY_LIKE.sub("(hidden: it looks like a key)", text)


def looks_like_key(text: str) -> bool:
    return bool(_KEY_LIKE.fullmatch(text.removeprefix(_FILE_HEADER).strip().removeprefix("0x")))
