"""Marks the frames of one video, in order."""

import math

import numpy as np

from flowmark.errors import InputError
from flowmark.format.frame_index import IndexCode
from flowmark.format.payload import Code
from flowmark.keys import Key
from flowmark.marking.residuals import Moment
from flowmark.marking.scene import SceneFollower
from flowmark.media.picture import Picture
from flowmark.model.runtime import Model
from flowmark.schemes import scheme_of

MAX_STRENGTH = 8.0
# Pairs of frames since the last look at the picture, and the RMS change in luma that then calls for another.
_LOOK_AGAIN = ((2, 7.0), (4, 3.0), (8, 0.0))


def check_strength(strength: float) -> None:
    if not 0 < strength <= MAX_STRENGTH:
        raise InputError(f"The strength must be above 0 and at most {MAX_STRENGTH:g}, not {strength}.")


class Marker:
    """Call it on each picture in display order. A `still` has no index, and spends all its energy on the ID.

    `strength` may be changed between pictures.
    """

    def __init__(
        self, model: Model, key: Key, video_id: str, strength: float = 1.0, *, still: bool = False, first_index: int = 0
    ) -> None:
        self.word = Code(key).word(video_id)
        self.frames, self._first_index, self.strength = 0, first_index, strength
        self._index_code = IndexCode(key)
        self._cover = self._index_code.cover(self.word)
        self._residuals = scheme_of(model.config).residuals(model, key, self.word, still)
        self._squared_error = 0.0
        self._scenes = SceneFollower(start_at_cut=first_index == 0)
        self._looked_at = np.zeros(1, np.float32)
        self._age = 0

    @property
    def psnr(self) -> float:
        """Of all frames so far, in RGB, before any codec."""
        return 10 * math.log10(255**2 * self.frames / max(self._squared_error, 1e-9))

    def __call__(self, picture: Picture) -> None:
        number, glance = self._first_index + self.frames, picture.glance()
        scene, chips = self._scenes(picture, glance), self._index_code.chips(number) * self._cover
        moment = Moment(number, self._scenes.frames_into_shot, scene, chips, self.strength)
        drift = float(np.sqrt(np.mean(np.square(glance - self._looked_at))))
        is_stale = any(self._age >= age and drift >= least for age, least in _LOOK_AGAIN)
        if moment.frames_into_shot == 0 or is_stale or not self._residuals.lasts:
            self._residuals.look(picture, moment)
            self._looked_at, self._age = glance, 0
        self._squared_error += picture.add(self._residuals.residual(moment))
        self._age += 1
        self.frames += 1
