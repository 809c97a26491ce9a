"""A keyed model's residual on arrays: `Embedder.residual` without torch."""

import cv2
import numpy as np

from flowmark.model.config import POLARITY


def under_gain(gain: np.ndarray, pattern: np.ndarray) -> np.ndarray:
    """The change to a grid [3, 256, 256], from the embedder's gain and a pattern of the grid's size."""
    return np.array(POLARITY, np.float32)[:, None, None] * (cv2.resize(gain, pattern.shape) * pattern)
