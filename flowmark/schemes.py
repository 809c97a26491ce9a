"""The two ways in which a model carries a message. Whatever differs between them is reached through `Scheme`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol

import cv2
import numpy as np
from numpy.random import Generator

from flowmark.format.carriers import GRID, RINGS, SLOTS, TILE, Carriers, repeat
from flowmark.format.payload import WORD_BITS, signs
from flowmark.format.trace import LAYERED_FORMAT, random_pattern
from flowmark.keys import Key
from flowmark.marking.patterns import Patterns
from flowmark.marking.residuals import KeyedResiduals, LearnedResiduals, Residuals
from flowmark.marking.scene import Scene
from flowmark.model.config import POLARITY, ModelConfig
from flowmark.reading.reader import KeyedReader, LearnedReader, Reader
from flowmark.timeline.chips import ChipReader, DecodedChips, DifferenceChips

if TYPE_CHECKING:  # These need torch, which marking and reading do without.
    from flowmark.model.decoder import Readout
    from flowmark.model.embedder import MessageLayers
    from flowmark.training.marking import Training


class Scheme(Protocol):
    residuals: ClassVar[type[Residuals]]
    """Marks the frames of one video."""
    reader: ClassVar[type[Reader]]
    """Reads the word."""
    chip_reader: ClassVar[type[ChipReader]]
    """Reads the frame index."""
    has_public_carriers: ClassVar[bool]
    """Whether the format tells someone without the key where the mark's energy lies."""
    windows: ClassVar[tuple[int, ...]]
    """The sides of the pictures that it can train on."""
    word_lengths: ClassVar[range]
    """The lengths of word that it can train on."""

    @property
    def mark_format(self) -> int: ...

    def message(self, key: Key, word: np.ndarray) -> np.ndarray:
        """What the embedder takes beside one grid, with no index and no feedback."""

    def change(self, output: np.ndarray, message: np.ndarray) -> np.ndarray:
        """The change to a grid [3, 256, 256], from the embedder's output for it."""

    def drawn(self, word: np.ndarray, chips: np.ndarray, scene: Scene, rng: Generator) -> dict[str, np.ndarray]:
        """What a training sample holds of its message, beside the signs."""

    def message_layers(self) -> type["MessageLayers"]: ...

    def readout(self) -> type["Readout"]: ...

    def training(self) -> "Training": ...


@dataclass(frozen=True)
class Keyed:
    """The message is a tile on the keyed basis. The embedder gives its gain, and the decoder a map of evidence."""

    config: ModelConfig
    residuals: ClassVar[type[Residuals]] = KeyedResiduals
    reader: ClassVar[type[Reader]] = KeyedReader
    chip_reader: ClassVar[type[ChipReader]] = DifferenceChips
    has_public_carriers: ClassVar[bool] = True
    windows: ClassVar[tuple[int, ...]] = (TILE, 2 * TILE, GRID)
    word_lengths: ClassVar[range] = range(1, RINGS * WORD_BITS + 1)

    @property
    def mark_format(self) -> int:
        return LAYERED_FORMAT if self.config.tuning.trace_share else 1

    def message(self, key: Key, word: np.ndarray) -> np.ndarray:
        return repeat(Patterns(self.config, Carriers.of(key)).word(signs(word)))[None]

    def change(self, output: np.ndarray, message: np.ndarray) -> np.ndarray:
        return np.array(POLARITY, np.float32)[:, None, None] * (cv2.resize(output[0], message[0].shape) * message[0])

    def drawn(self, word: np.ndarray, chips: np.ndarray, scene: Scene, rng: Generator) -> dict[str, np.ndarray]:
        phases = rng.uniform(0, 2 * np.pi, (RINGS, SLOTS)).astype(np.float32)
        patterns = Patterns(self.config, Carriers(np.exp(1j * phases)), scene)
        # The word repeats until the carriers are full, which at 112 bits is once a ring, as the format has it.
        word_tile = patterns.word(np.resize(word, (RINGS, WORD_BITS)))
        trace = np.float32(patterns.trace_rms) * random_pattern(rng)
        return {"phases": phases, "word_tile": word_tile, "index_tiles": patterns.index(chips), "trace": trace}

    def message_layers(self) -> type["MessageLayers"]:
        from flowmark.model.keyed import KeyedMessage

        return KeyedMessage

    def readout(self) -> type["Readout"]:
        from flowmark.model.keyed import KeyedReadout

        return KeyedReadout

    def training(self) -> "Training":
        from flowmark.training.keyed import KeyedTraining

        return KeyedTraining(self.config)


@dataclass(frozen=True)
class Learned:
    """The paper's: the embedder draws the message's signs into a residual, and the decoder gives their logits."""

    config: ModelConfig
    residuals: ClassVar[type[Residuals]] = LearnedResiduals
    reader: ClassVar[type[Reader]] = LearnedReader
    chip_reader: ClassVar[type[ChipReader]] = DecodedChips
    has_public_carriers: ClassVar[bool] = False
    windows: ClassVar[tuple[int, ...]] = (GRID,)
    word_lengths: ClassVar[range] = range(WORD_BITS, WORD_BITS + 1)
    mark_format: ClassVar[int] = 1

    def message(self, key: Key, word: np.ndarray) -> np.ndarray:
        return np.resize(signs(word), self.config.message_length)

    def change(self, output: np.ndarray, message: np.ndarray) -> np.ndarray:
        return output

    def drawn(self, word: np.ndarray, chips: np.ndarray, scene: Scene, rng: Generator) -> dict[str, np.ndarray]:
        return {}

    def message_layers(self) -> type["MessageLayers"]:
        from flowmark.model.learned import LearnedMessage

        return LearnedMessage

    def readout(self) -> type["Readout"]:
        from flowmark.model.learned import LearnedReadout

        return LearnedReadout

    def training(self) -> "Training":
        from flowmark.training.learned import LearnedTraining

        return LearnedTraining()


def scheme_of(config: ModelConfig) -> Scheme:
    return Keyed(config) if config.keyed else Learned(config)
