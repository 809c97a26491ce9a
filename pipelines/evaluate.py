"""`flowmark evaluate`: the protocol on every file of a folder, on Ray Data, logged to MLflow."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import ray
from tqdm import tqdm

import flowmark
from flowmark.errors import InputError
from flowmark.evaluation import FAMILIES, Figures
from flowmark.evaluation.measure import measure
from flowmark.evaluation.summary import as_markdown, flatten, summarise
from flowmark.evaluation.trial import Trial
from flowmark.model.runtime import Model
from flowmark.storage.location import Location
from pipelines.cluster import Cluster
from pipelines.corpus.splitting import visible_files
from pipelines.model_files import ModelFiles
from pipelines.scheduling import run_tasks, usable_device
from pipelines.tracking import Experiment

GPU_SHARE = 0.125  # Of a trial, which spends most of its time in codecs.
_SAMPLE = "big_buck_bunny.mp4"


@dataclass(frozen=True)
class EvaluationSettings:
    quick: bool = False
    strength: float = 1.0
    seed: int = 0
    families: Sequence[str] = FAMILIES


def evaluate(
    media: Location, model: Model, model_uri: str | None, settings: EvaluationSettings, device: str, cluster: Cluster
) -> dict[str, Any]:
    """`model_uri` is the exact version in the registry that `model` came from, if any."""
    names, experiment = list_files(media), Experiment()
    device = choose_device(device, cluster)
    work = partial(_measure, model_files=ModelFiles.of(model.folder), settings=settings)
    files, skipped = measure_files(media, names, [settings.seed], work, device, cluster)
    summary = summarise(files)
    subject = {"model": model.fingerprint, "model_uri": model_uri, "device": device}
    run_id = experiment.start_run("evaluate", {"media": media.uri, **subject, **asdict(settings)})
    with experiment.running(run_id):
        experiment.log_metrics(run_id, flatten(summary))
        experiment.client.log_dict(run_id, {"files": files, "skipped": skipped}, "files.json")
        experiment.client.log_text(run_id, as_markdown(summary), "tables.md")
    return subject | {"mlflow_run": run_id, "summary": summary, "files": files, "skipped": skipped}


def choose_device(wanted: str, cluster: Cluster) -> str:
    """`auto` takes only a GPU that is idle now: it starts no GPU pod, and does not queue behind a training run."""
    if wanted == "cpu" or (wanted == "auto" and ray.available_resources().get("GPU", 0) < 1):
        return "cpu"
    if not cluster.gpus:
        raise InputError(f"--device is cuda, but {'this machine' if cluster.embedded else 'the cluster'} has no GPU.")
    return usable_device(wanted, GPU_SHARE)


def list_files(media: Location | None) -> list[str]:
    """Here and below, None stands for the bundled sample, which each node has in a place of its own."""
    names = [entry.name for entry in visible_files(media)] if media else [_SAMPLE]
    if not names:
        raise InputError(f"There are no files in {media}.")
    return names


def measure_files(
    media: Location | None,
    names: list[str],
    seeds: Sequence[int],
    work: Callable[[Trial, str], Figures],
    device: str,
    cluster: Cluster,
) -> tuple[list[Figures], dict[str, str]]:
    """What `work` gives on `device` for each file under each seed, and why the other files were skipped."""
    trials = [(name, seed) for name in names for seed in seeds]
    run = partial(_run_trial, media=media, work=work, device=device)
    results = run_tasks(run, trials, cluster, GPU_SHARE if device == "cuda" else 0)
    rows = list(tqdm(results, "Evaluating", len(trials), unit="trial"))
    skipped = {row["file"]: row["skipped"] for row in rows if "skipped" in row}
    measured = sorted((row for row in rows if "skipped" not in row), key=lambda row: (row["file"], row["seed"]))
    if not measured:
        raise InputError(f"No file in {media} is a readable video or still: {next(iter(skipped.values()))}")
    return measured, skipped


def _run_trial(
    trial: tuple[str, int], media: Location | None, work: Callable[[Trial, str], Figures], device: str
) -> Figures:
    cv2.setNumThreads(1)
    name, seed = trial
    folder = media or Location.parse(Path(flowmark.__file__).with_name("sample"))
    with (folder / name).fetched() as path:
        try:
            result = work(Trial(path, seed), device)
        except InputError as error:
            result = {"skipped": str(error)}
    return result | {"file": name, "seed": seed}


def _measure(trial: Trial, device: str, model_files: ModelFiles, settings: EvaluationSettings) -> Figures:
    model = model_files.load(device)
    return measure(trial, model, quick=settings.quick, strength=settings.strength, families=settings.families)
