"""The residual of each frame of one video, for either kind of model."""

from typing import NamedTuple, Protocol

import cv2
import numpy as np

from flowmark.format.carriers import GRID, TILE, Carriers, repeat, slot_symbols
from flowmark.format.payload import signs
from flowmark.format.trace import TraceLayer
from flowmark.keys import Key
from flowmark.marking import path
from flowmark.marking.feedback import Feedback
from flowmark.marking.patterns import Patterns, message_cover
from flowmark.marking.scene import Scene, plane_signs
from flowmark.media.picture import Picture
from flowmark.model.runtime import Model
from flowmark.reading.geometry import PoseFinder

_FRAMES_PER_GAIN = 6
_FRAMES_PER_READING = (12, 48)
_SLIGHT = 0.005


class Moment(NamedTuple):
    """One frame's place in the video, and what it is to carry."""

    number: int
    frames_into_shot: int
    scene: Scene
    chips: np.ndarray
    strength: float


class Residuals(Protocol):
    lasts: bool
    """Whether one look serves for the similar frames that follow."""

    def __init__(self, model: Model, key: Key, word: np.ndarray, still: bool) -> None: ...

    def look(self, picture: Picture, moment: Moment) -> None:
        """Adapt to a frame."""

    def residual(self, moment: Moment) -> np.ndarray:
        """The residual for a frame like the last one looked at."""


class KeyedResiduals:
    """The networks give a gain, which serves for several frames while the pattern under it changes with each."""

    lasts = True

    def __init__(self, model: Model, key: Key, word: np.ndarray, still: bool) -> None:
        self._model, self._tuning, self._word_signs, self._still = model, model.config.tuning, signs(word), still
        self._carriers, self._trace = Carriers.of(key), TraceLayer(key, word)
        self._finder = PoseFinder(self._carriers, model.config.word_spectrum)
        self._scale = (0.0, 0.0)
        """The strength and the opening factor of the gain in use."""

    def look(self, picture: Picture, moment: Moment) -> None:
        age, grid = moment.frames_into_shot, picture.grid()
        if age == 0:
            self._feedback = Feedback(slot_symbols(self._word_signs), self._tuning)
            self._gain_due = self._reading_due = 0
        self._signs = plane_signs(picture)[:, None, None]
        self._hidden = path.hiding_power(np, grid[0], moment.scene, self._tuning).astype(np.float32)
        if age >= self._gain_due:
            self._gain_due = age + _FRAMES_PER_GAIN
            self._plan(grid, moment.scene)
        self._traced: np.ndarray | None = None
        if age >= self._reading_due:
            self._reading_due = age + int(np.clip(age, *_FRAMES_PER_READING))
            settled = moment._replace(scene=moment.scene._replace(frames_since_cut=np.inf), strength=1.0)
            evidence = self._model.decode((grid + np.rint(self.residual(settled)))[None]).evidence[0, 0]
            self._feedback.update(self._finder.margins(evidence, np.zeros(2)))
            # Later readings change little, and can wait for the next look.
            if age == 0:
                self._plan(grid, moment.scene)
                self._traced = None

    def residual(self, moment: Moment) -> np.ndarray:
        scene = moment.scene._replace(frames_since_cut=np.inf) if self._still else moment.scene
        # Strength raises the limits too.
        scene = scene._replace(level_cost=scene.level_cost / moment.strength**2)
        trace, scale = self._trace.pattern(moment.number), (moment.strength, path.opening_factor(scene, self._tuning))
        if is_new := trace is not self._traced or scale[0] != self._scale[0]:
            self._traced, self._steady = trace, self._word + np.float32(self._patterns.trace_rms) * trace
            self._highest = path.highest_gain(np, self._hidden, self._steady, self._patterns.index_rms, scene)
        if is_new or abs(scale[1] - self._scale[1]) > _SLIGHT:
            gain = path.limited(moment.strength * self._wanted, self._highest, scene, self._tuning)
            self._gain, self._scale = cv2.resize(gain, (GRID, GRID)), scale
        index = np.tile(self._patterns.index(moment.chips), GRID // TILE)
        return self._signs * (self._gain * (self._steady.reshape(-1, TILE, GRID) + index).reshape(GRID, GRID))

    def _plan(self, grid: np.ndarray, scene: Scene) -> None:
        self._patterns = Patterns(self._model.config, self._carriers, scene, with_index=not self._still)
        self._word = repeat(self._patterns.word(self._word_signs, self._feedback.emphasis))
        gain = path.floored(np, self._model.embed(grid[None], self._word[None, None], scene).output[0, 0], self._tuning)
        self._wanted = gain * (self._feedback.strength * (self._tuning.still_level if self._still else 1))


class LearnedResiduals:
    """The paper's encoder draws the whole message into each frame, so it has to look at every one."""

    lasts = False

    def __init__(self, model: Model, key: Key, word: np.ndarray, still: bool) -> None:
        self._model, self._word_signs = model, signs(word)
        self._cover = message_cover(key, model.config.message_length)

    def look(self, picture: Picture, moment: Moment) -> None:
        message = np.concatenate([self._word_signs, moment.chips[: self._model.config.index_chips]]) * self._cover
        self._residual = self._model.embed(picture.grid()[None], message[None], moment.scene).output[0]

    def residual(self, moment: Moment) -> np.ndarray:
        return self._residual * np.float32(moment.strength)
