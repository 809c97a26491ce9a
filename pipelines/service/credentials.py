"""The keys and the token, and the rule that only loopback may go without a token."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from flowmark.errors import InputError
from flowmark.keys import Key
from pipelines.keys import existing_key

TOKEN_VARIABLE = "FLOWMARK_TOKEN"


@dataclass(frozen=True)
class Credentials:
    keys: tuple[Key, ...]
    """The first marks. All are tried in reading."""
    token: str | None = field(default=None, repr=False)

    @classmethod
    def load(cls, key_files: tuple[str, ...]) -> "Credentials":
        token = os.environ.get(TOKEN_VARIABLE, "").strip() or None  # A Secret made from a file ends in a newline.
        if token and not re.fullmatch("[ -~]+", token):
            raise InputError(f"{TOKEN_VARIABLE} must be one line of ASCII, so that it fits in a header.")
        return cls(tuple(existing_key(Path(file)) for file in key_files) or (existing_key(None),), token)

    def check_address(self, host: str) -> None:
        if self.token is None and not is_loopback(host):
            raise InputError(f"Listening on {host!r} needs a token: set {TOKEN_VARIABLE}, or listen on 127.0.0.1.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
