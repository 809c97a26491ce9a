"""The trace layer of format 2: a coarse keyed pattern that does not repeat, and is read against the original.

Its signs are those of the ID times a cover that is renewed as the video plays. So a reader can take the covers off,
add up any amount of footage, and test each ID once. docs/format.md is the specification.
"""

import numpy as np

from flowmark.format.carriers import GRID
from flowmark.format.payload import signs
from flowmark.keys import Key

LAYERED_FORMAT = 2
"""The first format of the mark that has the layer."""
RENEWAL_FRAMES = 64
_RADII = (6, 16)


def _list_frequencies() -> np.ndarray:
    low, high = _RADII
    span = range(-high, high)
    ordered = sorted((x * x + y * y, y, x) for y in span for x in span if x > 0 and y != 0)
    return np.array([(x, y) for squared_radius, y, x in ordered if low**2 <= squared_radius < high**2])


TRACE_FREQUENCIES = _list_frequencies()
"""[wave, (x, y)] in cycles per picture."""
TRACE_SIGNS = 2 * len(TRACE_FREQUENCIES)
"""Each wave has one for its real part, then one for its imaginary part."""
_SIGN_BYTES = -(-TRACE_SIGNS // 8)


def packed_signs(key: Key, packed_words: np.ndarray) -> np.ndarray:
    """[words, bytes]: the signs of each word of 14 bytes, as bits."""
    streams = b"".join(key.stream("trace", _SIGN_BYTES, word.tobytes()) for word in packed_words)
    return np.frombuffer(streams, np.uint8).reshape(-1, _SIGN_BYTES)


def unpacked(packed: np.ndarray) -> np.ndarray:
    return signs(np.unpackbits(packed, axis=-1, count=TRACE_SIGNS))


def cover(key: Key, period: int) -> np.ndarray:
    return unpacked(np.frombuffer(key.stream("trace cover", _SIGN_BYTES, period.to_bytes(8, "big")), np.uint8))


def pattern_of(values: np.ndarray, side: int = GRID) -> np.ndarray:
    """float32 [side, side]. The mean square of the values becomes its mean square."""
    spectrum = np.zeros((side, side // 2 + 1), np.complex64)
    waves = values.astype(np.float32).view(np.complex64) / np.sqrt(2 * TRACE_SIGNS)
    spectrum[TRACE_FREQUENCIES[:, 1], TRACE_FREQUENCIES[:, 0]] = waves
    return np.fft.irfft2(spectrum, norm="forward")


def random_pattern(rng: np.random.Generator) -> np.ndarray:
    """Like that of some ID in some period, for training."""
    return pattern_of(signs(rng.integers(0, 2, TRACE_SIGNS)))


class TraceLayer:
    """Of one copy. `word` is its 112 bits."""

    def __init__(self, key: Key, word: np.ndarray) -> None:
        self._key, self._signs = key, unpacked(packed_signs(key, np.packbits(word)[None])[0])
        self._period = -1

    def pattern(self, frame_number: int) -> np.ndarray:
        """float32 [GRID, GRID] with an RMS of 1: the same read-only array for a whole period. A still is frame 0."""
        if (period := frame_number // RENEWAL_FRAMES) != self._period:
            self._period, self._pattern = period, pattern_of(self._signs * cover(self._key, period))
            self._pattern.flags.writeable = False
        return self._pattern
