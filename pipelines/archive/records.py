"""The driver's dealings with ledgers. The workers write the rows of the files that reach them."""

import hashlib
import heapq
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby, islice, tee
from operator import itemgetter

from flowmark.errors import FlowMarkError, InputError
from flowmark.keys import Key
from flowmark.ledger import Ledger, Row, default_location
from flowmark.media.containers.kinds import CONTAINERS
from flowmark.media.stills.writing import STILL_SUFFIXES
from flowmark.storage.listing import states_of
from flowmark.storage.location import Location
from flowmark.storage.scratch import scratch_folder
from pipelines.archive.request import suffix_of
from pipelines.archive.worklist import Worklist

_ROWS_PER_FILE = 20_000
_OUTPUTS_LOOKED_UP = 100


def ledger_of(destination: Location, central: Location | None) -> Ledger:
    """The rows of the files in `destination`, with outputs relative to it: in its own ledger, or in a central one."""
    return Ledger(destination, at=Ledger.at(central).location) if central else Ledger(destination)


def refuse_another_ledgers_copies(worklist: Worklist, destination: Location, ledger: Ledger) -> None:
    """A destination does not name its central ledger, so a forgotten or mistyped `--ledger` shows only by its copies.

    They are told from stray files by this machine's default ledger, or else by being most of the outputs.
    """

    def is_new_to_the_ledger() -> bool:
        return not any(row.id for history in ledger.histories() for row in history)

    if not is_new_to_the_ledger():
        return
    waiting = worklist.execute("SELECT output FROM files WHERE status IS NULL ORDER BY output")
    media_suffixes = {*CONTAINERS, *STILL_SUFFIXES}
    names, outputs = tee(name for (name,) in waiting if suffix_of(name) in media_suffixes)
    wanted, present, versions = 0, 0, dict[str, str]()
    for name, state in zip(names, states_of(destination / name for name in outputs), strict=True):
        wanted, present = wanted + 1, present + bool(state.version)
        if state.version and len(versions) < _OUTPUTS_LOOKED_UP:
            versions[name] = state.version
    recorded: dict[str, Row] = {}
    with suppress(FlowMarkError, OSError):
        recorded = Ledger(destination, at=default_location()).latest(versions)
    known_here = any(row.output_version == versions[name] for name, row in recorded.items())
    # A run beside this one may have made them meanwhile.
    if (known_here or present > max(1, wanted / 2)) and is_new_to_the_ledger():
        raise InputError(
            f"{destination} already holds {present:,} of the outputs, such as {min(versions)}, but the ledger "
            f"{ledger.location} has no copy in it. If they were made with another --ledger, give that one again. "
            "Otherwise move them away, or use --overwrite."
        )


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
        ledger.tidy(large=True)
