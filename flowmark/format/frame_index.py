"""The keyed code of the 16-bit frame index.

A plain counter changes few bits per frame, and codecs skip small changes. Here half the chips change each frame. The
chips also depend on the video's word, so a frame from another marked video never passes for one of this video's.
"""

import numpy as np

from flowmark.format.carriers import INDEX_CHIPS
from flowmark.format.payload import signs
from flowmark.keys import Key

INDEX_BITS = 16
INDEX_PERIOD = 1 << INDEX_BITS


class IndexCode:
    def __init__(self, key: Key) -> None:
        self._key = key
        stream = key.stream("index", INDEX_CHIPS // 8 * INDEX_PERIOD)
        self._rows = np.frombuffer(stream, np.uint8).reshape(INDEX_PERIOD, -1).copy()
        # The first 16 chips are a permutation of the index: all that a 128-bit message has room for.
        ranks = np.empty(INDEX_PERIOD, int)
        ranks[np.argsort(self._rows.view(">u8")[:, 0].astype(np.uint64), kind="stable")] = np.arange(INDEX_PERIOD)
        self._rows[:, :2] = ranks.astype(">u2").view(np.uint8).reshape(-1, 2)

    def cover(self, word: np.ndarray) -> np.ndarray:
        """The signs that tie the chips to one video."""
        return -signs(self._key.bits("index cover", INDEX_CHIPS, np.packbits(word).tobytes()))

    def chips(self, indices: int | np.ndarray) -> np.ndarray:
        """[..., 128] signs, before the cover."""
        return signs(np.unpackbits(self._rows[indices % INDEX_PERIOD], axis=-1))
