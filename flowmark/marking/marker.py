"""Marks the frames of one video, in order."""

import math

import numpy as np

from flowmark.errors import InputError
from flowmark.format.frame_index import IndexCode
from flowmark.format.payload import Code, signs
from flowmark.keys import Key
from flowmark.media.picture import Picture
from flowmark.media.shots import CutFinder
from flowmark.model.runtime import Model
from flowmark.schemes import scheme_of

MAX_STRENGTH = 8.0
_FIRST_MOTION, _MOTION_MEMORY = 4.0, 8
# Pairs of frames since the last look at the picture, and the RMS change in luma that then calls for another.
_LOOK_AGAIN = ((2, 7.0), (4, 3.0), (8, 0.0))


def check_strength(strength: float) -> None:
    if not 0 < strength <= MAX_STRENGTH:
        raise InputError(f"The strength must be above 0 and at most {MAX_STRENGTH:g}, not {strength}.")


class Marker:
    """Call it on each picture in display order. A `still` has no index, and spends all its energy on the ID."""

    def __init__(
        self, model: Model, key: Key, video_id: str, strength: float = 1.0, *, still: bool = False, first_index: int = 0
    ) -> None:
        self.word = Code(key).word(video_id)
        self.frames, self._first_index = 0, first_index
        self._index_code = IndexCode(key)
        self._cover = self._index_code.cover(self.word)
        self._still = still
        self._residuals = scheme_of(model.config).residuals(model, key, signs(self.word), strength, still)
        self._squared_error = 0.0
        self._cuts = CutFinder()
        self._looked_at = np.zeros(1, np.float32)
        self._age = self._shot_start = 0
        self._motion = _FIRST_MOTION

    @property
    def psnr(self) -> float:
        """Of all frames so far, in RGB, before any codec."""
        return 10 * math.log10(255**2 * self.frames / max(self._squared_error, 1e-9))

    def __call__(self, picture: Picture) -> None:
        chips = self._index_code.chips(self._first_index + self.frames) * self._cover
        glance = picture.glance()
        new_shot = self._still or self._cuts.starts_shot(glance)
        if new_shot:
            self._shot_start, self._motion = self.frames, _FIRST_MOTION
        else:
            self._motion += (self._cuts.motion - self._motion) / min(self.frames - self._shot_start + 1, _MOTION_MEMORY)
        drift = float(np.sqrt(np.mean(np.square(glance - self._looked_at))))
        is_stale = any(self._age >= age and drift >= least for age, least in _LOOK_AGAIN)
        if new_shot or is_stale or not self._residuals.lasts:
            self._residuals.look(picture, chips, self.frames - self._shot_start, self._motion)
            self._looked_at, self._age = glance, 0
        self._squared_error += picture.add(self._residuals.residual(chips))
        self._age += 1
        self.frames += 1
