"""Working through the queued batches. The archive's ledger lets a new runner go on where a dead one stopped."""

import threading
import time
from pathlib import Path

from flowmark.errors import FlowMarkError, InputError
from flowmark.keys import Key
from flowmark.model.runtime import Model
from pipelines.archive.pool import Pool
from pipelines.archive.run import Marking, archive
from pipelines.service.batches import Batch, Batches, results
from pipelines.service.errors import log
from pipelines.service.models import Models, is_registered
from pipelines.service.prefixes import Prefixes
from pipelines.service.settings import Settings

_POLL_SECONDS = 1
_RETRY_SECONDS = 10


class BatchRunner:
    def __init__(self, settings: Settings, key: Key, scratch: Path) -> None:
        self._settings, self._key = settings, key
        device = "cpu" if settings.gpus else "auto"  # A batch would wait for ever for GPUs that replicas hold.
        self._pool = Pool(settings.batch_workers, threads=1, device=device, stall_seconds=settings.stall_seconds)
        self._batches, self._models = Batches(Prefixes.of(settings)), Models(scratch)

    def run_until(self, stopped: threading.Event) -> None:
        while not stopped.is_set():
            try:
                settled = self.run_queued()
            except OSError as error:
                log.warning("Cannot reach the batches' records: %s", error)
                settled = False
            stopped.wait(_POLL_SECONDS if settled else _RETRY_SECONDS)

    def run_queued(self) -> bool:
        """Try each batch once, oldest first, and say whether all have ended."""
        ended = [self._attempt(batch_id) for batch_id in self._batches.unfinished()]
        return all(ended)

    def _attempt(self, batch_id: str) -> bool:
        try:
            batch = self._batches.load(batch_id)
        except FlowMarkError as error:  # A newer release may know what to do with it.
            log.warning("%s", error)
            return False
        if batch and batch.results is None:
            self._run(batch)
            if batch.status in ("done", "failed"):
                batch.results = results(batch)
            self._batches.save(batch)
            if batch.results is None:
                return False
        self._batches.dequeue(batch_id)
        return True

    def _run(self, batch: Batch) -> None:
        try:
            model = self._models.fetch(batch.model if is_registered(batch.model) else self._settings.model)
        except Exception as error:  # MLflow may be back later.
            batch.error = str(error)
            return
        batch.status, batch.model, batch.error = "running", model.name, None
        batch.started_ns = batch.started_ns or time.time_ns()
        self._batches.save(batch)
        request = batch.request
        try:
            destination, files = self._batches.checked(request)  # Again, since links may have changed.
            marking = Marking(self._key, Model(model.folder, "cpu"), model.uri, request.strength, request.encoding)
            archive(files, destination, marking, self._pool)
            batch.status = "done"
        except Exception as error:
            store_is_down = isinstance(error, FlowMarkError | OSError) and not isinstance(error, InputError)
            batch.status, batch.error = "running" if store_is_down else "failed", str(error)
            log.warning("Batch %s stopped: %s", batch.id, error)
