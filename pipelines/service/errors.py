"""Refusals, and the HTTP status of every error."""

import json
import logging
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from flowmark.errors import DamagedLedgerError, FlowMarkError, InputError, UnreadableMarkError
from flowmark.keys import hide_keys
from pipelines.isolation import BugError, CrashError, KilledError, StallError, StartError
from pipelines.service.prefixes import ForbiddenError

log = logging.getLogger("ray.serve")  # Serve writes this one to each replica's log file.

RETRY_SOON = {"Retry-After": "2"}
_MAX_FAULTS_NAMED = 5
_ERROR_SCHEMA = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}
_MEANINGS = {
    401: "The token is missing or wrong.",
    403: "Storage outside the allowed prefixes, or, without a token, a call from another site.",
    404: "There is no such batch.",
    408: "The upload was too slow.",
    413: "The body is over the limit.",
    415: "The body is a form, not the file itself.",
    422: "A parameter or the file cannot be used.",
    429: "Too much is waiting. See Retry-After.",
    500: "A bug in the service, whose log has the traceback.",
    503: "Storage, memory or replicas are lacking for now.",
}


class BusyError(HTTPException):
    def __init__(self, what: str) -> None:
        super().__init__(429, f"Too many {what} are waiting. Try again shortly.", RETRY_SOON)


def refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For the OpenAPI document."""
    content = {"application/json": {"schema": _ERROR_SCHEMA}}
    return {status: {"description": _MEANINGS[status], "content": content} for status in statuses}


class JsonAnswer(Response):
    """In ASCII, since what is quoted from a request or a file need not be valid Unicode."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return json.dumps(content, allow_nan=False).encode()


async def handle(_: Request, error: Exception) -> Response:
    return response_for(error)


def response_for(error: Exception) -> Response:
    match error:
        case HTTPException():
            return _refusal(error.status_code, error.detail, error.headers)
        case RequestValidationError():
            faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
            return _refusal(422, hide_keys("; ".join(faults[:_MAX_FAULTS_NAMED])))
        case ClientDisconnect():
            return _refusal(400, "The upload was cut short.")
        case ForbiddenError():
            return _refusal(403, str(error))
        case MemoryError() | KilledError():
            log.warning("A request ran out of memory: %s", error)
            return _refusal(503, f"The service ran out of memory. {error}".strip(), RETRY_SOON)
        case InputError() | UnreadableMarkError() | CrashError() | StallError() if not isinstance(
            error, DamagedLedgerError
        ):
            return _refusal(422, str(error))
        case FlowMarkError() | OSError() | StartError() if not isinstance(error, BugError):
            log.warning("A request failed.", exc_info=error)
            return _refusal(503, str(error), RETRY_SOON)
    log.error("A request met a bug.", exc_info=error)
    return _refusal(500, "This is a bug in FlowMark. The service's log has its traceback.")


def _refusal(status: int, message: str, headers: Any = None) -> Response:
    return JsonAnswer({"error": message}, status, headers)
