"""What to provision: data workers for each GPU that trains `paper`, and core-hours to mark an archive."""

import argparse
import math
import os
import shutil
import tempfile
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import psutil
import ray
import torch
from clips import FRAMES_PER_SECOND, SAMPLE, clip
from speed import Clip, run_flowmark
from tables import print_header, print_row

from flowmark.storage.location import Location
from flowmark.training.recipe import Recipe, Stage, load_recipe
from flowmark.training.samples import Sample
from flowmark.training.transcoding import SnapshotEmbedder, decode
from pipelines.cluster import connect
from pipelines.corpus.build import build_corpus
from pipelines.corpus.sharding import Limits
from pipelines.corpus.shards import TRAIN, ShardReader
from pipelines.training.coordinator import Coordinator
from pipelines.training.feed import SampleReader, sample_stream
from pipelines.training.resources import Resources

STEP_RATES = (0.5, 1.0, 2.0)
ARCHIVE_CLIPS = ("360p:20", "720p:10", "1080p:10", "2160p:2")
ARCHIVE_PRESETS = ("medium", "veryfast")


class InstantEmbedder:
    """Stands in for the GPU, whose work costs no CPU. The grids and the residual travel as they would."""

    def __init__(self, residual: np.ndarray) -> None:
        self._marked = {"sent": residual, "snapshot_step": np.array(0)}

    def mark(self, sample: Sample) -> Sample:
        return self._marked


def family_cpu_seconds() -> float:
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(member.cpu_times()[:2]) for member in family)


def fed_cpu_seconds(rows: ShardReader, recipe: Recipe, stage: Stage, residual: np.ndarray, samples: int) -> float:
    """For one sample to reach a trainer, in every process: Ray's own, the data worker, the embedder and the reader."""
    coordinator: Any = ray.remote(Coordinator).options(num_cpus=0).remote()
    embedder = ray.remote(InstantEmbedder).options(num_cpus=0).remote(residual)
    ray.get([coordinator.add_embedder.remote(embedder), coordinator.begin.remote(0)])
    stream = sample_stream(rows, recipe, stage, Resources(1, "cpu", 1, 1), coordinator)
    reader = iter(SampleReader(stream.iterator(), stage, lambda: 0))
    next(reader)
    started = family_cpu_seconds()
    taken = sum(1 for _ in islice(reader, samples))
    return (family_cpu_seconds() - started) / taken


def size_training(source: Path, samples: int) -> None:
    recipe, rng = load_recipe("paper"), np.random.default_rng(0)
    # From step 0 the CRF is the mildest; most of the stage runs at full severity.
    second, third = recipe.stages[1], replace(recipe.stages[2], noise_delay=-1, noise_ramp=1)
    with tempfile.TemporaryDirectory() as media, tempfile.TemporaryDirectory() as shards, connect() as cluster:
        shutil.copy(clip(source, 1080, 2), media)
        manifest = build_corpus(Location.parse(media), Location.parse(shards), cluster, Limits())
        rows = ShardReader(Location.parse(shards), manifest.shards[TRAIN])
        _, sample = decode(next(rows.spread(1)), recipe, rng)
        residual = rng.normal(size=sample["frames"].shape).astype(np.float32)
        plain, coded = (fed_cpu_seconds(rows, recipe, stage, residual, samples) for stage in (second, third))
    embedder, started = SnapshotEmbedder(recipe), time.process_time()
    embedder.mark(sample)
    marking = time.process_time() - started
    print_header(
        f"CPUs for each GPU, with batches of {third.batch_size} clips cut from 1080p. The step rates are assumed.",
        *("A `paper` sample", "CPU s", *(f"At {rate:g} steps/s" for rate in STEP_RATES)),
    )
    costs = {"Stages 1 and 2": plain, "Stage 3, marked on a GPU": coded, "Stage 3, marked on a CPU": coded + marking}
    for work, seconds in costs.items():
        cpus = (math.ceil(rate * third.batch_size / third.reuse * seconds) for rate in STEP_RATES)
        print_row(work, f"{seconds:.2f}", *map(str, cpus))


def size_archive(source: Path, clips: list[Clip]) -> None:
    print_header(
        f"Core-hours to mark 1,000 hours at {FRAMES_PER_SECOND} frames a second: H.264 at CRF 18, with the read-back.",
        *("Measured on", *(f"Preset {preset}" for preset in ARCHIVE_PRESETS)),
    )
    with tempfile.TemporaryDirectory() as scratch:
        for each in clips:
            files = (clip(source, each.height, each.seconds), Path(scratch, "marked.mp4"), "--overwrite")
            costs = [run_flowmark(None, "embed", *files, "--preset", preset)[0] for preset in ARCHIVE_PRESETS]
            print_row(str(each), *(f"{round(1000 * cost.cpu_seconds / each.seconds, -1):,.0f}" for cost in costs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, nargs="?", default=SAMPLE, help="the video to make clips from")
    parser.add_argument("--samples", metavar="N", type=int, default=64, help="samples to time (default: 64)")
    parser.add_argument("--only", choices=("training", "archive"))
    parser.add_argument("--clips", metavar="HEIGHTp:SECONDS", type=Clip.parse, nargs="+", default=None)
    args = parser.parse_args()
    os.environ["FLOWMARK_KEY"] = "be" * 32  # The user's own key is neither read nor made.
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    if args.only != "archive":
        size_training(args.source, args.samples)
    if args.only != "training":
        size_archive(args.source, args.clips or [Clip.parse(each) for each in ARCHIVE_CLIPS])


if __name__ == "__main__":
    main()
