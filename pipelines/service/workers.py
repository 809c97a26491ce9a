"""A replica's worker processes, kept warm between requests."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flowmark.keys import Key
from pipelines.isolation import Isolated
from pipelines.service.credentials import TOKEN_VARIABLE
from pipelines.service.settings import Settings
from pipelines.service.upload_work import Upload, UploadWork

Answer = asyncio.Future[dict[str, Any]]


class _Worker:
    """A process, and the one thread that talks to it."""

    def __init__(self, settings: Settings, keys: tuple[Key, ...], model_folder: Path) -> None:
        self._process = Isolated(
            UploadWork,
            settings,
            keys,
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

    def __init__(self, settings: Settings, keys: tuple[Key, ...], model_folder: Path) -> None:
        self._settings, self._keys = settings, keys
        self._idle = [_Worker(settings, keys, model_folder)]
        self._idle[0].ready.result()

    @contextmanager
    def started(self, upload: Upload) -> Iterator[Answer]:
        """Leaving the block before the answer has come kills the worker."""
        if len(self._idle) == 1:
            self._idle.insert(0, _Worker(self._settings, self._keys, upload.model.folder))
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
