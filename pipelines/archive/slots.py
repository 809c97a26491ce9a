"""A run's workers as threads of the driver, where one machine is all there is. Their children do the heavy work."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event, Thread
from typing import Any

from flowmark.errors import FlowMarkError
from pipelines.archive.dispatcher import CalledOffError, Dispatcher, RunProgress, WorkerSettings, work_slot

POLL_SECONDS = 0.5
_LEAVING_SECONDS = 5

OnProgress = Callable[[RunProgress], None]


@dataclass(frozen=True)
class PoolSize:
    workers: int
    threads: int
    gpu_share: float = 0
    avoids_gpu_nodes: bool = False


@dataclass(frozen=True)
class StandIn:
    """For the dispatcher: each method is `call` with that method's name."""

    call: Callable[..., Any]

    def __getattr__(self, method: str) -> Any:
        return partial(self.call, method)


def run_threads(
    worklist: Path, settings: WorkerSettings, model_folder: Path, size: PoolSize, on_progress: OnProgress
) -> FlowMarkError | None:
    """Returns why the run stopped early, if it did."""
    home = ThreadPoolExecutor(1)  # SQLite keeps to the thread that opened it.
    real = home.submit(Dispatcher, worklist).result()

    def call(method: str, *arguments: object) -> Any:
        try:
            answer = home.submit(getattr(real, method), *arguments)
        except RuntimeError:
            raise CalledOffError from None
        return answer.result()

    def work(slot: int) -> None:
        try:
            with suppress(CalledOffError):
                work_slot(dispatcher, slot, settings, model_folder)
        finally:
            ended[slot].set()

    dispatcher: Any = StandIn(call)
    ended = [Event() for _ in range(size.workers)]  # An interrupted `join` would take its thread for ended.
    try:
        for slot in range(size.workers):
            # A thread in the middle of a long transfer must not keep an interrupted command alive.
            Thread(target=work, args=[slot], daemon=True).start()
        for each in ended:
            while not each.wait(POLL_SECONDS):
                on_progress(dispatcher.progress())
        on_progress(dispatcher.progress())
    finally:
        closed = home.submit(real.close)
        home.shutdown()
        deadline = time.monotonic() + _LEAVING_SECONDS
        for each in ended:
            each.wait(deadline - time.monotonic())
    return closed.result()
