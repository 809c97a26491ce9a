"""The ledger: a folder of Parquet files beside the outputs.

No file in it ever changes. Writers add small ones, and merging writes a file of the same rows before it deletes those
that it read. So any number of runs may write, merge, read and be killed at once.
"""

import heapq
import secrets
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from flowmark.errors import InputError
from flowmark.format.payload import Code, KnownIds
from flowmark.keys import Key
from flowmark.ledger.rows import FORMAT_FIELD, FORMAT_VERSION, SCHEMA, Row, settle
from flowmark.storage.listing import MISSING, state_of, walk
from flowmark.storage.location import DRAFT_SUFFIX, Location
from flowmark.storage.scratch import scratch_folder

__all__ = ["Ledger", "Row"]

FOLDER = "flowmark-ledger"
_MERGED, _JOURNAL, _SUFFIX = "ledger-", "journal-", ".parquet"
_SMALL_BYTES = 500_000
_ROW_GROUP = 4096
_THREADS = 16
_ABANDONED_DRAFT_SECONDS = 3600
_BY_OUTPUT = attrgetter("output")
Read = TypeVar("Read")


class Ledger:
    def __init__(self, destination: Location, name: str = FOLDER) -> None:
        self.location = destination / name

    @classmethod
    def open(cls, text: str | Path) -> "Ledger":
        """An existing ledger, given its archive's destination, its folder under any name, or its file."""
        given = Location.parse(text)
        if given.parent.name == FOLDER:
            given = given.parent
        for ledger in (cls(given), cls(given.parent, given.name)):
            if ledger._parts():
                return ledger
        raise InputError(f"There is no ledger at {given}. Give an archive's destination, or the {FOLDER} folder in it.")

    def create(self) -> None:
        if not self._parts():
            self._write(_MERGED, [])

    def append(self, rows: Iterable[Row]) -> None:
        self._write(_JOURNAL, sorted(rows, key=_BY_OUTPUT))

    def check_key(self, key: Key) -> None:
        """Refuse a key other than the one that made the marks."""

        def fingerprints(part: pq.ParquetFile) -> set[str]:
            column = part.read(["key_fingerprint"]).column(0)
            return set(pc.unique(column).drop_null().to_pylist())

        found = set().union(*self._read_parts(fingerprints))
        if found and key.fingerprint not in found:
            raise InputError(
                f"The marks in {self.location} were made with the key whose fingerprint is {', '.join(sorted(found))}, "
                f"not with this one ({key.fingerprint}). Use that key; a new key needs a destination of its own."
            )

    def known_ids(self, key: Key) -> KnownIds | tuple[()]:
        """Every ID that was ever written, for `known` in `detect` and `verify`."""
        self.check_key(key)
        columns = self._read_parts(lambda part: part.read(["id"]).column(0).drop_null().to_pylist())
        ids = list(chain.from_iterable(columns))
        return KnownIds(Code(key), ids) if ids else ()

    def originals(self, ids: Collection[str]) -> dict[str, list[Row]]:
        """The rows of each of these IDs that is in the ledger, newest first."""
        found = defaultdict(list)
        for history in _histories(self._matching("id", ids)):
            for row in reversed(history):
                found[str(row.id)].append(row)
        return dict(found)

    def history(self, output: str) -> list[Row]:
        return settle(self._matching("output", [output]))

    def latest(self, outputs: Collection[str]) -> dict[str, Row]:
        """The newest row of each of these outputs that has one."""
        return {history[-1].output: history[-1] for history in _histories(self._matching("output", outputs))}

    def histories(self) -> Iterator[list[Row]]:
        """Each output's history in order of name, in little memory."""
        with self._snapshot() as (_, histories):
            yield from histories

    def merge(self, *, small_only: bool = False) -> None:
        """Make one file of all, or of the small ones, which stays cheap however large the ledger is."""
        limit = _SMALL_BYTES if small_only else None
        if len(self._parts(limit)) > 1:
            with self._snapshot(limit) as (parts, histories):
                self._write(_MERGED, chain.from_iterable(histories))
            with ThreadPoolExecutor(_THREADS) as threads:
                list(threads.map(Location.delete, parts))
        if self.location.is_local and not small_only:
            for draft in Path(self.location.path).glob(f".*{DRAFT_SUFFIX}"):
                if _age_seconds(draft) > _ABANDONED_DRAFT_SECONDS:
                    draft.unlink(missing_ok=True)

    def _write(self, kind: str, sorted_rows: Iterable[Row]) -> None:
        rows = iter(sorted_rows)
        with tempfile.NamedTemporaryFile(prefix="flowmark-") as file:
            with pq.ParquetWriter(file.name, SCHEMA, compression="zstd", store_schema=True) as writer:
                while group := [vars(row) for row in islice(rows, _ROW_GROUP)]:
                    writer.write_table(pa.Table.from_pylist(group, SCHEMA))
            (self.location / f"{kind}{time.time_ns()}-{secrets.token_hex(4)}{_SUFFIX}").upload(Path(file.name))

    def _parts(self, max_bytes: int | None = None) -> dict[Location, int]:
        """The files, with their sizes."""
        if self.location.name.endswith(_SUFFIX) and (own := state_of(self.location)).version:
            return {self.location: own.size}
        return {
            self.location / name: state.size
            for name, state in walk(self.location, deep=False)
            if name.endswith(_SUFFIX) and not name.startswith(".") and state.size <= (max_bytes or state.size)
        }

    def _visit(self, visit: Callable[[Location, int], Read], max_bytes: int | None = None) -> dict[Location, Read]:
        """A file that a merge removes meanwhile is passed over: the merged one has its rows, and is visited too."""
        results: dict[Location, Read] = {}

        def try_visit(part: Location, size: int) -> None:
            try:
                results[part] = visit(part, size)
            except OSError:
                if state_of(part) != MISSING:
                    raise

        parts, tried = self._parts(max_bytes), set[Location]()
        with ThreadPoolExecutor(_THREADS) as threads:
            while True:
                list(threads.map(try_visit, parts, parts.values()))
                tried |= parts.keys()
                listed = self._parts(max_bytes).items()
                parts = {part: size for part, size in listed if part.name.startswith(_MERGED) and part not in tried}
                if not parts:
                    return results

    def _read_parts(self, read: Callable[[pq.ParquetFile], Read]) -> Iterable[Read]:
        def visit(part: Location, size: int) -> Read:
            with part.filesystem.open_input_file(part.path) as file, _opened(part, file) as opened:
                return read(opened)

        return self._visit(visit).values()

    def _matching(self, column: str, values: Collection[str]) -> list[Row]:
        """Sorted by output. Only the row groups that hold a match are read in full."""
        wanted = pa.array(list(values), pa.string())

        def read(part: pq.ParquetFile) -> list[Row]:
            matches = np.flatnonzero(pc.is_in(part.read([column]).column(0), wanted))
            ends = np.cumsum([part.metadata.row_group(group).num_rows for group in range(part.num_row_groups)])
            tables = map(part.read_row_group, np.unique(np.searchsorted(ends, matches, "right")).tolist())
            return [row for table in tables for row in _rows(table.filter(pc.is_in(table[column], wanted)))]

        return sorted(chain.from_iterable(self._read_parts(read)), key=_BY_OUTPUT) if values else []

    @contextmanager
    def _snapshot(self, max_bytes: int | None = None) -> Iterator[tuple[list[Location], Iterator[list[Row]]]]:
        """The files as they are now, and their histories, whatever another run removes while they are read."""
        with scratch_folder() as scratch:

            def take(part: Location, size: int) -> Iterable[Row]:
                rows = _stream(part, pa.OSFile(str(part.on_disk(scratch / part.name))))
                return list(rows) if size <= _SMALL_BYTES else rows  # There may be too many to keep open.

            streams = self._visit(take, max_bytes)
            yield list(streams), _histories(heapq.merge(*streams.values(), key=_BY_OUTPUT))


@contextmanager
def _opened(part: Location, file: pa.NativeFile, *, pre_buffer: bool = True) -> Iterator[pq.ParquetFile]:
    try:
        opened = pq.ParquetFile(file, pre_buffer=pre_buffer)
        version = (opened.metadata.metadata or {}).get(FORMAT_FIELD)
        if version is None:
            raise InputError(f"{part} is not part of a FlowMark ledger.")
        if version.decode() != str(FORMAT_VERSION):
            raise InputError(f"{part} has ledger format {version.decode()}; this release reads {FORMAT_VERSION}.")
        yield opened
    except pa.ArrowInvalid as error:
        raise InputError(f"The ledger's file {part} is damaged: {error}") from error


def _stream(part: Location, file: pa.NativeFile) -> Iterator[Row]:
    with file, _opened(part, file, pre_buffer=False) as opened:
        for group in range(opened.num_row_groups):
            for batch in opened.read_row_group(group, use_threads=False).to_batches(256):
                yield from _rows(batch)


def _rows(table: pa.Table | pa.RecordBatch) -> list[Row]:
    return [Row(**values) for values in table.to_pylist()]


def _histories(sorted_rows: Iterable[Row]) -> Iterator[list[Row]]:
    return (settle(rows) for _, rows in groupby(sorted_rows, _BY_OUTPUT))


def _age_seconds(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except FileNotFoundError:
        return 0
