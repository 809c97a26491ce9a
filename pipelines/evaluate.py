"""`flowmark evaluate`: the protocol on every file of a folder, on Ray Data, logged to MLflow."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import ray.data
from tqdm import tqdm

import flowmark
from flowmark.errors import InputError
from flowmark.evaluation.measure import Row, Trial, measure
from flowmark.evaluation.summary import as_markdown, flatten, summarise
from flowmark.model.runtime import Model
from flowmark.storage.location import Location
from pipelines.cluster import Cluster
from pipelines.model_files import ModelFiles
from pipelines.tracking import Experiment

_SAMPLE = "big_buck_bunny.mp4"


@dataclass(frozen=True)
class Settings:
    quick: bool = False
    strength: float = 1.0
    seed: int = 0


def evaluate(media: Location, model: Model, settings: Settings, cluster: Cluster) -> dict[str, Any]:
    names, experiment = list_files(media), Experiment()
    work = partial(_measure, model_files=ModelFiles.of(model.folder), settings=settings)
    files, skipped = measure_files(media, names, [settings.seed], work, cluster)
    summary = summarise(files)
    run_id = experiment.start_run("evaluate", {"media": media.uri, "model": model.fingerprint, **asdict(settings)})
    with experiment.running(run_id):
        experiment.log_metrics(run_id, flatten(summary))
        experiment.client.log_dict(run_id, {"files": files, "skipped": skipped}, "files.json")
        experiment.client.log_text(run_id, as_markdown(summary), "tables.md")
    return {"model": model.fingerprint, "mlflow_run": run_id, "summary": summary, "files": files, "skipped": skipped}


def list_files(media: Location | None) -> list[str]:
    """Here and below, None stands for the bundled sample, which each node has in a place of its own."""
    names = [entry.name for entry in media.files() if "/." not in f"/{entry.name}"] if media else [_SAMPLE]
    if not names:
        raise InputError(f"There are no files in {media}.")
    return names


def measure_files(
    media: Location | None, names: list[str], seeds: Sequence[int], work: Callable[[Trial], Row], cluster: Cluster
) -> tuple[list[Row], dict[str, str]]:
    """What `work` gives for each file under each seed, and why the other files were skipped."""
    trials = [{"file": name, "seed": seed} for name in names for seed in seeds]
    results = ray.data.from_items(trials, override_num_blocks=len(trials)).map(
        partial(_run_trial, media=media, work=work),
        compute=ray.data.TaskPoolStrategy(size=min(cluster.cores, len(trials)) if cluster.embedded else None),
    )
    rows = [json.loads(row["json"]) for row in tqdm(results.iter_rows(), "Evaluating", len(trials), unit="trial")]
    skipped = {row["file"]: row["skipped"] for row in rows if "skipped" in row}
    measured = sorted((row for row in rows if "skipped" not in row), key=lambda row: (row["file"], row["seed"]))
    if not measured:
        raise InputError(f"No file in {media} is a readable video or still: {next(iter(skipped.values()))}")
    return measured, skipped


def _run_trial(row: dict[str, Any], media: Location | None, work: Callable[[Trial], Row]) -> dict[str, str]:
    cv2.setNumThreads(1)
    name, seed = str(row["file"]), int(row["seed"])
    folder = media or Location.parse(Path(flowmark.__file__).with_name("sample"))
    with (folder / name).fetched() as path:
        try:
            result = work(Trial(path, seed))
        except InputError as error:
            result = {"skipped": str(error)}
    return {"json": json.dumps(result | {"file": name, "seed": seed})}


def _measure(trial: Trial, model_files: ModelFiles, settings: Settings) -> Row:
    return measure(trial, model_files.load(), quick=settings.quick, strength=settings.strength)
