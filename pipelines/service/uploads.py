"""Embed, detect and verify for a file sent as the request's body."""

import json
import mimetypes
import tempfile
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse

from flowmark.detection import Detection
from flowmark.verification import Verification
from pipelines.service.access import declared_bytes
from pipelines.service.downloads import Download
from pipelines.service.errors import JsonAnswer, refusals
from pipelines.service.models import Champion
from pipelines.service.schemas import DetectOptions, EmbedOptions, VerifyOptions
from pipelines.service.upload_work import UPLOAD, Options, Upload
from pipelines.service.workers import Body, Lanes

MAX_LIST_BYTES = 2000  # Common proxies take 4 kB of headers in all.
_NEWER_TYPES = {".webp": "image/webp", ".apng": "image/apng", ".hif": "image/heif"}  # Than Python 3.11's table.
_BINARY = {"schema": {"type": "string", "format": "binary"}}
_FILE_BODY = {
    "requestBody": {
        "required": True,
        "description": "A video or still, recognised by its content.",
        "content": {"application/octet-stream": _BINARY},
    }
}
_EMBED_HEADERS = {
    "id": "The ID in the file.",
    "word": "The 112 bits that were sent.",
    "frames": "Of the first video track.",
    "psnr": "Of the mark alone, in dB.",
    "strength": "As asked, unless the mark had to be strengthened to read back.",
    "margin": "How many standard deviations a bit stood clear of the noise.",
    "codec": "Of the output.",
    "not_carried": "A JSON list of what the output lacks. A long one is cut short; the ledger has all.",
    "previous_id": "Another ID that the upload carried under this key, if any.",
    "signed": "Whether it has Content Credentials.",
    "model": "The model that did the work.",
}
_READING_ANSWERS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/html": {}}}, **refusals(403)}

router = APIRouter(prefix="/v1", tags=["files"], responses=refusals(408, 413, 415, 422, 429, 500, 503))


def _header(field: str) -> str:
    return f"X-FlowMark-{field.replace('_', '-').title()}"


def fitted(entries: Sequence[str]) -> list[str]:
    """As many entries as fit in a header, and then the number of the others. A file chooses their number and length."""
    kept: list[str] = []
    for entry in entries:
        if len(json.dumps([*kept, entry])) <= MAX_LIST_BYTES:
            kept.append(entry)
    return kept + [f"and {len(entries) - len(kept):,} more, too long for a header"] * (len(kept) < len(entries))


@dataclass(frozen=True)
class Uploads:
    scratch: Path
    champion: Champion
    lanes: Lanes

    async def process(self, request: Request, folder: Path, options: Options) -> tuple[dict[str, Any], str]:
        """The answer, and the name of the model that gave it."""
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(415, "Send the file itself as the body, not a form: curl --data-binary @FILE")

        async def save() -> None:
            with (folder / UPLOAD).open("wb") as file:
                async for chunk in request.stream():
                    file.write(chunk)

        model, body = self.champion.current, Body(declared_bytes(request.headers), request.scope["pace"], save)
        return await self.lanes.run(Upload(options, folder, model), body), model.name


async def _request_folder(request: Request) -> AsyncIterator[Path]:
    """It lasts until the answer has been sent, or the client has left."""
    with tempfile.TemporaryDirectory(dir=request.app.state.uploads.scratch) as folder:
        yield Path(folder)


Folder = Annotated[Path, Depends(_request_folder)]


@router.post(
    "/embed",
    response_class=Response,
    openapi_extra=_FILE_BODY,
    responses={
        200: {
            "description": "The marked file.",
            "content": dict.fromkeys(("video/*", "image/*", "application/octet-stream"), _BINARY),
            "headers": {
                _header(field): {"description": text, "schema": {"type": "string"}}
                for field, text in _EMBED_HEADERS.items()
            },
        }
    },
)
async def embed(request: Request, options: Annotated[EmbedOptions, Query()], folder: Folder) -> Response:
    """A marked copy, read back before it is sent."""
    request.app.state.credentials.signer_if(options.sign)  # Before the upload is read.
    answer, model = await request.app.state.uploads.process(request, folder, options)
    answer |= {"model": model, "not_carried": fitted(answer["not_carried"])}
    headers = {
        _header(field): value if isinstance(value, str) else json.dumps(value)
        for field in _EMBED_HEADERS
        if (value := answer[field]) is not None
    }
    name = answer["output"]
    kind = _NEWER_TYPES.get(Path(name).suffix) or mimetypes.guess_type(name)[0] or ""
    kind = kind if kind.startswith(("video/", "image/")) else "application/octet-stream"
    return Download(folder / name, kind, headers)


@router.post("/detect", response_model=Detection, openapi_extra=_FILE_BODY, responses=_READING_ANSWERS)
async def detect(request: Request, options: Annotated[DetectOptions, Query()], folder: Folder) -> Response:
    """The file's ID, as `flowmark detect --json` gives it. A file without a mark also gets 200."""
    return await _read(request, options, folder)


@router.post("/verify", response_model=Verification, openapi_extra=_FILE_BODY, responses=_READING_ANSWERS)
async def verify(request: Request, options: Annotated[VerifyOptions, Query()], folder: Folder) -> Response:
    """How a copy differs from its original, as `flowmark verify --json` gives it. Every verdict gets 200."""
    return await _read(request, options, folder)


async def _read(request: Request, options: DetectOptions | VerifyOptions, folder: Path) -> Response:
    if options.original is not None:
        request.app.state.prefixes.for_reading(options.original)  # Before the upload is read.
    answer, model = await request.app.state.uploads.process(request, folder, options)
    headers = {_header("model"): model, _header("verdict"): answer["verdict"]}
    return (
        HTMLResponse(answer["page"], headers=headers) if options.report else JsonAnswer(answer["json"], headers=headers)
    )
