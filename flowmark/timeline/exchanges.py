"""Pairs of frames that have changed places.

Either frame alone may be too faint to prove that it moved. But if each shows the other's index and not its own, the two
readings back each other, and no codec does that.
"""

import numpy as np

from flowmark.timeline.sequence import SequenceDecoder, log_odds

_PROVING_LOG_ODDS = 7.0
_PROVING_PAIRS = 2
_LEAST_AGREEMENT = 1.0
_GROUP = 1024


def exchanged_pairs(
    decoder: SequenceDecoder, frames: np.ndarray, expected: np.ndarray, agreement: np.ndarray
) -> list[tuple[int, int]]:
    """Among `frames`, which do not show their `expected` indices. `agreement` is with whatever they have been given."""
    pairs: list[tuple[int, int]] = []
    for group in np.array_split(frames, 1 + len(frames) // _GROUP):
        cross = decoder.cross_agreement(group, expected[group])
        rival = np.maximum(np.maximum(np.diag(cross), agreement[group] - 0.1), _LEAST_AGREEMENT)
        odds = np.where(cross > rival[:, None], log_odds(cross), -np.inf)
        search = np.log(len(group) + 1)
        free = np.ones(len(group), bool)
        for a, b in sorted(np.argwhere(np.triu(odds + odds.T > search)).tolist(), key=lambda p: -min(odds[p, p[::-1]])):
            # One side may be an echo, so the first pairs need proof from both.
            proved = len(pairs) >= _PROVING_PAIRS or min(odds[a, b], odds[b, a]) > _PROVING_LOG_ODDS + search / 2
            if proved and free[a] and free[b]:
                free[[a, b]] = False
                pairs.append((int(group[a]), int(group[b])))
    return pairs
