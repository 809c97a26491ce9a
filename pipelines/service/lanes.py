"""Sharing the workers so that short requests never wait behind long ones.

What a file will cost is not known until it is decoded. So all but large files start in a short lane, and those that
turn out to be long move on.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import Any

from flowmark.errors import InputError
from pipelines.service.errors import BusyError
from pipelines.service.options import DetectOptions, EmbedOptions
from pipelines.service.settings import Settings
from pipelines.service.tasks import Task
from pipelines.service.workers import Answer, Workers

SHORT_SECONDS = 10.0
LARGE_BYTES = 50_000_000

Upload = Callable[[], Awaitable[None]]


class Lane:
    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.places, self.requests = name, settings.places[name], 0
        self.turns = asyncio.Semaphore(settings.workers)

    @asynccontextmanager
    async def turn(self, upload: Upload | None = None) -> AsyncIterator[None]:
        """A full lane refuses before the upload is read, and a slow upload keeps no worker waiting."""
        if self.requests >= self.places:
            raise BusyError(f"{self.name} requests")
        self.requests += 1
        try:
            if upload:
                await upload()
            async with self.turns:
                yield
        finally:
            self.requests -= 1


class Lanes:
    def __init__(self, settings: Settings, workers: Workers) -> None:
        self._workers, self._time_limit = workers, settings.time_limit_seconds
        self._reading, self._marking, self._long = (Lane(name, settings) for name in ("reading", "marking", "long"))

    @property
    def requests(self) -> dict[str, int]:
        return {lane.name: lane.requests for lane in (self._reading, self._marking, self._long)}

    async def run(self, task: Task, size: int, upload: Upload) -> dict[str, Any]:
        # `detect` reads only a few frames of a marked file, however large.
        if size > LARGE_BYTES and not isinstance(task.options, DetectOptions):
            return await self._run_long(task, upload)
        short_seconds = min(SHORT_SECONDS, self._time_limit)
        with ExitStack() as running:
            async with (self._marking if isinstance(task.options, EmbedOptions) else self._reading).turn(upload):
                answer = running.enter_context(self._workers.started(task))
                await asyncio.wait([answer], timeout=short_seconds)
            if answer.done() or short_seconds == self._time_limit:
                return await self._finish(answer, 0)
            if not self._long.turns.locked():
                async with self._long.turn():
                    return await self._finish(answer, self._time_limit - short_seconds)
        return await self._run_long(task)

    async def _run_long(self, task: Task, upload: Upload | None = None) -> dict[str, Any]:
        async with self._long.turn(upload):
            with self._workers.started(task) as answer:
                return await self._finish(answer, self._time_limit)

    async def _finish(self, answer: Answer, seconds: float) -> dict[str, Any]:
        await asyncio.wait([answer], timeout=seconds)
        if not answer.done():
            raise InputError(f"The upload was not finished within the limit of {self._time_limit:g} s. Use a batch.")
        return answer.result()
