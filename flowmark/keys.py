"""The secret key: where it is kept, and the byte streams that the mark derives from it."""

import hashlib
import os
import re
import secrets
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from flowmark.errors import InputError

KEY_BYTES = 32
KEY_VARIABLE = "FLOWMARK_KEY"
_FILE_HEADER = "# flowmark key, format 1"
_MAX_FILE_BYTES = 4096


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

    def stream(self, label: str, length: int, context: bytes = b"") -> bytes:
        return hashlib.shake_256(b"flowmark/1/" + label.encode() + b"\0" + self.secret + context).digest(length)

    def bits(self, label: str, count: int, context: bytes = b"") -> np.ndarray:
        """`count` bits (a multiple of 8) of a stream, most significant first."""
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
    if re.fullmatch(f"(0x)?[0-9a-fA-F]{{{2 * KEY_BYTES}}}", str(path)) and not path.exists():
        raise InputError(f"The key file's name looks like a key. Put the key in a file or in {KEY_VARIABLE}.")
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return Key.parse(file.read(_MAX_FILE_BYTES), f"The key file {path}")
    except OSError as error:
        raise InputError(f"Cannot read the key file {path}: {error.strerror}.") from error


def _create(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(f"{_FILE_HEADER}\n{Key.generate().secret.hex()}\n")
        draft.flush()
        os.fsync(draft.fileno())
        try:
            # A link never replaces a file, so two first runs end up with the same key.
            path.hardlink_to(draft.name)
        except FileExistsError:
            return
    print(f"Created a new key in {path}. Back it up: marks cannot be read without it.", file=sys.stderr)


KeySource = Key | str | os.PathLike[str] | None
"""A key, the path of a key file, or None for the usual places."""


def resolve_key(source: KeySource, *, create: bool = False) -> Key:
    return source if isinstance(source, Key) else load_key(source, create=create)
