"""Refusals, and the HTTP status of every error."""

import logging
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from flowmark.errors import FlowMarkError, InputError
from pipelines.service.prefixes import ForbiddenError

log = logging.getLogger("ray.serve")  # Serve writes this one to each replica's log file.

RETRY_SOON = {"Retry-After": "2"}
_MAX_FAULTS_NAMED = 5
_ERROR_SCHEMA = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}
_MEANINGS = {
    401: "The token is missing or wrong.",
    403: "Storage outside the allowed prefixes, or, without a token, a call from another site.",
    404: "There is no such batch.",
    408: "The upload stood still.",
    413: "The body is over the limit.",
    415: "The body is a form, not the file itself.",
    422: "A parameter or the file cannot be used.",
    429: "Too much is waiting. See Retry-After.",
    503: "Storage, memory or replicas are lacking for now.",
}


class BusyError(HTTPException):
    def __init__(self, what: str) -> None:
        super().__init__(429, f"Too many {what} are waiting. Try again shortly.", RETRY_SOON)


def refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For the OpenAPI document."""
    content = {"application/json": {"schema": _ERROR_SCHEMA}}
    return {status: {"description": _MEANINGS[status], "content": content} for status in statuses}


def add_handlers(app: FastAPI) -> None:
    for kind in (HTTPException, RequestValidationError, ClientDisconnect, FlowMarkError, OSError):
        app.add_exception_handler(kind, _handle)


async def _handle(_: Request, error: Exception) -> JSONResponse:
    return response_for(error)


def response_for(error: Exception) -> JSONResponse:
    match error:
        case HTTPException():
            return JSONResponse({"error": error.detail}, error.status_code, error.headers)
        case RequestValidationError():
            faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
            return JSONResponse({"error": "; ".join(faults[:_MAX_FAULTS_NAMED])}, 422)
        case ForbiddenError():
            return JSONResponse({"error": str(error)}, 403)
        case InputError():
            return JSONResponse({"error": str(error)}, 422)
        case ClientDisconnect():
            return JSONResponse({"error": "The upload was cut short."}, 400)
    log.warning("A request failed: %s", error)
    return JSONResponse({"error": str(error)}, 503, RETRY_SOON)
