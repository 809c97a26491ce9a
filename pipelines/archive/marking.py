"""Marking one file of an archive, in an order that can be cut short anywhere.

The copy is finished on the worker's own disk. Then the ledger gets a `pending` row with its hash, the copy takes its
name in one step, and the row is repeated as `marked`. So an output is whole, has a row, and can be recognised as ours.
"""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

from flowmark.errors import FlowMarkError
from flowmark.format.payload import ID_BITS
from flowmark.ledger.folder import Ledger
from flowmark.ledger.rows import Row, time_after
from flowmark.media.writing.encoders import Encoding
from flowmark.storage.listing import MISSING, State, state_of
from flowmark.storage.location import Location
from pipelines.archive.request import suffix_of
from pipelines.archive.worker import Bench, Fetched, Work, patiently
from pipelines.archive.worklist import Result, Task


@dataclass(frozen=True, kw_only=True)
class MarkingWork(Work):
    destination: Location
    model: str
    model_uri: str | None
    strength: float
    encoding: Encoding
    overwrite: bool

    def handle(self, bench: Bench, task: Task, source: Fetched) -> Result:
        return _Copy(self, bench, task, source).make()

    def record(self, task: Task, result: Result) -> None:
        self.append(
            Row(
                source=task.source.uri,
                source_version=task.version,
                output=task.output,
                status=result.status,
                error=result.error,
                time_ns=time_after([Row(**values) for values in task.history]),
            )
        )

    def append(self, row: Row) -> None:
        ledger = Ledger(self.destination)
        # Otherwise a node without the mount would quietly fill a folder of its own.
        if ledger.location.is_local and not Path(ledger.location.path).is_dir():
            raise ConnectionError(
                f"{ledger.location} is missing on a worker's node; every node must see the destination"
            )
        ledger.append([row])


class _Copy:
    def __init__(self, work: MarkingWork, bench: Bench, task: Task, source: Fetched) -> None:
        self._work, self._bench, self._task, self._source = work, bench, task, source
        self._output = work.destination / task.output
        self._history = [Row(**values) for values in task.history]
        self._source_sha256 = _sha256(source.path)
        self._replaceable = MISSING

    def make(self) -> Result:
        if any(row.status == "pending" for row in self._history):
            self._output.delete_drafts()
        if self._is_there():
            return Result("skipped")
        work, task, source = self._work, self._task, self._source
        written, embedded = self._bench.child.call(
            "embed", source.path, source.folder, suffix_of(task.output), self._id(), work.strength, work.encoding
        )
        row = Row(
            source=task.source.uri,
            source_version=source.version,
            source_sha256=self._source_sha256,
            output=task.output,
            output_sha256=_sha256(written),
            id=embedded.id,
            frames=embedded.frames,
            psnr=embedded.psnr,
            margin=embedded.margin,
            strength=embedded.strength,
            codec=embedded.codec,
            not_carried="; ".join(embedded.not_carried) or None,
            previous_id=embedded.previous_id,
            model=work.model,
            model_uri=work.model_uri,
            key_fingerprint=work.key.fingerprint,
            status="pending",
            time_ns=0,
        )
        patiently(self._bench, lambda: self._publish(written, row))
        return Result("marked", details={"frames": embedded.frames, "not_carried": row.not_carried})

    def _id(self) -> str:
        """The same for every try at these bytes for this output, and for nothing else. No record is needed first."""
        earlier = [row.id for row in self._history if row.id and self._is_wanted(row)]
        context = f"{self._source_sha256}{self._output}".encode()
        return self._task.id or (earlier or [self._work.key.stream("archive id", ID_BITS // 8, context).hex()])[-1]

    def _publish(self, written: Path, row: Row) -> None:
        if state_of(self._task.source).version != self._source.version:
            raise FlowMarkError(f"{self._task.source} changed while it was being marked")
        if not self._is_there():  # Another run may have been quicker.
            self._append(row)
            self._output.upload(written)
            self._append(replace(row, status="marked", output_version=state_of(self._output).version))

    def _is_there(self) -> bool:
        """Whether the wanted copy exists; its row is then brought up to date. Raises if a file is in its way."""
        state = state_of(self._output)
        if state in (MISSING, self._replaceable):
            return False
        if state.problem:
            raise FlowMarkError(f"Its output {self._output} {state.problem}")
        if self._output.is_local and self._source.path.samefile(self._output.path):
            raise FlowMarkError(f"Its output {self._output} is the source itself")
        row = self._recognise(state)
        if row and self._is_wanted(row):
            row = replace(row, source=self._task.source.uri, source_version=self._source.version)
            self._append(replace(row, status="marked", output_version=state.version))
            return True
        if not self._work.overwrite:
            remedy = "Move it away, or use --overwrite"
            if row is None or row.key_fingerprint != self._work.key.fingerprint:
                raise FlowMarkError(f"{self._output} exists, and is not a copy that this archive made. {remedy}")
            if row.source != self._task.source.uri and row.source_sha256 != self._source_sha256:
                raise FlowMarkError(f"{self._output} is the copy of another source, {row.source}. {remedy}")
        self._replaceable = state
        return False

    def _recognise(self, state: State) -> Row | None:
        """The row of the output that is there now."""
        last = next((row for row in reversed(self._history) if row.id), None)
        if last and last.output_version == state.version:
            return last
        sha256 = _sha256(self._output.on_disk(self._source.folder / "existing"))
        if all(row.output_sha256 != sha256 for row in self._history):
            self._history = Ledger(self._work.destination).history(self._task.output)  # Planning was a while ago.
        return next((row for row in reversed(self._history) if row.output_sha256 == sha256), None)

    def _is_wanted(self, row: Row) -> bool:
        same = (row.source_sha256, row.key_fingerprint) == (self._source_sha256, self._work.key.fingerprint)
        return same and self._task.id in (None, row.id)

    def _append(self, row: Row) -> None:
        row = replace(row, time_ns=time_after(self._history))
        self._work.append(row)
        self._history.append(row)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
