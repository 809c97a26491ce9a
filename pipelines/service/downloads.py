"""Sending a marked file no faster than its client takes it."""

import asyncio
from contextlib import suppress
from pathlib import Path

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pipelines.ray_internals import RECEIPT
from pipelines.service.access import MAX_SECONDS_BEHIND, MIN_BYTES_A_SECOND

CHUNK_BYTES = 1 << 20  # Each chunk is a message through Ray.
CHUNKS_AHEAD = 8
CHUNK_SECONDS = MAX_SECONDS_BEHIND + CHUNK_BYTES / MIN_BYTES_A_SECOND


class Download(Response):
    """Under Serve, `send` never waits. A paced proxy says so in the scope, and returns a receipt for each chunk."""

    def __init__(self, path: Path, media_type: str, headers: dict[str, str]) -> None:
        self._path, self._size = path, path.stat().st_size
        own = {"Content-Length": str(self._size), "Content-Disposition": f'attachment; filename="{path.name}"'}
        super().__init__(headers=headers | own, media_type=media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        ahead, more = 0, True
        with self._path.open("rb") as file, suppress(TimeoutError):  # A client that has stalled is dropped.
            while more:
                async with asyncio.timeout(CHUNK_SECONDS):
                    while scope.get(RECEIPT) and ahead >= CHUNKS_AHEAD:
                        if (kind := (await receive())["type"]) == "http.disconnect":
                            return
                        ahead -= kind == RECEIPT
                    chunk = await asyncio.to_thread(file.read, CHUNK_BYTES)
                    ahead, more = ahead + 1, bool(chunk) and file.tell() < self._size
                    await send({"type": "http.response.body", "body": chunk, "more_body": more})
