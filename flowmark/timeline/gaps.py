"""A second look at faint frames in a file that is surely edited, now that the plain frames around them are known.

Between two plain frames only a few indices are in order, so little evidence is needed to choose among them.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from flowmark.timeline.sequence import SequenceDecoder, log_odds

_MOST_CHOICES = 48
_HINT_AGREEMENT, _CLEAR_AGREEMENT = 1.5, 3.4
_OPEN_END_SPEED = 3
_OPEN_END_LOG_ODDS = 3.0
Placing = tuple[np.ndarray, np.ndarray]
"""Frames, and their indices."""


def in_order(
    decoder: SequenceDecoder, indices: np.ndarray, plain: np.ndarray, suspect: np.ndarray
) -> Iterator[Placing]:
    """Frames between `plain` ones, and rising indices that they show. A `suspect` frame may well have none."""
    anchors, taken = np.flatnonzero(plain).tolist(), set(indices[plain].tolist())
    for before, after in pairwise([*anchors, len(indices)]):
        frames, is_open = np.arange(before + 1, after), after == len(indices)
        end = indices[before] + 1 + _OPEN_END_SPEED * len(frames) + 3 if is_open else indices[after]
        if not len(frames) or end - indices[before] > _MOST_CHOICES:
            continue
        choices = np.array([index for index in range(indices[before] + 1, end) if index not in taken], int)
        if len(choices) < len(frames):
            continue
        agreements = decoder.cross_agreement(frames, choices)
        chosen = _best_rising(log_odds(agreements))
        found = agreements[np.arange(len(frames)), chosen]
        if is_open and log_odds(found).mean() < _OPEN_END_LOG_ODDS:
            continue
        shown = found > np.where(suspect[frames], _CLEAR_AGREEMENT, _HINT_AGREEMENT)
        # What was read before stands, unless the frame clearly shows this index too.
        sure = np.where(indices[frames] < 0, shown, found > _CLEAR_AGREEMENT - 0.5)
        if (sure | (indices[frames] < 0) | (indices[frames] == choices[chosen])).all():
            yield frames[sure], choices[chosen][sure]


def at_home(decoder: SequenceDecoder, indices: np.ndarray, expected: np.ndarray) -> Placing:
    """Frames that stayed in place while those beside them were swapped."""
    in_step = np.convolve(indices == expected, np.ones(7))[3:-3] > 1
    lost = np.flatnonzero(in_step & (indices < 0) & (expected >= 0) & ~np.isin(expected, indices))
    lost = lost[decoder.agreement(lost, expected[lost]) > _CLEAR_AGREEMENT]
    return lost, expected[lost]


def _best_rising(scores: np.ndarray) -> np.ndarray:
    """A column for each row, each to the right of the last, with the highest total."""
    totals = scores.copy()
    for row in range(1, len(scores)):
        totals[row] += np.append(-np.inf, np.maximum.accumulate(totals[row - 1])[:-1])
    chosen = [scores.shape[1]]
    for row in totals[::-1]:
        chosen.append(int(row[: chosen[-1]].argmax()))
    return np.array(chosen[:0:-1])
