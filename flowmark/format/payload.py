"""Video IDs, the 112-bit words that carry them, and how sure a reading of one is.

Every word is a keyed random linear code of its ID. So, over keys, the word of any ID that is *not* in a file is
uniformly random and independent of what was read, whatever the file shows. All the false-alarm figures follow from
that by counting; none assumes anything about pictures or noise.
"""

import re
import secrets
from collections.abc import Sequence
from functools import cache

import numpy as np

from flowmark.errors import InputError
from flowmark.keys import Key

WORD_BITS = 112
ID_BITS = 64
ID_DIGITS = ID_BITS // 4
LONG_ID_DIGITS = WORD_BITS // 4
FALSE_ALARM_LIMIT = 1e-6
_WEIGHT_STEPS = 32
_SHORTLIST_MISSES = 6
_CHECK_BYTES = (WORD_BITS - ID_BITS) // 8
_BYTE_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)


def new_id() -> str:
    return secrets.token_hex(ID_BITS // 8)


def parse_id(text: str) -> str:
    """An ID as people type it, as 16 or 28 lower-case hex digits."""
    digits = re.sub(r"[\s:_\-\u2010-\u2015]", "", text).lower().removeprefix("0x")
    if len(digits) in (ID_DIGITS, LONG_ID_DIGITS) and re.fullmatch("[0-9a-f]*", digits):
        return digits
    # Longer text may be a key, or most of one, given by mistake.
    subject = f"The ID {text!r}" if len(digits) <= LONG_ID_DIGITS + 2 else "The ID (not shown, in case it is a key)"
    if not re.fullmatch("[0-9a-f]*", digits):
        raise InputError(f"{subject} is not hexadecimal: use the digits 0-9 and a-f.")
    raise InputError(f"{subject} has {len(digits)} hex digits; it needs {ID_DIGITS} (or {LONG_ID_DIGITS}).")


def word_text(bits: np.ndarray) -> str:
    return "".join(map(str, bits.astype(int)))


def signs(bits: np.ndarray) -> np.ndarray:
    return 2 * bits.astype(np.float32) - 1


def false_alarm(soft: np.ndarray, word: np.ndarray) -> float:
    """The exact chance that a random word fits the soft bits at least as well as `word`."""
    weights = _weights(soft)
    misfit = int(weights[(soft > 0) != word].sum())
    ways = np.zeros(misfit + 1)
    ways[0] = 1
    for weight in weights[weights <= misfit]:
        ways[weight:] += ways[: len(ways) - weight].copy()
    return float(ways.sum() / 2.0**WORD_BITS)


def _weights(soft: np.ndarray) -> np.ndarray:
    """Whole-number reliabilities. The cap keeps a few loud carriers from drowning the rest."""
    magnitudes = np.abs(soft)
    unit = np.percentile(magnitudes, 80)
    return np.rint(_WEIGHT_STEPS * np.minimum(magnitudes / (unit or 1), 1.5)).astype(np.int64)


def _byte_tables(rows: np.ndarray) -> np.ndarray:
    """For each group of eight rows, their sum for every value of the byte that selects among them."""
    return _BYTE_BITS @ rows.reshape(-1, 8, *rows.shape[1:])


@cache
def _flip_patterns() -> np.ndarray:
    """Every choice of up to three of the ID's bits; ID_BITS stands for none."""
    bits = np.arange(ID_BITS + 1)
    may_follow = (bits[:, None] < bits) | (bits == ID_BITS)
    return np.array(np.nonzero(may_follow[:, :, None] & may_follow))


class Code:
    """The keyed map from IDs to words, and its soft-decision decoder."""

    def __init__(self, key: Key) -> None:
        self.key_fingerprint = key.fingerprint
        # The last row of each matrix is an offset, so that the all-zero ID has a random word too.
        self._matrices = {
            digits: key.bits(label, (4 * digits + 1) * WORD_BITS).reshape(-1, WORD_BITS)
            for digits, label in ((ID_DIGITS, "code"), (LONG_ID_DIGITS, "long code"))
        }

    def word(self, video_id: str) -> np.ndarray:
        return np.unpackbits(self.packed_words([video_id])[0])

    def packed_words(self, ids: Sequence[str]) -> np.ndarray:
        """[len(ids), 14] bytes. Table look-ups keep a ledger of a million IDs quick."""
        words = np.empty((len(ids), WORD_BITS // 8), np.uint8)
        lengths = np.fromiter(map(len, ids), int, len(ids))
        for digits, matrix in self._matrices.items():
            if (chosen := lengths == digits).any():
                text = "".join(ids if chosen.all() else [i for i in ids if len(i) == digits])
                values = np.frombuffer(bytes.fromhex(text), np.uint8).reshape(-1, digits // 2)
                total = np.tile(np.packbits(matrix[-1]), (len(values), 1))
                for table, column in zip(np.packbits(_byte_tables(matrix[:-1]) & 1, axis=2), values.T, strict=True):
                    total ^= table.take(column, axis=0)
                words[chosen] = total
        return words

    def decode(self, soft: np.ndarray) -> str:
        """The 64-bit ID whose word fits best, by ordered-statistics decoding. `false_alarm` says if it is real."""
        generator, offset = self._matrices[ID_DIGITS][:-1], self._matrices[ID_DIGITS][-1]
        weights, hard = _weights(soft), (soft > 0) ^ offset
        rows = np.hstack([generator, np.eye(ID_BITS, dtype=np.uint8)])
        trusted = _make_systematic(rows, np.argsort(-np.abs(soft)))
        checks = np.setdiff1d(np.arange(WORD_BITS), trusted)
        chosen = hard[trusted]

        def pack(bits: np.ndarray) -> np.ndarray:
            return np.packbits(np.pad(bits, ((0, 1), (0, 64 - len(checks))))).view(np.uint64)

        patterns = _flip_patterns()
        misses = pack(((chosen @ rows[:, checks] & 1) ^ hard[checks])[None])[0]
        misses = np.bitwise_xor.reduce(pack(rows[:, checks])[patterns]) ^ misses
        costs = np.append(weights[trusted], 0)[patterns].sum(0)
        columns = misses.view(np.uint8).reshape(-1, 8).T[:_CHECK_BYTES]
        for table, column in zip(_byte_tables(weights[checks][:, None])[..., 0], columns, strict=True):
            costs += table[column]
        flips = patterns[:, costs.argmin()]
        chosen[flips[flips < ID_BITS]] ^= 1
        return np.packbits(chosen @ rows[:, WORD_BITS:] & 1).tobytes().hex()


def _make_systematic(rows: np.ndarray, preferred: np.ndarray) -> list[int]:
    """Row-reduce in place on the first independent columns of `preferred`, and return those columns."""
    pivots: list[int] = []
    for column in preferred:
        row = len(pivots)
        below = row + int(rows[row:, column].argmax())
        if rows[below, column]:
            rows[[row, below]] = rows[[below, row]]
            pivot = rows[row].copy()
            rows ^= np.outer(rows[:, column], pivot)
            rows[row] = pivot
            pivots.append(int(column))
            if len(pivots) == len(rows):
                break
    return pivots


class KnownIds:
    """IDs that a file may carry. Testing a few needs far less evidence than searching all 2^64."""

    def __init__(self, code: Code, ids: Sequence[str]) -> None:
        self.key_fingerprint, self.ids = code.key_fingerprint, ids
        self._halves = _as_halves(code.packed_words(ids))

    def best_fit(self, soft: np.ndarray) -> str:
        """Counting misses among the surer half of the bits first keeps a million IDs to a few milliseconds."""
        magnitudes = np.abs(soft)
        hard, surer = _as_halves(np.packbits([soft > 0, magnitudes >= np.median(magnitudes)], axis=1)).T
        misses = sum(np.bitwise_count((half ^ hard[n]) & surer[n]) for n, half in enumerate(self._halves))
        near = np.flatnonzero(misses <= np.min(misses) + _SHORTLIST_MISSES)
        words = np.unpackbits(self._halves[:, near].T.copy().view(np.uint8), axis=1)[:, :WORD_BITS]
        return self.ids[int(near[np.argmax(words @ (_weights(soft) * np.sign(soft)).astype(np.float32))])]


def _as_halves(packed_words: np.ndarray) -> np.ndarray:
    """[2, words] 64-bit numbers."""
    return np.pad(packed_words, ((0, 0), (0, 2))).view(np.uint64).T.copy()
