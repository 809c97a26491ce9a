"""One evidence map from many frames, for a mark too faint for their plain sum."""

import cv2
import numpy as np

_LEVELLING_SIDE, _LEVELLING_FLOOR = 33, 0.2
_MEAN_PICTURE_WEIGHT, _FRESH_WEIGHT = 0.6, 1.3


def pooled(maps: np.ndarray, of_mean_picture: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    """`fresh` marks the frames that an encoder probably coded from nothing: keyframes, and the first of each shot.

    Those hold most of what survives heavy compression, since the frames after them only drag it about with the
    picture. In the mean picture, whatever moves is blurred away and the mark is not.
    """
    total = _levelled(maps.mean(0)) + _MEAN_PICTURE_WEIGHT * _levelled(of_mean_picture)
    return total + _FRESH_WEIGHT * _unit(maps[fresh].mean(0)) if fresh.any() else total


def _levelled(evidence: np.ndarray) -> np.ndarray:
    """Still detail does not average out, so each place is weighed by how quiet it is."""
    variance = cv2.blur(evidence * evidence, (_LEVELLING_SIDE, _LEVELLING_SIDE))
    return _unit(evidence / (variance + _LEVELLING_FLOOR * variance.mean() + 1e-12))


def _unit(evidence: np.ndarray) -> np.ndarray:
    return evidence / (evidence.std() + 1e-12)
