"""Holds the mark under its limit in smooth areas, whatever the networks and the feedback ask for."""

import cv2
import numpy as np

from flowmark.carriers import GRID
from flowmark.model.smoothness import CELL, SMOOTH_LIMIT, SMOOTH_VARIANCE

_CELLS = GRID // CELL
_ROUNDS = 3
WINDOW = 2
VARIANCE = SMOOTH_VARIANCE
LIMIT = SMOOTH_LIMIT
POWER = 0.42


def stretched(cells: np.ndarray) -> np.ndarray:
    return cv2.resize(cells, (GRID, GRID))


def limiting_scale(residual: np.ndarray, luma: np.ndarray, cost: float) -> np.ndarray:
    """Factors of at most 1 that keep `residual`, once rounded, within the limit, if a level of it costs `cost`."""
    centred = luma - 128
    mean, square = (cv2.blur(_cell_means(values), (WINDOW, WINDOW)) for values in (centred, centred * centred))
    # A cell is as smooth as the smoothest window that it is part of.
    variance = cv2.erode(square - mean * mean, np.ones((WINDOW, WINDOW), np.uint8), anchor=((WINDOW - 1) // 2,) * 2)
    limit = LIMIT / cost * np.maximum(variance / VARIANCE, 1)
    scale = np.ones((_CELLS, _CELLS), np.float32)
    for attempt in range(_ROUNDS):
        levels = np.rint(residual * stretched(scale) if attempt else residual)
        excess = cv2.GaussianBlur(_cell_means(levels * levels) / limit, (3, 3), 0)
        # Near half a level, rounded energy grows about as the cube of the gain.
        scale *= cv2.GaussianBlur(np.maximum(excess, 1), (3, 3), 0) ** np.float32(-POWER)
    return stretched(scale)


def _cell_means(values: np.ndarray) -> np.ndarray:
    return cv2.resize(values, (_CELLS, _CELLS), interpolation=cv2.INTER_AREA)
