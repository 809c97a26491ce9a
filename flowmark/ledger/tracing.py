"""What ledgers say about the IDs in a suspect copy."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Literal

from flowmark.errors import InputError
from flowmark.keys import Key
from flowmark.ledger.folder import Ledger, OnError, Read, default_location
from flowmark.ledger.rows import Row, storable
from flowmark.storage.location import FileName, Location
from flowmark.text import printable

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    from flowmark.format.payload import KnownIds

_log = logging.getLogger(__name__)


class Ledgers:
    """Any number of ledgers, read as one. Their IDs are read once, so open them again to see later markings."""

    def __init__(self, ledgers: Iterable[Ledger] = (), *, named: bool = True) -> None:
        """Trouble with a ledger that the user did not name is only a warning, since most marks read without one."""
        self._ledgers = list({ledger.location: ledger for ledger in ledgers}.values())
        self._named = named
        self._known: dict[Key, KnownIds | tuple[()]] = {}
        self._warned: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._ledgers)

    @property
    def locations(self) -> list[Location]:
        return [ledger.location for ledger in self._ledgers]

    def fingerprints(self) -> set[str]:
        """Of the keys that made the marks."""
        found = (table["key_fingerprint"].unique().to_pylist() for table in self._columns.values())
        return set(filter(None, chain.from_iterable(found)))

    def check_keys(self, keys: Iterable[Key]) -> None:
        """Refuse keys that made none of the marks in the named ledgers. They could only answer "no mark"."""
        given = [key.fingerprint for key in keys]
        if self._named and (found := self.fingerprints()) and found.isdisjoint(given):
            raise InputError(
                f"The marks in {', '.join(map(str, self.locations))} were made with the key whose fingerprint is "
                f"{' or '.join(sorted(found))}, not with {' or '.join(given)}. Give that key with --key-file."
            )

    def known_ids(self, key: Key) -> "KnownIds | tuple[()]":
        """Every ID that was ever written with this key."""
        from flowmark.format.payload import Code, KnownIds

        if key not in self._known:
            ids = list(chain.from_iterable(_ids_of(table, key) for table in self._columns.values()))
            self._known[key] = KnownIds(Code(key), ids) if ids else ()
        return self._known[key]

    def originals(self, ids: Collection[str], key: Key | None = None) -> dict[str, list[Row]]:
        """The rows of each of these IDs that has any, newest first. Under another key, an ID is another mark."""
        found = defaultdict(list)
        for row in sorted(self.rows(ids=ids) if ids else (), key=attrgetter("time_ns"), reverse=True):
            if key is None or row.key_fingerprint in (key.fingerprint, None):
                found[str(row.id)].append(row)
        return dict(found)

    def issued(self, key: Key, original: tuple[str, str] | None = None) -> dict[str, int]:
        """This key's IDs, each with the format of its mark.

        Given an original's address and hash, only those of its copies, and of copies that were made from those.
        """
        from flowmark.ledger import parquet

        tables = self._lineage if original is None else self._descendants(*original)
        formats: dict[str, int] = {}
        for table in tables:
            own = table.filter(parquet.is_in(table["key_fingerprint"], [key.fingerprint, None]))
            marks = own["format"].to_pylist() if "format" in own.column_names else [1] * len(own)
            for video_id, mark in zip(own["id"].to_pylist(), marks, strict=True):
                if video_id:
                    formats[video_id] = min(mark or 1, formats.get(video_id, mark or 1))
        return formats

    def earlier_markings(self, rows: Sequence[Row]) -> list[Row]:
        """If all these rows have one source, and that was itself a marked copy: the rows of that marking."""
        sources = {row.source_sha256 for row in rows}
        if len(sources) != 1 or not (sha256 := sources.pop()):
            return []
        # Marking notices an earlier ID under its own key, which spares most ledgers the search.
        return self.makers(sha256) if any(row.previous_id for row in rows) or len(self.fingerprints()) > 1 else []

    def makers(self, sha256: str) -> list[Row]:
        """The rows of the marking whose output has this hash."""
        from flowmark.ledger import parquet

        def find(_: Location, file: "ParquetFile") -> list[str]:
            table = file.read(["output_sha256"])
            return parquet.outputs_where(file, parquet.is_in(table["output_sha256"], [sha256]))

        rows: list[Row] = []
        for ledger in self._ledgers:
            outputs = chain.from_iterable(self._read(ledger, find))
            with self._tolerance() as on_error:
                rows += chain.from_iterable(ledger.histories(outputs, on_error))
        return [row for row in rows if row.id and row.output_sha256 == sha256]

    def rows(
        self, *, ids: Collection[str] = (), source: str | None = None, labels: Mapping[str, str] | None = None
    ) -> Iterator[Row]:
        """A row for each copy and each standing failure, or for those with one of `ids`, this source and these labels.

        `source` is a file or folder, or whole names from its address, such as "finale", "finale.mp4" or "2026/june".
        """
        earlier: dict[str | None, list[Row]] = {}
        names = [storable(name) for name in (source.rstrip("/"), Location.parse(source).uri)] if source else []
        pattern = re.compile(f"(^|/)({'|'.join(map(re.escape, names))})($|[/.])")
        for ledger in self._ledgers:
            outputs = self._candidates(ledger, ids, names, labels or {})
            with self._tolerance() as on_error:
                for row in chain.from_iterable(ledger.histories(outputs, on_error)):
                    wanted = (not ids or row.id in ids) and (not source or pattern.search(row.source))
                    listed = any(each.covers(row) for each in earlier.get(row.output_uri, ()))
                    if wanted and (labels or {}).items() <= row.labels.items() and not listed:
                        yield row
                        if ledger is not self._ledgers[-1]:  # Another ledger may record the same copy.
                            earlier.setdefault(row.output_uri, []).append(row)

    def label_names(self) -> list[str]:
        from flowmark.ledger import parquet

        found = (self._read(ledger, lambda _, file: parquet.label_names(file)) for ledger in self._ledgers)
        return sorted(set[str]().union(*chain.from_iterable(found)))

    def _candidates(
        self, ledger: Ledger, ids: Collection[str], sources: Sequence[str], labels: Mapping[str, str]
    ) -> Iterable[str] | None:
        """The outputs that may have a wanted row, found from one column. None stands for all."""
        from flowmark.ledger import parquet

        def find(part: Location, file: "ParquetFile") -> list[str]:
            if ids:
                table = self._columns.get(part) or file.read(["id"])
                return parquet.outputs_where(file, parquet.is_in(table["id"], ids))
            if sources:
                return [output for name in sources for output in parquet.outputs_containing(file, "source", name)]
            return parquet.outputs_containing(file, "labels", json.dumps(min(labels.values()), ensure_ascii=False))

        return chain.from_iterable(self._read(ledger, find)) if ids or sources or labels else None

    @cached_property
    def _columns(self) -> "dict[Location, pa.Table]":
        def read(part: Location, file: "ParquetFile") -> "tuple[Location, pa.Table]":
            return part, file.read(["id", "key_fingerprint"])

        return dict(chain.from_iterable(self._read(ledger, read) for ledger in self._ledgers))

    @cached_property
    def _lineage(self) -> "list[pa.Table]":
        def read(_: Location, file: "ParquetFile") -> "pa.Table":
            return file.read(["id", "key_fingerprint", "format", "source", "source_sha256", "output_sha256"])

        return [table for ledger in self._ledgers for table in self._read(ledger, read)]

    def _descendants(self, address: str, sha256: str) -> "Iterator[pa.Table]":
        from flowmark.ledger.parquet import is_in

        # A stream that was cut off never learnt its source's hash.
        unhashed = (table.filter(is_in(table["source_sha256"], [None])) for table in self._lineage)
        yield from (table.filter(is_in(table["source"], [storable(address)])) for table in unhashed)
        seen, sources = set[str](), {sha256}
        while sources:
            made = [table.filter(is_in(table["source_sha256"], sources)) for table in self._lineage]
            yield from made
            seen |= sources
            sources = {each for table in made for each in table["output_sha256"].to_pylist() if each} - seen

    def _read(self, ledger: Ledger, read: "Callable[[Location, ParquetFile], Read]") -> list[Read]:
        with self._tolerance() as on_error:
            return ledger.read_parts(read, on_error)
        return []

    @contextmanager
    def _tolerance(self) -> Iterator[OnError]:
        try:
            yield None if self._named else self._warn
        except OSError as error:
            if self._named:
                raise
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        if str(error) not in self._warned:
            self._warned.add(str(error))
            _log.warning(
                "The default ledger could not be read in full, so a copy may go untraced. %s", printable(error)
            )


LedgerSource = FileName | Ledger | Iterable[FileName | Ledger] | Ledgers | Literal[False] | None
"""One ledger or several, None for the default one, or False for none."""


def open_ledgers(source: LedgerSource = None) -> Ledgers:
    if isinstance(source, Ledgers):
        return source
    if source is False:
        return Ledgers()
    if source is None:
        unasked = Ledgers(named=False)
        with unasked._tolerance():
            if (ledger := Ledger(at=default_location())).exists():
                return Ledgers([ledger], named=False)
        return unasked
    names = source if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    return Ledgers(name if isinstance(name, Ledger) else Ledger.open(name) for name in names)


def original_frames(rows: Sequence[Row]) -> int | None:
    """A manifest can give one ID to several versions of a source. A guess between their lengths could cry "edited"."""
    lengths = {row.frames for row in rows}
    return lengths.pop() if len(lengths) == 1 else None


def describe_original(row: Row) -> str:
    day = datetime.fromtimestamp(row.time_ns / 1e9, UTC).date()
    since = {"replaced": ", and replaced since", "pending": ", but perhaps never delivered"}.get(row.status, "")
    labels = "".join(f", {name}={value}" for name, value in row.labels.items())
    return printable(f"Original of {row.id}: {row.source} (marked as {row.output_uri}, recorded {day}{since}){labels}")


def _ids_of(table: "pa.Table", key: Key) -> list[str]:
    from flowmark.ledger.parquet import is_in

    return table["id"].filter(is_in(table["key_fingerprint"], [key.fingerprint, None])).drop_null().to_pylist()
