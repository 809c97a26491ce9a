"""The pattern of a message: the keyed basis, given a model's spectrum and its split between word and index."""

import numpy as np

from flowmark.carriers import Carriers, slot_symbols
from flowmark.model.config import ModelConfig


class Patterns:
    """Makes tiles [..., plane, 64, 64]. A word's and an index's add up to a mean square of 1."""

    def __init__(self, config: ModelConfig, carriers: Carriers) -> None:
        self._carriers = carriers
        self._amplitudes = config.amplitudes()
        self._index_share = config.index_share

    def word(self, word_signs: np.ndarray, emphasis: np.ndarray | float = 1.0) -> np.ndarray:
        """The word and the pilot; `emphasis` scales each slot."""
        return self._tile((1 - self._index_share) ** 0.5 * emphasis * slot_symbols(word_signs))

    def index(self, chip_signs: np.ndarray) -> np.ndarray:
        return self._tile(self._index_share**0.5 * 1j * chip_signs)

    def _tile(self, symbols: np.ndarray) -> np.ndarray:
        return self._carriers.modulate(self._amplitudes * symbols[..., None, None, :])
