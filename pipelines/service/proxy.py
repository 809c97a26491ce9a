"""Keeping uploads out of memory. Left alone, Serve's proxy reads a body as fast as it comes, and queues all of it."""

import asyncio

from ray.serve._private.http_util import MessageQueue
from ray.serve._private.proxy import HTTPProxy
from starlette.types import Message, Receive

CONTROLLER_OPTIONS = {"runtime_env": {"env_vars": {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}:pace"}}}
"""Proxies inherit this from Serve's controller, and so call `pace` as they start."""

_MAX_QUEUED_CHUNKS = 32  # Of a few hundred kB at most.
_PAUSE_SECONDS = 0.002


def pace() -> None:
    forward = HTTPProxy.proxy_asgi_receive

    async def forward_paced(proxy: HTTPProxy, receive: Receive, queue: MessageQueue) -> int | None:
        async def receive_when_there_is_room() -> Message:
            while len(queue._message_queue) >= _MAX_QUEUED_CHUNKS:
                await asyncio.sleep(_PAUSE_SECONDS)
            return await receive()

        return await forward(proxy, receive_when_there_is_room, queue)

    HTTPProxy.proxy_asgi_receive = forward_paced  # type: ignore[assignment]
