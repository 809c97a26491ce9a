"""Which of some IDs the readings prove, and in which frames.

An ID that a copy does not carry has signs that are independent of all that was read. So its correlation with any
vector made from the readings is a weighted sum of fair coins, and Bentkus and Dzindzalieta's bound on those holds
whatever the pictures and the noise. The limit is shared out among every ID and every vector that is tried.
"""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np

from flowmark.format.payload import FALSE_ALARM_LIMIT, ID_BITS, WORD_BITS, Code, false_alarm, signs
from flowmark.format.trace import RENEWAL_FRAMES, cover, packed_signs, unpacked
from flowmark.keys import Key
from flowmark.reading.identify import runs
from flowmark.reading.thresholds import CARRIED, SHOWN

LAYER, TILE = "trace layer", "tile"
_COIN_FACTOR = 3.18
_LAYER_SHARE, _TILE_SHARE, _DECODED_SHARE = 0.75, 0.2, 0.05
_WHOLE_SHARE, _PARTS_SHARE, _PERIODS_SHARE = 0.7, 0.2, 0.1
_FIRST_ROUND_SHARE = 0.8
_FRESH_WEIGHT, _OPENING_WEIGHT = np.float32(4), np.float32(8)
"""A keyframe, and a shot's first frame, against what a later sample adds to the one before it."""
_SHORTEST_WINDOW = 4
_UNPLACED_SAMPLES, _PERIODS_AROUND = 8, 64
_STALE_PERIODS = 4
"""Where nothing moves, a codec keeps the old pattern until its next keyframe."""
_WITNESSES = 6
_VALUES_AT_ONCE = 1 << 22


class Suspects:
    """IDs under one key. Each of the `groups` has an equal share of the limit, so a long one spares a short one.

    The tile can be copied from one file to another, so it may not name those in `layered`, which are known to have
    the trace layer. Nor may it vouch for what it suggested: the IDs that were `read` blind count only for the layer,
    and if it led to these groups, `chosen_among` is how many IDs it could have led to.
    """

    def __init__(
        self,
        key: Key,
        groups: Sequence[Sequence[str]],
        layered: Container[str] = (),
        read: Sequence[str] = (),
        chosen_among: int = 0,
    ) -> None:
        shares, unprompted = _shared_out([*groups, read]), _shared_out(groups)
        self.key, self.code, self.layered = key, Code(key), layered
        self.ids, self.shares = list(shares), np.array(list(shares.values()))
        self.words = self.code.packed_words(self.ids)
        tile_shares = [0 if each in layered else unprompted.get(each, 0) for each in self.ids]
        self.tile_shares = np.minimum(tile_shares, 1 / max(chosen_among, 1))

    @cached_property
    def signs(self) -> np.ndarray:
        return packed_signs(self.key, self.words)


@dataclass(frozen=True)
class Named:
    id: str
    key: Key
    false_alarm: float
    source: str
    agreements: np.ndarray
    """[3, samples]: of each sample alone, of the few up to it, and of the few from it on."""


@dataclass(frozen=True)
class _Trials:
    """Unit vectors, which have equal parts of a share of the limit."""

    vectors: np.ndarray
    share: float


def prove(records: np.ndarray, place: int, suspects: Suspects, share: float, original_frames: int) -> list[Named]:
    """Under `share` of the false-alarm limit. `place` is that of the suspects' key in the records."""
    key, bits, periods = suspects.key, records["bits"][:, place], records["number"] // RENEWAL_FRAMES
    tile_trials = _sums(bits, np.ones((1, 1), np.float32), records)
    layer_trials = [*_sums(records["waves"], _covers(key, periods), records), _unplaced(records, key, original_frames)]

    tile_total = tile_trials[0].vectors[0]
    decoded = Suspects(key, [[suspects.code.decode(tile_total)]])
    by_layer = _by_layer(decoded, layer_trials, tile_total, share * _DECODED_SHARE / 2)
    by_layer |= _by_layer(suspects, layer_trials, tile_total, share * _LAYER_SHARE)
    by_tile = _proved(
        suspects.ids, _bounds(suspects.words, _word_signs, tile_trials), share * _TILE_SHARE * suspects.tile_shares
    )
    if (guess := decoded.ids[0]) not in suspects.layered:
        chance = false_alarm(tile_total, suspects.code.word(guess)) * 2.0**ID_BITS
        by_tile = _proved([guess], np.array([chance]), np.array([share * _DECODED_SHARE / 2])) | by_tile

    named = []
    for video_id, bound in (by_tile | by_layer).items():
        word = suspects.code.packed_words([video_id])
        if video_id in by_layer:
            own = unpacked(packed_signs(key, word))[0]
            stale = (_covers(key, np.maximum(periods - back, 0)) for back in range(_STALE_PERIODS + 1))
            agreements = np.max([_agreements(records["waves"] * each, own, records) for each in stale], 0)
        else:
            agreements = _agreements(bits, _word_signs(word)[0], records)
        named.append(Named(video_id, key, bound, LAYER if video_id in by_layer else TILE, agreements))
    return named


def claims(named: Named, rivals: Sequence[Named]) -> np.ndarray:
    """Whether each sample shows an ID: alone, or both in the few up to it and in the few from it on.

    After a splice a codec drags the earlier recipient's pattern on for a while, so one that is far fainter than a
    rival's is not claimed.
    """
    alone, before, after = named.agreements
    loudest = np.max([each.agreements[0] for each in rivals], 0)
    is_outshone = (loudest > CARRIED) & (alone < loudest / 2)
    return ((alone > CARRIED) | (np.minimum(before, after) > SHOWN)) & ~is_outshone


def shows_layer(records: np.ndarray, key: Key, video_id: str) -> bool:
    """Whether an ID that the tile named has its layer too, if only faintly."""
    whole = _sums(records["waves"], _covers(key, records["number"] // RENEWAL_FRAMES), records)[0]
    return bool(_highest(Suspects(key, [[video_id]]).signs, unpacked, whole.vectors)[0] > SHOWN)


def _shared_out(groups: Sequence[Sequence[str]]) -> dict[str, float]:
    shares: dict[str, float] = {}
    for group in (groups := [each for each in groups if len(each)]):
        for video_id in group:
            shares[video_id] = shares.get(video_id, 0) + 1 / (len(groups) * len(group))
    return shares


def _covers(key: Key, periods: np.ndarray) -> np.ndarray:
    distinct, places = np.unique(periods, return_inverse=True)
    return np.stack([cover(key, period) for period in distinct.tolist()])[places]


def _sums(values: np.ndarray, covers: np.ndarray, records: np.ndarray) -> list[_Trials]:
    """Of the whole copy; and of each passage and of windows of every length, for a recipient who has only a part."""
    earlier = np.roll(values, 1, 0)
    # A predicted frame repeats much of the last one, signal and noise alike. Only the rest is news.
    repeated = np.clip(np.sum(values * earlier, 1) / (np.sum(earlier * earlier, 1) + 1e-12), 0, 1)[:, None]
    opening = np.where(records["opens_shot"], _OPENING_WEIGHT, _FRESH_WEIGHT)[:, None] * values * covers
    totals = np.where(records["is_fresh"][:, None], opening, (values - repeated * earlier) * covers).cumsum(0)
    spans = [(0, len(values)), *sorted({*runs(records["passage"]), *_windows(len(values))} - {(0, len(values))})]
    starts, ends = np.array(spans).T
    sums = _unit(opening[starts] + totals[ends - 1] - totals[starts])
    return [_Trials(sums[:1], _WHOLE_SHARE), _Trials(sums[1:], _PARTS_SHARE)]


def _windows(samples: int) -> Iterator[tuple[int, int]]:
    length = _SHORTEST_WINDOW
    while length < samples:
        yield from ((start, min(start + length, samples)) for start in range(0, samples - length // 2, length // 2))
        length *= 2


def _unplaced(records: np.ndarray, key: Key, original_frames: int) -> _Trials:
    """A few keyframes under the covers of other periods. A slide does not show when it was taken."""
    fresh, vectors = records[records["is_fresh"]], []
    for record in fresh[:: -(-len(fresh) // _UNPLACED_SAMPLES)]:
        own, last = record["number"] // RENEWAL_FRAMES, (original_frames - 1) // RENEWAL_FRAMES
        periods = np.arange(max(own - _PERIODS_AROUND, 0), min(own + _PERIODS_AROUND, last) + 1)
        vectors.append(record["waves"] * _covers(key, periods))
    return _Trials(_unit(np.concatenate(vectors)), _PERIODS_SHARE)


def _by_layer(suspects: Suspects, trials: list[_Trials], tile_total: np.ndarray, share: float) -> dict[str, float]:
    """In rounds, since each ID that is proved and taken out is less noise for the others.

    Half of the limit goes to the IDs that the tile favours. A forged tile can thus raise no one's chance past it.
    """
    if not suspects.ids:
        return {}
    favour = np.square(np.maximum(_highest(suspects.words, _word_signs, tile_total[None]), 0), dtype=float) / 2
    proved: dict[str, float] = {}
    is_open = np.ones(len(suspects.ids), bool)
    for turn in count():
        odds = suspects.shares * np.exp(favour) * is_open
        turn_share = (1 - _FIRST_ROUND_SHARE) / (turn * (turn + 1)) if turn else _FIRST_ROUND_SHARE
        shares = share * turn_share * (suspects.shares * is_open + odds / odds.sum()) / 2
        proved |= (found := _proved(suspects.ids, _bounds(suspects.signs, unpacked, trials), shares))
        is_open = np.array([each not in proved for each in suspects.ids])
        if not found or not is_open.any():
            break
        basis = np.linalg.qr(unpacked(suspects.signs[~is_open]).T)[0]
        trials = [_Trials(_unit(each.vectors - each.vectors @ basis @ basis.T), each.share) for each in trials]
    return proved


def _proved(ids: Sequence[str], chances: np.ndarray, shares: np.ndarray) -> dict[str, float]:
    places = np.flatnonzero(chances < FALSE_ALARM_LIMIT * shares).tolist()
    return {ids[n]: float(chances[n] / shares[n]) for n in places}


def _bounds(packed: np.ndarray, unpack: Callable[[np.ndarray], np.ndarray], trials: Sequence[_Trials]) -> np.ndarray:
    """For each ID, a bound on the chance that one which is absent does as well in any trial."""
    bounds = np.ones(len(packed))
    for each in trials:
        if len(each.vectors) and len(packed):
            highest = _highest(packed, unpack, each.vectors)
            for n in np.flatnonzero(highest > CARRIED):
                bounds[n] = min(bounds[n], chance_of(highest[n]) * len(each.vectors) / each.share)
    return bounds


def chance_of(agreement: float) -> float:
    """At most this often do random signs agree so well with any one vector."""
    return _COIN_FACTOR * math.erfc(agreement / math.sqrt(2)) / 2


def _highest(packed: np.ndarray, unpack: Callable[[np.ndarray], np.ndarray], vectors: np.ndarray) -> np.ndarray:
    step = max(_VALUES_AT_ONCE // max(vectors.shape), 1)
    return np.concatenate([(unpack(packed[n : n + step]) @ vectors.T).max(1) for n in range(0, len(packed), step)])


def _agreements(values: np.ndarray, own: np.ndarray, records: np.ndarray) -> np.ndarray:
    # By direction alone, so that one loud sample cannot speak for its neighbours.
    directions, places, passages = _unit(values), np.arange(len(values)), records["passage"]
    totals = np.concatenate([np.zeros_like(directions[:1]), directions]).cumsum(0)
    first = np.maximum(places + 1 - _WITNESSES, passages.searchsorted(passages))
    end = np.minimum(places + _WITNESSES, passages.searchsorted(passages, "right"))
    return np.stack([_unit(each) @ own for each in (directions, totals[1:] - totals[first], totals[end] - totals[:-1])])


def _word_signs(packed: np.ndarray) -> np.ndarray:
    return signs(np.unpackbits(packed, axis=-1, count=WORD_BITS))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return (vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-30)).astype(np.float32)
