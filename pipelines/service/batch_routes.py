"""Submitting a batch, and asking after it. These wait for storage, so they run on threads."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request, Response

from pipelines.service.answers import BatchStatus
from pipelines.service.batches import Batches, report
from pipelines.service.errors import refusals
from pipelines.service.options import BatchRequest

router = APIRouter(prefix="/v1/batches", tags=["batches"], responses=refusals(403, 422, 503))


async def _batches(request: Request) -> Batches:
    if request.app.state.batches is None:
        raise HTTPException(403, "The service may use no storage. Start it with --allow PREFIX to run batches.")
    return request.app.state.batches


Store = Annotated[Batches, Depends(_batches)]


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
