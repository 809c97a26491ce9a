"""A ledger: a folder of Parquet files, on a disk or on S3.

No file in it ever changes. Writers add small ones, and merging writes a file of the same rows before it deletes those
that it read. So any number of runs may write, merge, read and be killed at once.
"""

import heapq
import os
import re
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from flowmark.errors import InputError, UnrecordedError
from flowmark.keys import Key
from flowmark.ledger.rows import Row, settle, storable, time_after
from flowmark.storage.files import LEDGER_FOLDER as FOLDER
from flowmark.storage.listing import MISSING, state_of, walk
from flowmark.storage.location import FileName, Location, data_folder
from flowmark.storage.scratch import remove_abandoned_drafts, scratch_folder

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

LEDGER_VARIABLE = "FLOWMARK_LEDGER"
_MERGED, _JOURNAL, _SUFFIX = "ledger-", "journal-", ".parquet"
_OWN_NAME = re.compile(rf"({_MERGED}|{_JOURNAL})\d+-[0-9a-f]{{8}}{_SUFFIX}")
_SMALL_BYTES = 500_000
_TIERS = (range(64_000), range(64_000, _SMALL_BYTES))
"""Sizes of file that are merged with each other: up to about 600 rows, and about 5,000."""
_LARGE_TIER = range(_SMALL_BYTES, 8_000_000)
_FILES_PER_TIER = 16
_THREADS = 16
_BY_OUTPUT = attrgetter("output")
Read = TypeVar("Read")
OnError = Callable[[Exception], None] | None


class Ledger:
    def __init__(self, destination: Location | None = None, *, at: Location | None = None) -> None:
        """The ledger in `destination`, or the one `at` another place.

        With a destination, only the outputs under it are seen, and they are named relative to it.
        """
        self.location = at or Location(f"{destination}/{FOLDER}")
        folder = self.location.parent if self.location.name.endswith(_SUFFIX) else self.location
        self._home = f"{folder.parent}/" if folder.name == FOLDER else ""
        """Outputs under this are stored by relative names, so that they can be moved together with their ledger."""
        self._scope = f"{destination}/" if destination else ""

    @classmethod
    def at(cls, name: FileName) -> "Ledger":
        """The ledger that a user means by a folder that holds one, by its own folder under any name, or by its file."""
        given = Location.parse(name)
        if FOLDER in (given.name, given.parent.name):
            return cls(at=given if given.name == FOLDER else given.parent)
        inside, itself = cls(at=given / FOLDER), cls(at=given)
        if not inside.exists() and any(part == given or _OWN_NAME.fullmatch(part.name) for part in itself._parts()):
            return itself
        return inside

    @classmethod
    def open(cls, name: FileName) -> "Ledger":
        """One that exists. For reading, its files may have been renamed too."""
        for ledger in (cls.at(name), cls(at=Location.parse(name))):
            if ledger.exists():
                return ledger
        raise InputError(f"There is no ledger at {name}. Give an archive's destination, or the {FOLDER} folder in it.")

    def exists(self) -> bool:
        return bool(self._parts())

    def create(self) -> None:
        if not self.exists():
            self._write(_MERGED, [])

    def append(self, rows: Iterable[Row]) -> None:
        self._write(_JOURNAL, sorted(map(self._stored, rows), key=_BY_OUTPUT))

    def check_writable(self) -> None:
        """Find out before the work, not after it."""
        with _unrecorded_on_error(self.location):
            if not self.location.is_local:
                self.create()
                return
            Path(self.location.path).mkdir(parents=True, exist_ok=True)
            with (self.location / _JOURNAL).draft() as draft:
                draft.touch()

    @contextmanager
    def recording(self, row: Row) -> Iterator[None]:
        """For a block that gives a copy its name. The row is `pending` before that, and `marked` after it."""
        pending = replace(self._stored(row), status="pending")
        with _unrecorded_on_error(self.location):
            journal = self._write(_JOURNAL, [pending])
        yield
        with suppress(OSError):  # The copy is out, and its pending row traces it as well.
            version = state_of(Location(self._scope + row.output)).version
            done = replace(pending, status="marked", output_version=version, time_ns=time_after([pending]))
            self._write(_MERGED, [done])
            journal.delete()

    def check_key(self, key: Key) -> None:
        """Refuse a key other than the one that made the destination's marks."""
        from flowmark.ledger import parquet

        def fingerprints(_: Location, file: "ParquetFile") -> set[str | None]:
            prefix = self._stored_name("")
            if not prefix and set(file.read(["key_fingerprint"])[0].unique().to_pylist()) == {key.fingerprint}:
                return {key.fingerprint}  # The usual case needs no look at each row.
            rows = parquet.stream(file, prefix)
            return {row.key_fingerprint for row in rows if self._uri(row.output).startswith(self._scope)}

        found = {each for part in self.read_parts(fingerprints) for each in part if each}
        if found and key.fingerprint not in found:
            raise InputError(
                f"The marks in {self._scope.rstrip('/') or self.location} were made with the key whose fingerprint is "
                f"{', '.join(sorted(found))}, not with this one ({key.fingerprint}). Use that key; a new key needs a "
                "destination of its own."
            )

    def history(self, output: str) -> list[Row]:
        return next(self.histories([self._stored_name(output)]), [])

    def latest(self, outputs: Collection[str]) -> dict[str, Row]:
        """The newest row of each of these outputs that has one."""
        return {history[-1].output: history[-1] for history in self.histories(map(self._stored_name, outputs))}

    def histories(self, outputs: Iterable[str] | None = None, on_error: OnError = None) -> Iterator[list[Row]]:
        """The history of each output, or of these as the files name them, in order of name and in little memory."""
        from flowmark.ledger import parquet

        if outputs is None:
            with self._snapshot(prefix=self._stored_name("")) as (_, rows):
                yield from self._shown(rows)
        elif names := sorted(set(outputs)):
            found = self.read_parts(lambda _, file: parquet.rows_of(file, names), on_error)
            yield from self._shown(sorted(chain.from_iterable(found), key=_BY_OUTPUT))

    def merge(self, sizes: range | None = None) -> None:
        """Make one file of all, or of those of these sizes."""
        if len(self._parts(sizes)) > 1:
            with self._snapshot(sizes) as (parts, rows):
                self._write(_MERGED, chain.from_iterable(_histories(rows)))
            with ThreadPoolExecutor(_THREADS) as threads:
                list(threads.map(Location.delete, parts))
        if self.location.is_local:
            remove_abandoned_drafts(Path(self.location.path))

    def tidy(self, *, large: bool = False) -> None:
        """Merge small files once there are many. That stays cheap however large the ledger is, and can always wait.

        Merging `large` ones too takes seconds, and keeps a long archive from leaving thousands of files.
        """
        for sizes in (*_TIERS, _LARGE_TIER) if large else _TIERS:
            with suppress(OSError, InputError):
                if len(self._parts(sizes)) > _FILES_PER_TIER:
                    (self.location / _JOURNAL).delete()  # Fails for a writer who may only add, and so cannot merge.
                    self.merge(sizes)

    def read_parts(self, read: Callable[[Location, "ParquetFile"], Read], on_error: OnError = None) -> list[Read]:
        """What `read` makes of each file. With `on_error`, a file that is damaged or of a later format is left out."""
        import pyarrow as pa

        from flowmark.ledger import parquet

        def visit(part: Location, size: int) -> list[Read]:
            if size <= _SMALL_BYTES:
                file = pa.BufferReader(part.read_bytes() if part.is_local else _downloaded(part, size))
            else:
                file = pa.OSFile(part.path) if part.is_local else pa.PythonFile(part.open(), "r")
            try:
                with parquet.opened(part, file, pre_buffer=size > _SMALL_BYTES and not part.is_local) as opened:
                    return [read(part, opened)]
            except InputError as error:
                if on_error is None:
                    raise
                on_error(error)
                return []

        return list(chain.from_iterable(self._visit(visit).values()))

    def _shown(self, stored_rows: Iterable[Row]) -> Iterator[list[Row]]:
        for history in _histories(stored_rows):
            uri = self._uri(history[0].output)
            if uri.startswith(self._scope):
                name = uri.removeprefix(self._scope) if self._scope else history[0].output
                yield [replace(row, output=name, output_uri=uri) for row in history]

    def _uri(self, stored_name: str) -> str:
        return stored_name if _is_full(stored_name) else self._home + stored_name

    def _stored_name(self, output: str) -> str:
        return storable((output if _is_full(output) else self._scope + output).removeprefix(self._home))

    def _stored(self, row: Row) -> Row:
        values: dict[str, Any] = vars(row) | {"output": self._stored_name(row.output)}
        values.update((name, storable(values[name])) for name in ("source", "not_carried", "error") if values[name])
        return Row(**values)

    def _write(self, kind: str, sorted_rows: Iterable[Row]) -> Location:
        from flowmark.ledger import parquet

        part = self.location / f"{kind}{time.time_ns()}-{secrets.token_hex(4)}{_SUFFIX}"
        with part.staged() as draft:
            parquet.write(draft, sorted_rows)
        return part

    def _parts(self, sizes: range | None = None) -> dict[Location, int]:
        """The files, with their sizes."""
        if self.location.name.endswith(_SUFFIX) and (own := state_of(self.location)).version:
            return {self.location: own.size}
        return {
            self.location / name: state.size
            for name, state in walk(self.location, deep=False)
            if name.endswith(_SUFFIX) and not name.startswith(".") and (sizes is None or state.size in sizes)
        }

    def _visit(self, visit: Callable[[Location, int], Read], sizes: range | None = None) -> dict[Location, Read]:
        """A file that a merge removes meanwhile is passed over: the merged one has its rows, and is visited too."""
        results: dict[Location, Read] = {}

        def try_visit(part: Location, size: int) -> None:
            try:
                results[part] = visit(part, size)
            except OSError:
                if state_of(part) != MISSING:
                    raise

        parts, tried = self._parts(sizes), set[Location]()
        with ThreadPoolExecutor(1 if self.location.is_local else _THREADS) as threads:
            while True:
                list(threads.map(try_visit, parts, parts.values()))
                tried |= parts.keys()
                listed = self._parts(sizes).items()
                parts = {part: size for part, size in listed if part.name.startswith(_MERGED) and part not in tried}
                if not parts:
                    return results

    @contextmanager
    def _snapshot(self, sizes: range | None = None, prefix: str = "") -> Iterator[tuple[list[Location], Iterator[Row]]]:
        """The files as they are now, and their rows by output, whatever another run removes while they are read."""
        import pyarrow as pa

        from flowmark.ledger import parquet

        def stream(part: Location, file: pa.NativeFile) -> Iterator[Row]:
            with parquet.opened(part, file) as opened:
                yield from parquet.stream(opened, prefix)

        def take(part: Location, size: int) -> Iterable[Row] | None:
            if size > _SMALL_BYTES:
                return stream(part, pa.OSFile(os.fsencode(part.on_disk(scratch / part.name))))
            try:
                return list(stream(part, pa.BufferReader(part.read_bytes())))
            except InputError:
                if sizes is None:
                    raise
                return None  # One bad file must not keep the small ones from being merged.

        with scratch_folder() as scratch:
            streams = {part: rows for part, rows in self._visit(take, sizes).items() if rows is not None}
            yield list(streams), heapq.merge(*streams.values(), key=_BY_OUTPUT)


def default_location() -> Location:
    return Ledger.at(os.environ.get(LEDGER_VARIABLE) or data_folder()).location


def ledger_for_writing(source: FileName | Ledger | Literal[False] | None) -> Ledger | None:
    """The named ledger, the default one for None, and none for False. It need not exist yet."""
    if source is False or isinstance(source, Ledger):
        return source or None
    if not isinstance(source, str | os.PathLike | Location | None) or source == "":
        raise InputError("A marking is recorded in one ledger: give its folder or its s3:// prefix.")
    with _unrecorded_on_error(source or "that is the default"):
        ledger = Ledger(at=default_location()) if source is None else Ledger.at(source)
    if ledger.location.name.endswith(_SUFFIX):
        raise InputError(f"{ledger.location} is one file, which can be read but not added to. Give a folder.")
    return ledger


@contextmanager
def _unrecorded_on_error(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnrecordedError(
            f"Could not write to the ledger {name}: {error.strerror or error}. No copy is made without its record: "
            "name another ledger with --ledger, or do without one with --no-ledger."
        ) from error


@lru_cache(64)
def _downloaded(part: Location, size: int) -> bytes:
    """One look-up goes through the small files three times, and none ever changes."""
    return part.read_bytes()


def _is_full(output: str) -> bool:
    return output.startswith("/") or "://" in output


def _histories(sorted_rows: Iterable[Row]) -> Iterator[list[Row]]:
    return (settle(rows) for _, rows in groupby(sorted_rows, _BY_OUTPUT))
