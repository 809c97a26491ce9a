"""`flowmark evaluate`: the protocol on every file of a folder, on Ray Data, logged to MLflow."""

import json
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import cv2
import ray.data
from tqdm import tqdm

from flowmark.errors import InputError
from flowmark.evaluation.measure import Trial, measure
from flowmark.evaluation.summary import as_markdown, flatten, summarise
from flowmark.model.runtime import Model
from pipelines.cluster import Cluster
from pipelines.model_files import ModelFiles
from pipelines.storage import Location
from pipelines.tracking import Experiment


@dataclass(frozen=True)
class Settings:
    quick: bool = False
    strength: float = 1.0
    seed: int = 0


def _measure_file(row: dict[str, Any], media: Location, model_files: ModelFiles, settings: Settings) -> dict[str, str]:
    cv2.setNumThreads(1)
    name = str(row["item"])
    with (media / name).fetched() as path:
        try:
            result = measure(
                Trial(path, settings.seed), model_files.load(), quick=settings.quick, strength=settings.strength
            )
        except InputError as error:
            result = {"skipped": str(error)}
    return {"json": json.dumps(result | {"file": name})}


def evaluate(media: Location, model: Model, settings: Settings, cluster: Cluster) -> dict[str, Any]:
    names = [entry.name for entry in media.files() if "/." not in f"/{entry.name}"]
    if not names:
        raise InputError(f"There are no files in {media}.")
    experiment = Experiment()
    model_files = ModelFiles.of(model.folder)
    results = ray.data.from_items(names, override_num_blocks=len(names)).map(
        partial(_measure_file, media=media, model_files=model_files, settings=settings),
        compute=ray.data.TaskPoolStrategy(size=cluster.cores if cluster.embedded else None),
    )
    rows = [json.loads(row["json"]) for row in tqdm(results.iter_rows(), "Evaluating", len(names), unit="file")]
    skipped = {row["file"]: row["skipped"] for row in rows if "skipped" in row}
    files = sorted((row for row in rows if "skipped" not in row), key=lambda row: row["file"])
    if not files:
        raise InputError(f"No file in {media} is a readable video or still: {next(iter(skipped.values()))}")

    summary = summarise(files)
    run_id = experiment.start_run("evaluate", {"media": media.uri, "model": model.fingerprint, **asdict(settings)})
    with experiment.running(run_id):
        experiment.log_metrics(run_id, flatten(summary))
        experiment.client.log_dict(run_id, {"files": files, "skipped": skipped}, "files.json")
        experiment.client.log_text(run_id, as_markdown(summary), "tables.md")
    return {"model": model.fingerprint, "mlflow_run": run_id, "summary": summary, "files": files, "skipped": skipped}
