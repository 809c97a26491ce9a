"""What marking knows of a frame beside its grid."""

import math
from typing import Any, NamedTuple

import numpy as np

from flowmark.media.picture import Picture, grid_to_rgb, shown_matrix
from flowmark.media.shots import CutFinder
from flowmark.model.config import POLARITY

_USUAL_PIXELS = 1280 * 720
_SMALLNESS_RANGE = (-1.5, 2.5)
_FIRST_MOTION, _MOTION_MEMORY = 4.0, 8
_IN_COLOUR = np.array(POLARITY, np.float32)
_IN_GREY = _IN_COLOUR * np.array([1.3, 0, 0], np.float32)


class Scene(NamedTuple):
    """Numbers for one frame, or in training tensors [N, 1, 1, 1]."""

    smallness: Any = 0.0
    """How many times 720p's pixels were halved. The pattern gets finer too, and codecs keep less of it."""
    motion: Any = _FIRST_MOTION
    """The shot's recent mean change from frame to frame, in levels."""
    level_cost: Any = 2.0
    """The mean squared error in RGB of one level of the mark."""
    frames_since_cut: Any = math.inf


USUAL_SCENE = Scene()


def plane_signs(picture: Picture) -> np.ndarray:
    """What a level of the mark is in Y, Cb and Cr."""
    return _IN_COLOUR if picture.has_colour else _IN_GREY


def smallness_of(pixels: float) -> float:
    return float(np.clip(math.log2(_USUAL_PIXELS / pixels), *_SMALLNESS_RANGE))


class SceneFollower:
    """Call it on each picture in display order. A part of a longer video does not `start_at_cut`."""

    def __init__(self, *, start_at_cut: bool = True, picture_share: float = 1.0) -> None:
        self._cuts, self._picture_share = CutFinder(), picture_share
        self._frames_since_cut = -1 if start_at_cut else math.inf
        self._motion, self.frames_into_shot = _FIRST_MOTION, -1

    def __call__(self, picture: Picture, glance: np.ndarray) -> Scene:
        is_first = self.frames_into_shot < 0
        self.frames_into_shot += 1
        self._frames_since_cut += 1
        if not self._cuts.starts_shot(glance):
            self._motion += (self._cuts.motion - self._motion) / min(self.frames_into_shot + 1, _MOTION_MEMORY)
        elif not is_first:
            self._motion, self.frames_into_shot, self._frames_since_cut = _FIRST_MOTION, 0, 0
        level_cost = float(np.square(grid_to_rgb(shown_matrix(picture.frame)) @ plane_signs(picture)).mean())
        smallness = smallness_of(picture.frame.width * picture.frame.height / self._picture_share)
        return Scene(smallness, self._motion, level_cost, self._frames_since_cut)
