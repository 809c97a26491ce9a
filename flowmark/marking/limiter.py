"""Holds the mark under its limit in smooth areas, whatever the networks and the feedback ask for."""

import math

import cv2
import numpy as np

from flowmark.carriers import GRID
from flowmark.media.picture import Picture

_BLOCK_PIXELS = 32
_CELLS = GRID // 2
_WINDOW_CELLS = (2, 6)
_ROUNDS = 4
VARIANCE = 5.0
RAMP = 1.5
LIMIT = 0.31
POWER = 0.6
MARGIN = 2


def stretched(cells: np.ndarray) -> np.ndarray:
    return cv2.resize(cells, (GRID, GRID))


class Limiter:
    """For one picture, in which a level of the mark has a mean squared error of `cost`."""

    def __init__(self, picture: Picture, luma: np.ndarray, cost: float) -> None:
        height = math.sqrt(picture.frame.width * picture.frame.height / picture.aspect)
        sides = (_BLOCK_PIXELS * _CELLS / side for side in (height * picture.aspect, height))
        across, down = (int(np.clip(round(side), *_WINDOW_CELLS)) for side in sides)
        self._window = (across | 1, down | 1)
        centred = luma - 128
        mean, square = (cv2.blur(_cell_means(values), (across, down)) for values in (centred, centred * centred))
        # A cell is as smooth as the smoothest block that it is part of, or soon may be as the picture moves.
        reach = np.ones((down + MARGIN, across + MARGIN), np.uint8)
        variance = cv2.erode(square - mean * mean, reach, anchor=((across + MARGIN - 1) // 2, (down + MARGIN - 1) // 2))
        self._limit = LIMIT / cost * cv2.pow(np.maximum(variance / VARIANCE, 1), RAMP)

    def scale(self, residual: np.ndarray) -> np.ndarray:
        """Factors of at most 1 that keep `residual`, once rounded, within the limit."""
        sparse = np.ascontiguousarray(residual[::2, ::2])
        log_scale = np.zeros_like(sparse)
        for _ in range(_ROUNDS):
            levels = np.rint(sparse * np.exp(log_scale))
            excess = cv2.blur(levels * levels, self._window) / self._limit
            # Near half a level, rounded energy grows about as the cube of the gain.
            log_scale -= POWER * cv2.blur(np.log(np.maximum(excess, 1)), (3, 3))
        return stretched(np.exp(log_scale))


def _cell_means(values: np.ndarray) -> np.ndarray:
    return cv2.resize(values, (_CELLS, _CELLS), interpolation=cv2.INTER_AREA)
