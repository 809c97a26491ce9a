"""A training run in MLflow."""

from pathlib import Path

from pipelines import registry
from pipelines.corpus.sharding import digest
from pipelines.tracking import Experiment
from pipelines.training.exchange import Report
from pipelines.training.runs import Attempt, Run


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
