"""Batches as records in storage, so that any replica can take or report one, and none has to outlive it."""

import re
import secrets
import time
from collections import Counter
from contextlib import suppress
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from pydantic import BaseModel, ValidationError

from flowmark.errors import FlowMarkError, InputError
from flowmark.ledger import Ledger, Row
from flowmark.storage.files import in_ledger
from flowmark.storage.location import Location
from pipelines.archive.plan import check_requests
from pipelines.archive.records import ledger_of
from pipelines.archive.request import FORMERLY_ADDED_SUFFIXES, mirrored_name, suffix_of
from pipelines.archive.request import Request as FileRequest
from pipelines.service.errors import BusyError, refusals
from pipelines.service.ledgers import ServiceLedgers
from pipelines.service.prefixes import Prefixes
from pipelines.service.schemas import BatchFile, BatchRequest, BatchStatus, FileResult
from pipelines.service.settings import Settings

MAX_UNFINISHED = 100
_ID = re.compile("[0-9a-f]{32}")


class BatchRecord(BaseModel):
    """The stored record. After it is submitted, only the runner changes it."""

    format: Literal[1, 2] = 2
    id: str
    request: BatchRequest
    status: Literal["queued", "running", "done", "failed"] = "queued"
    started_ns: int | None = None
    model: str | None = None
    ledger: str | None = None
    """Where its rows are, if not in the destination."""
    error: str | None = None
    results: list[FileResult] | None = None
    """Kept once the batch has ended, since later batches may add to the same ledger."""


class BatchStore:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._prefixes = settings, Prefixes.of(settings)
        self._queue = self._prefixes.records / "queue"

    def submit(self, request: BatchRequest) -> BatchRecord:
        destination, files = self.checked(request)
        check_requests(files)
        if len(self.unfinished()) >= MAX_UNFINISHED:
            raise BusyError("batches")
        named = [
            given.model_copy(update={"source": file.source.uri, "output": file.output})
            for given, file in zip(request.files, files, strict=True)
        ]
        batch = BatchRecord(
            id=f"{time.time_ns():016x}{secrets.token_hex(8)}",  # They sort in order of arrival.
            request=request.model_copy(update={"destination": destination.uri, "files": named}),
        )
        self.save(batch)
        (self._queue / batch.id).write_json(None)
        return batch

    def checked(self, request: BatchRequest) -> tuple[Location, list[FileRequest]]:
        """The archive's arguments. Raises ForbiddenError if any name leads outside the allowed prefixes now."""
        destination, files = self._prefixes.for_writing(request.destination), []
        self._prefixes.for_writing(Ledger(destination).location.uri)
        ledgers = tuple(f"{ledger.location}/" for ledger in ServiceLedgers(self._settings).all)
        for file in request.files:
            source = self._prefixes.for_reading(file.source)
            name = file.output or _default_name(Location(file.source).name, destination)
            files.append(FileRequest(source, name, file.id, request.labels | file.labels))
            output = self._prefixes.for_writing((destination / name).uri)
            if in_ledger(output) or f"{output}/".startswith(ledgers):
                raise InputError(f"The output {name!r} would lie inside a ledger.")
        return destination, files

    def unfinished(self) -> list[str]:
        return [entry.name for entry in self._queue.files() if _ID.fullmatch(entry.name)]

    def dequeue(self, batch_id: str) -> None:
        (self._queue / batch_id).delete()

    def save(self, batch: BatchRecord) -> None:
        self._record(batch.id).write_json(batch.model_dump(mode="json") | {"format": 2})

    def load(self, batch_id: str) -> BatchRecord | None:
        if not _ID.fullmatch(batch_id) or not self._record(batch_id).is_file():
            return None
        try:
            return BatchRecord.model_validate(self._record(batch_id).read_json())
        except ValidationError as error:
            raise FlowMarkError(f"{self._record(batch_id)} is not a batch record of format 1 or 2.") from error

    def _record(self, batch_id: str) -> Location:
        return self._prefixes.records / f"{batch_id}.json"


def _default_name(source_name: str, destination: Location) -> str:
    """A copy from before its format could be written keeps its name, so that it still counts as finished."""
    added = FORMERLY_ADDED_SUFFIXES.get(suffix_of(source_name))
    if added and (destination / (source_name + added)).is_file():
        return source_name + added
    return mirrored_name(source_name)


def results(batch: BatchRecord) -> list[FileResult]:
    if batch.results is not None:
        return batch.results
    destination, files = Location(batch.request.destination), batch.request.files
    ledger, latest = ledger_of(destination, Location(batch.ledger) if batch.ledger else None), {}
    if batch.started_ns:
        with suppress(InputError):  # The runner fails the batch of a ledger that cannot be read, and says why.
            latest = ledger.latest({str(file.output) for file in files})

    def row_of(file: BatchFile) -> Row | None:
        row = latest.get(str(file.output))
        if row and batch.status != "done":
            # An older row counts only at the end, when the archive has found that it still holds.
            return row if row.source == file.source and row.time_ns >= (batch.started_ns or 0) else None
        if row and row.source != file.source:  # Another source has asked for the same output since.
            return next((each for each in reversed(ledger.history(row.output)) if each.source == file.source), None)
        return row

    failure = batch.error if batch.status == "failed" else None
    return [_result(file, destination, row_of(file), failure) for file in files]


def _result(file: BatchFile, destination: Location, row: Row | None, batch_error: str | None) -> FileResult:
    output = (destination / str(file.output)).uri
    if row is None or row.status == "pending":
        return FileResult(
            source=file.source, output=output, status="failed" if batch_error else "waiting", error=batch_error
        )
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


def report(batch: BatchRecord) -> BatchStatus:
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


# These routes wait for storage, so they run on threads.
router = APIRouter(prefix="/v1/batches", tags=["batches"], responses=refusals(403, 422, 500, 503))


async def _batches(request: Request) -> BatchStore:
    if request.app.state.batches is None:
        raise HTTPException(403, "The service may use no storage. Start it with --allow PREFIX to run batches.")
    return request.app.state.batches


Store = Annotated[BatchStore, Depends(_batches)]


@router.post("", status_code=202, responses=refusals(408, 413, 429))
def submit_batch(batch: BatchRequest, batches: Store, request: Request, response: Response) -> BatchStatus:
    """Queue files in storage for marking. The `Location` header says where to ask after them."""
    queued = batches.submit(batch)
    response.headers["Location"] = f"{request.url.path}/{queued.id}"
    return report(queued)


@router.get("/{batch_id}", responses=refusals(404))
def get_batch(batch_id: str, batches: Store) -> BatchStatus:
    """Progress, and each file's result so far."""
    if (batch := batches.load(batch_id)) is None:
        raise HTTPException(404, f"There is no batch {batch_id!r}.")
    return report(batch)
