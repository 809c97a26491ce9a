"""A replica's worker processes, shared in lanes so that short requests never wait behind long ones.

What a file will cost is not known until it is decoded. So all but large files start in a short lane, and those that
turn out to be long move on.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flowmark.errors import InputError
from pipelines.isolation import Isolated
from pipelines.service.access import TOKEN_VARIABLE, Credentials, Pace
from pipelines.service.errors import BusyError
from pipelines.service.schemas import DetectOptions, EmbedOptions
from pipelines.service.settings import Settings
from pipelines.service.upload_work import Upload, UploadWork

Answer = asyncio.Future[dict[str, Any]]
SHORT_SECONDS = 10.0
LARGE_BYTES = 50_000_000
LAGGING_SECONDS = 3.0


class _Worker:
    """A process, and the one thread that talks to it."""

    def __init__(self, settings: Settings, credentials: Credentials, model_folder: Path) -> None:
        self._process = Isolated(
            UploadWork,
            settings,
            replace(credentials, token=None),
            model_folder,
            stall_seconds=settings.stall_seconds,
            on_report=lambda: None,
            environment={"OPENBLAS_NUM_THREADS": "1", TOKEN_VARIABLE: ""},
        )
        self._thread = ThreadPoolExecutor(1)
        self.ready = self._thread.submit(self._process.call, "ready")

    def submit(self, upload: Upload) -> Future[dict[str, Any]]:
        return self._thread.submit(self._process.call, "run", upload)

    def close(self) -> None:
        self._process.abort()
        self._thread.submit(self._process.close)
        self._thread.shutdown(wait=False)


class Workers:
    """The lanes limit how many are in use. One more is kept ready, so that a request seldom waits for a start."""

    def __init__(self, settings: Settings, credentials: Credentials, model_folder: Path) -> None:
        self._settings, self._credentials = settings, credentials
        self._idle = [_Worker(settings, credentials, model_folder)]
        self._idle[0].ready.result()

    @contextmanager
    def started(self, upload: Upload) -> Iterator[Answer]:
        """Leaving the block before the answer has come kills the worker."""
        if len(self._idle) == 1:
            self._idle.insert(0, _Worker(self._settings, self._credentials, upload.model.folder))
        worker = self._idle.pop()
        answer = asyncio.wrap_future(worker.submit(upload))
        try:
            yield answer
        finally:
            if answer.cancel():
                worker.close()
            else:
                self._idle.append(worker)

    def close(self) -> None:
        for worker in self._idle:
            worker.close()


@dataclass(frozen=True)
class Body:
    """Of a request, still to be read."""

    declared_bytes: int
    pace: Pace
    save: Callable[[], Awaitable[None]]


class Lane:
    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self._places, self._saved = name, settings.places[name], 0
        self._arriving: set[Pace] = set()
        self.turns = asyncio.Semaphore(settings.workers)

    @property
    def requests(self) -> int:
        """An upload holds its place only while it keeps pace, so that slow ones cannot fill the lane."""
        return self._saved + sum(pace.seconds_behind < LAGGING_SECONDS for pace in self._arriving)

    @asynccontextmanager
    async def turn(self, body: Body | None = None) -> AsyncIterator[None]:
        """A full lane refuses before the body is read, and an upload keeps no worker waiting."""
        if self.requests >= self._places:
            raise BusyError(f"{self.name} requests")
        if body:
            self._arriving.add(body.pace)
            try:
                await body.save()
            finally:
                self._arriving.remove(body.pace)
            if self._saved >= self._places:  # It lagged, and others took its place.
                raise BusyError(f"{self.name} requests")
        self._saved += 1
        try:
            async with self.turns:
                yield
        finally:
            self._saved -= 1


class Lanes:
    def __init__(self, settings: Settings, workers: Workers) -> None:
        self._workers, self._time_limit = workers, settings.time_limit_seconds
        self._reading, self._marking, self._long = (Lane(name, settings) for name in ("reading", "marking", "long"))

    @property
    def requests(self) -> dict[str, int]:
        return {lane.name: lane.requests for lane in (self._reading, self._marking, self._long)}

    async def run(self, upload: Upload, body: Body) -> dict[str, Any]:
        # `detect` reads only a few frames of a marked file, however large.
        if body.declared_bytes > LARGE_BYTES and not isinstance(upload.options, DetectOptions):
            return await self._run_long(upload, body)
        short_seconds = min(SHORT_SECONDS, self._time_limit)
        with ExitStack() as running:
            async with (self._marking if isinstance(upload.options, EmbedOptions) else self._reading).turn(body):
                answer = running.enter_context(self._workers.started(upload))
                await asyncio.wait([answer], timeout=short_seconds)
            if answer.done() or short_seconds == self._time_limit:
                return await self._finish(answer, 0)
            if not self._long.turns.locked():
                async with self._long.turn():
                    return await self._finish(answer, self._time_limit - short_seconds)
        return await self._run_long(upload)

    async def _run_long(self, upload: Upload, body: Body | None = None) -> dict[str, Any]:
        async with self._long.turn(body):
            with self._workers.started(upload) as answer:
                return await self._finish(answer, self._time_limit)

    async def _finish(self, answer: Answer, seconds: float) -> dict[str, Any]:
        await asyncio.wait([answer], timeout=seconds)
        if not answer.done():
            raise InputError(f"The upload was not finished within the limit of {self._time_limit:g} s. Use a batch.")
        return answer.result()
