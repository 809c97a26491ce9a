"""The pattern of a message: the keyed basis, given a model's spectrum and its split between word and index."""

import numpy as np

from flowmark.format.carriers import RADII, Carriers, slot_symbols
from flowmark.format.payload import signs
from flowmark.keys import Key
from flowmark.model.config import ModelConfig, amplitudes


def message_cover(key: Key, length: int) -> np.ndarray:
    """Signs that scramble the message of a model without a keyed basis."""
    return -signs(key.bits("message cover", length))


class Patterns:
    """Makes tiles [..., 64, 64]. A word's and an index's add up to a mean square of 1."""

    def __init__(self, config: ModelConfig, carriers: Carriers, *, with_index: bool = True) -> None:
        self._carriers = carriers
        index_share = config.index_share if with_index else 0.0
        self._word = (1 - index_share) ** 0.5 * amplitudes(config.word_spectrum)
        self.index_rms = float(index_share**0.5)
        self._index = 1j * self.index_rms * amplitudes(config.index_spectrum)

    def word(self, word_signs: np.ndarray, emphasis: np.ndarray | float = 1.0) -> np.ndarray:
        """The word and the pilot; `emphasis` scales each slot."""
        return self._carriers.modulate(self._word * (emphasis * slot_symbols(word_signs)))

    def index(self, chip_signs: np.ndarray, tilt: float = 0.0) -> np.ndarray:
        """A positive `tilt` moves its energy to the lower frequencies."""
        tilted = self._index * RADII.astype(np.float32) ** -tilt
        tilted *= np.linalg.norm(self._index) / (np.linalg.norm(tilted) or 1)
        return self._carriers.modulate(tilted * chip_signs[..., None, :])
