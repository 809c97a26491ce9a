"""A training run in MLflow."""

import json
from pathlib import Path
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag

from flowmark.storage.location import Location
from pipelines import registry
from pipelines.corpus.sharding import digest
from pipelines.corpus.shards import CorpusManifest
from pipelines.tracking import Experiment, code_tags
from pipelines.training.coordinator import StepReport
from pipelines.training.runs import Attempt, Run

PARENT = "parent"


class Tracker(Experiment):
    """A training run: one MLflow run, with a child for each stage."""

    def __init__(self, run: Run, shards: Location, manifest: CorpusManifest) -> None:
        super().__init__()
        self._run = run
        self._tags = {"recipe": run.recipe.name, "corpus": shards.uri, "corpus_fingerprint": run.corpus_fingerprint}
        source = "local" if shards.is_local else "s3", json.dumps({"uri": shards.uri})
        dataset = Dataset(shards.name, manifest.fingerprint, *source, profile=json.dumps(manifest.counts))
        self._input = DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])
        self.parent_id = self._start(run.name, {}, [], {"storage": run.folder.uri})
        self.client.log_dict(self.parent_id, run.recipe.to_dict(), "recipe.json")

    def child(self, attempt: Attempt, parent_model: str | None = None) -> str:
        """`parent_model` is what `--init` named. A later stage inherits it, even in another job."""
        if attempt.follows and (before := self.find_run(digest([self._run.folder.uri, attempt.follows]))):
            parent_model = before.data.tags.get(PARENT)
        tags = {"mlflow.parentRunId": self.parent_id, "storage": (self._run.folder / attempt.name).uri}
        tags |= {PARENT: parent_model} if parent_model else {}
        return self._start(f"stage{attempt.stage}", attempt.settings, [attempt.name], tags)

    def log(self, run_id: str, report: StepReport) -> None:
        validation = {f"validation/{name}": value for name, value in report.validation.items()}
        self.log_metrics(run_id, report.metrics | validation, report.step)
        for name, picture in report.pictures.items():
            self.client.log_image(run_id, picture, f"pictures/{name}-{report.step:07d}.png")

    def register(self, run_id: str, model: Path, name: str) -> str:
        lineage = {*self._tags, PARENT, *code_tags()}
        tags = {tag: value for tag, value in self.client.get_run(run_id).data.tags.items() if tag in lineage}
        return registry.register(self.client, run_id, model, tags, name)

    def _start(self, name: str, params: dict[str, Any], key: list[str], tags: dict[str, str]) -> str:
        run_id = self.start_run(name, params, digest([self._run.folder.uri, *key]), self._tags | tags)
        self.client.log_inputs(run_id, [self._input])
        return run_id
