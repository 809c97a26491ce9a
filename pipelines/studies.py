"""`flowmark study`: choosing a study's files from storage, and keeping its result in MLflow. Needs no Ray."""

import mimetypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from importlib import import_module
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from flowmark.errors import InputError
from flowmark.evaluation.studies import TRAINING_STUDIES, Budget
from flowmark.evaluation.studies.study import Setup, StudyResult
from flowmark.evaluation.summary import markdown_table
from flowmark.evaluation.trial import Trial
from flowmark.media.reader import is_still
from flowmark.model.runtime import Model
from flowmark.storage.files import sha256_of
from flowmark.storage.location import Location
from flowmark.training.clips import CLIP_FRAMES, first_clips
from pipelines.corpus.sharding import PARTS
from pipelines.corpus.shards import TRAIN, CorpusManifest, ShardReader, is_sharded
from pipelines.corpus.splitting import varied, visible_files
from pipelines.tracking import Experiment

TABLE, PLOT = "table.md", "plot.png"


@dataclass(frozen=True)
class StudyJob:
    name: str
    media: Location
    budget: Budget
    seed: int = 0
    corpus: Location | None = None
    autoencoder: str | None = None

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise InputError(f"--seed is {self.seed}; it must be 0 or more.")
        if self.budget.tuning_steps and not self.autoencoder:
            raise InputError("--tuning-steps is for the attacks study, with an autoencoder.")
        if self.corpus and not self.trains:
            raise InputError(f"--corpus is for {', '.join(TRAINING_STUDIES)}, and attacks with --tuning-steps.")

    @property
    def trains(self) -> bool:
        return self.name in TRAINING_STUDIES or self.budget.tuning_steps > 0


def run_study(job: StudyJob, model: Model) -> tuple[StudyResult, dict[str, Any]]:
    """The result, and where it came from and is kept."""
    with ExitStack() as downloads:
        files = ReadableFiles(downloads, max(job.budget.frames, CLIP_FRAMES))
        measured, corpus = choose(job, files)
        trials = [Trial(path, job.seed) for path in measured]
        setup = Setup(trials, model, job.budget, job.seed, corpus, job.autoencoder)
        settings = {
            "media": job.media.uri,
            "corpus": job.corpus.uri if job.corpus else None,
            "model": model.fingerprint,
            "seed": job.seed,
            "autoencoder": job.autoencoder,
            **asdict(job.budget),
        }
        experiment = Experiment()
        run_id = experiment.start_run(f"study {job.name}", settings)
        with experiment.running(run_id):
            result = import_module(f"flowmark.evaluation.studies.{job.name.replace('-', '_')}").run(setup)
            record = {"study": job.name, "rows": result.rows, "files": [path.name for path in measured]}
            record |= {"skipped": files.skipped, "settings": settings, "mlflow_run": run_id}
            for step, row in enumerate(result.rows):
                experiment.log_metrics(run_id, {n: v for n, v in row.items() if not isinstance(v, str)}, step)
            experiment.client.log_dict(run_id, record, "study.json")
            experiment.client.log_text(run_id, markdown_table(result.rows), TABLE)
            experiment.client.log_image(run_id, result.plot, PLOT)
    return result, record | {"plot": f"{experiment.client.get_run(run_id).info.artifact_uri}/{PLOT}"}


class ReadableFiles:
    """Local copies of media, fetched only when reached. Those whose first `frames` do not decode are `skipped`."""

    def __init__(self, downloads: ExitStack, frames: int) -> None:
        self._downloads, self._frames = downloads, frames
        self.skipped: dict[str, str] = {}
        self._seen: set[str] = set()
        """The SHA-256 of each file given out. A copy under another name is not given out again."""

    def readable(self, media: Location) -> Iterator[Path]:
        """Videos first, in an order that depends on the names alone."""
        names = [entry.name for entry in varied(visible_files(media))]
        for name in sorted(names, key=lambda name: str(mimetypes.guess_type(name)[0]).startswith("image/")):
            path = self._downloads.enter_context((media / name).fetched())
            try:
                Trial(path).frames(self._frames)
            except InputError as error:
                self.skipped[name] = str(error)
                continue
            if (content := sha256_of(path)) not in self._seen:
                self._seen.add(content)
                yield path


def choose(job: StudyJob, files: ReadableFiles) -> tuple[list[Path], list[bytes]]:
    """The files to measure on, and rows to train on, which come from none of them."""
    budget, is_split = job.budget, job.trains and not job.corpus
    taken = list(islice(files.readable(job.media), budget.files + is_split * max(budget.files, budget.samples)))
    if not taken:
        raise InputError(f"No file in {job.media} is a readable video or still.")
    # Videos and stills are marked at different levels, so a mean over both would say little.
    measured = [path for path in taken[:: 1 + is_split] if is_still(path) == is_still(taken[0])][: budget.files]
    if not job.trains:
        return measured, []
    if job.corpus and is_sharded(job.corpus):
        return measured, _shard_rows(job.corpus, budget.samples, measured)
    if job.corpus:
        sources = list(islice(files.readable(job.corpus), budget.samples))
    else:
        sources = [path for path in taken if path not in measured]
    if not sources:
        raise InputError(
            f"{job.corpus or job.media} has nothing to train on but what the study measures on. Give a folder of two "
            "or more different files, or other footage with --corpus."
        )
    return measured, [row for path in sources for row in first_clips(path, -(-budget.samples // len(sources)))]


def _shard_rows(corpus: Location, count: int, measured: Sequence[Path]) -> list[bytes]:
    manifest = CorpusManifest.read(corpus)
    manifest.check_files(corpus)
    shards = dict(islice(manifest.shards[TRAIN].items(), count))
    parts = {PurePosixPath(shard).name.rpartition("-")[0] for shard in shards}
    trained = {each for part in parts for each in (corpus / PARTS / f"{part}.json").read_json()["sha256"].values()}
    if overlap := [path.name for path in measured if sha256_of(path) in trained]:
        raise InputError(f"{corpus} trains on {overlap[0]}, which the study would measure on. Measure on other files.")
    rows = ShardReader(corpus, shards)
    return list(rows.spread(min(count, len(rows))))
