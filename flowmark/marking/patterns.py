"""The pattern of a message: the keyed basis, given a model's spectrum and its split between word and index."""

import numpy as np

from flowmark.format.carriers import RADII, Carriers, slot_symbols
from flowmark.format.payload import signs
from flowmark.keys import Key
from flowmark.marking.scene import USUAL_SCENE, Scene
from flowmark.model.config import ModelConfig, amplitudes

_RADII = RADII.astype(np.float32)


def message_cover(key: Key, length: int) -> np.ndarray:
    """Signs that scramble the message of a model without a keyed basis."""
    return -signs(key.bits("message cover", length))


class Patterns:
    """Makes the parts of the pattern. The word's and the index's shares of it depend on the scene."""

    def __init__(
        self, config: ModelConfig, carriers: Carriers, scene: Scene = USUAL_SCENE, *, with_index: bool = True
    ) -> None:
        self._carriers, tuning = carriers, config.tuning
        index_share = config.index_share if with_index else 0.0
        word_rms = (1 - index_share) ** 0.5
        self.trace_rms = word_rms * (tuning.trace_share / (1 - tuning.trace_share)) ** 0.5
        self._word = word_rms * amplitudes(config.word_spectrum)

        calm = max(1 - scene.motion / tuning.masking_motion, 0) * (scene.smallness < 0)
        index_level = tuning.index_level * tuning.index_growth**scene.smallness * tuning.calm_index**calm
        self.index_rms = index_share**0.5 * index_level
        tilted = amplitudes(config.index_spectrum) * _RADII ** -(max(scene.smallness, 0) * tuning.index_tilt)
        self._index = 1j * self.index_rms * tilted / np.sqrt(np.mean(tilted**2))

    def word(self, word_signs: np.ndarray, emphasis: np.ndarray | float = 1.0) -> np.ndarray:
        """The tile [..., 64, 64] of the word and the pilot; `emphasis` scales each slot."""
        return self._carriers.modulate(self._word * (emphasis * slot_symbols(word_signs)))

    def index(self, chip_signs: np.ndarray) -> np.ndarray:
        return self._carriers.modulate(self._index * chip_signs[..., None, :])
