"""FlowMark's runs in MLflow."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

from flowmark.errors import FlowMarkError
from pipelines import registry

EXPERIMENT = "flowmark"
_KEY_TAG = "flowmark.key"  # Lets a later job find the MLflow run again.


class Experiment:
    def __init__(self) -> None:
        try:
            self.client = registry.open_client()
            self._id = self._find_or_create()
        except MlflowException as error:
            raise FlowMarkError(f"Cannot use MLflow; check MLFLOW_TRACKING_URI. {error.message}") from error

    def start_run(self, name: str, params: dict[str, Any], key: str | None = None) -> str:
        """The ID of a new run, or of the one that was started with this `key` before."""
        found = key and self.client.search_runs([self._id], f"tags.`{_KEY_TAG}` = '{key}'", max_results=1)
        run = (
            found[0] if found else self.client.create_run(self._id, tags={_KEY_TAG: key} if key else {}, run_name=name)
        )
        self.client.log_batch(run.info.run_id, params=[Param(each, str(value)) for each, value in params.items()])
        return run.info.run_id

    @contextmanager
    def running(self, run_id: str) -> Iterator[None]:
        self.client.update_run(run_id, "RUNNING")
        status = "FAILED"
        try:
            yield
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            self.client.set_terminated(run_id, status)

    def log_metrics(self, run_id: str, values: dict[str, float], step: int = 0) -> None:
        now = int(time.time() * 1000)
        metrics = [Metric(re.sub(r"[^\w./ -]", "_", name), value, now, step) for name, value in values.items()]
        self.client.log_batch(run_id, metrics)

    def _find_or_create(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", EXPERIMENT)
        if experiment := self.client.get_experiment_by_name(name):
            return experiment.experiment_id
        # Without a server, MLflow would put artifacts in the working directory, which a Ray job loses.
        scheme, _, database = registry.tracking_uri().partition(":///")
        artifacts = str(Path(database).resolve().with_name("mlartifacts")) if scheme == "sqlite" else None
        return self.client.create_experiment(name, artifacts)
