"""Scale, rotation and shear, from the tile's repetition alone.

A repeating tile puts its energy on a lattice of frequencies. Finding that lattice needs neither the key nor the shift,
so tens of thousands of linear maps can be tried in a few milliseconds.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import combinations

import cv2
import numpy as np

from flowmark.format.carriers import FREQUENCIES, GRID, RADII, TILE

_PADDED = 3 * GRID
_POINTS = (FREQUENCIES[RADII < 0.185] / TILE).astype(np.float32)
_STEP = 0.014
_SCALES = np.exp(np.arange(-50, 86) * _STEP)
_ANGLES = np.radians(np.arange(-90, 90, 0.5))
_AUTOCORRELATION_PEAKS = 14
_CLEAR = 5.0
"""Standard deviations. The best of all the maps reaches about 4.3 by chance."""


def candidates(evidence: np.ndarray, aspect: float, *, thorough: bool = True) -> Iterator[tuple[np.ndarray, int]]:
    """Likely 2x2 maps from the mark's grid to this one, each with the size of the family it was chosen from.

    Unless `thorough`, only those whose lattice stands clear of chance.
    """
    power = _whitened_power(evidence)
    chance = _lattice_scores(power, _stretches()[::37])
    floor = -np.inf if thorough else chance.mean() + _CLEAR * chance.std()
    families = ((_zooms(), 4), (_stretches(), 3), (_turns(round(aspect, 2)), 3), (_shears(power), 2))
    for family, count in families:
        scores = _lattice_scores(power, family)
        for _ in range(min(count, len(family))):
            if scores.max() < floor:
                break
            best = family[scores.argmax()]
            yield best, max(len(family), len(_SCALES))
            scores[np.abs(family - best).max((1, 2)) < 2.5 * _STEP * np.abs(best).max()] = -np.inf


def _whitened_power(evidence: np.ndarray) -> np.ndarray:
    """The centred power spectrum, over its own local level."""
    padded = np.zeros((_PADDED, _PADDED), np.float32)
    padded[:GRID, :GRID] = evidence
    spectrum = cv2.dft(padded, flags=cv2.DFT_COMPLEX_OUTPUT)
    power = np.fft.fftshift(spectrum[..., 0] ** 2 + spectrum[..., 1] ** 2)
    level = cv2.blur(power, (41, 41))
    return np.minimum(power / (level + 0.02 * level.max() + 1e-12), 8)


def _lattice_scores(power: np.ndarray, family: np.ndarray) -> np.ndarray:
    scores = np.empty(len(family), np.float32)
    points = np.vstack([_PADDED * _POINTS.T, np.full(len(_POINTS), _PADDED // 2, np.float32)])
    for start in range(0, len(family), 512):
        (a, b), (c, d) = family[start : start + 512].transpose(1, 2, 0)
        determinant, ones = a * d - b * c, np.ones_like(a)
        x = np.stack([d / determinant, -c / determinant, ones], 1) @ points
        y = np.stack([-b / determinant, a / determinant, ones], 1) @ points
        scores[start : start + 512] = cv2.remap(power, x, y, cv2.INTER_NEAREST).sum(1)
    return scores


@cache
def _zooms() -> np.ndarray:
    return (np.exp(np.arange(-100, 172) * _STEP / 2)[:, None, None] * np.eye(2)).astype(np.float32)


@cache
def _stretches() -> np.ndarray:
    return (np.stack(np.meshgrid(_SCALES, _SCALES), -1).reshape(-1, 2, 1) * np.eye(2)).astype(np.float32)


@lru_cache(maxsize=4)
def _turns(aspect: float) -> np.ndarray:
    """Rotations of the displayed picture, which the square grid sees as shears."""
    cos, sin = np.cos(_ANGLES), np.sin(_ANGLES)
    turns = np.array([[cos, -sin / aspect], [sin * aspect, cos]]).transpose(2, 0, 1)
    scales = _SCALES[(_SCALES > 0.68) & (_SCALES < 2)]
    return (scales[:, None, None, None] * turns).reshape(-1, 2, 2).astype(np.float32)


def _shears(power: np.ndarray) -> np.ndarray:
    """Any other linear map, from pairs of peaks of the autocorrelation. It takes a stronger mark than the others."""
    lags = np.fft.fftshift(cv2.dft(np.fft.ifftshift(power), flags=cv2.DFT_COMPLEX_OUTPUT)[..., 0])
    middle, reach = _PADDED // 2, 2 * TILE
    lags = lags[middle : middle + reach, middle - reach : middle + reach]
    y, x = np.nonzero(lags == cv2.dilate(lags, np.ones((13, 13), np.uint8)))
    far = np.hypot(x - reach, y) > TILE / 2
    strongest = np.argsort(-lags[y[far], x[far]])[:_AUTOCORRELATION_PEAKS]
    peaks = np.stack([x[far] - reach, y[far]], 1)[strongest] / TILE
    bases = np.array([np.stack(pair, 1) for pair in combinations(peaks, 2)], np.float32).reshape(-1, 2, 2)
    return bases[np.abs(np.linalg.det(bases)) > 0.2]
