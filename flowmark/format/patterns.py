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
    """Makes the parts of the pattern, for a picture of some `Scene.smallness`."""

    def __init__(
        self, config: ModelConfig, carriers: Carriers, smallness: float = 0.0, *, with_index: bool = True
    ) -> None:
        self._carriers, tuning = carriers, config.tuning
        index_share, halvings = config.index_share if with_index else 0.0, max(smallness, 0)
        word_rms = (1 - index_share) ** 0.5
        self.index_rms = index_share**0.5 * tuning.index_level * tuning.index_growth**smallness
        self.trace_rms = word_rms * (tuning.trace_share / (1 - tuning.trace_share)) ** 0.5
        self._word = word_rms * _tilted(config.word_spectrum, halvings * tuning.word_tilt)
        self._index = 1j * self.index_rms * _tilted(config.index_spectrum, halvings * tuning.index_tilt)

    def word(self, word_signs: np.ndarray, emphasis: np.ndarray | float = 1.0) -> np.ndarray:
        """The tile [..., 64, 64] of the word and the pilot; `emphasis` scales each slot."""
        return self._carriers.modulate(self._word * (emphasis * slot_symbols(word_signs)))

    def index(self, chip_signs: np.ndarray) -> np.ndarray:
        return self._carriers.modulate(self._index * chip_signs[..., None, :])


def _tilted(spectrum: tuple[float, ...], tilt: float) -> np.ndarray:
    tilted = amplitudes(spectrum) * RADII.astype(np.float32) ** -tilt
    return tilted / np.sqrt(np.mean(tilted**2))
