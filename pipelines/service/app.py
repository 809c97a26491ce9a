"""The web application of one replica. It runs under any ASGI server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from importlib.metadata import version

from fastapi import Depends, FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse

from flowmark.storage.scratch import scratch_folder
from pipelines.service import batches, uploads
from pipelines.service.access import TOKEN_VARIABLE, Credentials, Gate
from pipelines.service.errors import handle, refusals
from pipelines.service.metrics import Measured, Metrics
from pipelines.service.models import Champion
from pipelines.service.prefixes import Prefixes
from pipelines.service.schemas import Health
from pipelines.service.settings import Settings
from pipelines.service.workers import Lanes, Workers


def create_app(settings: Settings, credentials: Credentials, replica: str) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with (
            scratch_folder() as scratch,
            closing(Champion(settings.model, settings.model_poll_seconds, scratch)) as champion,
            closing(Workers(settings, credentials, champion.current.folder)) as workers,
        ):
            app.state.champion, app.state.lanes = champion, Lanes(settings, workers)
            app.state.uploads = uploads.Uploads(scratch, champion, app.state.lanes)
            yield

    app = FastAPI(
        title="FlowMark",
        summary="Invisible video watermarking.",
        version=version("flowmark-video"),
        lifespan=lifespan,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.prefixes, app.state.credentials = Prefixes.of(settings), credentials
    app.state.batches = batches.BatchStore(settings) if settings.allow else None
    metrics = Metrics(replica)
    for kind in (HTTPException, RequestValidationError):  # FastAPI would answer these itself, before the gate.
        app.add_exception_handler(kind, handle)
    app.add_middleware(Gate, token=credentials.token, max_upload_mb=settings.max_upload_mb)
    app.add_middleware(Measured, metrics=metrics)

    # The gate checks the token. This only describes it.
    bearer = [Depends(HTTPBearer(description=TOKEN_VARIABLE, auto_error=False))] if credentials.token else []
    denied = refusals(401 if credentials.token else 403)
    app.include_router(uploads.router, dependencies=bearer, responses=denied)
    app.include_router(batches.router, dependencies=bearer, responses=denied)

    @app.get("/healthz")
    async def health() -> Health:
        """Answers whenever a replica is up, however busy. Needs no token."""
        return Health(status="ok", model=app.state.champion.current.name)

    @app.get("/metrics", name="metrics", response_class=PlainTextResponse, dependencies=bearer, responses=denied)
    async def export_metrics() -> Response:
        """The figures of the replica that answers, in Prometheus's format."""
        unfinished = None
        if app.state.batches:
            with suppress(OSError):
                unfinished = len(await asyncio.to_thread(app.state.batches.queue))
        return Response(metrics.render(app.state.lanes.requests, unfinished), media_type=CONTENT_TYPE_LATEST)

    return app
