"""`flowmark train`: the stages in order, each skipped, resumed or begun, then the model in the registry."""

from typing import Any

from flowmark.storage.location import Location
from pipelines.cluster import Cluster
from pipelines.corpus.build import Excerpt, build_corpus
from pipelines.corpus.sharding import digest
from pipelines.corpus.shards import TRAIN, VALIDATION, Manifest, Rows, is_sharded
from pipelines.training.exchange import Report
from pipelines.training.job import TrainingJob
from pipelines.training.progress import describe, note
from pipelines.training.runs import MODEL, Attempt, Finished, Run
from pipelines.training.stage import Setup, train_stage
from pipelines.training.tracker import Tracker

SMOKE_EXCERPT = Excerpt(sources=12, clips_per_source=2)


def train(job: TrainingJob, cluster: Cluster) -> dict[str, Any]:
    resources = job.request.plan(cluster)
    shards, manifest = _shards(job, cluster)
    train_rows, validation_rows = (Rows(shards, manifest.shards[split]) for split in (TRAIN, VALIDATION))
    if not validation_rows:
        note("The corpus has one source, so validation uses the training rows.")
    run = Run(job.name, job.storage / job.name, job.recipe, manifest.fingerprint)
    setup = Setup(run, cluster, resources, train_rows, validation_rows or train_rows)
    tracker = Tracker(run)
    note(f"Run {run.name} in {run.folder}: {resources}")

    stages, model_uri = [], None
    with tracker.running(tracker.parent_id):
        for number in job.stages:
            attempt = run.attempt(number, job.init if number == job.stages[0] else None)
            run_id = tracker.child(attempt)
            with tracker.running(run_id):
                finished = _finish(setup, attempt, tracker, run_id)
                model = run.folder / finished.checkpoint / MODEL
                if number == len(job.recipe.stages):
                    with model.fetched() as folder:
                        model_uri = tracker.register(run_id, folder)
            stages.append(
                {
                    "stage": number,
                    "checkpoint": (run.folder / finished.checkpoint).uri,
                    "mlflow_run_id": run_id,
                    "validation": finished.validation,
                    "weights_sha256": finished.weights_sha256,
                }
            )
    return {
        "run": run.name,
        "corpus_fingerprint": manifest.fingerprint,
        "stages": stages,
        "model": model.uri,
        "model_uri": model_uri,
        "mlflow_run_id": tracker.parent_id,
    }


def _shards(job: TrainingJob, cluster: Cluster) -> tuple[Location, Manifest]:
    if is_sharded(job.corpus):
        manifest = Manifest.read(job.corpus)
        manifest.check_files(job.corpus)
        return job.corpus, manifest
    excerpt = SMOKE_EXCERPT if job.recipe.name == "smoke" else None
    if excerpt:
        note(f"smoke takes at most {excerpt.sources} files, and {excerpt.clips_per_source} clips of each video.")
    shards = job.storage / ".shards" / digest([job.corpus.uri, bool(excerpt)])
    manifest = build_corpus(job.corpus, shards, cluster, excerpt)
    for line in manifest.describe_skipped():
        note(line)
    return shards, manifest


def _finish(setup: Setup, attempt: Attempt, tracker: Tracker, run_id: str) -> Finished:
    stage = setup.run.recipe.stages[attempt.stage - 1]

    def on_report(report: Report) -> None:
        note(describe(stage, report))
        try:
            tracker.log(run_id, report)
        except Exception as error:  # An outage of MLflow must not cost the training.
            note(f"MLflow did not take step {report.step}: {error}")

    finished = setup.run.finished(attempt)
    if finished:
        note(f"stage {stage.number}: already finished")
    else:
        if setup.run.has_other_attempts(attempt):
            note(f"stage {stage.number}: the recipe, corpus or first weights have changed, so it begins at step 0")
        finished = train_stage(setup, attempt, on_report)
    setup.run.record(attempt, finished)
    return finished
