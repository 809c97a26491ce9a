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
from pipelines.exchange import Report
from pipelines.runs import Attempt, Run
from pipelines.sharding import digest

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


class Tracker(Experiment):
    """A training run: one parent, with a child for each stage."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        self._tags = {"recipe": run.recipe.name, "corpus_fingerprint": run.corpus_fingerprint}
        self.parent_id = self.start_run(run.name, {}, digest([run.folder.uri]))
        self._tag(self.parent_id, {"storage": run.folder.uri})
        self.client.log_dict(self.parent_id, run.recipe.to_dict(), "recipe.json")

    def child(self, attempt: Attempt) -> str:
        folder = self._run.folder
        run_id = self.start_run(f"stage{attempt.stage}", attempt.settings, digest([folder.uri, attempt.name]))
        self._tag(run_id, {"mlflow.parentRunId": self.parent_id, "storage": (folder / attempt.name).uri})
        return run_id

    def log(self, run_id: str, report: Report) -> None:
        validation = {f"validation/{name}": value for name, value in report.validation.items()}
        self.log_metrics(run_id, report.metrics | validation, report.step)
        for name, picture in report.pictures.items():
            self.client.log_image(run_id, picture, f"pictures/{name}-{report.step:07d}.png")

    def register(self, run_id: str, model: Path) -> str:
        return registry.register(self.client, run_id, model, self._tags)

    def _tag(self, run_id: str, tags: dict[str, str]) -> None:
        for name, value in (self._tags | tags).items():
            self.client.set_tag(run_id, name, value)
