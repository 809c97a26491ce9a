"""Holds the mark under its limit in smooth areas, whatever the networks and the feedback ask for."""

import math

import cv2
import numpy as np

from flowmark.format.carriers import GRID
from flowmark.marking.allowance import Allowance
from flowmark.media.picture import Picture

_BLOCK_PIXELS = 32
_CELLS = GRID // 2
_WINDOW_CELLS = (2, 6)
_ROUNDS = 4
_TEXTURE_WORTH, _SHADING_WORTH = 3.0, 0.05
_SMOOTH_ENERGY = 0.31
"""Mean squared RGB levels allowed in a smooth block."""
_SMOOTH_VARIANCE = 5.0
_MARGIN_CELLS = 2
_STEP = 0.6
# Every 3 x 3 window holds a whole normal distribution. Fitted to one frame's index, the limit would fail on the next.
_NINTHS = np.array([[-1.7, 1.0, -0.3], [0.6, 0.0, -0.6], [0.3, -1.0, 1.7]], np.float32)
_TYPICAL_VALUES = np.tile(_NINTHS / _NINTHS.std(), (_CELLS // 3 + 1,) * 2)[:_CELLS, :_CELLS]


def stretched(cells: np.ndarray) -> np.ndarray:
    return cv2.resize(cells, (GRID, GRID))


class Limiter:
    """For one picture, in which a level of the mark has a mean squared error of `cost`."""

    def __init__(self, picture: Picture, luma: np.ndarray, cost: float, allowance: Allowance) -> None:
        height = math.sqrt(picture.frame.width * picture.frame.height / picture.aspect)
        sides = (_BLOCK_PIXELS * _CELLS / side for side in (height * picture.aspect, height))
        across, down = (int(np.clip(round(side), *_WINDOW_CELLS)) for side in sides)
        self._window = (across | 1, down | 1)
        centred = luma - 128
        mean, square = (cv2.blur(_cell_means(values), (across, down)) for values in (centred, centred * centred))
        variance = square - mean * mean
        # Shading, as on a cheek, has a large variance and hides nothing.
        texture = cv2.blur(_cell_means(np.square(luma - cv2.blur(luma, (5, 5)))), (across, down))
        variance = np.minimum(variance, allowance.masking * (_TEXTURE_WORTH * texture + _SHADING_WORTH * variance))
        # A cell is as smooth as the smoothest block that it is part of, or soon may be as the picture moves.
        reach = np.ones((down + _MARGIN_CELLS, across + _MARGIN_CELLS), np.uint8)
        variance = cv2.erode(
            variance, reach, anchor=((across + _MARGIN_CELLS - 1) // 2, (down + _MARGIN_CELLS - 1) // 2)
        )
        busyness = np.maximum(variance, 0) / _SMOOTH_VARIANCE
        self._limit = np.clip(_SMOOTH_ENERGY * busyness * np.sqrt(busyness), _SMOOTH_ENERGY, allowance.ceiling) / cost
        self.highest_rms = math.sqrt(allowance.ceiling / cost)

    def scale(self, steady: np.ndarray, changing_rms: np.ndarray) -> np.ndarray:
        """Factors of at most 1 that keep a steady part plus any changing one, once rounded, within the limit."""
        sparse = steady[::2, ::2] + changing_rms[::2, ::2] * _TYPICAL_VALUES
        log_scale = np.zeros_like(sparse)
        for _ in range(_ROUNDS):
            levels = np.rint(sparse * np.exp(log_scale))
            excess = cv2.blur(levels * levels, self._window) / self._limit
            log_scale -= _STEP * cv2.blur(np.log(np.maximum(excess, 1)), (3, 3))
        return stretched(np.exp(log_scale))


def _cell_means(values: np.ndarray) -> np.ndarray:
    return cv2.resize(values, (_CELLS, _CELLS), interpolation=cv2.INTER_AREA)
