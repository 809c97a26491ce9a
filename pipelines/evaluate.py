"""`flowmark evaluate`: the protocol on every file of a folder, on Ray Data, logged to MLflow."""

import json
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import cv2
import ray.data
from tqdm import tqdm

from flowmark.errors import InputError
from flowmark.evaluation.measure import Trial, measure
from flowmark.evaluation.summary import as_markdown, flatten, summarise
from flowmark.model.runtime import Model
from pipelines.cluster import Cluster
from pipelines.storage import Location
from pipelines.tracking import Experiment


@dataclass(frozen=True)
class Settings:
    quick: bool = False
    strength: float = 1.0
    seed: int = 0


class Measurer:
    def __init__(self, media: Location, model_files: "ray.ObjectRef[dict[str, bytes]]", settings: Settings) -> None:
        cv2.setNumThreads(1)
        self._media, self._settings = media, settings
        # The driver's model folder may be on another machine.
        self._folder = tempfile.TemporaryDirectory(prefix="flowmark-")
        for name, content in ray.get(model_files).items():
            Path(self._folder.name, name).write_bytes(content)
        self._model = Model(self._folder.name)

    def __call__(self, row: dict[str, Any]) -> dict[str, str]:
        name, settings = str(row["item"]), self._settings
        try:
            with (self._media / name).fetched() as path:
                result = measure(
                    Trial(path, settings.seed), self._model, quick=settings.quick, strength=settings.strength
                )
        except InputError as error:
            result = {"skipped": str(error)}
        return {"json": json.dumps(result | {"file": name})}


def evaluate(media: Location, model: Model, settings: Settings, cluster: Cluster) -> dict[str, Any]:
    names = [entry.name for entry in media.files() if "/." not in f"/{entry.name}"]
    if not names:
        raise InputError(f"There are no files in {media}.")
    experiment = Experiment()
    model_files = ray.put({path.name: path.read_bytes() for path in model.folder.iterdir() if path.is_file()})
    results = ray.data.from_items(names, override_num_blocks=len(names)).map(
        Measurer,
        fn_constructor_args=(media, model_files, settings),
        compute=ray.data.ActorPoolStrategy(
            size=max(min(cluster.cores, len(names)), 1), max_tasks_in_flight_per_actor=1
        ),
        num_cpus=1,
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
