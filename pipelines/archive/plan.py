"""Deciding from listings and the ledger alone which files need work, and which cannot be given their output."""

import json
from collections.abc import Iterable, Sequence
from itertools import tee

from flowmark.errors import InputError
from flowmark.ledger.folder import Ledger
from flowmark.ledger.rows import Row, time_after
from flowmark.storage.listing import states_of
from flowmark.storage.location import Location
from pipelines.archive.request import Request
from pipelines.archive.worklist import Result, Worklist

_ROWS_PER_FILE = 4096


def check_requests(requests: Iterable[Request]) -> None:
    """Refuse requests that share an output or an ID."""
    with Worklist.temporary() as worklist:
        worklist.add(requests)
        _refuse_clashes(worklist)


def plan(worklist: Worklist, destination: Location, ledger: Ledger) -> None:
    """Leave waiting only the files that need a worker. Nothing is written to the destination."""
    if worklist.root is None:
        _refuse_clashes(worklist)
    worklist.execute("CREATE INDEX by_output ON files (output)")
    worklist.execute("CREATE INDEX by_id ON files (id) WHERE id IS NOT NULL")
    _fail_taken_names(worklist, destination)
    for history in ledger.histories():
        _compare(worklist, history)
    _skip_unchanged_outputs(worklist, destination)


def record_failures(worklist: Worklist, ledger: Ledger) -> None:
    """Give rows to the files that failed in planning, unless they have them from an earlier run."""
    failures = worklist.execute("SELECT source, version, output, error, history FROM files WHERE status = 'failed'")
    while chunk := failures.fetchmany(_ROWS_PER_FILE):
        rows = []
        for source, version, output, error, stored in chunk:
            history = [Row(**values) for values in json.loads(stored)]
            if not any(row.source == source and row.error == error for row in history):
                time_ns = time_after(history)
                rows.append(
                    Row(
                        source=source,
                        source_version=version,
                        output=output,
                        status="failed",
                        error=error,
                        time_ns=time_ns,
                    )
                )
        if rows:
            ledger.append(rows)


def _refuse_clashes(worklist: Worklist) -> None:
    remedies = {"output": "Give each an output of its own.", "id": "An ID must name one file."}
    for column, remedy in remedies.items():
        clash = worklist.execute(
            f"SELECT {column}, count(*), min(source), max(source) FROM files WHERE {column} IS NOT NULL "
            f"GROUP BY {column} HAVING count(*) > 1"
        ).fetchone()
        if clash:
            value, count, first, last = clash
            sources = first if first == last else f"{first} and {last}"
            raise InputError(
                f"The {column.replace('id', 'ID')} {value} is listed {count} times, for {sources}. {remedy}"
            )


def _fail_taken_names(worklist: Worklist, destination: Location) -> None:
    # Of a.ogv and a.ogv.mkv, the one that mirrors exactly has the longer name, and keeps the output.
    worklist.execute(
        "UPDATE files SET status = 'failed', error = 'Its output ' || output || ' is that of another source' "
        "WHERE EXISTS (SELECT 1 FROM files AS other WHERE other.output = files.output AND other.source > files.source)"
    )
    worklist.execute(
        "UPDATE files SET status = 'failed', error = 'Its output ' || :root || output || ' is itself a source' "
        "WHERE :root || output IN (SELECT source FROM files)",
        {"root": f"{destination}/"},
    )


def _compare(worklist: Worklist, history: Sequence[Row]) -> None:
    """Note one output's history with the files that it concerns."""
    output = history[0].output
    for video_id in {row.id for row in history} - {None}:
        worklist.execute(
            "UPDATE files SET status = 'failed', error = ? WHERE id = ? AND output != ?",
            (f"The ID {video_id} already names {output} in the ledger", video_id, output),
        )
    files = worklist.execute("SELECT number, source, version, id, status FROM files WHERE output = ?", (output,))
    for number, source, version, video_id, status in files.fetchall():
        last = next((row for row in reversed(history) if row.id or row.source == source), None)
        done_as = None
        if last and not status and (last.source, last.source_version) == (source, version):
            if last.status == "ignored" and worklist.root:
                worklist.finish(number, Result("ignored", last.error))
            elif last.status == "marked" and video_id in (None, last.id):
                done_as = last.output_version
        stored = json.dumps([vars(row) for row in history])
        worklist.execute("UPDATE files SET history = ?, output_version = ? WHERE number = ?", (stored, done_as, number))


def _skip_unchanged_outputs(worklist: Worklist, destination: Location) -> None:
    query = "SELECT number, output, output_version FROM files WHERE output_version NOT NULL AND status IS NULL"
    rows, outputs = tee(worklist.execute(f"{query} ORDER BY output"))
    for (number, _, version), state in zip(rows, states_of(destination / row[1] for row in outputs), strict=True):
        if state.version == version:
            worklist.execute("UPDATE files SET status = 'skipped' WHERE number = ?", (number,))
