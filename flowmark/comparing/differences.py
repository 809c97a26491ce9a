"""What differs between two aligned frames once their colours are matched, and how likely it is to be an edit.

Codecs err most where a picture is busy or moving, and by about as much in like places of one frame. A small network
weighs each cell's error against those measures. `benchmarks/fit_differences.py` fits it.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from flowmark.comparing.grading import Grading
from flowmark.comparing.views import CELLS, COARSE, GridView, shrunk

WEIGHTS = Path(__file__).with_name("differences.npz")
FEATURES = 82
_MOTION_MEMORY = 0.9
_ENERGY_FLOOR = 0.02
_ERRORS = 4
_QUANTILES = np.array([0.15, 0.5, 0.85, 0.96])
_CELL_SHOWN = 0.9


@dataclass(frozen=True)
class Difference:
    features: np.ndarray
    """[shown cells, features]"""
    shown: np.ndarray
    """[CELLS, CELLS]"""
    colour_shift: float
    """What the grading of the whole picture changed, in RMS levels."""

    def log_odds(self) -> np.ndarray:
        """[CELLS, CELLS]: for an edit against compression, in each cell."""
        odds = np.full(self.shown.shape, -np.inf, np.float32)
        odds[self.shown] = cell_log_odds(self.features)
        return odds


def cell_log_odds(features: np.ndarray) -> np.ndarray:
    *hidden, (last_weights, last_bias) = layers()
    for weights, bias in hidden:
        features = np.maximum(features @ weights + bias, 0)
    return (features @ last_weights + last_bias)[:, 0]


@cache
def layers() -> list[tuple[np.ndarray, np.ndarray]]:
    with np.load(WEIGHTS) as stored:
        return [(stored[f"weights{n}"], stored[f"bias{n}"]) for n in range(len(stored.files) // 2)]


class Differencer:
    """For the frames of one copy, in order: the grading and the recent motion carry over."""

    def __init__(self) -> None:
        self._grading = Grading(COARSE)
        self._recent_motion = np.zeros((CELLS, CELLS), np.float32)

    def between(self, copy: GridView, original: GridView, neighbours: list[GridView]) -> Difference:
        """`neighbours` are the frames beside `original`."""
        shown = np.ones((COARSE, COARSE), np.float32) if copy.shown is None else shrunk(copy.shown, COARSE)
        cells = shrunk(shown, CELLS) > _CELL_SHOWN
        misfit, colour_shift = self._grading.misfit(copy.coarse, original.coarse, shown)
        middle, fine = (_band_energies(*pair, cells) for pair in zip(copy.bands, original.bands, strict=True))
        contrast = np.stack([plane - cv2.blur(plane, (7, 7)) for plane in original.coarse])
        motion = np.max([_luma_energy(original.coarse - each.coarse) for each in (original, *neighbours)], 0)
        self._recent_motion = np.maximum(motion, _MOTION_MEMORY * self._recent_motion)
        errors = [_luma_energy(misfit), _chroma_energy(misfit), middle[0], fine[0]]
        activity = [middle[1], fine[1], _luma_energy(contrast), _chroma_energy(contrast), motion, self._recent_motion]
        energies = np.dstack([*errors, *activity, middle[2], fine[2]])
        offsets = np.dstack([shrunk(plane, CELLS) for plane in misfit])
        brightness = np.dstack([shrunk(view.coarse[0], CELLS) for view in (original, copy)]) / 64 - 2
        return Difference(_features(energies, offsets, brightness, cells), cells, colour_shift)


def _luma_energy(planes: np.ndarray) -> np.ndarray:
    return shrunk(planes[0] * planes[0], CELLS)


def _chroma_energy(planes: np.ndarray) -> np.ndarray:
    return shrunk(planes[1] * planes[1] + planes[2] * planes[2], CELLS)


def _band_energies(copy: np.ndarray, original: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, ...]:
    """Of the error, the original and the copy, once the band is as strong in the one as in the other."""
    own, other, both = (shrunk(a * b, CELLS) for a, b in ((copy, copy), (original, original), (copy, original)))
    weights = cells / (other + own + 4)
    gain = float(np.clip((np.sum(weights * both) + 0.1) / (np.sum(weights * other) + 0.1), 0.1, 4))
    return np.maximum(own - 2 * gain * both + gain * gain * other, 0), gain * gain * other, own


def _features(energies: np.ndarray, offsets: np.ndarray, brightness: np.ndarray, cells: np.ndarray) -> np.ndarray:
    if not cells.any():
        return np.zeros((0, FEATURES), np.float32)
    inside = cells[..., None].astype(np.float32)

    def around(values: np.ndarray, side: int) -> np.ndarray:
        return cv2.blur(values * inside, (side, side)) / (cv2.blur(inside, (side, side))[..., None] + 1e-6)

    own = np.log(energies + _ENERGY_FLOOR)
    near = np.log(np.maximum(around(energies, 3), 0) + _ENERGY_FLOOR)
    errors = np.ascontiguousarray(own[..., :_ERRORS])
    least = cv2.erode(errors, np.ones((3, 3), np.uint8))
    shifts = np.log(np.square(around(offsets, 3)) + _ENERGY_FLOOR)
    local = np.dstack([own, near, least, around(errors, 7), shifts, brightness])[cells]
    # What like places of this frame suffered, and how far this one stands out from them.
    suffered, activity = (
        near[cells][:, :_ERRORS],
        np.pad(near[cells][:, _ERRORS:-2], ((0, 0), (0, 1)), constant_values=1),
    )
    fit = np.linalg.solve(activity.T @ activity + np.eye(activity.shape[1], dtype=np.float32), activity.T @ suffered)
    excess = suffered - activity @ fit
    ranked = np.sort(np.hstack([suffered, excess, activity[:, [0, 4]]]).T)
    overall = np.append(ranked[:, (_QUANTILES * len(local)).astype(int)], cells.mean()).astype(np.float32)
    return np.hstack([local, excess, np.broadcast_to(overall, (len(local), len(overall)))])
