"""Who may use the service, and the gate that every request passes: the token, and the limits on size and pace.

Every error that no route has answered ends at the gate too.
"""

import asyncio
import hmac
import ipaddress
import os
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flowmark.errors import InputError
from flowmark.keys import Key
from flowmark.signing import Signer
from pipelines.keys import existing_key
from pipelines.service.errors import response_for
from pipelines.service.settings import Settings

TOKEN_VARIABLE = "FLOWMARK_TOKEN"
OPEN_PATHS = ("/healthz", "/docs", "/openapi.json")
UPLOAD_PATHS = ("/v1/embed", "/v1/detect", "/v1/verify")
MAX_JSON_MB = 16
MIN_BYTES_A_SECOND = 16_000
MAX_SECONDS_BEHIND = 60


@dataclass(frozen=True)
class Credentials:
    keys: tuple[Key, ...]
    """The first marks. All are tried in reading."""
    token: str | None = field(default=None, repr=False)
    signer: Signer | None = None

    @classmethod
    def load(cls, settings: Settings) -> "Credentials":
        token = os.environ.get(TOKEN_VARIABLE, "").strip() or None  # A Secret made from a file ends in a newline.
        if token and not re.fullmatch("[ -~]+", token):
            raise InputError(f"{TOKEN_VARIABLE} must be one line of ASCII, so that it fits in a header.")
        keys = tuple(existing_key(Path(file)) for file in settings.key_file) or (existing_key(None),)
        if not (settings.sign and settings.sign_key):
            return cls(keys, token)
        return cls(keys, token, Signer.load(settings.sign, settings.sign_key, settings.timestamp_url))

    def signer_if(self, asked: bool | None) -> Signer | None:
        """A service that can sign does so, unless a request says no."""
        if asked and not self.signer:
            raise InputError("The service cannot sign: it was started without --sign.")
        return None if asked is False else self.signer

    def check_address(self, host: str) -> None:
        if self.token is None and not is_loopback(host):
            raise InputError(f"Listening on {host!r} needs a token: set {TOKEN_VARIABLE}, or listen on 127.0.0.1.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Pace:
    """How far a body has fallen behind the slowest allowed rate. Being ahead earns nothing for later."""

    def __init__(self) -> None:
        self._due = time.monotonic()

    def add(self, size: int) -> None:
        self._due = min(self._due + size / MIN_BYTES_A_SECOND, time.monotonic())

    @property
    def seconds_behind(self) -> float:
        return time.monotonic() - self._due


class Gate:
    def __init__(self, app: ASGIApp, token: str | None, max_upload_mb: float) -> None:
        self._app, self._token, self._max_upload_mb = app, token, max_upload_mb

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, path = Headers(scope=scope), scope["path"].removeprefix(scope.get("root_path", ""))
        limit_mb = self._max_upload_mb if path in UPLOAD_PATHS else MAX_JSON_MB
        scope["pace"], answering = Pace(), False

        async def note_answer(message: Message) -> None:
            nonlocal answering
            answering = True
            await send(message)

        try:
            if path not in OPEN_PATHS:
                self._check_caller(headers)
            _check_size(declared_bytes(headers), limit_mb)
            await self._app(scope, _limited(receive, limit_mb, scope["pace"]), note_answer)
        except Exception as error:
            if answering:
                raise
            await response_for(error)(scope, receive, send)

    def _check_caller(self, headers: Headers) -> None:
        if self._token is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self._token.encode()):
                message = f"Send the header `Authorization: Bearer` with the service's {TOKEN_VARIABLE}."
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        elif not _is_local(headers):
            raise HTTPException(403, f"Without {TOKEN_VARIABLE}, only local programs and pages may use the service.")


def declared_bytes(headers: Headers) -> int:
    return int(headers.get("content-length", 0))


def _is_local(headers: Headers) -> bool:
    """A browser lets any site post to loopback, but names that site in Origin, or in Host if its DNS lies."""
    own = f"http://{headers.get('host', 'localhost')}"
    try:
        return is_loopback(urlsplit(own).hostname or "") and headers.get("origin", own) == own
    except ValueError:
        return False


def _check_size(size: int, limit_mb: float) -> None:
    if size > limit_mb * 1e6:
        raise HTTPException(413, f"The request is over the limit of {limit_mb:g} MB.")


def _limited(receive: Receive, limit_mb: float, pace: Pace) -> Receive:
    size, more = 0, True

    async def limited() -> Message:
        nonlocal size, more
        try:
            async with asyncio.timeout(MAX_SECONDS_BEHIND - pace.seconds_behind if more else None):
                message = await receive()
        except TimeoutError:
            slow = f"The upload fell {MAX_SECONDS_BEHIND} seconds behind a rate of {MIN_BYTES_A_SECOND // 1000} kB/s."
            raise HTTPException(408, slow, {"Connection": "close"}) from None
        pace.add(received := len(message.get("body", b"")))
        size, more = size + received, message.get("more_body", False)
        _check_size(size, limit_mb)
        return message

    return limited
