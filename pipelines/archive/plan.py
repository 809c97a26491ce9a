"""Deciding from listings and the ledger alone which files need work, and which cannot be given their output."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import tee
from typing import NamedTuple

from flowmark.errors import InputError
from flowmark.keys import Key
from flowmark.ledger import Ledger, Row, check_labels
from flowmark.ledger.rows import storable
from flowmark.media.stills.writing import STILL_SUFFIXES
from flowmark.storage.listing import states_of
from flowmark.storage.location import Location
from pipelines.archive.request import FORMERLY_ADDED_SUFFIXES, Request, suffix_of
from pipelines.archive.settings import CopySettings
from pipelines.archive.worklist import Worklist, WorkResult, identity


def check_requests(requests: Iterable[Request]) -> None:
    """Refuse requests that share an output or an ID."""
    with Worklist.temporary() as worklist:
        worklist.add(requests)
        _refuse_clashes(worklist)


def plan(
    worklist: Worklist, destination: Location, ledger: Ledger, key: Key, settings: CopySettings, redo: bool
) -> None:
    """Leave waiting only the files that need a worker. Nothing is written to the destination."""
    if worklist.root is None:
        _refuse_clashes(worklist)
    for (labels,) in worklist.execute("SELECT DISTINCT labels FROM files"):
        check_labels(json.loads(labels), key)
    worklist.execute("CREATE INDEX by_output ON files (output)")
    worklist.execute("CREATE INDEX by_id ON files (id) WHERE id IS NOT NULL")
    _skip_unchanged_outputs(worklist, destination, _finished(worklist, ledger, key.fingerprint, settings, redo))
    if worklist.waiting_totals()[0]:
        _fail_harmful_outputs(worklist, destination, ledger)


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


class _Finished(NamedTuple):
    """A file that needs no work, if its output still has this version."""

    number: int
    output_version: str
    history: Sequence[Row]


def _finished(
    worklist: Worklist, ledger: Ledger, key_fingerprint: str, settings: CopySettings, redo: bool
) -> Iterator[_Finished]:
    """In order of output."""
    has_ids = worklist.execute("SELECT 1 FROM files WHERE id IS NOT NULL").fetchone()
    for history in ledger.histories():
        _keep_former_name(worklist, history)
        if has_ids:
            _fail_reused_ids(worklist, history)
        yield from _compare(worklist, history, key_fingerprint, settings, redo)


def _keep_former_name(worklist: Worklist, history: Sequence[Row]) -> None:
    output = history[0].output
    for suffix in {suffix_of(row.source) for row in history if row.id} & FORMERLY_ADDED_SUFFIXES.keys():
        name = output.removesuffix(FORMERLY_ADDED_SUFFIXES[suffix])
        worklist.execute(
            "UPDATE files SET output = ? WHERE output = ? AND mirrored AND output_version IS NULL", (output, name)
        )


def _fail_reused_ids(worklist: Worklist, history: Sequence[Row]) -> None:
    output = history[0].output
    for video_id in {row.id for row in history} - {None}:
        worklist.execute(
            "UPDATE files SET status = 'failed', error = ? WHERE id = ? AND output != ?",
            (f"The ID {video_id} already names {output} in the ledger", video_id, output),
        )


def _compare(
    worklist: Worklist, history: Sequence[Row], key_fingerprint: str, settings: CopySettings, redo: bool
) -> Iterator[_Finished]:
    """One output's history with the files that it concerns."""
    query = "SELECT number, source, version, id, labels, status FROM files WHERE output = ?"
    for number, source, version, video_id, labels, status in worklist.execute(query, (history[0].output,)).fetchall():
        last = next((row for row in reversed(history) if row.id or row.source == source), None)
        done_as = None
        if last and not status and (last.source, last.source_version) == (source, version):
            as_asked = video_id in (None, last.id) and json.loads(labels).items() <= last.labels.items()
            if last.status == "ignored" and worklist.root and not _named_as_still(source):
                worklist.finish(number, WorkResult("ignored", last.error))
            elif last.status == "marked" and last.key_fingerprint == key_fingerprint and as_asked:
                done_as = last.output_version if not redo or settings.are_those_of(last) else None
                if difference := settings.difference(last):
                    details = json.dumps({"other_settings": difference})
                    worklist.execute("UPDATE files SET details = ? WHERE number = ?", (details, number))
        if done_as is None:
            _note_history(worklist, number, history)
        else:
            worklist.execute("UPDATE files SET output_version = ? WHERE number = ?", (done_as, number))
            yield _Finished(number, done_as, history)


def _note_history(worklist: Worklist, number: int, history: Sequence[Row]) -> None:
    """Not for skipped files, whose histories would be most of a large worklist."""
    stored = json.dumps([vars(row) for row in history])
    worklist.execute("UPDATE files SET history = ? WHERE number = ?", (stored, number))


def _named_as_still(source: str) -> bool:
    """If such a file was ignored, that was before its format could be read."""
    return suffix_of(source) in STILL_SUFFIXES and not Location(source).name.startswith("._")


def _skip_unchanged_outputs(worklist: Worklist, destination: Location, finished: Iterable[_Finished]) -> None:
    files, ahead = tee(finished)
    for file, state in zip(files, states_of(destination / each.history[0].output for each in ahead), strict=True):
        if state.version == file.output_version:
            worklist.execute("UPDATE files SET status = ifnull(status, 'skipped') WHERE number = ?", (file.number,))
        else:
            _note_history(worklist, file.number, file.history)


def _fail_harmful_outputs(worklist: Worklist, destination: Location, ledger: Ledger) -> None:
    """Judged by where each name leads, since links can join any two."""
    real_folder = lru_cache(maxsize=1024)(real_address)
    for number, output in worklist.execute("SELECT number, output FROM files"):
        file = destination / output
        is_link = file.is_local and os.path.islink(file.path)  # noqa: PTH114
        real = real_address(file) if is_link else f"{real_folder(file.parent)}/{file.name}"
        worklist.execute("UPDATE files SET real_output = ? WHERE number = ?", (storable(real), number))
    worklist.execute("CREATE INDEX by_real_output ON files (real_output)")

    def fail(reason: str, condition: str, *parameters: object) -> None:
        worklist.execute(
            "UPDATE files SET status = 'failed', error = 'Its output ' || ? || output || ? "
            f"WHERE status IS NULL AND {condition}",
            (f"{destination}/", f" {reason}", *parameters),
        )

    fail(
        "is itself a source",
        "identity(real_output) NOT NULL AND identity(real_output) IN (SELECT identity(source) FROM files)",
    )
    if worklist.manifest:
        fail("is the manifest", "identity(real_output) = ?", identity(worklist.manifest.uri))
    inside = "instr(real_output, ? || '/') = 1"
    fail("is inside the ledger", inside, real_address(ledger.location))
    if worklist.root:
        root, copies = real_address(worklist.root), real_address(destination)
        allowed = copies if copies.startswith(f"{root}/") else None
        fail("is inside the sources' folder", f"{inside} AND NOT ifnull({inside}, 0)", root, allowed)
    # Of a.ogv and a.ogv.mkv, the one that mirrors exactly has the longer name, and keeps the output.
    fail(
        "is that of another source",
        "EXISTS (SELECT 1 FROM files AS other WHERE other.real_output = files.real_output "
        "AND (other.status = 'skipped' OR (other.source, other.number) > (files.source, files.number)))",
    )


def real_address(location: Location) -> str:
    return os.path.realpath(location.path) if location.is_local else location.uri
