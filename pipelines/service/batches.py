"""Batches as records in storage, so that any replica can take or report one, and none has to outlive it."""

import re
import secrets
import time
from collections import Counter
from contextlib import suppress
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from pydantic import BaseModel, ValidationError

from flowmark.errors import FlowMarkError, InputError
from flowmark.ledger import Ledger, Row
from flowmark.storage.files import in_ledger
from flowmark.storage.listing import walk
from flowmark.storage.location import Location
from pipelines.archive.plan import check_requests
from pipelines.archive.records import ledger_of
from pipelines.archive.request import FORMERLY_ADDED_SUFFIXES, mirrored_name, suffix_of
from pipelines.archive.request import Request as FileRequest
from pipelines.service.errors import BusyError, log, refusals
from pipelines.service.ledgers import ServiceLedgers
from pipelines.service.prefixes import Prefixes
from pipelines.service.schemas import (
    BatchFile,
    BatchList,
    BatchRequest,
    BatchStatus,
    BatchSummary,
    FileResult,
    ListOptions,
)
from pipelines.service.settings import Settings

MAX_UNFINISHED = 100
_CANCEL = ".cancel"
_ID = re.compile("[0-9a-f]{32}")


class BatchRecord(BaseModel):
    """The stored record. After it is submitted, only the runner changes it."""

    format: Literal[1, 2, 3] = 3
    id: str
    request: BatchRequest
    status: Literal["queued", "running", "cancelled", "done", "failed"] = "queued"
    started_ns: int | None = None
    model: str | None = None
    ledger: str | None = None
    """Where its rows are, if not in the destination."""
    error: str | None = None
    results: list[FileResult] | None = None
    """Kept once the batch has ended, since later batches may add to the same ledger."""
    other_settings: dict[str, int] = {}
    mlflow_run_id: str | None = None


class BatchStore:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._prefixes = settings, Prefixes.of(settings)
        self._queue = self._prefixes.records / "queue"

    def submit(self, request: BatchRequest) -> BatchRecord:
        destination, files = self.checked(request)
        check_requests(files)
        if len(self.queue()) >= MAX_UNFINISHED:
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

    def queue(self) -> dict[str, bool]:
        """The unfinished batches, oldest first, and whether each has been cancelled."""
        names = {entry.name for entry in self._queue.files()}
        ids = sorted({name.removesuffix(_CANCEL) for name in names})
        return {each: each + _CANCEL in names for each in ids if _ID.fullmatch(each)}

    def ids(self) -> list[str]:
        """Of all batches, oldest first."""
        names = (name.removesuffix(".json") for name, _ in walk(self._prefixes.records, deep=False))
        return sorted(filter(_ID.fullmatch, names))

    def cancel(self, batch_id: str) -> None:
        """The runner sees to it, since only it knows when the work has stopped."""
        (self._queue / f"{batch_id}{_CANCEL}").write_json(None)

    def is_cancelled(self, batch_id: str) -> bool:
        return (self._queue / f"{batch_id}{_CANCEL}").is_file()

    def dequeue(self, batch_id: str) -> None:
        for name in (batch_id, f"{batch_id}{_CANCEL}"):
            (self._queue / name).delete()

    def save(self, batch: BatchRecord) -> None:
        self._record(batch.id).write_json(batch.model_dump(mode="json") | {"format": 3})

    def load(self, batch_id: str) -> BatchRecord | None:
        if not _ID.fullmatch(batch_id) or not self._record(batch_id).is_file():
            return None
        try:
            return BatchRecord.model_validate(self._record(batch_id).read_json())
        except ValidationError as error:
            raise FlowMarkError(f"{self._record(batch_id)} is not a batch record of format 1 to 3.") from error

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

    return [_result(file, destination, row_of(file), batch) for file in files]


def _result(file: BatchFile, destination: Location, row: Row | None, batch: BatchRecord) -> FileResult:
    output = (destination / str(file.output)).uri
    if row is None or row.status == "pending":
        if batch.status == "failed":
            return FileResult(source=file.source, output=output, status="failed", error=batch.error)
        return FileResult(
            source=file.source, output=output, status="cancelled" if batch.status == "cancelled" else "waiting"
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


def report(batch: BatchRecord, cancelled: bool = False) -> BatchStatus:
    files = results(batch)
    counts = Counter(file.status for file in files)
    return BatchStatus(
        id=batch.id,
        status="cancelling" if cancelled and batch.results is None else batch.status,
        destination=batch.request.destination,
        model=batch.model,
        error=batch.error,
        waiting=counts["waiting"],
        marked=counts["marked"],
        failed=counts["failed"],
        cancelled=counts["cancelled"],
        other_settings=batch.other_settings,
        mlflow_run_id=batch.mlflow_run_id,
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
    # Settled now, so that a service that restarts without its certificate leaves no file unsigned.
    sign = bool(request.app.state.credentials.signer_if(batch.sign))
    queued = batches.submit(batch.model_copy(update={"sign": sign}))
    response.headers["Location"] = f"{request.url.path}/{queued.id}"
    return report(queued)


@router.get("")
def list_batches(options: Annotated[ListOptions, Query()], batches: Store) -> BatchList:
    """Each with its counts, but without its files."""
    queue = batches.queue()
    ids = [
        each for each in (queue if options.unfinished else batches.ids()) if not options.before or each < options.before
    ]
    page, summaries = ids[::-1][: options.limit], []
    for batch_id in page:
        try:
            if batch := batches.load(batch_id):
                summaries.append(BatchSummary(**vars(report(batch, queue.get(batch_id, False)))))
        except FlowMarkError as error:
            log.warning("Batch %s was left out of a list: %s", batch_id, error)
    return BatchList(batches=summaries, next=page[-1] if len(ids) > len(page) else None)


@router.get("/{batch_id}", responses=refusals(404))
def get_batch(batch_id: str, batches: Store) -> BatchStatus:
    """Progress, and each file's result so far."""
    batch = _existing(batch_id, batches)
    return report(batch, batch.results is None and batches.is_cancelled(batch_id))


@router.delete("/{batch_id}", responses=refusals(404))
def cancel_batch(batch_id: str, batches: Store) -> BatchStatus:
    """Stop a batch. The copies that it has made stay, and one that has ended stays as it is."""
    if (batch := _existing(batch_id, batches)).results is None:
        batches.cancel(batch_id)
    return report(batch, cancelled=True)


def _existing(batch_id: str, batches: BatchStore) -> BatchRecord:
    if (batch := batches.load(batch_id)) is None:
        raise HTTPException(404, f"There is no batch {batch_id!r}.")
    return batch
