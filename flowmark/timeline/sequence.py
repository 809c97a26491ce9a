"""The likeliest sequence of indices. Single frames are often too faint to read; runs of them are not."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flowmark.format.frame_index import INDEX_PERIOD, IndexCode
from flowmark.timeline.chips import as_bytes

FOREIGN = -1
_AMPLITUDES = np.array([0, 1, 2, 3, 5, 7, 9, 11.0])
_AGREEMENTS = np.linspace(-12, 12, 241)
_LOG_ODDS = np.log(np.exp(_AGREEMENTS[:, None] * _AMPLITUDES - _AMPLITUDES**2 / 2).mean(1))
_PLAIN_AGREEMENT = 6.0
_LONE_SEED_AGREEMENT = 4.6
_RUN_SEED_LOG_ODDS = 13.0
_SEED_REACH = 40
_BEAM = 6
_BATCH = 32
_LONG_RUN = 4096


class Seed(NamedTuple):
    """A place to start from: `frame` seems to have `index`, in a run that moves by `step` each frame."""

    frame: int
    index_there: int
    step: int


def log_odds(agreement: np.ndarray) -> np.ndarray:
    """That a frame has an index, given its agreement with it, when the codec may have erased any share of it."""
    return np.interp(agreement, _AGREEMENTS, _LOG_ODDS)


def wrapped(difference: np.ndarray) -> np.ndarray:
    return (difference + INDEX_PERIOD // 2) % INDEX_PERIOD - INDEX_PERIOD // 2


class SequenceDecoder:
    """`chips` [frames, chips] are as read. `novelty` is how unlike the frame before each one looks, 0 if usual."""

    def __init__(self, code: IndexCode, word: np.ndarray, chips: np.ndarray, novelty: np.ndarray) -> None:
        self._code, self._chips, self._novelty = code, chips.copy(), novelty
        self.frames = len(chips)
        self._cover = code.cover(word)[: chips.shape[1]]
        self._seeds = list(self._find_seeds())
        self._seed_frames = [seed.frame for seed in self._seeds]

    def agreement(self, frames: np.ndarray | int, indices: np.ndarray) -> np.ndarray:
        """Standard normal where the frame does not have the index."""
        if isinstance(frames, np.ndarray) and len(frames) > _LONG_RUN:
            parts = zip(np.array_split(frames, 16), np.array_split(indices, 16), strict=True)
            return np.concatenate([self.agreement(*part) for part in parts])
        return np.sum(self._unit_chips(frames) * self._codewords(indices), -1)

    def cross_agreement(self, frames: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Of every frame with every index."""
        return self._unit_chips(frames) @ self._codewords(indices).T

    def cancel(self, frames: np.ndarray, indices: np.ndarray) -> None:
        """Take from each frame's chips whatever looks like its `indices` [frames, N]; a negative one is none."""
        for part in np.array_split(np.arange(len(frames)), 1 + len(frames) // _LONG_RUN):
            others = self._codewords(indices[part]) * self._cover * (indices[part, :, None] >= 0)
            chips = self._chips[frames[part], :, None].astype(np.float32)
            # The ridge allows for an index that is named twice.
            overlaps = others @ others.mT + np.eye(indices.shape[1], dtype=np.float32)
            chips = (chips - others.mT @ np.linalg.solve(overlaps, others @ chips))[..., 0]
            self._chips[frames[part]] = as_bytes(chips)

    def path(self, edit_price: float) -> np.ndarray:
        """An index or FOREIGN for each frame, by beam search. A foreign frame remembers the index before it."""
        frames = self.frames
        kept = np.full((frames, 2 * _BEAM), FOREIGN, np.int32)
        sources = np.zeros((frames, 2 * _BEAM), np.uint8)
        last, foreign, totals = np.array([-1]), np.array([False]), np.zeros(1)
        for frame in range(frames):
            price = edit_price - min(1.5 * self._novelty[frame], edit_price / 2)
            seeded, leaders = self._seeded(frame) % INDEX_PERIOD, last[:_BEAM]
            indices = np.unique(np.concatenate([seeded, leaders, leaders + 1, leaders + 2]) % INDEX_PERIOD)
            steps = wrapped(indices[:, None] - last)
            prices = np.where(steps == 1, foreign * price / 2, price + 1.5 * np.log(np.maximum(np.abs(steps), 1)))
            options = totals - np.where(steps == -1, min(price, 2.0), prices)
            scores = np.concatenate(
                [options.max(1) + log_odds(self.agreement(frame, indices)), totals - np.where(foreign, 0.2, price / 2)]
            )
            # A faint run takes many frames to earn back the price of its jump, so seeded ones have their own places.
            ranking = np.argsort(-scores)
            is_seeded = np.zeros(len(scores), bool)
            is_seeded[np.searchsorted(indices, seeded)] = True
            best = np.concatenate([ranking[:_BEAM], ranking[_BEAM:][is_seeded[ranking[_BEAM:]]][:_BEAM]])
            sources[frame, : len(best)] = np.concatenate([options.argmax(1), np.arange(len(last))])[best]
            last, foreign, totals = np.concatenate([indices, last])[best], best >= len(indices), scores[best]
            kept[frame, : len(best)] = np.where(foreign, FOREIGN, last)
        path, state = np.empty(frames, np.int64), 0
        for frame in reversed(range(frames)):
            path[frame], state = kept[frame, state], sources[frame, state]
        return path

    def _unit_chips(self, frames: np.ndarray | int) -> np.ndarray:
        chips = self._chips[frames].astype(np.float32)
        return chips * self._cover / (np.linalg.norm(chips, axis=-1, keepdims=True) + 1e-9)

    def _codewords(self, indices: np.ndarray) -> np.ndarray:
        return self._code.chips(indices)[..., : len(self._cover)]

    def _seeded(self, frame: int) -> np.ndarray:
        """Where nearby seeds, and the nearest beyond them, would put this frame."""
        first = max(bisect.bisect_left(self._seed_frames, frame - _SEED_REACH) - 1, 0)
        end = bisect.bisect_right(self._seed_frames, frame + _SEED_REACH) + 1
        return np.array([seed.index_there + seed.step * (frame - seed.frame) for seed in self._seeds[first:end]])

    def _find_seeds(self) -> Iterator[Seed]:
        """Try all 65,536 indices, summing evidence along each forward and backward run, unless all is plain."""
        everything: np.ndarray | None = None
        runs = {step: np.zeros(INDEX_PERIOD, np.float32) for step in (1, -1)}
        latest = Seed(0, 0, 1)
        yield latest
        for start in range(0, len(self._chips), _BATCH):
            frames = np.arange(start, min(start + _BATCH, len(self._chips)))
            expected = self.agreement(frames, latest.index_there + latest.step * (frames - latest.frame))
            frames = frames[expected < _PLAIN_AGREEMENT]
            if not len(frames):
                continue
            everything = self._codewords(np.arange(INDEX_PERIOD)) if everything is None else everything
            for frame, agreements in zip(frames.tolist(), self._unit_chips(frames) @ everything.T, strict=True):
                if agreements.max() > _LONE_SEED_AGREEMENT:
                    yield Seed(frame, int(agreements.argmax()), 1)
                for step, totals in runs.items():
                    totals += 2.5 * np.roll(agreements, -step * frame) - 2.5**2 / 2
                    np.clip(totals, 0, 1.5 * _RUN_SEED_LOG_ODDS, out=totals)
                    for origin in np.flatnonzero(totals > _RUN_SEED_LOG_ODDS)[:_BEAM].tolist():
                        yield (latest := Seed(frame, origin + step * frame, step))
