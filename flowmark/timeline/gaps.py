"""A second look at faint frames in a file that is surely edited, now that the plain frames around them are known.

Between two plain frames only a few indices are in order, so little evidence is needed to choose among them.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from flowmark.timeline.sequence import SequenceDecoder, log_odds

_FEW_CHOICES, _MOST_CHOICES = 10, 48
_HINT_AGREEMENT, _CLEAR_AGREEMENT = 1.5, 3.4
_OPEN_END_SPEED = 3
_PROVING_LOG_ODDS = 2.5
Placing = tuple[np.ndarray, np.ndarray]
"""Frames, and their indices."""


def in_order(
    decoder: SequenceDecoder, indices: np.ndarray, plain: np.ndarray, strange: np.ndarray, is_blend: np.ndarray
) -> Iterator[Placing]:
    """Frames between `plain` ones, and rising indices that they show. A `strange` one may begin other footage."""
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
        unread = indices[frames] < 0
        # Among many choices, other footage always finds some that it seems to show.
        if unread.any() and (is_open or len(choices) > _FEW_CHOICES or strange[frames].any()):
            proved = log_odds(found[unread]).sum() > _PROVING_LOG_ODDS * unread.sum() + np.log(len(choices))
            shown = proved & (found > _HINT_AGREEMENT)
        else:
            shown = found > np.where(is_blend[frames], _CLEAR_AGREEMENT, _HINT_AGREEMENT)
        # What was read before stands, unless the frame clearly shows this index too.
        sure = np.where(unread, shown, found > _CLEAR_AGREEMENT - 0.5)
        if (sure | unread | (indices[frames] == choices[chosen])).all():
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
