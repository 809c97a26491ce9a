"""Working through the queued batches. The archive's ledger lets a new runner go on where a dead one stopped.

There are two lanes. The main one has most of the workers and takes the oldest batch, so none starves. While it is busy,
the express lane takes the smallest of the others, so a small batch never waits for a huge one.
"""

import math
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from flowmark.errors import FlowMarkError
from flowmark.ledger.rows import storable
from flowmark.model.runtime import Model
from flowmark.storage.listing import states_of
from flowmark.storage.location import Location
from pipelines.archive.dispatcher import RunProgress, StoppedError
from pipelines.archive.monitoring import Monitor, Monitoring
from pipelines.archive.pool import Pool
from pipelines.archive.run import Marking, archive
from pipelines.service.access import Credentials
from pipelines.service.batches import BatchRecord, BatchStore, results
from pipelines.service.errors import log
from pipelines.service.ledgers import ServiceLedgers
from pipelines.service.models import Models, ServedModel, is_registered
from pipelines.service.settings import Settings

RETRY_SECONDS = 10
EXPRESS_SECONDS = 60
"""A batch that has run for longer is worth moving to a free main lane, although the work in hand is lost."""
_EXPRESS_SHARE = 1 / 16
_POLL_SECONDS = 1


class _CalledOff(BaseException):
    """Like an interrupt, it is no failure of the batch."""


@dataclass
class _Turn:
    """One batch's time in a lane."""

    batch_id: str
    bytes_left: float = 0
    began: float = field(default_factory=time.monotonic)
    called_off: bool = False
    over: bool = False


class BatchRunner:
    def __init__(self, settings: Settings, credentials: Credentials, scratch: Path, *, alone: bool = False) -> None:
        """`alone` if this machine is all there is."""
        self._settings, self._credentials = settings, credentials
        device = "cpu" if settings.gpus else "auto"  # A batch would wait for ever for GPUs that replicas hold.
        replicas_cpus = (settings.max_replicas or settings.min_replicas) * settings.workers
        pool = Pool(settings.batch_workers, 1, device, settings.stall_seconds, spare_cpus=replicas_cpus, alone=alone)
        self._pools = {"main": replace(pool, share=1 - _EXPRESS_SHARE), "express": replace(pool, share=_EXPRESS_SHARE)}
        self._batches, self._models, self._fetching = BatchStore(settings), Models(scratch), threading.Lock()
        self.turns: dict[str, _Turn] = {}
        self._sizes: dict[str, float] = {}
        self._retry_at: dict[str, float] = {}

    def run_until(self, stopped: threading.Event) -> None:
        while not stopped.is_set():
            try:
                self.schedule()
                stopped.wait(_POLL_SECONDS)
            except OSError as error:
                log.warning("Cannot reach the batches' records: %s", error)
                stopped.wait(RETRY_SECONDS)
        for turn in self.turns.values():
            turn.called_off = True

    def schedule(self) -> None:
        """End cancelled batches, call off those that should give way, and fill the free lanes."""
        self.turns = {lane: turn for lane, turn in self.turns.items() if not turn.over}
        running, queue = {turn.batch_id: turn for turn in self.turns.values()}, self._batches.queue()
        for known in (self._sizes, self._retry_at):
            for batch_id in known.copy().keys() - queue:
                del known[batch_id]
        waiting = []
        for batch_id, cancelled in queue.items():
            if batch_id in running:
                running[batch_id].called_off |= cancelled
            elif self._retry_at.get(batch_id, 0) <= time.monotonic():
                waiting += [] if cancelled else [batch_id]
                if cancelled:
                    self._attempt(_Turn(batch_id), None)
        if waiting and "main" not in self.turns:
            self._begin("main", waiting.pop(0))
        if express := self.turns.get("express"):
            untried = (batch_id for batch_id in waiting if batch_id not in self._retry_at)
            express.called_off |= any(self._size(batch_id) < express.bytes_left for batch_id in untried)
            express.called_off |= "main" not in self.turns and time.monotonic() - express.began > EXPRESS_SECONDS
        elif waiting:
            self._begin("express", min(waiting, key=self._size))

    def _size(self, batch_id: str) -> float:
        if batch_id not in self._sizes:
            try:
                batch = self._batches.load(batch_id)
                sources = sorted(file.source for file in batch.request.files) if batch else []
                self._sizes[batch_id] = sum(state.size for state in states_of(map(Location, sources)))
            except (FlowMarkError, OSError):  # Its turn will say what is wrong.
                self._sizes[batch_id] = math.inf
        return self._sizes[batch_id]

    def _begin(self, lane: str, batch_id: str) -> None:
        turn = self.turns[lane] = _Turn(batch_id, self._sizes.get(batch_id, 0))
        threading.Thread(target=self._attempt, args=[turn, self._pools[lane]], daemon=True).start()

    def _attempt(self, turn: _Turn, pool: Pool | None) -> None:
        """Without a pool, the batch ends as cancelled."""
        try:
            batch = self._batches.load(turn.batch_id)
            if batch and batch.results is None:
                if pool:
                    self._run(batch, turn, pool)
                else:
                    batch.status, batch.error = "cancelled", None
                    batch.results = results(batch)
                self._batches.save(batch)
            if batch is None or batch.results is not None:
                self._batches.dequeue(turn.batch_id)
            elif batch.error:
                self._retry_at[turn.batch_id] = time.monotonic() + RETRY_SECONDS
        except Exception:  # Its store may be back later, or a newer release may know its record.
            log.warning("Batch %s was passed over.", turn.batch_id, exc_info=True)
            self._retry_at[turn.batch_id] = time.monotonic() + RETRY_SECONDS
        finally:
            turn.over = True

    def _run(self, batch: BatchRecord, turn: _Turn, pool: Pool) -> None:
        try:
            with self._fetching:
                model = self._models.fetch(batch.model if is_registered(batch.model) else self._settings.model)
        except Exception as error:  # MLflow may be back later.
            batch.error = str(error)
            return
        try:
            self._mark(batch, model, turn, pool)
            batch.status = "done"
        except _CalledOff:
            batch.status = "queued"
            return
        except (StoppedError, OSError) as error:
            log.warning("Batch %s will be tried again: %s", batch.id, error)
            batch.error = storable(str(error))
            return
        except Exception as error:
            log.error("Batch %s failed.", batch.id, exc_info=error)
            batch.status = "failed"
            batch.error = storable(str(error) if isinstance(error, FlowMarkError) else repr(error))
        batch.results = results(batch)

    def _mark(self, batch: BatchRecord, model: ServedModel, turn: _Turn, pool: Pool) -> None:
        request, central = batch.request, ServiceLedgers(self._settings).central
        destination, files = self._batches.checked(request)  # Again, since links may have changed.
        batch.status, batch.model, batch.error = "running", model.name, None
        batch.started_ns, batch.ledger = batch.started_ns or time.time_ns(), central.uri if central else None
        self._batches.save(batch)
        marking = Marking(
            self._credentials.keys[0],
            Model(model.folder, "cpu"),
            model.uri,
            request.strength,
            request.encoding,
            ledger=central,
            redo=request.redo,
            signer=self._credentials.signer_if(request.sign),
        )
        params = {"batch": batch.id, "destination": destination, **marking.params}
        # The model is part of the key, since a run's parameters cannot change.
        with Monitor.running("archive", params, Monitoring(), f"{batch.id}-{marking.model.fingerprint}") as monitor:

            def follow(progress: RunProgress) -> None:
                monitor.update(progress)
                turn.bytes_left = progress.bytes - progress.bytes_done
                if turn.called_off and progress.done < progress.files:
                    raise _CalledOff

            summary = archive(files, destination, marking, pool, follow)
            monitor.count(vars(summary))
        batch.other_settings, batch.mlflow_run_id = summary.other_settings, monitor.mlflow_run_id
