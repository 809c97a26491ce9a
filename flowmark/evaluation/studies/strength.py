"""Figure 8: what a stronger mark costs in PSNR, and buys in robustness."""

from collections.abc import Iterator

from flowmark.evaluation import metrics
from flowmark.evaluation.protocol import QUICK_STILLS, QUICK_VIDEO, apply_all
from flowmark.evaluation.studies import plots
from flowmark.evaluation.studies.study import Figures, Setup, StudyResult, over_files, progress
from flowmark.evaluation.trial import Trial
from flowmark.media.reader import is_still

STRENGTHS = (0.25, 0.5, 0.75, 1.0, 1.25, 1.5)


def run(setup: Setup) -> StudyResult:
    rows = over_files((row for trial in progress(setup.trials) for row in _measure(trial, setup)), "strength")
    figure, (accuracy, quality) = plots.panels(2)
    plots.lines(accuracy, rows, "strength", "clean_accuracy", "combined_accuracy")
    plots.lines(quality, rows, "strength", "psnr")
    return StudyResult(rows, plots.drawn(figure))


def _measure(trial: Trial, setup: Setup) -> Iterator[Figures]:
    protocol = QUICK_STILLS if is_still(trial.path) else QUICK_VIDEO
    distortions = [distortion for distortion in protocol if distortion.family in ("clean", "combined")]
    original = trial.frames(setup.budget.frames)
    for strength in STRENGTHS:
        marked, marker = trial.marked(setup.model, strength, setup.budget.frames)
        row = {"strength": strength, "psnr": metrics.psnr(original, marked)}
        for distortion, frames in apply_all(distortions, marked, trial.seed):
            read = trial.read(frames, setup.model, marker.word)
            row |= {f"{distortion.family}_accuracy": read["bit_accuracy"], f"{distortion.family}_ids": read["exact_id"]}
        yield row
