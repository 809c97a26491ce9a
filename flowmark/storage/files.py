"""The files that a user names: fetching them, telling whether two are one, and which may not be written."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from flowmark.errors import FlowMarkError, InputError
from flowmark.keys import is_key_file
from flowmark.storage.location import FileName, Location

LEDGER_FOLDER = "flowmark-ledger"


@contextmanager
def fetched(name: FileName) -> Iterator[Path]:
    """A local file as it was named, or a copy of an object that lasts for the block."""
    location = Location.parse(name)
    if location.is_local:
        yield Path(str(name) if isinstance(name, Location) else os.path.expanduser(name))  # noqa: PTH111
        return
    with ExitStack() as stack:
        try:
            if not location.is_file():
                raise InputError(f"{location} does not exist")
            copy = stack.enter_context(location.fetched())
        except (PermissionError, FileNotFoundError) as error:
            raise InputError(f"cannot read {location}: {error.strerror}") from error
        except OSError as error:
            raise FlowMarkError(f"could not fetch {location}: {error.strerror or error}") from error
        with errors_naming(location, instead_of=copy):
            yield copy


@contextmanager
def errors_naming(name: FileName, *, instead_of: Path) -> Iterator[None]:
    """The user has never heard of a temporary file."""
    try:
        yield
    except FlowMarkError as error:
        error.args = tuple(a.replace(str(instead_of), str(name)) if isinstance(a, str) else a for a in error.args)
        raise


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def same_file(first: FileName, second: FileName) -> bool:
    """Whether two names lead to one file or folder, through whatever links, mounts or differences of case."""
    first, second = Location.parse(first), Location.parse(second)
    try:
        return first == second or (first.is_local and second.is_local and Path(first.path).samefile(second.path))
    except OSError:
        return False


def in_ledger(name: FileName) -> bool:
    location = Location.parse(name)
    return LEDGER_FOLDER in (os.path.realpath(location.path) if location.is_local else location.key).lower().split("/")


def check_output(destination: FileName, inputs: Iterable[FileName] = ()) -> None:
    """Refuse to write over one of `inputs` or into one that is a folder, over a key file, or into a ledger."""
    target = Location.parse(destination)
    if target.is_local:
        target = Location.parse(target.path)
    if in_ledger(target):
        raise InputError(f"{destination} is inside a ledger, which holds nothing else; choose another place")
    folders = [Location(target.uri[:end]) for end, letter in enumerate(target.uri) if letter == "/" and end]
    for each in inputs:
        if same_file(target, each):
            raise InputError(f"{destination} is the source itself, which is never written over; choose another name")
        if any(same_file(folder, each) for folder in folders):
            raise InputError(f"{destination} is inside {each}, which this command uses; choose another place")
    if target.is_local and is_key_file(Path(target.path)):
        raise InputError(f"{destination} holds a key, which is never written over; choose another name")
