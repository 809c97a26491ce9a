"""`flowmark train`: the stages in order, each skipped, resumed or begun, then the model in the registry."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from flowmark.errors import InputError
from flowmark.storage.location import Location
from pipelines.cluster import Cluster
from pipelines.corpus.build import build_corpus
from pipelines.corpus.sharding import Limits, digest
from pipelines.corpus.shards import TRAIN, VALIDATION, CorpusManifest, ShardReader, is_sharded
from pipelines.scheduling import note, usable_device
from pipelines.training.coordinator import StepReport
from pipelines.training.job import FirstWeights, TrainingJob
from pipelines.training.resources import EMBEDDER_GPU, Resources
from pipelines.training.runs import MODEL, Attempt, Finished, Run, folder_fingerprint
from pipelines.training.stage import RunContext, train_stage
from pipelines.training.tracker import Tracker

SMOKE_LIMITS = Limits(sources=12, clips_per_source=2, from_start=True)


def train(job: TrainingJob, cluster: Cluster) -> dict[str, Any]:
    resources = _plan(job, cluster)
    shards, manifest = _shards(job, cluster)
    train_rows, validation_rows = (ShardReader(shards, manifest.shards[split]) for split in (TRAIN, VALIDATION))
    if not validation_rows:
        note("The corpus has one source, so validation uses the training rows.")
    run = Run(job.name, job.storage / job.name, job.recipe, manifest.fingerprint)
    context = RunContext(run, cluster, resources, train_rows, validation_rows or train_rows)
    tracker = Tracker(run, shards, manifest)
    note(f"Run {run.name} in {run.folder}")

    stages, model_uri = [], None
    with tracker.running(tracker.parent_id):
        for number in job.stages:
            init = job.init if number == job.stages[0] else None
            attempt = run.attempt(number, _reachable(init, job.storage) if init else None)
            run_id = tracker.child(attempt, init.origin if init else None)
            with tracker.running(run_id):
                finished = _finish(context, attempt, tracker, run_id)
                model = run.folder / finished.checkpoint / MODEL
                if number == len(job.recipe.stages):
                    with model.fetched() as folder:
                        model_uri = tracker.register(run_id, folder, job.model_name)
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


def _plan(job: TrainingJob, cluster: Cluster) -> dict[int, Resources]:
    stages, request = [job.recipe.stages[number - 1] for number in job.stages], job.request
    if request.plan(cluster, stages[0]).device == "cuda":
        request = replace(request, device=usable_device(request.device, EMBEDDER_GPU))
    return {stage.number: request.plan(cluster, stage) for stage in stages}


def _reachable(init: FirstWeights, storage: Location) -> Location:
    """The weights in a place that every node can read."""
    if not init.is_on_driver_only:
        return init.folder
    copy = storage / ".models" / folder_fingerprint(init.folder)[:16]
    for entry in init.folder.files():
        if not (copy / entry.name).is_file():
            (copy / entry.name).upload(Path(init.folder.path, entry.name))
    return copy


def _shards(job: TrainingJob, cluster: Cluster) -> tuple[Location, CorpusManifest]:
    if is_sharded(job.corpus):
        if job.clips_per_source is not None:
            raise InputError(f"{job.corpus} is cut already. Give --clips-per-source to `flowmark corpus`.")
        manifest = CorpusManifest.read(job.corpus)
        manifest.check_files(job.corpus)
        return job.corpus, manifest
    is_smoke = job.recipe.name == "smoke" and job.clips_per_source is None
    limits = SMOKE_LIMITS if is_smoke else Limits(clips_per_source=job.clips_per_source)
    if is_smoke:
        note(f"smoke takes at most {limits.sources} files, and {limits.clips_per_source} clips of each video.")
    shards = job.storage / ".shards" / digest([job.corpus.uri, job.clips_per_source or is_smoke])
    manifest = build_corpus(job.corpus, shards, cluster, limits)
    for line in manifest.describe_skipped():
        note(line)
    return shards, manifest


def _finish(context: RunContext, attempt: Attempt, tracker: Tracker, run_id: str) -> Finished:
    stage = context.run.recipe.stages[attempt.stage - 1]

    def on_report(report: StepReport) -> None:
        note(report.describe(stage))
        try:
            tracker.log(run_id, report)
        except Exception as error:  # An outage of MLflow must not cost the training.
            note(f"MLflow did not take step {report.step}: {error}")

    finished = context.run.finished(attempt)
    if finished:
        note(f"stage {stage.number}: already finished")
    else:
        if context.run.has_other_attempts(attempt):
            note(f"stage {stage.number}: the recipe, corpus or first weights have changed, so it begins at step 0")
        finished = train_stage(context, attempt, on_report)
    context.run.record(attempt, finished)
    return finished
