"""The two ways in which a model carries a message. Whatever differs between them is reached through `Scheme`."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import cv2
import numpy as np

from flowmark.format.carriers import Carriers, repeat
from flowmark.format.patterns import Patterns
from flowmark.format.payload import signs
from flowmark.keys import Key
from flowmark.marking.residuals import KeyedResiduals, LearnedResiduals, Residuals
from flowmark.model.config import POLARITY, ModelConfig
from flowmark.reading.reader import KeyedReader, LearnedReader, Reader
from flowmark.timeline.chips import ChipReader, DecodedChips, DifferenceChips


class Scheme(Protocol):
    residuals: ClassVar[type[Residuals]]
    """Marks the frames of one video."""
    reader: ClassVar[type[Reader]]
    """Reads the word."""
    chip_reader: ClassVar[type[ChipReader]]
    """Reads the frame index."""
    has_public_carriers: ClassVar[bool]
    """Whether the format tells someone without the key where the mark's energy lies."""

    def message(self, key: Key, word: np.ndarray) -> np.ndarray:
        """What the embedder takes beside one grid, with no index and no feedback."""

    def change(self, output: np.ndarray, message: np.ndarray) -> np.ndarray:
        """The change to a grid [3, 256, 256], from the embedder's output for it."""


@dataclass(frozen=True)
class Keyed:
    """The message is a tile on the keyed basis. The embedder gives its gain, and the decoder a map of evidence."""

    config: ModelConfig
    residuals: ClassVar[type[Residuals]] = KeyedResiduals
    reader: ClassVar[type[Reader]] = KeyedReader
    chip_reader: ClassVar[type[ChipReader]] = DifferenceChips
    has_public_carriers: ClassVar[bool] = True

    def message(self, key: Key, word: np.ndarray) -> np.ndarray:
        return repeat(Patterns(self.config, Carriers.of(key)).word(signs(word)))[None]

    def change(self, output: np.ndarray, message: np.ndarray) -> np.ndarray:
        return np.array(POLARITY, np.float32)[:, None, None] * (cv2.resize(output[0], message[0].shape) * message[0])


@dataclass(frozen=True)
class Learned:
    """The paper's: the embedder draws the message's signs into a residual, and the decoder gives their logits."""

    config: ModelConfig
    residuals: ClassVar[type[Residuals]] = LearnedResiduals
    reader: ClassVar[type[Reader]] = LearnedReader
    chip_reader: ClassVar[type[ChipReader]] = DecodedChips
    has_public_carriers: ClassVar[bool] = False

    def message(self, key: Key, word: np.ndarray) -> np.ndarray:
        return np.resize(signs(word), self.config.message_length)

    def change(self, output: np.ndarray, message: np.ndarray) -> np.ndarray:
        return output


def scheme_of(config: ModelConfig) -> Scheme:
    return Keyed(config) if config.keyed else Learned(config)
