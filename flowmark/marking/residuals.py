"""The residual of each frame of one video, for either kind of model."""

import math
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

# Factors on the networks' gain, set to keep the mean PSNR over 50.4 dB in video and 49.1 dB in stills.
VIDEO_LEVEL, STILL_LEVEL = 1.78, 2.1
LEAST_INDEX_GAIN = 0.28
_LEAST_MEAN_GAIN = 0.3
_USUAL_PIXELS = 1280 * 720
_USUAL_MOTION = 4.0
_FRAMES_PER_GAIN = 4
_FRAMES_PER_READING = (12, 48)
_IN_COLOUR = np.array(POLARITY, np.float32)[:, None, None]
_IN_GREY = _IN_COLOUR * np.array([1.3, 0, 0], np.float32)[:, None, None]


class Residuals(Protocol):
    def look(self, picture: Picture, chips: np.ndarray, frames_into_shot: int, motion: float) -> None:
        """Adapt to a frame. `motion` is the recent mean change from frame to frame, in levels."""

    def residual(self, chips: np.ndarray) -> np.ndarray:
        """The residual for a frame like the last one looked at."""


class KeyedResiduals:
    """The networks give a gain, which serves for several frames while the pattern under it changes with each."""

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
        # In a small picture the pattern is finer in pixels, and codecs keep less of it.
        smallness = _USUAL_PIXELS / (picture.frame.width * picture.frame.height)
        self._least_index_gain = LEAST_INDEX_GAIN * float(np.clip(smallness**0.3, 0.8, 1.5))
        # In a large, calm picture the index reads easily, and would cost most of the bitrate.
        self._index_level = float(np.clip((motion / _USUAL_MOTION) ** 0.25, min(max(smallness, 0.6), 1), 1.1))
        cost = float(np.square(grid_to_rgb(picture.frame.colorspace) @ self._colour.ravel()).mean())
        limiter = Limiter(picture, grid[0], cost / self._strength**2, math.inf if self._still else motion)
        if frames_into_shot >= self._gain_due:
            self._gain_due = frames_into_shot + _FRAMES_PER_GAIN
            self._plan(grid)
        self._limit(limiter, chips)
        if frames_into_shot >= self._reading_due:
            self._reading_due = frames_into_shot + int(np.clip(frames_into_shot, *_FRAMES_PER_READING))
            evidence = self._model.decode((grid + np.rint(self.residual(chips)))[None]).evidence[0]
            self._feedback.update(self._finder.margins(evidence, np.zeros(2)), self._strength)
            # Later readings change little, and can wait for the next look.
            if new_shot:
                self._plan(grid)
                self._limit(limiter, chips)

    def residual(self, chips: np.ndarray) -> np.ndarray:
        return self._colour * (self._word_part + _under(self._index_gain, self._patterns.index(chips)))

    def _plan(self, grid: np.ndarray) -> None:
        word_pattern = repeat(self._patterns.word(self._word_signs, self._feedback.emphasis))
        gain = self._model.embed(grid[None], word_pattern[None, None]).output[0, 0]
        # The networks give little to flat or black areas, but a picture may have nothing else.
        gain = np.sqrt(gain * gain + max(_LEAST_MEAN_GAIN**2 - np.mean(gain * gain), 0))
        level = np.float32(self._strength * self._feedback.strength)
        self._planned_word_part = stretched(gain * level * (STILL_LEVEL if self._still else VIDEO_LEVEL)) * word_pattern
        # An encoder skips changes below some size wherever they are, so the index has a floor.
        self._planned_index_gain = stretched(level * self._index_level * np.maximum(gain, self._least_index_gain))

    def _limit(self, limiter: Limiter, chips: np.ndarray) -> None:
        scale = limiter.scale(self._planned_word_part + _under(self._planned_index_gain, self._patterns.index(chips)))
        self._word_part, self._index_gain = self._planned_word_part * scale, self._planned_index_gain * scale


def _under(gain: np.ndarray, tile: np.ndarray) -> np.ndarray:
    """`gain` times the repeated tile."""
    return (gain.reshape(-1, TILE, GRID) * np.tile(tile, GRID // TILE)).reshape(GRID, GRID)


class LearnedResiduals:
    """The paper's encoder draws the whole message into each frame, so it has to look at every one."""

    def __init__(self, model: Model, key: Key, word_signs: np.ndarray, strength: float) -> None:
        self._model, self._word_signs, self._strength = model, word_signs, strength
        self._cover = message_cover(key, model.config.message_length)

    def look(self, picture: Picture, chips: np.ndarray, frames_into_shot: int, motion: float) -> None:
        message = np.concatenate([self._word_signs, chips[: self._model.config.index_chips]]) * self._cover
        self._residual = self._model.embed(picture.grid()[None], message[None]).output[0] * np.float32(self._strength)

    def residual(self, chips: np.ndarray) -> np.ndarray:
        return self._residual
