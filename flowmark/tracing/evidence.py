"""What one frame of a copy has that its original lacks, on the waves of the trace layer and on the tile's carriers.

Nothing here knows a key or an ID. The false-alarm bound rests on that.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from flowmark.comparing.grading import Grading
from flowmark.comparing.views import SKETCH, GridView
from flowmark.format.carriers import FREQUENCIES, GRID, TILE
from flowmark.format.trace import TRACE_FREQUENCIES
from flowmark.model.config import POLARITY

_SHADING = (21, 21)
"""Wider than the layer's longest wave."""
_NEIGHBOURHOOD = (17, 17)
_LEAST_LOCAL_NOISE, _LEAST_BAND_NOISE = 0.01, 0.5
"""In squared levels."""
_PLANE_WEIGHTS = np.array(POLARITY) * [1, 0.8, 0.8]
"""Codecs keep less of the mark in chroma."""
_FITTED = slice(None, None, 3)
_RINGS_PER_OCTAVE = 3
_TILE_RINGS = np.array([1.0, 0.4, 0.0], np.float32)[:, None]
"""How much of the tile's three rings a worn copy still has."""


class Evidence(NamedTuple):
    """Each value is weighted by the inverse of its noise, so those of many frames can be added."""

    waves: np.ndarray
    """[TRACE_SIGNS], with the cover still on."""
    carriers: np.ndarray
    """[ring, slot], complex."""


class _Band:
    def __init__(self, frequencies: np.ndarray) -> None:
        self._x, self._y = frequencies.reshape(-1, 2).T
        self._rings = (_RINGS_PER_OCTAVE * np.log2(np.hypot(self._x, self._y))).astype(int)
        # A sample at the sketch's size lies between those of the grid.
        self._turns = np.exp(-2j * np.pi * (self._x + self._y) * (GRID / SKETCH - 1) / 2 / GRID)

    def gathered(self, spectra: np.ndarray) -> np.ndarray:
        """From the three planes' spectra, each ring of each over its noise."""
        values = spectra[:, self._y, self._x] * self._turns
        powers = np.stack([np.bincount(self._rings, each)[self._rings] for each in np.abs(values) ** 2])
        powers /= np.bincount(self._rings)[self._rings]
        # Chroma that is quieter than luma has been flattened, and the mark with it.
        return _PLANE_WEIGHTS @ (values / (np.maximum(powers, powers[0]) + _LEAST_BAND_NOISE))


_LAYER, _TILE = _Band(TRACE_FREQUENCIES), _Band(FREQUENCIES * (GRID // TILE))


class Subtractor:
    """For the frames of one copy, in order."""

    def __init__(self) -> None:
        self._grading = Grading(SKETCH)

    def evidence(self, copy: GridView, original: GridView, neighbours: Sequence[GridView]) -> Evidence:
        """`neighbours` are the frames beside `original`."""
        shown = np.ones((SKETCH, SKETCH), np.float32) if copy.shown is None else copy.shown
        misfit, _ = self._grading.misfit(copy.planes, original.planes, shown)
        wear = (
            self._wear(own, others)
            for own, *others in zip(original.planes, *(each.planes for each in neighbours), strict=True)
        )
        rests = [_unexplained(plane, terms, shown) for plane, terms in zip(misfit, wear, strict=True)]
        spectra = np.fft.fft2(rests, norm="ortho")
        waves, carriers = _LAYER.gathered(spectra), _TILE.gathered(spectra)
        return Evidence(waves.astype(np.complex64).view(np.float32), _TILE_RINGS * carriers.reshape(3, -1))

    def _wear(self, plane: np.ndarray, neighbours: Sequence[np.ndarray]) -> np.ndarray:
        """[terms, samples]: the traces of blur, of a placement that is slightly off, and of a codec that lags."""
        details = [plane - cv2.blur(plane, (side, side)) for side in (3, 7)]
        slopes = [cv2.Sobel(plane, -1, *order).ravel() for order in ((1, 0), (0, 1))]
        shifts = [slope * place for slope in slopes for place in (1, self._grading.across, self._grading.down)]
        return np.stack([*(each.ravel() for each in (*details, *(other - plane for other in neighbours))), *shifts])


def _unexplained(misfit: np.ndarray, terms: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """What the terms and slow shading leave of a plane's misfit, with each place weighted by its quietness."""
    weights = _quietness(misfit, shown)
    weighted = terms[:, _FITTED] * weights.ravel()[_FITTED]
    curvature = weighted @ terms[:, _FITTED].T + np.eye(len(terms), dtype=np.float32)
    rest = misfit - (np.linalg.solve(curvature, weighted @ misfit.ravel()[_FITTED]) @ terms).reshape(misfit.shape)
    rest -= cv2.blur(rest * weights, _SHADING) / (cv2.blur(weights, _SHADING) + 1e-6)
    weights = _quietness(rest, shown)
    return rest * weights / (weights.mean() + 1e-6)


def _quietness(noise: np.ndarray, shown: np.ndarray) -> np.ndarray:
    coarse = cv2.GaussianBlur(noise, (0, 0), 1)
    variance = cv2.blur(coarse * coarse * shown, _NEIGHBOURHOOD) / (cv2.blur(shown, _NEIGHBOURHOOD) + 1e-6)
    some = variance.ravel()[_FITTED][shown.ravel()[_FITTED] > 0]
    typical = (float(np.median(some)) if len(some) else 0) + _LEAST_LOCAL_NOISE
    return shown * typical / (variance + typical)
