"""A training run in MLflow: one parent, with a child for each stage."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

from flowmark.errors import FlowMarkError
from pipelines import registry
from pipelines.exchange import Report
from pipelines.runs import Attempt, Run
from pipelines.sharding import digest

EXPERIMENT = "flowmark"
_KEY_TAG = "flowmark.key"  # Lets a later job find the MLflow run again.


class Tracker:
    def __init__(self, run: Run) -> None:
        self._run = run
        try:
            self._client = registry.open_client()
            self._experiment_id = self._find_experiment()
        except MlflowException as error:
            raise FlowMarkError(f"Cannot use MLflow; check MLFLOW_TRACKING_URI. {error.message}") from error
        self._tags = {"recipe": run.recipe.name, "corpus_fingerprint": run.corpus_fingerprint}
        self.parent_id = self._find_run(run.name, [run.folder.uri], {"storage": run.folder.uri})
        self._client.log_dict(self.parent_id, run.recipe.to_dict(), "recipe.json")

    def child(self, attempt: Attempt) -> str:
        tags = {"mlflow.parentRunId": self.parent_id, "storage": (self._run.folder / attempt.name).uri}
        run_id = self._find_run(f"stage{attempt.stage}", [self._run.folder.uri, attempt.name], tags)
        self._client.log_batch(run_id, params=[Param(name, str(value)) for name, value in attempt.settings.items()])
        return run_id

    @contextmanager
    def running(self, run_id: str) -> Iterator[None]:
        self._client.update_run(run_id, "RUNNING")
        status = "FAILED"
        try:
            yield
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            self._client.set_terminated(run_id, status)

    def log(self, run_id: str, report: Report) -> None:
        values = report.metrics | {f"validation/{name}": value for name, value in report.validation.items()}
        now = int(time.time() * 1000)
        metrics = [Metric(re.sub(r"[^\w./ -]", "_", name), value, now, report.step) for name, value in values.items()]
        self._client.log_batch(run_id, metrics)
        for name, picture in report.pictures.items():
            self._client.log_image(run_id, picture, f"pictures/{name}-{report.step:07d}.png")

    def register(self, run_id: str, model: Path) -> str:
        return registry.register(self._client, run_id, model, self._tags)

    def _find_experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", EXPERIMENT)
        if experiment := self._client.get_experiment_by_name(name):
            return experiment.experiment_id
        # Without a server, MLflow would put artifacts in the working directory, which a Ray job loses.
        scheme, _, database = registry.tracking_uri().partition(":///")
        artifacts = str(Path(database).resolve().with_name("mlartifacts")) if scheme == "sqlite" else None
        return self._client.create_experiment(name, artifacts)

    def _find_run(self, name: str, identity: list[str], tags: dict[str, str]) -> str:
        key = digest(identity)
        found = self._client.search_runs([self._experiment_id], f"tags.`{_KEY_TAG}` = '{key}'", max_results=1)
        run = found[0] if found else self._client.create_run(self._experiment_id, tags={_KEY_TAG: key}, run_name=name)
        for tag, value in (self._tags | tags).items():
            self._client.set_tag(run.info.run_id, tag, value)
        return run.info.run_id
