"""Finding the mark's pose in an evidence map.

Unless a word is given, nothing here depends on the signs of the word's bits, only on the pilot and on magnitudes. So
however many poses are tried, the search cannot steer an unmarked picture towards a valid word.
"""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from flowmark.format.carriers import FREQUENCIES, GRID, PILOT_SLOTS, RADII, RINGS, SLOTS, TILE, Carriers, repeat
from flowmark.format.carriers import fold as fold_tiles
from flowmark.model.config import amplitudes
from flowmark.reading import lattice
from flowmark.reading.pose import CENTRE, Pose, homography, shift_phasors
from flowmark.reading.thresholds import PLAIN

_SYMMETRIES = [np.diag(s)[::o] for o in (1, -1) for s in ((1, 1), (-1, 1), (1, -1), (-1, -1))]
"""The flips and quarter turns, which all leave the lattice as it is."""
_SHIFT_STEPS = 2 * TILE
_SHORTLIST = 160
"""Shifts that are scored in full. With several keys it grows only as the root of their number."""
_INDEPENDENT_SHIFTS = 2000
_TOP = int(FREQUENCIES.max())
_WAVES = np.exp(2j * np.pi * np.outer(np.arange(_SHIFT_STEPS), np.arange(-_TOP, _TOP + 1)) / _SHIFT_STEPS).astype("c8")
_MARGINS = np.array([0.5, 0.8, 1.2, 1.8, 2.7, 4, 6, 9, 14], np.float32)
_PILOT = np.isin(np.arange(SLOTS), PILOT_SLOTS).astype(np.float32)
_Y, _X = (np.mgrid[:GRID, :GRID].astype(np.float32) - CENTRE) / (GRID / 2)
_SPEED_GAIN = 0.2
MAX_POSES = 100_000 * len(_SYMMETRIES) * _SHIFT_STEPS**2
"""More than every linear map, symmetry and shift that one search with a known word can choose among."""


@dataclass(frozen=True)
class Fit:
    pose: Pose
    log_odds: float
    """For a mark in this pose against no mark..."""
    log_search: float = 0.0
    """...and how much of that the size of the search explains."""
    key: int = 0

    @property
    def merit(self) -> float:
        return self.log_odds - self.log_search


class PoseFinder:
    """`known` holds each slot's symbol where it is known beforehand and 0 elsewhere; by default, the pilot.

    Given stacked carriers, and for each a row of `known` or one for all, it looks for whichever of them fits best.
    """

    def __init__(self, carriers: Carriers, spectrum: tuple[float, ...], known: np.ndarray = _PILOT) -> None:
        self._carriers, self._spectrum, self._known = carriers, spectrum, known
        self._weights = amplitudes(spectrum)

    def only(self, key: int) -> "PoseFinder":
        return PoseFinder(Carriers(self._carriers.phasors[key]), self._spectrum, self._known_rows[key])

    @property
    def _known_rows(self) -> np.ndarray:
        return np.broadcast_to(self._known, (len(self._carriers.phasors), SLOTS))

    def slots(self, evidence: np.ndarray, shift: np.ndarray) -> np.ndarray:
        """The complex reading of each slot in straightened maps."""
        return (self._carriers.demodulate(evidence) * (self._weights * shift_phasors(shift))).sum(-2)

    def margins(self, evidence: np.ndarray, shift: np.ndarray) -> np.ndarray:
        """One map's in-phase readings, in units of its noise."""
        return self.slots(evidence, shift).real / self._noise(evidence)

    def log_odds(self, evidence: np.ndarray, shift: np.ndarray) -> float:
        odds = _log_odds(self.margins(evidence, shift), self._known)
        return float(odds.max() - np.log(odds.size))

    def pattern(self, symbols: np.ndarray, shift: np.ndarray) -> np.ndarray:
        """What a straightened map shows of a mark with these symbols in its slots."""
        return repeat(self._carriers.modulate(symbols * self._weights * shift_phasors(shift).conj()))

    def search(self, evidence: np.ndarray, aspect: float, *, thorough: bool = True) -> list[Fit]:
        """The likeliest poses under stacked carriers, best first."""
        linear_maps = [(np.eye(2), 1), *lattice.candidates(evidence, aspect, thorough=thorough)]
        fits = [fit for linear, family_size in linear_maps for fit in self._orient(evidence, linear, family_size)]
        return sorted(fits, key=lambda fit: -fit.merit)

    def unscaled(self, evidence: np.ndarray) -> Fit:
        """The likeliest flip, quarter turn and shift."""
        return max(self._orient(evidence, np.eye(2), 1), key=lambda fit: fit.merit)

    def follow(self, maps: np.ndarray, shift: np.ndarray, times: np.ndarray, anchor: int) -> list[Pose]:
        """Each map's pose, given that of one. Outwards from it, each is fitted to the pattern of those before."""
        matrices, total = {anchor: np.eye(3)}, maps[anchor].copy()
        for places in (range(anchor + 1, len(maps)), range(anchor - 1, -1, -1)):
            last, speed = anchor, np.zeros((3, 3))
            for count, place in enumerate(places, 1):
                elapsed = times[place] - times[last]
                matrix = matrices[last] @ (np.eye(3) + speed * elapsed)
                patterns = self._patterns(self.margins(total, shift), shift)
                matrix = matrix @ _jolt(Pose(matrix).straighten_map(maps[place]), patterns[0])
                for _ in range(2):
                    straight = Pose(matrix).straighten_map(maps[place])
                    matrix = matrix @ _step(straight, straight != 0, patterns)
                moved = np.linalg.solve(matrices[last], matrix) - np.eye(3)
                speed += (moved / elapsed - speed) * max(1 / (count + 1), _SPEED_GAIN)
                matrices[place], last = matrix, place
                total += Pose(matrix).straighten_map(maps[place])
        return [Pose(matrices[place], shift) for place in range(len(maps))]

    def refine(self, evidence: np.ndarray, pose: Pose) -> Pose:
        """Fit a homography by least squares, from the centre outwards, against the pattern as it reads so far."""
        best, best_odds = pose, self.log_odds(pose.straighten_map(evidence), pose.shift)
        for reach in (0.5, 0.7, 1.0, 3, 3, 3):
            straight = pose.straighten_map(evidence)
            window = np.exp(-(_X * _X + _Y * _Y) / reach**2) * (straight != 0)
            step = _step(straight, window, self._patterns(self.margins(straight * window, pose.shift), pose.shift))
            pose = pose.then(Pose(step, pose.shift))
            if (odds := self.log_odds(pose.straighten_map(evidence), pose.shift)) > best_odds:
                best, best_odds = pose, odds
        return best

    def _patterns(self, readings: np.ndarray, shift: np.ndarray) -> np.ndarray:
        """The pattern that `readings` suggest, and its slopes across and down."""
        margin = np.sqrt(max(np.mean(readings**2) - 1, 0.25))
        values = np.where(self._known, self._known, np.tanh(margin * readings))
        values = values * self._weights * shift_phasors(shift).conj()
        slopes = values * (2j * np.pi / TILE) * FREQUENCIES.transpose(2, 0, 1)
        return repeat(self._carriers.modulate(np.concatenate([values[None], slopes])))

    def _orient(self, evidence: np.ndarray, linear: np.ndarray, family_size: int) -> list[Fit]:
        """The best symmetry and shift under one linear map; and, if that is no change, the best unshifted one too."""
        straight = Pose(homography(linear)).straighten_map(evidence)
        tile = fold_tiles(straight) / self._noise(straight)
        turned = [np.flip(tile.T if s[0, 0] == 0 else tile, _flipped_axes(s)) for s in _SYMMETRIES]
        values = self._carriers.demodulate(np.stack(turned)[:, None]) * self._weights
        known, choices = self._known_rows, values.shape[:2]
        matches = _at_every_shift(values * known[:, None])
        shortlist = _highest(matches, round(_SHORTLIST * np.sqrt(len(known))))
        symmetries, keys, down, across = np.unravel_index(shortlist, matches.shape)
        shifts = np.stack([across, down], 1) * (TILE / _SHIFT_STEPS)
        options = [(symmetries, keys, shifts, family_size * len(turned) * _INDEPENDENT_SHIFTS)]
        if family_size == 1:
            symmetries, keys = np.indices(choices).reshape(2, -1)
            options.append((symmetries, keys, np.zeros((len(keys), 2)), 2 * len(turned)))
        fits = []
        for symmetries, keys, shifts, search_size in options:
            odds = _log_odds((values[symmetries, keys] * shift_phasors(shifts)).sum(1).real, known[keys])
            best = odds.argmax()
            pose = Pose(homography(linear @ _SYMMETRIES[symmetries[best]]), shifts[best])
            fits.append(Fit(pose, float(odds[best] - np.log(len(known))), float(np.log(search_size)), int(keys[best])))
        return fits

    def _noise(self, evidence: np.ndarray) -> float:
        """The standard deviation of a slot's reading."""
        chosen, weights = _between_carriers(self._spectrum)
        power = np.abs(np.fft.rfft2(evidence, norm="ortho")[chosen] * weights) ** 2
        return float(np.sqrt(power.mean() * (GRID // TILE) ** 2 * RINGS / 2)) + 1e-9


def _step(straight: np.ndarray, window: np.ndarray, patterns: np.ndarray) -> np.ndarray:
    """The small homography that best moves a map onto a pattern."""
    (pattern, across, down), x, y = patterns, _X, _Y
    # Strong evidence marks the places where the mark is strong too.
    gain = np.maximum(cv2.blur(straight * pattern * window, (48, 48)), 0) / (np.mean(pattern**2) + 1e-9)
    radial = across * x + down * y
    motions = np.stack([across * x, across * y, across, down * x, down * y, down, -radial * x, -radial * y])
    motions = motions.reshape(8, -1)
    curvature = (motions * gain.ravel()) @ motions.T
    damping = 0.002 * np.trace(curvature) / 8 + 1e-9
    a, b, c, d, e, f, g, h = -np.linalg.solve(curvature + damping * np.eye(8), motions @ (straight * window).ravel())
    half = GRID / 2
    return np.eye(3) + np.array([[a, b, c * half], [d, e, f * half], [g / half, h / half, 0]]) / half


def _jolt(straight: np.ndarray, pattern: np.ndarray) -> np.ndarray:
    """A shift too large for `_step`, as a shaking camera makes, if one plainly matches."""
    matches = np.fft.irfft2(np.fft.rfft2(fold_tiles(straight)) * np.fft.rfft2(pattern[:TILE, :TILE]).conj())
    matrix = np.eye(3)
    if matches.max() > PLAIN * matches.std():
        matrix[1::-1, 2] = (np.array(divmod(matches.argmax(), TILE)) + TILE // 2) % TILE - TILE // 2
    return matrix


def _log_odds(readings: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Of readings [..., slot] with unit noise, at the margin that suits them best."""
    scaled, signs = _MARGINS[:, None] * readings[..., None, :].astype(np.float32), known[..., None, :]
    either_sign = np.abs(scaled) + np.log1p(np.exp(-2 * np.abs(scaled))) - np.float32(np.log(2))
    per_slot = np.where(signs, scaled * signs, either_sign) - _MARGINS[:, None] ** 2 / 2
    # Strong bits alone are no mark: with its colours turned round, a mark reads strongly and upside down.
    pilot = (readings * known).sum(-1)
    return np.where(pilot > 0, per_slot.sum(-1).max(-1), pilot)


def _at_every_shift(values: np.ndarray) -> np.ndarray:
    """[..., down, across]: the sum of carriers [..., ring, slot]. They are few, so two products beat an FFT."""
    spectra = np.zeros((*values.shape[:-2], 2 * _TOP + 1, _TOP), np.complex64)
    spectra[..., FREQUENCIES[..., 1] + _TOP, FREQUENCIES[..., 0] - 1] = values
    across = _WAVES[:, _TOP + 1 :].conj().view(np.float32)
    return (_WAVES @ spectra).view(np.float32) @ across.T


def _highest(values: np.ndarray, count: int) -> np.ndarray:
    """Flat places. A sample sets a floor first, which spares partitioning all of them."""
    sample = values.ravel()[::61]
    above = np.flatnonzero(values >= np.partition(sample, -count // 10)[-count // 10])
    return above[np.argsort(values.ravel()[above])[-count:]]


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
