"""Working through the queued batches. The archive's ledger lets a new runner go on where a dead one stopped."""

import threading
import time
from pathlib import Path

from flowmark.errors import FlowMarkError
from flowmark.keys import Key
from flowmark.ledger.rows import storable
from flowmark.model.runtime import Model
from pipelines.archive.pool import Pool
from pipelines.archive.run import Marking, StoppedError, archive
from pipelines.service.batches import BatchRecord, BatchStore, results
from pipelines.service.errors import log
from pipelines.service.ledgers import ServiceLedgers
from pipelines.service.models import Models, ServedModel, is_registered
from pipelines.service.settings import Settings

_POLL_SECONDS = 1
_RETRY_SECONDS = 10


class BatchRunner:
    def __init__(self, settings: Settings, key: Key, scratch: Path) -> None:
        self._settings, self._key = settings, key
        device = "cpu" if settings.gpus else "auto"  # A batch would wait for ever for GPUs that replicas hold.
        replicas_cpus = (settings.max_replicas or settings.min_replicas) * settings.workers
        self._pool = Pool(settings.batch_workers, 1, device, settings.stall_seconds, spare_cpus=replicas_cpus)
        self._batches, self._models = BatchStore(settings), Models(scratch)

    def run_until(self, stopped: threading.Event) -> None:
        while not stopped.is_set():
            try:
                settled = self.run_queued()
            except OSError as error:
                log.warning("Cannot reach the batches' records: %s", error)
                settled = False
            stopped.wait(_POLL_SECONDS if settled else _RETRY_SECONDS)

    def run_queued(self) -> bool:
        """Try each batch once, oldest first, and say whether all have ended. None can keep the next from its turn."""
        settled = True
        for batch_id in self._batches.unfinished():
            try:
                settled &= self._attempt(batch_id)
            except Exception:  # Its store may be back later, or a newer release may know its record.
                log.warning("Batch %s was passed over.", batch_id, exc_info=True)
                settled = False
        return settled

    def _attempt(self, batch_id: str) -> bool:
        batch = self._batches.load(batch_id)
        if batch and batch.results is None:
            self._run(batch)
            self._batches.save(batch)
            if batch.results is None:
                return False
        self._batches.dequeue(batch_id)
        return True

    def _run(self, batch: BatchRecord) -> None:
        try:
            model = self._models.fetch(batch.model if is_registered(batch.model) else self._settings.model)
        except Exception as error:  # MLflow may be back later.
            batch.error = str(error)
            return
        try:
            self._mark(batch, model)
            batch.status = "done"
        except (StoppedError, OSError) as error:
            log.warning("Batch %s will be tried again: %s", batch.id, error)
            batch.error = storable(str(error))
            return
        except Exception as error:
            log.error("Batch %s failed.", batch.id, exc_info=error)
            batch.status, batch.error = (
                "failed",
                storable(str(error) if isinstance(error, FlowMarkError) else repr(error)),
            )
        batch.results = results(batch)

    def _mark(self, batch: BatchRecord, model: ServedModel) -> None:
        request, central = batch.request, ServiceLedgers(self._settings).central
        destination, files = self._batches.checked(request)  # Again, since links may have changed.
        batch.status, batch.model, batch.error = "running", model.name, None
        batch.started_ns, batch.ledger = batch.started_ns or time.time_ns(), central.uri if central else None
        self._batches.save(batch)
        loaded = Model(model.folder, "cpu")
        marking = Marking(self._key, loaded, model.uri, request.strength, request.encoding, ledger=central)
        archive(files, destination, marking, self._pool)
