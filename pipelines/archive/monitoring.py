"""An archive's or a scan's figures, for MLflow and Prometheus."""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from prometheus_client import CollectorRegistry, start_http_server, write_to_textfile
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from flowmark.errors import InputError
from flowmark.ledger.rows import storable
from pipelines.archive.dispatcher import RunProgress
from pipelines.archive.recorder import Recorder

NO_MLFLOW_VARIABLE = "FLOWMARK_NO_MLFLOW"
_PUBLISH_SECONDS = 10
_PARAM_LETTERS = 1000
_STATUSES = {
    "archive": ("marked", "skipped", "failed", "ignored"),
    "scan": ("found", "unmarked", "undetermined", "failed", "ignored"),
}


@dataclass(frozen=True)
class Monitoring:
    mlflow: bool = field(default_factory=lambda: os.environ.get(NO_MLFLOW_VARIABLE, "") in ("", "0"))
    host: str = "127.0.0.1"
    port: int | None = None
    file: Path | None = None


class Monitor:
    """Give it the run's progress, and at the end its counts."""

    def __init__(self, command: str, model: str) -> None:
        self.mlflow_run_id: str | None = None
        self._command, self._model = command, model
        self._counts = Counter(dict.fromkeys(_STATUSES[command], 0))
        self._progress = RunProgress(0, 0, 0, 0, 0, 0, 0)
        self._started, self._ended = time.time(), 0.0
        self._published, self._step = time.monotonic(), 0
        self._recorder: Recorder | None = None
        self._file: Path | None = None
        self._registry = CollectorRegistry()
        self._registry.register(self)

    @classmethod
    @contextmanager
    def running(
        cls, command: str, params: Mapping[str, object], where: Monitoring, key: str | None = None
    ) -> Iterator["Monitor"]:
        """`params` must name the `model`, and are shown to all who can see MLflow."""
        monitor = cls(command, str(params["model"]))
        with ExitStack() as stack:
            monitor._export(where, stack)
            if where.mlflow:
                given = {
                    name: storable(str(value))[:_PARAM_LETTERS] for name, value in params.items() if value is not None
                }
                monitor._recorder = Recorder(command, given, key)
            try:
                yield monitor
            except BaseException as error:
                monitor._end()
                if monitor._recorder:
                    monitor._recorder.abandon("FAILED" if isinstance(error, Exception) else "KILLED")
                raise
            monitor._end()
            monitor.mlflow_run_id = monitor._recorder.finish() if monitor._recorder else None

    def update(self, progress: RunProgress) -> None:
        self._progress = progress
        self._counts.update(result.status for _, result in progress.finished)
        if time.monotonic() - self._published > _PUBLISH_SECONDS:
            self._publish()

    def count(self, totals: Mapping[str, object]) -> None:
        """The whole run's, with the files that needed no worker."""
        self._counts = Counter({status: totals[status] for status in _STATUSES[self._command]})

    def collect(self) -> Iterator[Metric]:
        """Prometheus's client calls this. Its port takes no token, so no file is named."""

        def family(kind: type, name: str, help: str, value: float | Mapping[str, float]) -> Metric:
            by_status = isinstance(value, Mapping)
            metric = kind(f"flowmark_run_{name}", help, labels=["command", "model", *["status"] * by_status])
            for status, each in value.items() if isinstance(value, Mapping) else [("", value)]:
                metric.add_metric([self._command, self._model, *[status] * by_status], each)
            return metric

        progress = self._progress
        yield family(GaugeMetricFamily, "files", "Files, by what has become of them", self._files())
        yield family(CounterMetricFamily, "frames", "Frames marked", progress.frames)
        yield family(GaugeMetricFamily, "bytes", "Size of the files that need work", progress.bytes)
        yield family(GaugeMetricFamily, "done_bytes", "How much of that is done", progress.bytes_done)
        yield family(GaugeMetricFamily, "start_time_seconds", "When the run began", self._started)
        yield family(GaugeMetricFamily, "end_time_seconds", "When it ended, or 0", self._ended)

    def _files(self) -> dict[str, int]:
        progress = self._progress
        return {**self._counts, "running": progress.begun, "waiting": progress.files - progress.done - progress.begun}

    def _export(self, where: Monitoring, stack: ExitStack) -> None:
        try:
            if where.port is not None:
                server, _ = start_http_server(where.port, where.host, self._registry)
                stack.callback(server.server_close)
                stack.callback(server.shutdown)
        except (OSError, OverflowError) as error:
            raise InputError(f"Cannot serve metrics on {where.host}, port {where.port}: {error}") from error
        if where.file:
            if where.file.suffix != ".prom" or not os.access(where.file.parent, os.W_OK):
                raise InputError(f"The metrics need a .prom file in a folder that can be written, unlike {where.file}.")
            self._file = where.file
            self._write_file()

    def _end(self) -> None:
        self._ended = time.time()
        self._publish()

    def _publish(self) -> None:
        self._published, self._step = time.monotonic(), self._step + 1
        self._write_file()
        if self._recorder:
            seconds, progress = max(time.time() - self._started, 1e-3), self._progress
            amounts = {"files": progress.done, "frames": progress.frames, "megabytes": progress.bytes_done / 1e6}
            values: dict[str, float] = {f"files/{status}": count for status, count in self._files().items()}
            values |= {f"speed/{name}_per_second": amount / seconds for name, amount in amounts.items()}
            values |= {"frames": progress.frames, "megabytes": amounts["megabytes"], "seconds": seconds}
            self._recorder.send(values=values, step=self._step)

    def _write_file(self) -> None:
        try:
            if self._file:
                write_to_textfile(str(self._file), self._registry)
        except OSError as error:
            logging.getLogger(__name__).warning("The metrics were not written: %s", error)
