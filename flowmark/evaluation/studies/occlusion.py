"""Figure 7: reading a mark of which parts were erased, by putting the original's pixels back."""

from collections.abc import Iterator
from itertools import pairwise, product

import av
import cv2
import numpy as np

from flowmark.evaluation.masks import iou, is_on
from flowmark.evaluation.studies import plots
from flowmark.evaluation.studies.averaging import grids_of
from flowmark.evaluation.studies.study import Figures, Setup, StudyResult, over_files, progress
from flowmark.evaluation.trial import Trial
from flowmark.format.carriers import GRID
from flowmark.media.picture import Picture
from flowmark.schemes import scheme_of

AREAS = (0.1, 0.2, 0.3, 0.4)
FRAGMENTS = (1, 2, 3, 4, 5)
DROPPED = (0.0, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99)
_SWEEPS = ("area", "fragments", "dropped pixels")


def run(setup: Setup) -> StudyResult:
    rows = over_files((row for trial in progress(setup.trials) for row in _measure(trial, setup)), "erased", "amount")
    rows.sort(key=lambda row: _SWEEPS.index(row["erased"]))
    figure, panels = plots.panels(len(_SWEEPS), share_y=True)
    for panel, sweep in zip(panels, _SWEEPS, strict=True):
        plots.lines(panel, [row for row in rows if row["erased"] == sweep], "amount", "bit_accuracy", "mask_iou")
        panel.set_xlabel(sweep)
    return StudyResult(rows, plots.drawn(figure))


def rectangles(shape: tuple[int, ...], area: float, count: int, rng: np.random.Generator) -> np.ndarray:
    """A mask of `count` rectangles that cover `area` of the picture. Each has an upright strip to itself."""
    covered = np.zeros(shape, bool)
    for left, right in pairwise(np.linspace(0, shape[1], count + 1).round().astype(int)):
        strip = covered[:, left:right]
        height, width = (round(side * area**0.5) for side in strip.shape)
        y, x = rng.integers(strip.shape[0] - height + 1), rng.integers(strip.shape[1] - width + 1)
        strip[y : y + height, x : x + width] = True
    return covered


def _measure(trial: Trial, setup: Setup) -> Iterator[Figures]:
    model, rng = setup.model, trial.generator("occlusion")
    original = [Picture.from_frame(frame) for frame in trial.frames(setup.budget.frames)]
    marked, marker = trial.marked(model, count=setup.budget.frames)
    reader = scheme_of(model.config).reader(model, [trial.key])
    pairs = [(picture.rgb(), Picture.from_frame(frame).rgb()) for picture, frame in zip(original, marked, strict=True)]

    def read(erased: np.ndarray) -> Figures:
        samples = np.repeat(erased[..., None], 3, 2).astype(np.uint8)
        # Exact in bytes, which wrap, and many times quicker than np.where on scattered pixels.
        frames = [av.VideoFrame.from_ndarray(after + samples * (before - after)) for before, after in pairs]
        figures, mask = trial.read(frames, model, marker.word), is_on(grids_of(frames[-1:])[0], reader, marker.word)
        # Scattered pixels leave a fainter mark everywhere.
        kept = cv2.resize(erased.astype(np.float32), (GRID, GRID), interpolation=cv2.INTER_AREA) < 1 - 1e-3
        return {
            "bit_accuracy": figures["bit_accuracy"],
            "exact_id_rate": float(figures["exact_id"]),
            "mask_iou": iou(mask, kept),
        }

    shape = pairs[0][0].shape[:2]
    for area, count in product(AREAS, FRAGMENTS):
        figures = read(rectangles(shape, area, count, rng))
        yield {"erased": "area", "amount": area} | figures
        yield {"erased": "fragments", "amount": count} | figures
    for share in DROPPED:
        yield {"erased": "dropped pixels", "amount": share} | read(rng.random(shape) < share)
