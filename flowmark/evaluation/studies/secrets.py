"""Figure 9: how far the residual of one picture changes with the secret."""

from collections import defaultdict
from dataclasses import replace

import cv2
import numpy as np

from flowmark.evaluation.studies.study import Figures, Setup, StudyResult, over_files, progress
from flowmark.evaluation.trial import Trial
from flowmark.marking.marker import Marker
from flowmark.media.picture import Picture, grid_to_rgb
from flowmark.media.reader import is_still
from flowmark.model.runtime import Model
from flowmark.reports.contact_sheet import MAGNIFICATION, contact_sheet, residual_picture

_SHOWN, _SIDE = 3, 192
_ENVELOPE_CELLS = 16


def run(setup: Setup) -> StudyResult:
    rows, cells, aspects = [], defaultdict(list), list[float]()
    for trial in progress(setup.trials):
        first, others = _residuals(trial, setup.model)
        rows += [{"changed": name} | _compare(first, other) for name, other in others.items()]
        if len(aspects) < _SHOWN:
            picture = Picture.from_frame(trial.frames(1)[0])
            aspects.append(picture.aspect)
            cells["Original"].append(picture.rgb(_SIDE))
            for label, residual in (("First ID", first), ("Second ID", others["ID"])):
                cells[f"{label}\nx{MAGNIFICATION}"].append(residual_picture(residual))
            for name, other in others.items():
                cells[f"Change with\nthe {name}"].append(np.abs(residual_picture(other) - residual_picture(first)))
    return StudyResult(over_files(rows, "changed"), contact_sheet(cells, aspects, _SIDE))


def _residuals(trial: Trial, model: Model) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Of the first frame: with the trial's secret, and with one part of it changed."""
    still, other = is_still(trial.path), replace(trial, seed=trial.seed + 1)

    def residual(key_of: Trial = trial, id_of: Trial = trial, index: int = 0) -> np.ndarray:
        picture = Picture.from_frame(trial.frames(1)[0])
        before = picture.grid()
        Marker(model, key_of.key, id_of.id, still=still, first_index=index)(picture)
        return picture.grid() - before

    changed = {} if still else {"frame index": residual(index=1)}
    return residual(), changed | {"ID": residual(id_of=other), "key": residual(key_of=other)}


def _compare(*residuals: np.ndarray) -> Figures:
    first, second = (np.einsum("ij,jhw->hwi", grid_to_rgb(), residual) for residual in residuals)
    envelopes = (
        np.sqrt(cv2.resize(np.square(rgb).mean(2), (_ENVELOPE_CELLS,) * 2, interpolation=cv2.INTER_AREA))
        for rgb in (first, second)
    )
    return {
        "residual_rms": float(np.sqrt(np.square(first).mean())),
        "difference_rms": float(np.sqrt(np.square(first - second).mean())),
        "correlation": _correlation(first, second),
        "envelope_correlation": _correlation(*envelopes),
    }


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first - first.mean(), second - second.mean()
    return float((first * second).sum() / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-9))
