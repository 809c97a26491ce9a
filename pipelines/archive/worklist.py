"""The files of one run and what became of them, in SQLite on the driver's disk, so that its memory stays flat."""

import json
import os
import sqlite3
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import tee
from pathlib import Path
from typing import Any

from flowmark.errors import InputError
from flowmark.ledger.rows import Row, storable, time_after
from flowmark.storage.listing import MISSING, state_of, states_of, walk
from flowmark.storage.location import Location
from flowmark.storage.scratch import scratch_folder
from pipelines.archive.manifest import read_manifest
from pipelines.archive.request import Request, mirrored_name, name_problem, names_a_ledger, suffix_of

_MANY_SOURCES = 10
_TABLE = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS files (
    number INTEGER PRIMARY KEY, source TEXT, output TEXT, id TEXT, labels TEXT, mirrored INTEGER DEFAULT 1,
    size INTEGER DEFAULT 0, version TEXT, history TEXT DEFAULT '[]', output_version TEXT,
    real_output TEXT, status TEXT, error TEXT, details TEXT
)
"""


@dataclass(frozen=True)
class ListedFile:
    number: int
    source: Location
    output: str
    id: str | None
    labels: dict[str, str]
    size: int
    version: str | None
    history: list[Row]
    """The output's rows in the ledger."""

    def row_for(self, result: "WorkResult") -> Row:
        """If the file failed or was ignored."""
        return Row(
            source=self.source.uri,
            source_version=self.version,
            output=self.output,
            labels=self.labels,
            status=result.status,
            error=result.error,
            time_ns=time_after(self.history),
        )


@dataclass(frozen=True)
class WorkResult:
    status: str
    error: str | None = None
    details: dict[str, Any] = field(default_factory=dict)


class Worklist:
    """A file is waiting until it has a status."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.root: Location | None = None
        """The folder in which the files were found, unless they were named one by one."""
        self.manifest: Location | None = None
        self._database = sqlite3.connect(path)
        self._database.create_function("identity", 1, identity)
        self._database.executescript(_TABLE)
        self.execute = self._database.execute
        self.commit = self._database.commit

    @classmethod
    @contextmanager
    def temporary(cls) -> Iterator["Worklist"]:
        with scratch_folder() as scratch:
            worklist = cls(scratch / "worklist.sqlite")
            with closing(worklist):
                yield worklist

    def close(self) -> None:
        self.commit()
        self._database.close()

    def fill(
        self, files: Location | Iterable[Request], exclude: Location | None = None, labels: Mapping[str, str] = {}
    ) -> None:
        """With a folder but for its subfolder `exclude`, a manifest, or requests, whose own labels win."""
        if not isinstance(files, Location):
            self.add(files, labels)
            self._look_up_sources()
        elif (files.is_local or suffix_of(files.key)) and state_of(files).version:
            self.manifest = files
            self.add(read_manifest(files), labels)
            if not self.count():
                raise InputError(f"The manifest {files} lists no files.")
            if self._look_up_sources() == self.count() >= _MANY_SOURCES:
                (first,) = self.execute("SELECT source FROM files").fetchone()
                raise InputError(
                    f"None of the sources in {files} exists, {first} for one. Is their store mounted? "
                    "Relative paths start from the manifest's folder."
                )
        else:
            self._add_folder(files, exclude, json.dumps(dict(labels)))

    def add(self, requests: Iterable[Request], labels: Mapping[str, str] = {}) -> None:
        rows = (
            (storable(each.source.uri), each.output, each.id, json.dumps({**labels, **each.labels}), each.mirrored)
            for each in requests
        )
        self._database.executemany("INSERT INTO files (source, output, id, labels, mirrored) VALUES (?,?,?,?,?)", rows)
        self.execute(
            "DELETE FROM files WHERE number NOT IN (SELECT min(number) FROM files GROUP BY source, output, id, labels)"
        )

    def count(self) -> int:
        return self.execute("SELECT count(*) FROM files").fetchone()[0]

    def counts(self) -> dict[str, int]:
        return dict(self.execute("SELECT status, count(*) FROM files GROUP BY status"))

    def waiting_totals(self) -> tuple[int, int]:
        """Files and bytes."""
        return self.execute("SELECT count(*), ifnull(sum(size), 0) FROM files WHERE status IS NULL").fetchone()

    def waiting(self) -> Generator[ListedFile, None, None]:
        """The largest first, so that no long file is left to run alone at the end. A source's come together."""
        return (file for file, _ in self._select("status IS NULL ORDER BY size DESC, source"))

    def finish(self, number: int, result: WorkResult) -> None:
        self.execute(
            "UPDATE files SET status = ?, error = ?, details = ? WHERE number = ?",
            (result.status, result.error, json.dumps(result.details), number),
        )

    def results(self, status: str | None = None) -> Iterator[tuple[ListedFile, WorkResult]]:
        """In order of source: all, or those with this status."""
        return self._select("status = ifnull(?, status) ORDER BY source", status)

    def other_settings(self) -> dict[str, int]:
        """How many files were skipped although their copies differ so from what was asked, the commonest first."""
        how = "json_extract(details, '$.other_settings')"
        query = f"SELECT {how}, count(*) FROM files WHERE status = 'skipped' AND {how} NOT NULL GROUP BY 1"
        return dict(self.execute(f"{query} ORDER BY 2 DESC"))

    def tracebacks(self) -> list[tuple[str, str]]:
        """Of the first few different bugs that files ran into, each with one such source."""
        trace = "json_extract(details, '$.traceback')"
        return self.execute(f"SELECT {trace}, source FROM files WHERE {trace} NOT NULL GROUP BY 1 LIMIT 5").fetchall()

    def _select(self, condition: str, *parameters: object) -> Iterator[tuple[ListedFile, WorkResult]]:
        columns = "number, source, output, id, labels, size, version, history, status, error, details"
        for found in self.execute(f"SELECT {columns} FROM files WHERE {condition}", parameters):
            number, source, output, video_id, labels, size, version, history, status, error, details = found
            rows = [Row(**values) for values in json.loads(history)]
            file = ListedFile(number, Location(source), output, video_id, json.loads(labels), size, version, rows)
            yield file, WorkResult(status, error, json.loads(details or "{}"))

    def _add_folder(self, root: Location, exclude: Location | None, labels: str) -> None:
        def rows() -> Iterator[tuple[object, ...]]:
            for name, state in walk(root, exclude):
                if names_a_ledger(name) and suffix_of(name) in (".parquet", ".c2pa", ""):
                    continue
                source, fault = storable((root / name).uri), name_problem(name)
                error = f"The name of {source} {fault}" if fault else state.problem and f"{source} {state.problem}"
                output = storable(mirrored_name(name))
                yield source, output, labels, state.size, state.version, error and "failed", error

        self.root = root
        insert = "INSERT INTO files (source, output, labels, size, version, status, error) VALUES (?,?,?,?,?,?,?)"
        self._database.executemany(insert, rows())
        if not self.count():
            raise InputError(f"There are no files at {root}. Give a folder, an s3:// prefix or a manifest.")

    def _look_up_sources(self) -> int:
        """Returns how many are missing."""
        rows, sources = tee(self.execute("SELECT number, source FROM files ORDER BY source"))
        missing = 0
        for (number, source), state in zip(rows, states_of(Location(row[1]) for row in sources), strict=True):
            self.execute("UPDATE files SET size = ?, version = ? WHERE number = ?", (state.size, state.version, number))
            if state.problem:
                self.finish(number, WorkResult("failed", f"{source} {state.problem}"))
                missing += state == MISSING
        return missing


def identity(address: str) -> str | None:
    """The same for every name of one file, through links of either kind. None if a local name leads nowhere."""
    if not Location(address).is_local:
        return address
    try:
        status = os.stat(address)  # noqa: PTH116
    except OSError:
        return None
    return f"{status.st_dev}:{status.st_ino}"
