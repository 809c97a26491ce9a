"""The likeliest place of each frame in the original, from its distances and its index together.

A path holds an offset from the copy's clock to the original's, and pays a price wherever the offset changes. The clock
counts frames or, where the frame rate may have been converted, seconds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from flowmark.comparing.following import CODEC_RATIO, DISTANCE_FLOOR
from flowmark.format.frame_index import INDEX_PERIOD
from flowmark.timeline.anchors import UNKNOWN

# All in units of one edit's price.
_LEANING = 0.02
"""For each unit of log distance that a codec could explain: enough to place an edit, and too little to make one."""
_CONTRADICTION, _WORST = 4.0, 3.5
_INDEX_WORTH = 1.6
"""Less than the two edits that would move one frame, and for two frames more than the three that swap them."""
_JUMP_LEANING, _PADDING_PRICE = 0.01, 0.45
LONGEST_PADDING = 30
"""Where the sound starts sooner or ends later, a transcoder holds the first or last picture: for this many frames."""
_EVEN_RATIO, _GAPLESS_RATIO = 1.2, 1.6
"""Of the longest time between frames to the shortest. Pulldown and a GIF's coarse clock lie between the two."""
_SAME_RATE = 2e-4
CONVERTER_WANDER, _SETTLING_FRAMES = 2.0, 5
"""In frames of the copy: how far FFmpeg's rate converter strays at first, and throughout with uneven input."""
_COARSEST_TICK = 0.01
_LONGEST_HOLD = 600


@dataclass(frozen=True)
class Ordering:
    indices: np.ndarray
    """Each frame's number in the original, or UNKNOWN."""
    offsets: np.ndarray
    """From the copy's clock to the original's, in the original's frames."""
    by_time: bool


@dataclass(frozen=True)
class _Clock:
    offsets_of: Callable[[int, int], range]
    """Those under which the copy's frame at a position would show a frame of the original."""
    pace: float
    """How many of the original's frames one of the copy's takes up."""
    last_offset: int
    """That at which both end together."""
    slack: int


class _Path(NamedTuple):
    cost: float
    offset: int
    since: int
    before: "_Path | None"


def find_order(
    numbers: np.ndarray,
    distances: np.ndarray,
    claimed: np.ndarray,
    is_foreign: np.ndarray,
    seconds: np.ndarray,
    original_seconds: np.ndarray,
) -> Ordering:
    """`numbers` and `distances` [frames, N] are each frame's candidates, UNKNOWN for none; `claimed` its read index."""
    cheapest = partial(_cheapest, numbers, _costs(numbers, distances, claimed), is_foreign, len(original_seconds))
    by_count = _Clock(lambda at, n: range(n - at, n - at + 1), 1, len(original_seconds) - len(seconds), 0)
    cost, indices, offsets = cheapest(by_count)
    if cost >= 1 and _may_be_converted(seconds, original_seconds):
        time_cost, timed, time_offsets = cheapest(_time_clock(seconds, original_seconds))
        if time_cost < cost - 0.5:
            return Ordering(timed, time_offsets, by_time=True)
    return Ordering(indices, offsets, by_time=False)


def _time_clock(seconds: np.ndarray, original_seconds: np.ndarray) -> _Clock:
    period = frame_period(original_seconds)
    starts, shown = original_seconds / period, seconds / period
    ends = np.append(starts[1:], starts[-1] + 1)
    pace, is_uneven = frame_period(seconds) / period, not _is_steady(original_seconds, _EVEN_RATIO)

    def offsets_of(position: int, number: int) -> range:
        wander = CONVERTER_WANDER * pace * (is_uneven or position < _SETTLING_FRAMES)
        first = math.floor(starts[number] - shown[position] - wander - 0.01)
        last = math.ceil(ends[number] - shown[position] + wander - 0.99)
        return range(first, min(last, first + _LONGEST_HOLD) + 1)

    return _Clock(offsets_of, pace, round(starts[-1] - shown[-1]), math.ceil(max(CONVERTER_WANDER * pace, 2)))


def frame_period(seconds: np.ndarray) -> float:
    """The usual time between frames, to better than the clock's own ticks."""
    steps = np.diff(seconds)
    if not len(steps):
        return 0.0
    usual = np.sort(steps)[len(steps) // 2]
    return float(steps[np.abs(steps - usual) <= 0.55 * usual].mean())


def _is_steady(seconds: np.ndarray, ratio: float) -> bool:
    steps = np.diff(seconds)
    return len(steps) > 0 and bool(0 < steps.max() < ratio * steps.min())


def _may_be_converted(seconds: np.ndarray, original_seconds: np.ndarray) -> bool:
    """Frames that were removed, with the others left at their times, are no change of rate."""
    if not _is_steady(seconds, _GAPLESS_RATIO) or len(original_seconds) < 2:
        return False
    return not _is_steady(original_seconds, _EVEN_RATIO) or changed_rates(original_seconds, seconds) is not None


def changed_rates(original_seconds: np.ndarray, seconds: np.ndarray) -> tuple[float, float] | None:
    """The original's frames a second and the copy's, if they differ by more than their clocks' ticks explain."""
    old, new = frame_period(original_seconds), frame_period(seconds)
    if not (old and new):
        return None
    blur = sum(min(np.ptp(np.diff(each)), _COARSEST_TICK) / each[-1] for each in (original_seconds, seconds))
    return (1 / old, 1 / new) if abs(old / new - 1) > _SAME_RATE + blur else None


def _costs(numbers: np.ndarray, distances: np.ndarray, claimed: np.ndarray) -> np.ndarray:
    distances = np.where(numbers == UNKNOWN, 2, distances) + np.float32(DISTANCE_FLOOR)
    excess = np.log(distances / distances.min(1, keepdims=True))
    costs = _LEANING * excess + np.clip(_CONTRADICTION * (excess - math.log(CODEC_RATIO)), 0, _WORST)
    is_other = (claimed[:, None] != UNKNOWN) & ((numbers - claimed[:, None].astype(numbers.dtype)) % INDEX_PERIOD != 0)
    return costs + np.float32(_INDEX_WORTH) * is_other


def _price(jump: int) -> float:
    return 1 + _JUMP_LEANING * math.log1p(jump)


def _cheapest(
    numbers: np.ndarray, costs: np.ndarray, is_foreign: np.ndarray, original_frames: int, clock: _Clock
) -> tuple[float, np.ndarray, np.ndarray]:
    """By Viterbi's algorithm. A trimmed start or end is an edit like any other; other footage costs nothing."""

    def offsets_of(position: int, number: int) -> range:
        shown = clock.offsets_of(position, number)
        before, after = (LONGEST_PADDING * (number == end) for end in (0, original_frames - 1))
        return range(shown.start - before, shown.stop + after)

    def choices(position: int) -> dict[int, tuple[float, int]]:
        ranked = sorted(zip(costs[position].tolist(), numbers[position].tolist(), strict=True), reverse=True)
        return {offset: (cost, n) for cost, n in ranked if n != UNKNOWN for offset in offsets_of(position, n)}

    def price_at_an_end(overhang: int) -> float:
        """Of frames of the original that are left over, or if negative, of padding."""
        return 0 if abs(overhang) <= clock.slack else _PADDING_PRICE if overhang < 0 else _price(overhang)

    added = is_foreign * clock.pace
    paths = {o: _Path(price_at_an_end(o), o, 0, None) for o in range(-LONGEST_PADDING, clock.slack + 1)}
    matched = np.flatnonzero((numbers != UNKNOWN).any(1)).tolist()
    previous = -1
    for position in matched:
        if skipped := round(added[previous + 1 : position].sum()):
            paths = {o - skipped: _Path(path.cost, o - skipped, position, path) for o, path in paths.items()}
        leader, passed_over = min(paths.values(), key=lambda path: path.cost), position - previous - 1
        extended = {}
        for offset, (cost, _) in choices(position).items():
            jump = min(abs(offset - leader.offset), abs(offset + passed_over - skipped - leader.offset))
            price = leader.cost + _price(jump)
            path = paths.get(offset)
            if path is None or price < path.cost:
                path = _Path(price, offset, position, leader)
            extended[offset] = path._replace(cost=path.cost + cost)
        paths, previous = extended, position
    ending = clock.last_offset + round(added[previous + 1 :].sum())
    total, _, last = min((p.cost + price_at_an_end(ending - p.offset), p.offset, p) for p in paths.values())
    indices, offsets = np.full(len(numbers), UNKNOWN), np.zeros(len(numbers), int)
    step: _Path | None = last
    end = len(numbers)
    while step:
        offsets[step.since : end], end, step = step.offset, step.since, step.before
    for position in matched:
        indices[position] = choices(position)[offsets[position]][1]
    return total, indices, offsets
