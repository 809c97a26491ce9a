"""Noticing cuts from a few samples of each picture."""

import math

import numpy as np

_CUT_CHANGE = 20.0
_CUT_JUMP = 2.5


class CutFinder:
    def __init__(self) -> None:
        self._previous: np.ndarray | None = None
        self.motion = 0.0
        """The mean change, in levels, between the last two pictures."""

    def starts_shot(self, glance: np.ndarray) -> bool:
        """Call it with each `Picture.glance`. Fast motion changes each frame a lot, so only a sudden change counts."""
        difference = math.inf if self._previous is None else float(np.abs(glance - self._previous).mean())
        is_cut = difference >= max(_CUT_CHANGE, _CUT_JUMP * self.motion)
        self._previous, self.motion = glance, 0.0 if self._previous is None else difference
        return is_cut
