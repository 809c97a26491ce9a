"""The residual of each frame of one video, for either kind of model."""

from typing import Protocol

import numpy as np

from flowmark.format.carriers import GRID, TILE, Carriers, repeat, slot_symbols
from flowmark.format.patterns import Patterns, message_cover
from flowmark.keys import Key
from flowmark.marking.allowance import STILL, Allowance
from flowmark.marking.feedback import Feedback
from flowmark.marking.limiter import Limiter, stretched
from flowmark.media.picture import Picture, grid_to_rgb
from flowmark.model.config import POLARITY
from flowmark.model.runtime import Model
from flowmark.reading.geometry import PoseFinder

_LEAST_MEAN_GAIN = 0.3
_WORD_EXCESS = 1.35
_FRAMES_PER_GAIN = 4
_FRAMES_PER_READING = (12, 48)
_IN_COLOUR = np.array(POLARITY, np.float32)[:, None, None]
_IN_GREY = _IN_COLOUR * np.array([1.3, 0, 0], np.float32)[:, None, None]


class Residuals(Protocol):
    lasts: bool
    """Whether one look serves for the similar frames that follow."""

    def __init__(self, model: Model, key: Key, word_signs: np.ndarray, strength: float, still: bool) -> None: ...

    def look(self, picture: Picture, chips: np.ndarray, frames_into_shot: int, motion: float) -> None:
        """Adapt to a frame. `motion` is the recent mean change from frame to frame, in levels."""

    def residual(self, chips: np.ndarray) -> np.ndarray:
        """The residual for a frame like the last one looked at."""


class KeyedResiduals:
    """The networks give a gain, which serves for several frames while the pattern under it changes with each."""

    lasts = True

    def __init__(self, model: Model, key: Key, word_signs: np.ndarray, strength: float, still: bool) -> None:
        self._model, self._word_signs, self._strength, self._still = model, word_signs, strength, still
        carriers = Carriers.of(key)
        self._patterns = Patterns(model.config, carriers, with_index=not still)
        self._finder = PoseFinder(carriers, model.config.word_spectrum)

    def look(self, picture: Picture, chips: np.ndarray, frames_into_shot: int, motion: float) -> None:
        new_shot = frames_into_shot == 0
        if new_shot:
            self._feedback, self._gain_due, self._reading_due = Feedback(slot_symbols(self._word_signs)), 0, 0
        grid = picture.grid()
        self._colour = _IN_COLOUR if picture.has_colour else _IN_GREY
        self._allowance = (
            STILL if self._still else Allowance.of_video(picture.frame.width * picture.frame.height, motion)
        )
        cost = float(np.square(grid_to_rgb(picture.frame.colorspace) @ self._colour.ravel()).mean())
        limiter = Limiter(picture, grid[0], cost / self._strength**2, self._allowance)
        if frames_into_shot >= self._gain_due:
            self._gain_due = frames_into_shot + _FRAMES_PER_GAIN
            self._plan(grid, limiter)
        self._limit(limiter)
        if frames_into_shot >= self._reading_due:
            self._reading_due = frames_into_shot + int(np.clip(frames_into_shot, *_FRAMES_PER_READING))
            evidence = self._model.decode((grid + np.rint(self.residual(chips)))[None]).evidence[0, 0]
            self._feedback.update(self._finder.margins(evidence, np.zeros(2)), self._strength)
            # Later readings change little, and can wait for the next look.
            if new_shot:
                self._plan(grid, limiter)
                self._limit(limiter)

    def residual(self, chips: np.ndarray) -> np.ndarray:
        index = self._patterns.index(chips, self._allowance.index_tilt)
        return self._colour * (self._word_part + _under(self._index_gain, index))

    def _plan(self, grid: np.ndarray, limiter: Limiter) -> None:
        word_pattern = repeat(self._patterns.word(self._word_signs, self._feedback.emphasis))
        gain = self._model.embed(grid[None], word_pattern[None, None]).output[0, 0]
        # The networks give little to flat or black areas, but a picture may have nothing else.
        gain = np.sqrt(gain * gain + max(_LEAST_MEAN_GAIN**2 - np.mean(gain * gain), 0))
        level, allowance = np.float32(self._strength * self._feedback.strength), self._allowance
        word_gain = gain * level * allowance.word_level
        if not self._still:
            # The limiter shrinks word and index alike, so a word far over the limit would crowd the index out.
            word_gain = np.minimum(word_gain, _WORD_EXCESS * limiter.highest_rms)
        self._planned_word_part = stretched(word_gain) * word_pattern
        index_gain = level * allowance.index_level * np.maximum(gain, allowance.least_index_gain)
        self._planned_index_gain = stretched(index_gain)

    def _limit(self, limiter: Limiter) -> None:
        scale = limiter.scale(self._planned_word_part, self._planned_index_gain * self._patterns.index_rms)
        self._word_part, self._index_gain = self._planned_word_part * scale, self._planned_index_gain * scale


def _under(gain: np.ndarray, tile: np.ndarray) -> np.ndarray:
    """`gain` times the repeated tile."""
    return (gain.reshape(-1, TILE, GRID) * np.tile(tile, GRID // TILE)).reshape(GRID, GRID)


class LearnedResiduals:
    """The paper's encoder draws the whole message into each frame, so it has to look at every one."""

    lasts = False

    def __init__(self, model: Model, key: Key, word_signs: np.ndarray, strength: float, still: bool) -> None:
        self._model, self._word_signs, self._strength = model, word_signs, strength
        self._cover = message_cover(key, model.config.message_length)

    def look(self, picture: Picture, chips: np.ndarray, frames_into_shot: int, motion: float) -> None:
        message = np.concatenate([self._word_signs, chips[: self._model.config.index_chips]]) * self._cover
        self._residual = self._model.embed(picture.grid()[None], message[None]).output[0] * np.float32(self._strength)

    def residual(self, chips: np.ndarray) -> np.ndarray:
        return self._residual
