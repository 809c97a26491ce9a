"""`flowmark archive`: plan against the ledger, mark what is left, and leave the ledger as one file."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from flowmark.errors import InputError
from flowmark.keys import Key
from flowmark.ledger.folder import Ledger
from flowmark.marking.marker import check_strength
from flowmark.media.writing.encoders import Encoding
from flowmark.model.runtime import Model
from flowmark.storage.listing import state_of
from flowmark.storage.location import Location
from pipelines.archive.launch import launch
from pipelines.archive.marking import MarkingWork
from pipelines.archive.plan import plan, record_failures
from pipelines.archive.pool import Pool, Progress
from pipelines.archive.request import Request
from pipelines.archive.worklist import Worklist

MAX_LISTED = 100
_MERGE_SECONDS = 30
_DEFAULT_POOL = Pool()


@dataclass(frozen=True)
class Marking:
    key: Key
    model: Model
    model_uri: str | None = None
    """Recorded in the ledger. The files in the model's folder are what is used."""
    strength: float = 1.0
    encoding: Encoding = field(default_factory=Encoding)
    overwrite: bool = False
    """Replace outputs that this archive did not make from the same source."""


@dataclass(frozen=True)
class Summary:
    marked: int
    skipped: int
    """Finished by an earlier run."""
    failed: int
    ignored: int
    """Found in the folder, but neither video nor still."""
    frames: int
    failures: dict[str, str]
    """Reasons by source. Like the next two, it stops at MAX_LISTED; the ledger has all."""
    ignored_files: list[str]
    not_carried: dict[str, str]
    ledger: str
    model: str
    model_uri: str | None


def archive(
    files: Location | Iterable[Request],
    destination: Location,
    marking: Marking,
    pool: Pool = _DEFAULT_POOL,
    on_progress: Callable[[Progress], None] | None = None,
) -> Summary:
    """Mark a folder, a manifest's files or those requested. After any interruption, call this again."""
    check_strength(marking.strength)
    if files == destination:
        raise InputError(f"The marked copies need a folder of their own, not the sources' ({destination}).")
    if destination.is_local and state_of(destination).version:
        raise InputError(f"The destination {destination} is a file; give a folder or an s3:// prefix.")
    ledger, merged_at = Ledger(destination), time.monotonic()
    ledger.check_key(marking.key)

    def follow(progress: Progress) -> None:
        nonlocal merged_at
        if on_progress:
            on_progress(progress)
        if time.monotonic() - merged_at > _MERGE_SECONDS:
            with suppress(OSError):  # The workers judge whether the store is down.
                ledger.merge(small_only=True)
            merged_at = time.monotonic()

    with Worklist.temporary() as worklist:
        worklist.fill(files, exclude=destination)
        plan(worklist, destination, ledger)
        try:
            ledger.create()
        except (PermissionError, FileNotFoundError, NotADirectoryError) as error:
            raise InputError(f"Cannot write to {destination}: {error.strerror}.") from error
        record_failures(worklist, ledger)
        launch(worklist, _work(destination, marking), marking.model.folder, pool, follow)
        ledger.merge()
        return _summarise(worklist, ledger, marking)


def _work(destination: Location, marking: Marking) -> MarkingWork:
    return MarkingWork(
        key=marking.key,
        destination=destination,
        model=marking.model.fingerprint,
        model_uri=marking.model_uri,
        strength=marking.strength,
        encoding=marking.encoding,
        overwrite=marking.overwrite,
    )


def _summarise(worklist: Worklist, ledger: Ledger, marking: Marking) -> Summary:
    counts, frames, not_carried = worklist.counts(), 0, dict[str, str]()
    for source, result in worklist.results("marked"):
        frames += result.details["frames"]
        if result.details["not_carried"] and len(not_carried) < MAX_LISTED:
            not_carried[source] = result.details["not_carried"]
    return Summary(
        marked=counts.get("marked", 0),
        skipped=counts.get("skipped", 0),
        failed=counts.get("failed", 0),
        ignored=counts.get("ignored", 0),
        frames=frames,
        failures={source: str(result.error) for source, result in islice(worklist.results("failed"), MAX_LISTED)},
        ignored_files=[source for source, _ in islice(worklist.results("ignored"), MAX_LISTED)],
        not_carried=not_carried,
        ledger=ledger.location.uri,
        model=marking.model.fingerprint,
        model_uri=marking.model_uri,
    )
