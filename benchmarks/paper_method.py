"""The figures and pictures of docs/paper.md: a finished run's model after each stage, on held-out media."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image
from tables import print_header, print_row

import flowmark
from flowmark.evaluation.studies import plots
from flowmark.media.reader import is_still
from flowmark.training.clips import CLIP_FRAMES, first_clips
from flowmark.training.recipe import Recipe, load_recipe
from flowmark.training.replay import stack
from flowmark.training.samples import Sample, make_sample
from flowmark.training.trainer import Trainer
from pipelines import registry

SAMPLE = Path(flowmark.__file__).parent / "sample" / "big_buck_bunny.mp4"
CURVES = {"Bit accuracy": ["bit_accuracy"], "PSNR, dB": ["psnr"]}
CURVES["Masks"] = ["mask_coverage", "validation/mask_iou", "validation/unmarked_coverage"]
PICTURES = ("marked", "residual", "predicted_mask", "decoded_mask", "unmarked_mask")


def samples(rows: list[bytes], recipe: Recipe, frames: int) -> list[Sample]:
    rng, stage = np.random.default_rng(0), replace(recipe.stages[0], frames=frames)
    return [stack([make_sample(row, recipe, stage, rng)]) for row in rows]


def print_figures(caption: str, trainers: list[Trainer], batches: list[Sample]) -> None:
    figures = [[trainer.validate([batch]) for batch in batches] for trainer in trainers]
    print_header(f"{caption}: mean (lowest)", "", *(f"Stage {number}" for number in range(1, len(trainers) + 1)))
    for name in figures[-1][0]:
        columns = ([row[name] for row in rows if name in row] for rows in figures)
        print_row(name, *(f"{fmean(each):.3f} ({min(each):.3f})" if each else "" for each in columns))


def curves(parent_id: str, recipe: Recipe) -> np.ndarray:
    client = registry.open_client()
    experiment = client.get_run(parent_id).info.experiment_id
    children = client.search_runs([experiment], f"tags.mlflow.parentRunId = '{parent_id}' and status = 'FINISHED'")
    runs = {run.info.run_name: run.info.run_id for run in reversed(children)}
    starts = np.cumsum([0, *(stage.steps for stage in recipe.stages)])
    figure, panels = plots.panels(len(CURVES))
    for panel, (title, names) in zip(panels, CURVES.items(), strict=True):
        for name in names:
            points = {
                start + metric.step: metric.value
                for stage, start in zip(recipe.stages, starts, strict=False)
                for metric in client.get_metric_history(runs[f"stage{stage.number}"], name)
            }
            panel.plot(*zip(*sorted(points.items()), strict=True), label=name.rpartition("/")[2].replace("_", " "))
        for start in starts[1:-1]:
            panel.axvline(start, color="grey", linewidth=0.5)
        panel.set(title=title, xlabel="step")
    panels[-1].legend(frameon=False)
    return plots.drawn(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="the output of `flowmark train --json`")
    parser.add_argument("media", type=Path, help="a folder of videos and stills that the run never saw")
    parser.add_argument("images", type=Path, help="a folder for the curves and the masks")
    args = parser.parse_args()
    result = json.loads(args.result.read_text())
    recipe = load_recipe(Path(result["model"]) / "recipe.json")
    checkpoints = [Path(stage["checkpoint"]) for stage in result["stages"]]
    files = sorted(path for path in args.media.rglob("*") if path.is_file())
    rows = {path: first_clips(path, 1)[0] for path in files}

    # Stage 1 has no dark mask, and only a stage 3 trainer validates on every codec.
    def trainers(*stages: int) -> list[Trainer]:
        return [Trainer(recipe, stage, previous=each) for stage, each in zip(stages, checkpoints, strict=True)]

    print_figures(f"One frame of {len(files)} files", trainers(1, 2, 2), samples(list(rows.values()), recipe, 1))
    clips = samples([row for path, row in rows.items() if not is_still(path)], recipe, CLIP_FRAMES)
    print_figures(f"{CLIP_FRAMES} frames of {len(clips)} videos", trainers(1, 3, 3), clips)

    Image.fromarray(curves(result["mlflow_run_id"], recipe)).quantize().save(args.images / "paper-curves.png")
    shown = trainers(1, 2, 3)[-1].pictures(samples(first_clips(SAMPLE, 6)[-1:], recipe, 1)[0])
    Image.fromarray(np.hstack([shown[name] for name in PICTURES])).save(args.images / "paper-masks.jpg", quality=80)


if __name__ == "__main__":
    main()
