"""Which IDs the soft bits prove, keeping count of every test so that the false-alarm bound holds for the whole file."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from flowmark.format.payload import FALSE_ALARM_LIMIT, ID_BITS, WORD_BITS, KnownIds, false_alarm, signs
from flowmark.reading.search import Search
from flowmark.reading.thresholds import CARRIED, LOUD, PILOT_SLACK, PLAIN, SHOWN

# Each kind of test gets a share of the budget, so that many unlikely tests do not blunt the few likely ones.
# Reading against the original has the last quarter.
_SHARES = {"blind": 0.225, "blind, part": 0.075, "known": 0.375, "known, part": 0.075}
_CHANGE_LOG_ODDS = 10.0
"""Against a change of ID at any one sample: about once in 22,000 samples, or 45 minutes."""
_MOST_WEIGHT = 8.0
_WITNESSES = 6


@dataclass(frozen=True, eq=False)
class Proof:
    id: str
    key: int
    """Its place among the search's keys."""
    word: np.ndarray
    false_alarm: float

    def agreement(self, soft: np.ndarray) -> np.ndarray:
        """Of soft bits [..., key, bit] with the word."""
        bits = soft[..., self.key, :WORD_BITS]
        return bits @ signs(self.word) / (np.linalg.norm(bits, axis=-1) + 1e-12)


class Identifier:
    """For one file. `limit` is the chance of naming any ID that the file does not carry, under any of the keys."""

    def __init__(self, search: Search, limit: float = FALSE_ALARM_LIMIT) -> None:
        self.search, self._limit = search, limit
        self.closest = 1.0
        """The smallest bound reached by any ID, proved or not."""
        self._proofs: dict[tuple[int, str], Proof] = {}
        self._tests: Counter[str] = Counter()

    @property
    def proofs(self) -> list[Proof]:
        return list(self._proofs.values())

    def test(self, soft: np.ndarray, *, part: bool = False) -> Proof | None:
        """The best ID that soft bits [key, bit] prove. Any others that they prove are kept in `proofs` too."""
        suffix, search = ", part" if part else "", self.search
        keys = [key for key in range(len(soft)) if _could_prove(soft[key], 2.0**ID_BITS)]
        guesses = [(key, search.codes[key].decode(soft[key, :WORD_BITS]), 2.0**ID_BITS * len(keys)) for key in keys]
        proofs = self._prove(soft, "blind" + suffix, guesses)
        lists = search.named if proofs and len(proofs) == len(keys) else search.lists
        proofs += self._prove(soft, "known" + suffix, self._best_fits(soft, lists, 1))
        return min(proofs, key=lambda proof: proof.false_alarm, default=None)

    def test_posed(self, soft: np.ndarray, poses: float) -> Proof | None:
        """For soft bits that were chosen among `poses` readings for their fit to a known word."""
        proofs = self._prove(soft, "known", self._best_fits(soft, self.search.lists, poses))
        return min(proofs, key=lambda proof: proof.false_alarm, default=None)

    def _best_fits(self, soft: np.ndarray, lists: Sequence[KnownIds], poses: float) -> list[tuple[int, str, float]]:
        """Each list has an equal part of the test's allowance, so that a long one does not blunt a short one."""
        keys = [self.search.places[known.key_fingerprint] for known in lists]
        return [
            (key, known.best_fit(soft[key, :WORD_BITS]), len(known.ids) * len(lists) * poses)
            for key, known in zip(keys, lists, strict=True)
            if self.search.expected or _could_prove(soft[key], len(known.ids))
        ]

    def _prove(self, soft: np.ndarray, kind: str, guesses: Sequence[tuple[int, str, float]]) -> list[Proof]:
        """A guess is a key, an ID, and the number of rivals that could have been guessed in its place."""
        self._tests[kind] += bool(guesses)
        proofs = []
        for key, video_id, rivals in guesses:
            # The n-th test gets 1 / (n (n + 1)) of its kind's share. These add up to 1 however long the file is.
            allowance = _SHARES[kind] / (self._tests[kind] * (self._tests[kind] + 1))
            word = self.search.codes[key].word(video_id)
            bound = false_alarm(soft[key, :WORD_BITS], word) * rivals / allowance
            self.closest = min(self.closest, bound)
            if bound < self._limit:
                proofs.append(proof := Proof(video_id, key, word, bound))
                if bound <= self._proofs.get((key, video_id), proof).false_alarm:
                    self._proofs[key, video_id] = proof
        return proofs


def _could_prove(soft: np.ndarray, rivals: float) -> bool:
    """Whether the pilot leaves a chance of a proof. It says nothing of the word, so asking costs none of the bound."""
    pilot = soft[WORD_BITS:]
    if not len(pilot):
        return True
    needed = math.sqrt(2 * math.log(rivals / FALSE_ALARM_LIMIT) * len(pilot) / WORD_BITS)
    return bool(pilot.sum() >= (needed - PILOT_SLACK) * np.sqrt(np.mean(soft**2) * len(pilot)))


def attribute(soft: np.ndarray, proofs: Sequence[Proof]) -> np.ndarray:
    """For each sample [N, key, bit], the place in `proofs` of its ID, or -1. Changing sides has a price."""
    if not proofs or not len(soft):
        return np.full(len(soft), -1)
    agreements = np.stack([proof.agreement(soft) for proof in proofs], 1)
    typical = np.clip(np.percentile(agreements, 90, axis=0), SHOWN / 2, PLAIN)
    gains = np.hstack([typical * np.minimum(agreements, _MOST_WEIGHT) - typical**2 / 2, np.zeros((len(soft), 1))])
    labels = np.arange(gains.shape[1])
    prices = _CHANGE_LOG_ODDS * (labels[:, None] != labels)
    totals, sources = gains[0], []
    for gain in gains[1:]:
        options = totals - prices
        sources.append(options.argmax(1))
        totals = options.max(1) + gain
    path = [int(totals.argmax())]
    for source in reversed(sources):
        path.append(int(source[path[-1]]))
    return np.where(np.array(path) == len(proofs), -1, path)[::-1]


def claims(soft: np.ndarray, proofs: Sequence[Proof], shots: np.ndarray) -> np.ndarray:
    """`attribute`, less the samples that it only carries along because changing sides would cost more.

    A faint sample stays if the ID shows both in the few up to it and in the few from it on, within its shot. Past the
    true end of a mark, one of the two holds nothing.
    """
    labels = attribute(soft, proofs) if len(proofs) > 1 else np.zeros(len(soft), int)
    claimed = np.full(len(soft), -1)
    for start, end in runs(np.stack([labels, shots], 1)):
        if labels[start] < 0:
            continue
        own, agreement, places = soft[start:end], proofs[labels[start]].agreement, np.arange(end - start)
        # By direction alone, so that one loud sample cannot speak for its neighbours.
        directions = own / (np.linalg.norm(own, axis=-1, keepdims=True) + 1e-12)
        totals = np.concatenate([np.zeros_like(own[:1]), directions]).cumsum(0, dtype=float)
        before = agreement(totals[places + 1] - totals[np.maximum(places + 1 - _WITNESSES, 0)])
        after = agreement(totals[np.minimum(places + _WITNESSES, len(own))] - totals[places])
        alone = agreement(own)
        # Beside samples that read this well, one that does not has no mark, or another.
        is_gap = (alone < SHOWN) & (_nearby_best(alone) > LOUD)
        is_shown = (alone > CARRIED) | ((np.minimum(before, after) > SHOWN) & ~is_gap)
        # A picture can resemble a word, so among other samples one with no second witness must be beyond doubt.
        if is_shown.sum() == 1 and len(soft) > 1:
            is_shown &= alone > PLAIN
        claimed[start:end][is_shown] = labels[start]
    return claimed


def runs(labels: np.ndarray) -> list[tuple[int, int]]:
    """The start and end of each run of equal labels, or of equal rows."""
    changes = np.diff(labels, axis=0).any(tuple(range(1, labels.ndim)))
    return list(pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), len(labels)])) if len(labels) else []


def _nearby_best(values: np.ndarray) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(np.pad(values, _WITNESSES), 2 * _WITNESSES + 1).max(1)
