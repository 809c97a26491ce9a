"""Batches as records in storage, so that any replica can take or report one, and none has to outlive it."""

import re
import secrets
import time
from collections import Counter
from typing import Literal

from pydantic import BaseModel, ValidationError

from flowmark.errors import FlowMarkError
from flowmark.ledger.folder import Ledger, Row
from flowmark.storage.location import Location
from pipelines.archive.plan import check_requests
from pipelines.archive.request import Request, mirrored_name
from pipelines.service.answers import BatchStatus, FileResult
from pipelines.service.errors import BusyError
from pipelines.service.options import BatchFile, BatchRequest
from pipelines.service.prefixes import Prefixes

MAX_UNFINISHED = 100
_ID = re.compile("[0-9a-f]{32}")


class Batch(BaseModel):
    """The stored record. After it is submitted, only the runner changes it."""

    format: Literal[1] = 1
    id: str
    request: BatchRequest
    status: Literal["queued", "running", "done", "failed"] = "queued"
    started_ns: int | None = None
    model: str | None = None
    error: str | None = None
    results: list[FileResult] | None = None
    """Kept once the batch has ended, since later batches may add to the same ledger."""


class Batches:
    def __init__(self, prefixes: Prefixes) -> None:
        self._prefixes = prefixes
        self._queue = prefixes.records / "queue"

    def submit(self, request: BatchRequest) -> Batch:
        destination, files = self.checked(request)
        check_requests(files)
        if len(self.unfinished()) >= MAX_UNFINISHED:
            raise BusyError("batches")
        named = [BatchFile(source=file.source.uri, output=file.output, id=file.id) for file in files]
        batch = Batch(
            id=f"{time.time_ns():016x}{secrets.token_hex(8)}",  # They sort in order of arrival.
            request=request.model_copy(update={"destination": destination.uri, "files": named}),
        )
        self.save(batch)
        (self._queue / batch.id).write_json(None)
        return batch

    def checked(self, request: BatchRequest) -> tuple[Location, list[Request]]:
        """The archive's arguments. Raises ForbiddenError if any name leads outside the allowed prefixes now."""
        destination, files = self._prefixes.for_writing(request.destination), []
        self._prefixes.for_writing(Ledger(destination).location.uri)
        for file in request.files:
            source = self._prefixes.for_reading(file.source)
            files.append(Request(source, file.output or mirrored_name(Location(file.source).name), file.id))
            self._prefixes.for_writing((destination / files[-1].output).uri)
        return destination, files

    def unfinished(self) -> list[str]:
        return [entry.name for entry in self._queue.files() if _ID.fullmatch(entry.name)]

    def dequeue(self, batch_id: str) -> None:
        (self._queue / batch_id).delete()

    def save(self, batch: Batch) -> None:
        self._record(batch.id).write_json(batch.model_dump(mode="json"))

    def load(self, batch_id: str) -> Batch | None:
        if not _ID.fullmatch(batch_id) or not self._record(batch_id).is_file():
            return None
        try:
            return Batch.model_validate(self._record(batch_id).read_json())
        except ValidationError as error:
            raise FlowMarkError(f"{self._record(batch_id)} is not a batch record of format 1.") from error

    def _record(self, batch_id: str) -> Location:
        return self._prefixes.records / f"{batch_id}.json"


def results(batch: Batch) -> list[FileResult]:
    if batch.results is not None:
        return batch.results
    destination, files = Location(batch.request.destination), batch.request.files
    ledger = Ledger(destination)
    latest = ledger.latest({str(file.output) for file in files}) if batch.started_ns else {}

    def row_of(file: BatchFile) -> Row | None:
        row = latest.get(str(file.output))
        if row and batch.status != "done":
            # An older row counts only at the end, when the archive has found that it still holds.
            return row if row.source == file.source and row.time_ns >= (batch.started_ns or 0) else None
        if row and row.source != file.source:  # Another source has asked for the same output since.
            return next((each for each in reversed(ledger.history(row.output)) if each.source == file.source), None)
        return row

    return [_result(file, destination, row_of(file)) for file in files]


def _result(file: BatchFile, destination: Location, row: Row | None) -> FileResult:
    output = (destination / str(file.output)).uri
    if row is None or row.status == "pending":
        return FileResult(source=file.source, output=output, status="waiting")
    if row.status != "marked":
        return FileResult(source=file.source, output=output, status="failed", error=row.error or f"It was {row.status}")
    return FileResult(
        source=file.source,
        output=output,
        status="marked",
        id=row.id,
        frames=row.frames,
        psnr=row.psnr,
        not_carried=row.not_carried,
    )


def report(batch: Batch) -> BatchStatus:
    files = results(batch)
    counts = Counter(file.status for file in files)
    return BatchStatus(
        id=batch.id,
        status=batch.status,
        model=batch.model,
        error=batch.error,
        waiting=counts["waiting"],
        marked=counts["marked"],
        failed=counts["failed"],
        files=files,
    )
