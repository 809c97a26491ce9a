"""What to provision: data workers for each GPU that trains `paper`, and core-hours to mark an archive."""

import argparse
import math
import os
import resource
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import cv2
import numpy as np
import torch
from clips import FRAMES_PER_SECOND, SAMPLE, clip
from speed import _MAXRSS_PER_MEGABYTE, Clip, run_flowmark
from tables import print_header, print_row

from flowmark.media.round_trip import CodecName, round_trip
from flowmark.training.clips import cut
from flowmark.training.recipe import load_recipe
from flowmark.training.samples import make_sample, native_clip
from flowmark.training.transcoding import _QUICK_PRESETS, Transcoder

STEP_RATES = (0.5, 1.0, 2.0)
ARCHIVE_CLIPS = ("360p:20", "720p:10", "1080p:10", "2160p:2")
ARCHIVE_PRESETS = ("medium", "veryfast")


def cpu_seconds(work: Callable[[], object], times: int) -> float:
    started = time.process_time()
    for _ in range(times):
        work()
    return (time.process_time() - started) / times


def size_training(source: Path, samples: int) -> None:
    recipe, rng = load_recipe("paper"), np.random.default_rng(0)
    # From step 0 the CRF is the mildest; most of the stage runs at full severity.
    second, third = recipe.stages[1], replace(recipe.stages[2], noise_delay=-1, noise_ramp=1)
    recipe = replace(recipe, stages=(*recipe.stages[:2], third))
    row = next(iter(cut(clip(source, 1080, 2)))).data
    decode = partial(make_sample, row, recipe, second, rng)
    transcode = partial(Transcoder(recipe), row, rng)
    frames = native_clip(row, third.frames, recipe, rng)
    codecs = [
        partial(round_trip, frames, cast(CodecName, name), (low + high) / 2, preset=_QUICK_PRESETS[name])
        for name, _, low, high in third.codecs
    ]
    costs = {
        "Stages 1 and 2: decode": cpu_seconds(decode, 4 * samples),
        "Stage 3: decode, mark and transcode": cpu_seconds(transcode, samples),
        "Of that, the codec alone": float(np.mean([cpu_seconds(codec, samples) for codec in codecs])),
    }
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _MAXRSS_PER_MEGABYTE
    print_header(
        f"Data workers for each GPU, with batches of {third.batch_size} clips cut from 1080p. A worker peaks at "
        f"{peak / 1000:.1f} GB. The step rates are assumed, not measured.",
        *("A `paper` sample", "CPU s", *(f"At {rate:g} steps/s" for rate in STEP_RATES)),
    )
    for work, seconds in costs.items():
        workers = (math.ceil(rate * third.batch_size / third.reuse * seconds) for rate in STEP_RATES)
        print_row(work, f"{seconds:.2f}", *map(str, workers))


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
    parser.add_argument("--samples", metavar="N", type=int, default=4, help="stage 3 samples to time (default: 4)")
    parser.add_argument("--clips", metavar="HEIGHTp:SECONDS", type=Clip.parse, nargs="+", default=None)
    args = parser.parse_args()
    os.environ["FLOWMARK_KEY"] = "be" * 32  # The user's own key is neither read nor made.
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    size_training(args.source, args.samples)
    size_archive(args.source, args.clips or [Clip.parse(each) for each in ARCHIVE_CLIPS])


if __name__ == "__main__":
    main()
