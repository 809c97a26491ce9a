"""Finding the mark's pose in an evidence map.

Unless a word is given, nothing here depends on the signs of the word's bits, only on the pilot and on magnitudes. So
however many poses are tried, the search cannot steer an unmarked picture towards a valid word.
"""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from flowmark.format.carriers import FREQUENCIES, GRID, PILOT_SLOTS, RADII, RINGS, TILE, WORD_SLOTS, Carriers, repeat
from flowmark.format.carriers import fold as fold_tiles
from flowmark.model.config import amplitudes
from flowmark.reading import lattice
from flowmark.reading.pose import CENTRE, Pose, homography, shift_phasors

_SYMMETRIES = [np.diag(s)[::o] for o in (1, -1) for s in ((1, 1), (-1, 1), (1, -1), (-1, -1))]
"""The flips and quarter turns, which all leave the lattice as it is."""
_SHIFT_STEPS = 2 * TILE
_SHORTLIST = 160
_INDEPENDENT_SHIFTS = 2000
_MARGINS = np.array([0.5, 0.8, 1.2, 1.8, 2.7, 4, 6, 9, 14], np.float32)
_PILOT = np.isin(np.arange(len(PILOT_SLOTS) + len(WORD_SLOTS)), PILOT_SLOTS).astype(np.float32)
MAX_POSES = 100_000 * len(_SYMMETRIES) * _SHIFT_STEPS**2
"""More than every linear map, symmetry and shift that one search with a known word can choose among."""


@dataclass(frozen=True)
class Fit:
    pose: Pose
    log_odds: float
    """For a mark in this pose against no mark..."""
    log_search: float = 0.0
    """...and how much of that the size of the search explains."""

    @property
    def merit(self) -> float:
        return self.log_odds - self.log_search


class PoseFinder:
    """`known` holds each slot's symbol where it is known beforehand and 0 elsewhere; by default, the pilot."""

    def __init__(self, carriers: Carriers, spectrum: tuple[float, ...], known: np.ndarray = _PILOT) -> None:
        self._carriers, self._spectrum, self._known = carriers, spectrum, known
        self._weights = amplitudes(spectrum)

    def slots(self, evidence: np.ndarray, shift: np.ndarray) -> np.ndarray:
        """The complex reading of each slot in straightened maps."""
        return (self._carriers.demodulate(evidence) * (self._weights * shift_phasors(shift))).sum(-2)

    def margins(self, evidence: np.ndarray, shift: np.ndarray) -> np.ndarray:
        """One map's in-phase readings, in units of its noise."""
        return self.slots(evidence, shift).real / self._noise(evidence)

    def log_odds(self, evidence: np.ndarray, shift: np.ndarray) -> float:
        return float(self._log_odds(self.margins(evidence, shift)))

    def search(self, evidence: np.ndarray, aspect: float) -> list[Fit]:
        """The likeliest poses, best first."""
        linear_maps = [(np.eye(2), 1), *lattice.candidates(evidence, aspect)]
        fits = [fit for linear, family_size in linear_maps for fit in self._orient(evidence, linear, family_size)]
        return sorted(fits, key=lambda fit: -fit.merit)

    def refine(self, evidence: np.ndarray, pose: Pose) -> Pose:
        """Fit a homography by least squares, from the centre outwards, against the pattern as it reads so far."""
        y, x = np.mgrid[:GRID, :GRID].astype(np.float32) / (GRID / 2) - np.float32(CENTRE / (GRID / 2))
        best, best_odds = pose, self.log_odds(pose.straighten_map(evidence), pose.shift)
        for reach in (0.5, 0.7, 1.0, 3, 3, 3):
            straight = pose.straighten_map(evidence)
            window = np.exp(-(x * x + y * y) / reach**2) * (straight != 0)
            step = self._step(straight, window, pose.shift, x, y)
            pose = pose.then(Pose(step, pose.shift))
            if (odds := self.log_odds(pose.straighten_map(evidence), pose.shift)) > best_odds:
                best, best_odds = pose, odds
        return best

    def _step(
        self, straight: np.ndarray, window: np.ndarray, shift: np.ndarray, x: np.ndarray, y: np.ndarray
    ) -> np.ndarray:
        readings = self.margins(straight * window, shift)
        margin = np.sqrt(max(np.mean(readings**2) - 1, 0.25))
        values = np.where(self._known, self._known, np.tanh(margin * readings))
        values = values * self._weights * shift_phasors(shift).conj()
        slopes = values * (2j * np.pi / TILE) * FREQUENCIES.transpose(2, 0, 1)
        pattern, across, down = repeat(self._carriers.modulate(np.concatenate([values[None], slopes])))
        # Strong evidence marks the places where the mark is strong too.
        gain = np.maximum(cv2.blur(straight * pattern * window, (48, 48)), 0) / (np.mean(pattern**2) + 1e-9)
        radial = across * x + down * y
        motions = np.stack([across * x, across * y, across, down * x, down * y, down, -radial * x, -radial * y])
        motions = motions.reshape(8, -1)
        curvature = (motions * gain.ravel()) @ motions.T
        damping = 0.002 * np.trace(curvature) / 8 + 1e-9
        a, b, c, d, e, f, g, h = -np.linalg.solve(
            curvature + damping * np.eye(8), motions @ (straight * window).ravel()
        )
        half = GRID / 2
        return np.eye(3) + np.array([[a, b, c * half], [d, e, f * half], [g / half, h / half, 0]]) / half

    def _orient(self, evidence: np.ndarray, linear: np.ndarray, family_size: int) -> list[Fit]:
        """The best symmetry and shift under one linear map; and, if that is no change, the best unshifted one too."""
        straight = Pose(homography(linear)).straighten_map(evidence)
        tile = fold_tiles(straight) / self._noise(straight)
        turned = [np.flip(tile.T if s[0, 0] == 0 else tile, _flipped_axes(s)) for s in _SYMMETRIES]
        values = self._carriers.demodulate(np.stack(turned)) * self._weights

        spectra = np.zeros((len(turned), _SHIFT_STEPS, _SHIFT_STEPS // 2 + 1), np.complex64)
        spectra[:, FREQUENCIES[..., 1], FREQUENCIES[..., 0]] = values * self._known
        matches = np.fft.irfft2(spectra)
        shortlist = np.argpartition(matches, -_SHORTLIST, axis=None)[-_SHORTLIST:]
        symmetries, down, across = np.unravel_index(shortlist, matches.shape)
        shifts = np.stack([across, down], 1) * (TILE / _SHIFT_STEPS)
        options = [(symmetries, shifts, family_size * len(turned) * _INDEPENDENT_SHIFTS)]
        if family_size == 1:
            options.append((np.arange(len(turned)), np.zeros((len(turned), 2)), 2 * len(turned)))
        fits = []
        for symmetries, shifts, search_size in options:
            odds = self._log_odds((values[symmetries] * shift_phasors(shifts)).sum(1).real)
            best = odds.argmax()
            pose = Pose(homography(linear @ _SYMMETRIES[symmetries[best]]), shifts[best])
            fits.append(Fit(pose, float(odds[best]), float(np.log(search_size))))
        return fits

    def _noise(self, evidence: np.ndarray) -> float:
        """The standard deviation of a slot's reading."""
        chosen, weights = _between_carriers(self._spectrum)
        power = np.abs(np.fft.rfft2(evidence, norm="ortho")[chosen] * weights) ** 2
        return float(np.sqrt(power.mean() * (GRID // TILE) ** 2 * RINGS / 2)) + 1e-9

    def _log_odds(self, readings: np.ndarray) -> np.ndarray:
        """Of readings [..., slot] with unit noise, at the margin that suits them best."""
        scaled = _MARGINS[:, None] * readings[..., None, :].astype(np.float32)
        either_sign = np.abs(scaled) + np.log1p(np.exp(-2 * np.abs(scaled))) - np.float32(np.log(2))
        per_slot = np.where(self._known, scaled * self._known, either_sign) - _MARGINS[:, None] ** 2 / 2
        # Strong bits alone are no mark: with its colours turned round, a mark reads strongly and upside down.
        pilot = readings @ self._known
        return np.where(pilot > 0, per_slot.sum(-1).max(-1), pilot)


def _flipped_axes(symmetry: np.ndarray) -> tuple[int, ...]:
    """The array axes along which the straightened grid runs backwards."""
    return tuple(1 - axis for axis in (0, 1) if symmetry[:, axis].sum() < 0)


@cache
def _between_carriers(spectrum: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The frequencies midway between carriers, and the weights that carriers there would have."""
    down, across = np.fft.fftfreq(GRID)[:, None], np.fft.rfftfreq(GRID)
    radius = np.hypot(down, across)
    midway = (down * TILE % 1 == 0.5) | (across * TILE % 1 == 0.5)
    chosen = midway & (radius >= RADII.min()) & (radius <= RADII.max()) & (down != 0) & (across != 0)
    return chosen, amplitudes(spectrum, radius[chosen])
