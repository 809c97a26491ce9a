"""Which IDs the soft bits prove, keeping count of every test so that the false-alarm bound holds for the whole file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowmark.format.payload import FALSE_ALARM_LIMIT, ID_BITS, Code, KnownIds, false_alarm, signs
from flowmark.keys import Key

# Each kind of test gets a share of the budget, so that many unlikely tests do not blunt the few likely ones.
_SHARES = {"blind": 0.3, "blind, part": 0.1, "known": 0.5, "known, part": 0.1}


@dataclass(frozen=True, eq=False)
class Proof:
    id: str
    word: np.ndarray
    false_alarm: float

    def agreement(self, soft: np.ndarray) -> np.ndarray:
        """For soft bits [..., 112]: about standard normal where the ID is absent, and up to 10.6 where it is there."""
        return soft @ signs(self.word) / (np.linalg.norm(soft, axis=-1) + 1e-12)


class Identifier:
    """For one file. `limit` is the chance of naming any ID that the file does not carry."""

    def __init__(self, key: Key, known: KnownIds | None = None, limit: float = FALSE_ALARM_LIMIT) -> None:
        self.code, self.known, self._limit = Code(key), known, limit
        self.proofs: dict[str, Proof] = {}
        self.closest = 1.0
        """The smallest bound reached by any ID, proved or not."""
        self._tests: Counter[str] = Counter()

    def test(self, soft: np.ndarray, *, part: bool = False, poses: float = 1, blind: bool = True) -> Proof | None:
        """`poses` counts the readings from which `soft` was chosen for its fit to a known word."""
        suffix = ", part" if part else ""
        guesses = [("known" + suffix, self.known.best_fit(soft), len(self.known.ids) * poses)] if self.known else []
        if blind:
            guesses.append(("blind" + suffix, self.code.decode(soft), 2.0**ID_BITS))
        proofs = [self._prove(soft, *guess) for guess in guesses]
        best = min(proofs, key=lambda proof: proof.false_alarm)
        self.closest = min(self.closest, best.false_alarm)
        if best.false_alarm >= self._limit:
            return None
        if best.id not in self.proofs or best.false_alarm < self.proofs[best.id].false_alarm:
            self.proofs[best.id] = best
        return best

    def _prove(self, soft: np.ndarray, kind: str, video_id: str, rivals: float) -> Proof:
        self._tests[kind] += 1
        # The n-th test gets 1 / (n (n + 1)) of its kind's share. These add up to 1 however long the file is.
        allowance = _SHARES[kind] / (self._tests[kind] * (self._tests[kind] + 1))
        word = self.code.word(video_id)
        return Proof(video_id, word, min(false_alarm(soft, word) * rivals / allowance, 1.0))


def attribute(soft: np.ndarray, proofs: Sequence[Proof]) -> np.ndarray:
    """For each sample [N, 112], the position in `proofs` of the ID it carries, or -1; changing sides has a price."""
    if not proofs or not len(soft):
        return np.full(len(soft), -1)
    agreements = np.stack([proof.agreement(soft) for proof in proofs], 1)
    typical = np.clip(np.percentile(agreements, 90, axis=0), 1.5, 6)
    gains = np.hstack([typical * np.minimum(agreements, 8) - typical**2 / 2, np.zeros((len(soft), 1))])
    labels = np.arange(gains.shape[1])
    prices = 10.0 * (labels[:, None] != labels)
    totals, sources = gains[0], []
    for gain in gains[1:]:
        options = totals - prices
        sources.append(options.argmax(1))
        totals = options.max(1) + gain
    path = [int(totals.argmax())]
    for source in reversed(sources):
        path.append(int(source[path[-1]]))
    return np.where(np.array(path) == len(proofs), -1, path)[::-1]
