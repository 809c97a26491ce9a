"""What each frame's chips say for each index, and where among all 65,536 a search should start."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flowmark.format.frame_index import INDEX_PERIOD, IndexCode
from flowmark.reading.thresholds import PLAIN, STANDS_OUT
from flowmark.timeline.chips import FrameNotes, as_bytes

_AMPLITUDES = np.array([0, 1, 2, 3, 5, 7, 9, 11.0])
_AGREEMENTS = np.linspace(-12, 12, 241)
_LOG_ODDS = np.log(np.exp(_AGREEMENTS[:, None] * _AMPLITUDES - _AMPLITUDES**2 / 2).mean(1))
_ECHO_REACH = 16
_TIED_WORTH, _LEAD_WORTH, _WORTH_RANGE = 2.0, 1.5, (1.0, 12.0)
"""The log odds that one frame can give an index: when another shows it as well, more for each standard deviation by
which it leads, and at least and at most. The most is less than a jump away and back again costs."""
_RUN_SEED_LOG_ODDS = 13.0
"""A little over the log of 65,536, so that noise seldom seeds a run."""
_SEED_REACH, _SEEDS_PER_FRAME = 40, 6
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
    """The evidence of one video's frames for the indices of the video that has `word`."""

    def __init__(self, code: IndexCode, word: np.ndarray, notes: FrameNotes) -> None:
        self._code, self._chips, self.frames = code, notes.chips.copy(), len(notes.chips)
        self._cover = code.cover(word)[: notes.chips.shape[1]]
        self._pictures = np.cumsum(~notes.is_copy)
        self._seeds = list(self._find_seeds())
        self._seed_frames = [seed.frame for seed in self._seeds]

    def agreement(self, frames: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Standard normal where the frame does not have the index."""
        if len(frames) > _LONG_RUN:
            parts = zip(np.array_split(frames, 16), np.array_split(indices, 16), strict=True)
            return np.concatenate([self.agreement(*part) for part in parts])
        return np.sum(self._unit_chips(frames) * self._codewords(indices), -1)

    def cross_agreement(self, frames: np.ndarray | slice, indices: np.ndarray) -> np.ndarray:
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

    def own_log_odds(self, frame: int, indices: np.ndarray) -> np.ndarray:
        """That each index is the frame's own, and no echo.

        A codec builds a frame from those around it, so an untouched frame can show a neighbour's index, clearly. What
        one frame can prove is therefore capped, and the cap is low if another frame near it shows the index too.
        """
        near = slice(max(frame - _ECHO_REACH, 0), frame + _ECHO_REACH + 1)
        agreements = self.cross_agreement(near, indices)
        own = agreements[frame - near.start]
        lead = own - agreements[self._pictures[near] != self._pictures[frame]].max(0, initial=0)
        return np.minimum(log_odds(own), np.clip(_TIED_WORTH + _LEAD_WORTH * lead, *_WORTH_RANGE))

    def _unit_chips(self, frames: np.ndarray | slice) -> np.ndarray:
        chips = self._chips[frames].astype(np.float32)
        return chips * self._cover / (np.linalg.norm(chips, axis=-1, keepdims=True) + 1e-9)

    def _codewords(self, indices: np.ndarray) -> np.ndarray:
        return self._code.chips(indices)[..., : len(self._cover)]

    def seeded(self, frame: int) -> np.ndarray:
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
            frames = frames[expected < PLAIN]
            if not len(frames):
                continue
            everything = self._codewords(np.arange(INDEX_PERIOD)) if everything is None else everything
            for frame, agreements in zip(frames.tolist(), self._unit_chips(frames) @ everything.T, strict=True):
                if agreements.max() > STANDS_OUT:
                    yield Seed(frame, int(agreements.argmax()), 1)
                for step, totals in runs.items():
                    totals += 2.5 * np.roll(agreements, -step * frame) - 2.5**2 / 2
                    np.clip(totals, 0, 1.5 * _RUN_SEED_LOG_ODDS, out=totals)
                    for origin in np.flatnonzero(totals > _RUN_SEED_LOG_ODDS)[:_SEEDS_PER_FRAME].tolist():
                        yield (latest := Seed(frame, origin + step * frame, step))
