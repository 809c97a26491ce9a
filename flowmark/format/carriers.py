"""The keyed orthogonal basis: which Fourier coefficients of the repeating tile carry which symbol.

384 coefficients are dealt to 128 slots, three each. In phase with its keyed angle, a slot carries a bit of the video
word or the pilot; in quadrature, a chip of the frame index. docs/format.md is the specification.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowmark.keys import Key

GRID = 256
TILE = 64
SLOTS = 128
RINGS = 3
INDEX_CHIPS = SLOTS
PILOT_SLOTS = np.arange(4, SLOTS, 8)
WORD_SLOTS = np.setdiff1d(np.arange(SLOTS), PILOT_SLOTS)
_LOWEST_SQUARED_RADIUS = 17


def _deal_frequencies() -> np.ndarray:
    # The axes are left out: horizons, walls, captions and borders put most of their energy there.
    span = range(-TILE // 2, TILE // 2)
    ordered = sorted((x * x + y * y, y, x) for y in span for x in span if x > 0 and y != 0)
    usable = [(x, y) for squared_radius, y, x in ordered if squared_radius >= _LOWEST_SQUARED_RADIUS]
    rings = np.array(usable[: RINGS * SLOTS]).reshape(RINGS, SLOTS, 2)
    # Pairing the lowest frequencies of one ring with the highest of the next evens out the slots.
    rings[1] = rings[1, ::-1]
    return rings


FREQUENCIES = _deal_frequencies()
"""[ring, slot, (x, y)] in cycles per tile."""
RADII = np.hypot(FREQUENCIES[..., 0], FREQUENCIES[..., 1]) / TILE
"""[ring, slot] in cycles per grid sample."""


def slot_symbols(word_signs: np.ndarray) -> np.ndarray:
    """The in-phase symbol of every slot: the word's signs, and +1 for the pilot."""
    symbols = np.ones((*word_signs.shape[:-1], SLOTS), np.float32)
    symbols[..., WORD_SLOTS] = word_signs
    return symbols


def repeat(tile: np.ndarray) -> np.ndarray:
    return np.tile(tile, (GRID // TILE, GRID // TILE))


def fold(evidence: np.ndarray) -> np.ndarray:
    """Add up the tiles of a map whose sides are multiples of the tile's."""
    *batch, height, width = evidence.shape
    return evidence.reshape(*batch, height // TILE, TILE, width // TILE, TILE).sum(axis=(-4, -2))


def synthesise(coefficients: np.ndarray) -> np.ndarray:
    """The tile whose carriers hold `coefficients` [..., ring, slot]. Their mean square becomes its mean square."""
    spectrum = np.zeros((*coefficients.shape[:-2], TILE, TILE // 2 + 1), np.complex64)
    spectrum[..., FREQUENCIES[..., 1], FREQUENCIES[..., 0]] = coefficients / np.sqrt(2 * RINGS * SLOTS)
    return np.fft.irfft2(spectrum, norm="forward")


@dataclass(frozen=True)
class Carriers:
    phasors: np.ndarray
    """[ring, slot] complex numbers of modulus 1; or [key, ring, slot], to read under several keys at once."""

    @classmethod
    def of(cls, key: Key) -> "Carriers":
        turns = np.frombuffer(key.stream("phases", 2 * RINGS * SLOTS), ">u2") / 65536
        return cls(np.exp(2j * np.pi * turns).astype(np.complex64).reshape(RINGS, SLOTS))

    @classmethod
    def stacked(cls, keys: Sequence[Key]) -> "Carriers":
        return cls(np.stack([cls.of(key).phasors for key in keys]))

    def modulate(self, values: np.ndarray) -> np.ndarray:
        """The tile that carries complex `values` [..., ring, slot]."""
        return synthesise(values * self.phasors)

    def demodulate(self, evidence: np.ndarray) -> np.ndarray:
        """The complex value [..., ring, slot] of each carrier in a map that is aligned with the grid."""
        spectrum = np.fft.rfft2(fold(evidence), norm="ortho")
        return spectrum[..., FREQUENCIES[..., 1], FREQUENCIES[..., 0]] * self.phasors.conj()
