"""The key for work that marks many files."""

import os
from pathlib import Path

from flowmark.errors import InputError
from flowmark.keys import KEY_VARIABLE, Key, default_key_path, load_key


def existing_key(key_file: Path | None) -> Key:
    if key_file is None and KEY_VARIABLE not in os.environ and not default_key_path().exists():
        raise InputError(
            f"No key: pass --key-file, set {KEY_VARIABLE}, or put the marking key in {default_key_path()}. "
            "An archive or a service never creates one, since it could be lost with the node. `flowmark embed` does, "
            "and so does `(umask 077; openssl rand -hex 32 > flowmark.key)`. Back it up."
        )
    return load_key(key_file)
