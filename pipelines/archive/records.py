"""The driver's dealings with ledgers. The workers write the rows of the files that reach them."""

import hashlib
import heapq
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby, islice
from operator import itemgetter

from flowmark.errors import FlowMarkError, InputError
from flowmark.keys import Key
from flowmark.ledger import Ledger, Row, default_location
from flowmark.storage.location import Location
from flowmark.storage.scratch import scratch_folder
from pipelines.archive.worklist import Worklist

_ROWS_PER_FILE = 20_000


def ledger_of(destination: Location, central: Location | None) -> Ledger:
    """The rows of the files in `destination`, with outputs relative to it: in its own ledger, or in a central one."""
    return Ledger(destination, at=Ledger.at(central).location) if central else Ledger(destination)


@contextmanager
def claimed(destination: Location, ledger: Ledger, key: Key) -> Iterator[None]:
    """Keep other keys out of the destination, which its rows can do only once there are some."""
    claim = ledger.location / f"_claim-{hashlib.sha256(destination.uri.encode()).hexdigest()[:16]}"
    with scratch_folder() as scratch, suppress(FileExistsError):
        (scratch / "claim").write_text(key.fingerprint)
        claim.upload(scratch / "claim", overwrite=False)
    with suppress(FileNotFoundError):  # Its holder has just ended.
        if (holder := claim.read_bytes().decode(errors="replace")) != key.fingerprint:
            raise InputError(
                f"A run with another key, whose fingerprint is {holder}, is marking into {destination}. A new key "
                f"needs a destination of its own. If that run was killed before it marked anything, delete {claim}."
            )
    try:
        ledger.check_key(key)
        yield
    finally:
        with suppress(OSError):
            claim.delete()


def record_failures(worklist: Worklist, ledger: Ledger) -> None:
    """Give rows to the files that failed in planning, unless they have them from an earlier run."""
    rows = (
        file.row_for(result)
        for file, result in worklist.results("failed")
        if not any((row.source, row.error) == (file.source.uri, result.error) for row in file.history)
    )
    _append(rows, ledger)


def copy_rows(source: Ledger, target: Ledger) -> None:
    """Give `target` the rows of copies that it lacks. Both are views of one destination."""

    def missing() -> Iterator[Row]:
        merged = heapq.merge(
            ((history[0].output, "present", history) for history in target.histories()),
            ((history[0].output, "wanted", history) for history in source.histories()),
        )
        for _, group in groupby(merged, itemgetter(0)):
            rows = {kind: history for _, kind, history in group}
            for row in rows.get("wanted", ()):
                newer = (other for other in rows.get("present", ()) if other.time_ns >= row.time_ns)
                if row.id and not any(other.covers(row) for other in newer):
                    yield row

    if source.location != target.location:
        _append(missing(), target)


def copy_to_default(ledger: Ledger, destination: Location) -> None:
    """So that `detect` on this machine traces the copies unasked. They are on record already, so trouble only warns."""
    try:
        copy_rows(ledger, Ledger(destination, at=default_location()))
    except (FlowMarkError, OSError) as error:
        logging.getLogger(__name__).warning(
            "The default ledger was not updated, so trace these copies with --ledger %s. %s", ledger.location, error
        )


def _append(rows: Iterable[Row], ledger: Ledger) -> None:
    rows = iter(rows)
    while chunk := list(islice(rows, _ROWS_PER_FILE)):
        ledger.append(chunk)
        ledger.tidy()
