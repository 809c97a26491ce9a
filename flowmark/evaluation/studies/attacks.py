"""Deliberate removal and forgery: averaging, and section 4.3's reconstruction by an autoencoder."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch

from flowmark.errors import InputError
from flowmark.evaluation import metrics
from flowmark.evaluation.protocol import Frames
from flowmark.evaluation.studies import plots
from flowmark.evaluation.studies.averaging import InformedAttacker, grids_of, mean_detail
from flowmark.evaluation.studies.short_runs import ShortRuns, shortened
from flowmark.evaluation.studies.study import Figures, Setup, StudyResult, over_files, progress
from flowmark.evaluation.temporal import combined
from flowmark.evaluation.trial import Trial
from flowmark.media.picture import Picture
from flowmark.media.reader import is_still
from flowmark.media.round_trip import round_trip
from flowmark.model.autoencoder import Autoencoder
from flowmark.model.folder import RECIPE
from flowmark.model.runtime import Model
from flowmark.schemes import scheme_of
from flowmark.storage.scratch import scratch_folder
from flowmark.training.recipe import load_recipe
from flowmark.verification import verify_pictures

AUTOENCODER_SIDES = (256, 512)
"""The paper's size, and that at which Stable Diffusion uses its autoencoder."""
_PUBLISHED_CRF = 18
_VERDICTS = ("intact", "edited", "undetermined")


def run(setup: Setup) -> StudyResult:
    trials = setup.trials
    if len(trials) < 2:
        raise InputError(
            f"Copying a mark needs two videos or two stills to measure on, not only {trials[0].path.name}."
        )
    autoencoder = Autoencoder(setup.autoencoder).to(setup.model.device) if setup.autoencoder else None
    pairs = list(zip(trials, [*trials[1:], trials[0]], strict=True))
    rows = [row for trial, other in progress(pairs) for row in _averaging(trial, other, setup)]
    if autoencoder:
        rows += _reconstruction(setup, setup.model, autoencoder, "")
        if setup.budget.tuning_steps:
            with scratch_folder() as folder:
                rows += _reconstruction(setup, _tuned(setup, folder), autoencoder, ", after stage 4")
    rows = over_files(rows, "attack")
    figure, (accuracy, ids) = plots.panels(2, height=1 + len(rows) / 4, share_y=True)
    plots.dots(accuracy, rows, "attack", "bit_accuracy")
    plots.dots(ids, rows, "attack", "exact_id")
    ids.set_xlabel(f"files of {len(trials)} that give the ID")
    return StudyResult(rows, plots.drawn(figure))


def _averaging(trial: Trial, other: Trial, setup: Setup) -> Iterator[Figures]:
    model, still = setup.model, is_still(trial.path)
    marked, marker = trial.marked(model, count=setup.budget.frames)
    published = marked if still else round_trip(marked, "h264", _PUBLISHED_CRF).frames
    victim = other.frames(len(published))

    def read(attack: str, frames: Frames) -> Figures:
        row = {"attack": attack} | trial.read(frames, model, marker.word)
        if still:
            return row
        order = verify_pictures(map(Picture.from_frame, frames), model, trial.key).order
        return row | {name: order == name for name in _VERDICTS}

    yield read("none", published)
    grids = grids_of(published)
    detail = mean_detail(grids)
    attacks = {
        "subtract, plain": (published, [-detail] * len(published)),
        "copy, plain": (victim, [detail] * len(victim)),
    }
    if scheme_of(model.config).has_public_carriers:
        attacker, victim_grids = InformedAttacker(model, grids), grids_of(victim)
        attacks["subtract, informed"] = published, attacker.removal()
        attacks["copy, informed"] = victim, attacker.forgery(victim_grids, frame_by_frame=False)
        if not still:
            attacks["copy, frame by frame"] = victim, attacker.forgery(victim_grids, frame_by_frame=True)
    for attack, (frames, changes) in attacks.items():
        changed = _changed(frames, changes)
        yield read(attack, changed) | {"psnr": metrics.psnr(frames, changed)}


def _changed(frames: Frames, changes: Sequence[np.ndarray]) -> Frames:
    pictures = [Picture.from_frame(combined(frame, frame, lambda samples, _: samples)) for frame in frames]
    for picture, change in zip(pictures, changes, strict=True):
        picture.add(change)
    return [picture.frame for picture in pictures]


@torch.no_grad()
def _reconstruction(setup: Setup, model: Model, autoencoder: Autoencoder, suffix: str) -> Iterator[Figures]:
    """Of each file's first frame, since one picture takes seconds. Resizing alone is the control."""
    for trial in progress(setup.trials):
        (frame,), marker = trial.marked(model, count=1)
        rgb = Picture.from_frame(frame).rgb()
        for side in AUTOENCODER_SIDES:
            small = cv2.resize(rgb, (side, side), interpolation=cv2.INTER_AREA)
            rebuilt = autoencoder(torch.tensor(small, device=setup.model.device).movedim(2, 0)[None] / 255)
            rebuilt = (255 * rebuilt[0].movedim(0, 2)).round().byte().cpu().numpy()
            before, after = ([Picture.from_rgb(picture).frame] for picture in (small, rebuilt))
            yield {"attack": f"resize to {side}{suffix}"} | trial.read(before, model, marker.word)
            figures = trial.read(after, model, marker.word) | {"psnr": metrics.psnr(before, after)}
            yield {"attack": f"autoencoder at {side}{suffix}"} | figures


def _tuned(setup: Setup, folder: Path) -> Model:
    assert setup.autoencoder
    recipe = load_recipe(setup.model.folder / RECIPE).against(setup.autoencoder)
    *earlier, fourth = recipe.stages
    recipe = replace(recipe, stages=(*earlier, shortened(fourth, setup.budget.tuning_steps)), seed=setup.seed)
    ShortRuns(setup, recipe).train(recipe, fourth.number, setup.model.folder).export(folder)
    return Model(folder, setup.model.device)
