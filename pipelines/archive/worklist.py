"""The files of one run and what became of them, in SQLite on the driver's disk, so that its memory stays flat."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import tee
from pathlib import Path
from typing import Any

from flowmark.errors import InputError
from flowmark.storage.listing import MISSING, state_of, states_of, walk
from flowmark.storage.location import Location
from flowmark.storage.scratch import scratch_folder
from pipelines.archive.manifest import read_manifest
from pipelines.archive.request import Request, mirrored_name, name_problem, printable, suffix_of

_MANY_SOURCES = 10
_TABLE = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS files (
    number INTEGER PRIMARY KEY, source TEXT, output TEXT, id TEXT, size INTEGER DEFAULT 0, version TEXT,
    history TEXT DEFAULT '[]', output_version TEXT, status TEXT, error TEXT, details TEXT
)
"""


@dataclass(frozen=True)
class Task:
    number: int
    source: Location
    output: str
    id: str | None
    size: int
    version: str | None
    history: list[dict[str, Any]]
    """The output's rows in the ledger."""


@dataclass(frozen=True)
class Result:
    status: str
    error: str | None = None
    details: dict[str, Any] = field(default_factory=dict)


class Worklist:
    """A file is waiting until it has a status."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.root: Location | None = None
        """The folder in which the files were found, unless they were named one by one."""
        self._database = sqlite3.connect(path)
        self._database.executescript(_TABLE)
        self.execute = self._database.execute
        self.commit = self._database.commit

    @classmethod
    @contextmanager
    def temporary(cls) -> Iterator["Worklist"]:
        with scratch_folder() as scratch:
            worklist = cls(scratch / "worklist.sqlite")
            with closing(worklist._database):
                yield worklist

    def fill(self, files: Location | Iterable[Request], exclude: Location | None = None) -> None:
        """With a folder but for its subfolder `exclude`, a manifest, or requests."""
        if not isinstance(files, Location):
            self.add(files)
            self._look_up_sources()
        elif (files.is_local or suffix_of(files.key)) and state_of(files).version:
            self.add(read_manifest(files))
            if not self.count():
                raise InputError(f"The manifest {files} lists no files.")
            if self._look_up_sources() == self.count() >= _MANY_SOURCES:
                (first,) = self.execute("SELECT source FROM files").fetchone()
                raise InputError(
                    f"None of the sources in {files} exists, {first} for one. Is their store mounted? "
                    "Relative paths start from the manifest's folder."
                )
        else:
            self._add_folder(files, exclude)

    def add(self, requests: Iterable[Request]) -> None:
        rows = ((printable(request.source.uri), request.output, request.id) for request in requests)
        self._database.executemany("INSERT INTO files (source, output, id) VALUES (?, ?, ?)", rows)
        self.execute(
            "DELETE FROM files WHERE number NOT IN (SELECT min(number) FROM files GROUP BY source, output, id)"
        )

    def count(self) -> int:
        return self.execute("SELECT count(*) FROM files").fetchone()[0]

    def counts(self) -> dict[str, int]:
        return dict(self.execute("SELECT status, count(*) FROM files GROUP BY status"))

    def waiting_totals(self) -> tuple[int, int]:
        """Files and bytes."""
        return self.execute("SELECT count(*), ifnull(sum(size), 0) FROM files WHERE status IS NULL").fetchone()

    def waiting(self) -> Iterator[Task]:
        """The largest first, so that no long file is left to run alone at the end."""
        query = "SELECT number, source, output, id, size, version, history FROM files WHERE status IS NULL"
        for number, source, output, video_id, size, version, history in self.execute(f"{query} ORDER BY size DESC"):
            yield Task(number, Location(source), output, video_id, size, version, json.loads(history))

    def finish(self, number: int, result: Result) -> None:
        self.execute(
            "UPDATE files SET status = ?, error = ?, details = ? WHERE number = ?",
            (result.status, result.error, json.dumps(result.details), number),
        )

    def results(self, status: str | None = None) -> Iterator[tuple[str, Result]]:
        """By source, in order: all, or those with this status."""
        query = "SELECT source, status, error, details FROM files WHERE status = ifnull(?, status) ORDER BY source"
        for source, found, error, details in self.execute(query, (status,)):
            yield source, Result(found, error, json.loads(details or "{}"))

    def _add_folder(self, root: Location, exclude: Location | None) -> None:
        def rows() -> Iterator[tuple[object, ...]]:
            for name, state in walk(root, exclude):
                source, fault = printable((root / name).uri), name_problem(name)
                error = f"The name of {source} {fault}" if fault else state.problem and f"{source} {state.problem}"
                yield source, printable(mirrored_name(name)), state.size, state.version, error and "failed", error

        self.root = root
        insert = "INSERT INTO files (source, output, size, version, status, error) VALUES (?, ?, ?, ?, ?, ?)"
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
                self.finish(number, Result("failed", f"{source} {state.problem}"))
                missing += state == MISSING
        return missing
