"""`flowmark archive`: plan against the ledger, mark what is left, and tidy the ledger."""

import math
import time
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from flowmark.errors import InputError
from flowmark.keys import Key
from flowmark.ledger import Ledger, check_labels
from flowmark.marking.marker import check_strength
from flowmark.media.writing.encoders import Encoding
from flowmark.model.runtime import Model
from flowmark.signing import Signer
from flowmark.storage.files import in_ledger, same_file
from flowmark.storage.listing import state_of
from flowmark.storage.location import Location
from pipelines.archive.dispatcher import RunProgress
from pipelines.archive.parts import PartedWork
from pipelines.archive.plan import plan
from pipelines.archive.pool import Pool
from pipelines.archive.records import (
    claimed,
    copy_rows,
    copy_to_default,
    ledger_of,
    record_failures,
    refuse_another_ledgers_copies,
)
from pipelines.archive.request import Request
from pipelines.archive.settings import CopySettings
from pipelines.archive.slots import OnProgress
from pipelines.archive.worklist import Worklist

MAX_LISTED = 100
_TIDY_SECONDS = 30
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
    labels: Mapping[str, str] = field(default_factory=dict)
    ledger: Location | None = None
    """A central one, in place of the destination's own."""
    redo: bool = False
    """Mark again the files whose copies were made with other settings."""
    part_seconds: float | None = None
    signer: Signer | None = None

    @property
    def settings(self) -> CopySettings:
        signer = self.signer.fingerprint if self.signer else None
        return CopySettings.of(self.model.fingerprint, self.strength, self.encoding, signer)

    @property
    def params(self) -> dict[str, object]:
        """For MLflow. Of the keys, there are only fingerprints."""
        named = {"model": self.model.fingerprint, "model_uri": self.model_uri, "key_fingerprint": self.key.fingerprint}
        return {**named, **self.settings.options, "redo": self.redo, "part_seconds": self.part_seconds}


@dataclass(frozen=True)
class Summary:
    marked: int
    skipped: int
    """Finished by an earlier run."""
    other_settings: dict[str, int]
    """How many of those were made with other settings, by what they have in place of this run's."""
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
    on_progress: OnProgress | None = None,
) -> Summary:
    """Mark a folder, a manifest's files or those requested. After any interruption, call this again."""
    check_strength(marking.strength)
    if marking.part_seconds is not None and not 0 <= marking.part_seconds < math.inf:
        raise InputError(f"A part's seconds must be above 0, or 0 to leave files whole, not {marking.part_seconds:g}.")
    _check_destination(destination, files)
    own, ledger = Ledger(destination), ledger_of(destination, marking.ledger)
    tidied_at = time.monotonic()

    def follow(progress: RunProgress) -> None:
        nonlocal tidied_at
        if on_progress:
            on_progress(progress)
        if time.monotonic() - tidied_at > _TIDY_SECONDS:
            ledger.tidy(large=True)
            tidied_at = time.monotonic()

    with Worklist.temporary() as worklist:
        worklist.fill(files, exclude=destination, labels=check_labels(marking.labels))
        copy_rows(own, ledger)  # The destination may have had its own ledger so far.
        ledger.check_key(marking.key)
        plan(worklist, destination, ledger, marking.key, marking.settings, marking.redo)
        if not marking.overwrite:
            refuse_another_ledgers_copies(worklist, destination, ledger)
        _create(destination, ledger)
        with claimed(destination, ledger, marking.key) if worklist.waiting_totals()[0] else nullcontext():
            record_failures(worklist, ledger)
            try:
                work = _work(destination, ledger, marking)
                pool.run(worklist, work, marking.model.folder, follow)
                work.remove_empty_parts_folder()
                if ledger.location == own.location:
                    ledger.merge()
                else:
                    ledger.tidy(large=True)
            finally:
                copy_to_default(ledger, destination)
        return _summarise(worklist, ledger, marking)


def _check_destination(destination: Location, files: Location | Iterable[Request]) -> None:
    if destination.is_local and state_of(destination).version:
        raise InputError(f"The destination {destination} is a file; give a folder or a prefix in object storage.")
    if isinstance(files, Location) and same_file(files, destination):
        raise InputError(f"The marked copies need a folder of their own, not the sources' ({destination}).")
    if in_ledger(destination):
        raise InputError(f"The destination {destination} is a ledger or inside one; the copies need another folder.")


def _create(destination: Location, ledger: Ledger) -> None:
    try:
        if destination.is_local:
            Path(destination.path).mkdir(parents=True, exist_ok=True)
        ledger.create()
    except (PermissionError, FileNotFoundError, NotADirectoryError) as error:
        raise InputError(f"Cannot write to {error.filename or destination}: {error.strerror}.") from error


def _work(destination: Location, ledger: Ledger, marking: Marking) -> PartedWork:
    return PartedWork(
        keys=[marking.key],
        destination=destination,
        ledger=ledger,
        model_uri=marking.model_uri,
        strength=marking.strength,
        encoding=marking.encoding,
        overwrite=marking.overwrite,
        settings=marking.settings,
        redo=marking.redo,
        signer=marking.signer,
        part_seconds=marking.part_seconds,
    )


def _summarise(worklist: Worklist, ledger: Ledger, marking: Marking) -> Summary:
    counts, frames, not_carried = worklist.counts(), 0, dict[str, str]()
    for file, result in worklist.results("marked"):
        frames += result.details["frames"]
        if result.details["not_carried"] and len(not_carried) < MAX_LISTED:
            not_carried[file.source.uri] = result.details["not_carried"]
    return Summary(
        marked=counts.get("marked", 0),
        skipped=counts.get("skipped", 0),
        other_settings=worklist.other_settings(),
        failed=counts.get("failed", 0),
        ignored=counts.get("ignored", 0),
        frames=frames,
        failures={
            file.source.uri: str(result.error) for file, result in islice(worklist.results("failed"), MAX_LISTED)
        },
        ignored_files=[file.source.uri for file, _ in islice(worklist.results("ignored"), MAX_LISTED)],
        not_carried=not_carried,
        ledger=ledger.location.uri,
        model=marking.model.fingerprint,
        model_uri=marking.model_uri,
    )
