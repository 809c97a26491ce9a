"""Each frame's index, where it is beyond doubt."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from flowmark.format.carriers import INDEX_CHIPS
from flowmark.format.frame_index import IndexCode
from flowmark.reading.thresholds import PLAIN, SHOWN
from flowmark.timeline.chips import FrameNotes
from flowmark.timeline.paths import weigh_paths
from flowmark.timeline.sequence import SequenceDecoder, log_odds

UNKNOWN = -1
STRANGE_NOVELTY = 1.2
_SURE = 0.9
_CANCELLED_REACH = 3
_EXCHANGE_LOG_ODDS = 7.0
_GROUP = 1024


@dataclass(frozen=True)
class Anchors:
    indices: np.ndarray
    """For each frame, its index, counted on past the 16-bit wrap; or UNKNOWN."""
    agreement: np.ndarray
    """With that index; 0 where there is none."""


def find_anchors(code: IndexCode, word: np.ndarray, notes: FrameNotes) -> Anchors:
    """Most of the noise in a faint frame is its neighbours' indices. Once they are known, it is read without them."""
    decoder = SequenceDecoder(code, word, notes)
    first = _read(decoder, notes)
    faint = np.flatnonzero(first.agreement < PLAIN)
    sure = np.where(first.agreement >= SHOWN, first.indices, UNKNOWN)
    # A model whose message has room for only 16 chips has none to spare.
    if not len(faint) or sure.max() == UNKNOWN or notes.chips.shape[1] < INDEX_CHIPS:
        return first
    nearby = np.clip(faint[:, None] + np.arange(-_CANCELLED_REACH, _CANCELLED_REACH + 1), 0, decoder.frames - 1)
    others = sure[np.hstack([notes.compared[faint], nearby])]
    decoder.cancel(faint, np.where(others == first.indices[faint, None], UNKNOWN, others))
    return _read(decoder, notes)


def _read(decoder: SequenceDecoder, notes: FrameNotes) -> Anchors:
    beliefs = weigh_paths(decoder, notes)
    indices = np.where((beliefs.placed > _SURE) & (beliefs.shown > 0.5), beliefs.indices, UNKNOWN)
    for a, b in _exchanged_pairs(decoder, beliefs.indices):
        indices[[a, b]] = beliefs.indices[[b, a]]
    return Anchors(indices, np.where(indices == UNKNOWN, 0, decoder.agreement(np.arange(decoder.frames), indices)))


def _exchanged_pairs(decoder: SequenceDecoder, expected: np.ndarray) -> Iterator[tuple[int, int]]:
    """Frames that each show the other's index better than their own, which no codec does and no Markov model sees."""
    strays = np.flatnonzero((decoder.agreement(np.arange(decoder.frames), expected) < SHOWN) & (expected >= 0))
    for group in np.array_split(strays, 1 + len(strays) // _GROUP):
        cross = decoder.cross_agreement(group, expected[group])
        odds = np.where(cross > np.maximum(np.diag(cross), 1)[:, None], log_odds(cross), -np.inf)
        weaker, search = np.minimum(odds, odds.T), np.log(len(group) + 1)
        candidates, free, pairs = np.argwhere(np.triu(odds + odds.T > search)).tolist(), np.ones(len(group), bool), []
        for a, b in sorted(candidates, key=lambda pair: -weaker[*pair]):
            if free[a] and free[b]:
                free[[a, b]] = False
                pairs.append((a, b))
        # One side of a pair may be an echo, so only the weaker sides count, beyond what the search explains.
        if sum(max(weaker[pair] - search, 0) for pair in pairs) > _EXCHANGE_LOG_ODDS:
            yield from ((int(group[a]), int(group[b])) for a, b in pairs)
