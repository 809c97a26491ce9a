"""Marking one file of an archive, in an order that can be cut short anywhere.

The copy is finished as a draft. Then the ledger gets a `pending` row with its hash, the copy takes its name in one
step, and the row is repeated as `marked`. So an output is whole, has a row, and can be recognised as ours.
"""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from flowmark.embedding import Embedded
from flowmark.errors import FlowMarkError
from flowmark.format.payload import ID_BITS
from flowmark.ledger import Ledger
from flowmark.ledger.rows import Row, time_after
from flowmark.media.writing.encoders import Encoding
from flowmark.signing import Signer, keep_manifest
from flowmark.storage.attributes import Attributes, attributes_for
from flowmark.storage.files import check_output, sha256_of
from flowmark.storage.listing import MISSING, PARTS_FOLDER, State, state_of
from flowmark.storage.location import Location
from pipelines.archive.plan import real_address
from pipelines.archive.request import suffix_of
from pipelines.archive.settings import CopySettings
from pipelines.archive.worker import LocalSource, Work, Worker
from pipelines.archive.worklist import ListedFile, WorkResult


@dataclass(frozen=True, kw_only=True)
class MarkingWork(Work):
    destination: Location
    ledger: Ledger
    model_uri: str | None
    strength: float
    encoding: Encoding
    overwrite: bool
    settings: CopySettings
    redo: bool = False
    part_seconds: float | None = None
    signer: Signer | None = None
    written_per_source_byte = 2

    def handle(self, worker: Worker, file: ListedFile, source: LocalSource) -> WorkResult:
        copy = Copy(self, worker, file, source.version, sha256_of(source.path))
        if skipped := copy.skipped():
            return skipped
        asked = (suffix_of(file.output), copy.video_id, self.strength, self.encoding, self.signer)
        written, embedded = worker.ask_child("embed", source.path, source.scratch, *asked)
        return copy.publish(embedded, sha256_of(written), partial(copy.output.upload, written))

    def record(self, file: ListedFile, result: WorkResult) -> None:
        self.append(file.row_for(result))

    def append(self, row: Row) -> None:
        self.check_mounted()
        self.ledger.append([row])

    def check_mounted(self) -> None:
        """Otherwise a node without the mount would quietly fill a folder of its own."""
        for folder in (self.destination, self.ledger.location):
            if folder.is_local and not Path(folder.path).is_dir():
                raise ConnectionError(f"{folder} is missing on a worker's node; every node must see it")


class Copy:
    """One output of a source whose version and hash are known, however it is made."""

    def __init__(
        self, work: MarkingWork, worker: Worker, file: ListedFile, source_version: str, source_sha256: str
    ) -> None:
        self._work, self._worker, self._file = work, worker, file
        self._source_version, self._source_sha256 = source_version, source_sha256
        (self._key,) = work.keys
        self.output = work.destination / file.output
        self.parts_folder = work.destination / PARTS_FOLDER / hashlib.sha256(file.output.encode()).hexdigest()[:32]
        self._history = list(file.history)
        self._replaceable = MISSING

    def skipped(self) -> WorkResult | None:
        """The result, if the copy is there already. Raises if it may not be written."""
        check_output(self.output, [self._file.source])
        if any(row.status == "pending" for row in self._history):
            self.output.delete_drafts()
        if not self._is_there():
            return None
        return WorkResult("skipped", details={"other_settings": self._work.settings.difference(self._history[-1])})

    @property
    def video_id(self) -> str:
        earlier = self._earlier()
        return (earlier and earlier.id) or self._file.id or self._new_id()

    def publish(self, embedded: Embedded, sha256: str, name_draft: Callable[..., None]) -> WorkResult:
        """`name_draft(attributes, overwrite=)` makes the draft the output."""
        work, file, earlier = self._work, self._file, self._earlier()
        attributes = self._worker.patiently(lambda: attributes_for(file.source, self.output))
        row = replace(embedded, not_carried=(*embedded.not_carried, *attributes.not_carried)).row(
            source=file.source.uri,
            source_version=self._source_version,
            source_sha256=self._source_sha256,
            output=file.output,
            output_sha256=sha256,
            labels=(earlier.labels if earlier else {}) | file.labels,
            model_uri=work.model_uri,
            settings=work.settings.stored,
            status="pending",
        )
        if manifest := embedded.manifest:
            work.check_mounted()
            self._worker.patiently(lambda: keep_manifest(work.ledger.location, sha256, manifest))
        self._worker.patiently(lambda: self._publish(name_draft, row, attributes))
        return WorkResult("marked", details={"frames": embedded.frames, "not_carried": row.not_carried})

    def _earlier(self) -> Row | None:
        return next((row for row in reversed(self._history) if row.id and self._is_wanted(row)), None)

    def _new_id(self) -> str:
        """The same for every try at these bytes, output and labels, and for nothing else. It needs no record first."""
        labels = json.dumps(self._file.labels, sort_keys=True) if self._file.labels else ""
        context = f"{self._source_sha256}{self.output}{labels}".encode()
        return self._key.stream("archive id", ID_BITS // 8, context).hex()

    def _publish(self, name_draft: Callable[..., None], row: Row, attributes: Attributes) -> None:
        if state_of(self._file.source).version != self._source_version:
            raise FlowMarkError(f"{self._file.source} changed while it was being marked")
        if self._is_there():  # Another run may have been quicker, here or below.
            return
        self._append(row)
        try:
            name_draft(attributes, overwrite=self._replaceable != MISSING)
        except FileExistsError:
            if self._is_there():
                return
            raise
        self._append(replace(row, status="marked", output_version=state_of(self.output).version))

    def _is_there(self) -> bool:
        """Whether the wanted copy exists; its row is then brought up to date. Raises if a file is in its way."""
        state = state_of(self.output)
        if state in (MISSING, self._replaceable):
            return False
        if state.problem:
            raise FlowMarkError(f"Its output {self.output} {state.problem}")
        row = self._recognise(state)
        if row and self._is_wanted(row) and (not self._work.redo or self._work.settings.are_those_of(row)):
            row = replace(row, source=self._file.source.uri, source_version=self._source_version)
            labels = row.labels | self._file.labels
            self._append(replace(row, labels=labels, status="marked", output_version=state.version))
            return True
        if not row and not real_address(self.output).startswith(f"{real_address(self._work.destination)}/"):
            raise FlowMarkError(
                f"{self.output} leads out of the destination, to {real_address(self.output)}, which is never replaced"
            )
        if not self._work.overwrite and (objection := self._objection(row)):
            raise FlowMarkError(f"{self.output} {objection}. Move it away, or use --overwrite")
        self._replaceable = state
        return False

    def _objection(self, row: Row | None) -> str | None:
        """Why the existing output, which has this row, is not merely an older copy of this file."""
        if row is None:
            return f"exists, and is not a copy that this archive made, by the ledger {self._work.ledger.location}"
        if row.key_fingerprint != self._key.fingerprint:
            return f"was marked with another key, whose fingerprint is {row.key_fingerprint}"
        if row.source != self._file.source.uri and row.source_sha256 != self._source_sha256:
            return f"is the copy of another source, {row.source}"
        if others := self._other_labels(row):
            return f"was marked for {', '.join(others)}"
        return None

    def _recognise(self, state: State) -> Row | None:
        """The row of the output that is there now."""
        last = next((row for row in reversed(self._history) if row.id), None)
        if last and last.output_version == state.version:
            return last
        sha256 = self._worker.call_child("sha256", self.output)
        if all(row.output_sha256 != sha256 for row in self._history):
            self._history = self._work.ledger.history(self._file.output)  # Planning was a while ago.
        return next((row for row in reversed(self._history) if row.output_sha256 == sha256), None)

    def _is_wanted(self, row: Row) -> bool:
        same = (row.source_sha256, row.key_fingerprint) == (self._source_sha256, self._key.fingerprint)
        return same and self._file.id in (None, row.id) and not self._other_labels(row)

    def _other_labels(self, row: Row) -> list[str]:
        """A label may be added to a copy, but never changed: one recipient's leak would be laid to another."""
        return [f"{name}={value}" for name, value in row.labels.items() if self._file.labels.get(name, value) != value]

    def _append(self, row: Row) -> None:
        if row.status == "marked":  # After this row, no rerun would come back for the parts.
            with suppress(PermissionError):
                self.parts_folder.delete_folder()
        row = replace(row, time_ns=time_after(self._history))
        self._work.append(row)
        self._history.append(row)
