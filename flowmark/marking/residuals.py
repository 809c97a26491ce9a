"""The residual of each frame of one video, for either kind of model."""

from typing import Protocol

import numpy as np

from flowmark.carriers import GRID, TILE, Carriers, repeat, slot_symbols
from flowmark.keys import Key
from flowmark.marking.feedback import Feedback
from flowmark.marking.limiter import Limiter, stretched
from flowmark.media.picture import Picture, grid_to_rgb
from flowmark.model.config import POLARITY
from flowmark.model.runtime import Model
from flowmark.patterns import Patterns, message_cover
from flowmark.reading.geometry import PoseFinder

VIDEO_LEVEL = 1.3
STILL_LEVEL = 1.0
INDEX_GAIN = 0.33
INDEX_FOLLOWING = 0.0
_LOOKS_PER_READING = 4
_IN_COLOUR = np.array(POLARITY, np.float32)[:, None, None]
_IN_GREY = _IN_COLOUR * np.array([1.3, 0, 0], np.float32)[:, None, None]


class Residuals(Protocol):
    def look(self, picture: Picture, chips: np.ndarray, *, new_shot: bool) -> None:
        """Run the networks on a frame."""

    def residual(self, chips: np.ndarray) -> np.ndarray:
        """The residual for a frame like the last one looked at."""


class KeyedResiduals:
    """The networks give a gain, which serves for several frames while the pattern under it changes with each."""

    def __init__(self, model: Model, key: Key, word_signs: np.ndarray, strength: float, still: bool) -> None:
        self._model, self._word_signs, self._strength, self._still = model, word_signs, strength, still
        carriers = Carriers.of(key)
        self._patterns = Patterns(model.config, carriers, with_index=not still)
        self._finder = PoseFinder(carriers, model.config.word_spectrum)

    def look(self, picture: Picture, chips: np.ndarray, *, new_shot: bool) -> None:
        if new_shot:
            self._feedback, self._looks = Feedback(slot_symbols(self._word_signs)), 0
        grid = picture.grid()
        self._colour = _IN_COLOUR if picture.has_colour else _IN_GREY
        cost = float(np.square(grid_to_rgb(picture.frame.colorspace) @ self._colour.ravel()).mean())
        limiter = Limiter(picture, grid[0], cost / self._strength**2)
        self._fit(grid, chips, limiter)
        readings = (2 if self._still else 1) if self._looks % _LOOKS_PER_READING == 0 else 0
        for _ in range(readings):
            evidence = self._model.decode((grid + np.rint(self.residual(chips)))[None]).evidence[0]
            self._feedback.update(self._finder.margins(evidence, np.zeros(2)), self._strength)
            # Later readings change little, and take effect at the next look.
            if new_shot:
                self._fit(grid, chips, limiter)
        self._looks += 1

    def residual(self, chips: np.ndarray) -> np.ndarray:
        return self._colour * (self._word_part + _under(self._index_gain, self._patterns.index(chips)))

    def _fit(self, grid: np.ndarray, chips: np.ndarray, limiter: Limiter) -> None:
        word_pattern = repeat(self._patterns.word(self._word_signs, self._feedback.emphasis))
        gain = self._model.embed(grid[None], word_pattern[None, None]).output[0, 0]
        level = self._strength * self._feedback.strength
        word_part = stretched(gain * np.float32(level * (STILL_LEVEL if self._still else VIDEO_LEVEL))) * word_pattern
        # An encoder skips small changes wherever they are, so the index does best spread evenly.
        index_gain = stretched(np.float32(level) * np.maximum(INDEX_FOLLOWING * gain, INDEX_GAIN))
        whole = word_part + _under(index_gain, self._patterns.index(chips))
        scale = limiter.scale(whole)
        self._word_part, self._index_gain = word_part * scale, index_gain * scale


def _under(gain: np.ndarray, tile: np.ndarray) -> np.ndarray:
    """`gain` times the repeated tile."""
    return (gain.reshape(-1, TILE, GRID) * np.tile(tile, GRID // TILE)).reshape(GRID, GRID)


class LearnedResiduals:
    """The paper's encoder draws the whole message into each frame, so it has to look at every one."""

    def __init__(self, model: Model, key: Key, word_signs: np.ndarray, strength: float) -> None:
        self._model, self._word_signs, self._strength = model, word_signs, strength
        self._cover = message_cover(key, model.config.message_length)

    def look(self, picture: Picture, chips: np.ndarray, *, new_shot: bool) -> None:
        message = np.concatenate([self._word_signs, chips[: self._model.config.index_chips]]) * self._cover
        self._residual = self._model.embed(picture.grid()[None], message[None]).output[0] * np.float32(self._strength)

    def residual(self, chips: np.ndarray) -> np.ndarray:
        return self._residual
