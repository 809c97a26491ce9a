"""The embedder reads its own result, and adapts to each shot.

The picture is the mark's main noise, and the embedder can see it: it moves energy to the bits that the picture works
against, and gives a hard shot more strength and an easy one less.
"""

import numpy as np

from flowmark.format.carriers import SLOTS
from flowmark.model.config import Tuning

_EMPHASIS_RANGE = (0.3, 2.2)
_MEMORY = 6


class Feedback:
    """One shot's settings. `symbols` is what the slots carry."""

    def __init__(self, symbols: np.ndarray, tuning: Tuning) -> None:
        self.emphasis = np.ones(SLOTS, np.float32)
        self.strength = 1.0
        self._symbols, self._tuning = symbols, tuning
        self._push = np.zeros(SLOTS, np.float32)
        self._log_margin = 0.0
        self._readings = 0

    def update(self, readings: np.ndarray) -> None:
        """Learn from the slots, in units of noise, of a frame marked with these settings."""
        margins = readings * self._symbols
        response = max(float(margins @ self.emphasis) / SLOTS, 0.3)
        self._readings += 1
        share = 1 / min(self._readings, _MEMORY)
        self._push += share * (margins / response - self.emphasis - self._push)
        self._log_margin += share * (np.log(response / self.strength) - self._log_margin)

        tuning = self._tuning
        emphasis = np.clip(1 - tuning.cancellation * self._push, *_EMPHASIS_RANGE)
        self.emphasis = emphasis / np.sqrt(np.mean(emphasis**2))
        shortfall = tuning.usual_margin / np.exp(self._log_margin)
        self.strength = float(np.clip(shortfall**tuning.adaptation, *tuning.adaptation_range))
