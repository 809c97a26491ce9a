"""Each frame's index chips, and how it looks beside the others.

The picture and the video's word change little from frame to frame, and the index changes entirely. So the differences
from the most similar frames show the index best, and need no network. Those frames are looked for far and wide,
because an edit may have moved them.
"""

from abc import ABC, abstractmethod
from array import array
from collections import deque
from dataclasses import dataclass

import cv2
import numpy as np

from flowmark.format.carriers import GRID, TILE, Carriers
from flowmark.format.payload import WORD_BITS
from flowmark.model.config import POLARITY
from flowmark.reading.geometry import PoseFinder
from flowmark.reading.reader import Correction, LearnedReader, Reader

_REACH = 128
_KEPT = 2 * _REACH + 1
_SIDE = GRID // 2  # The index lies low enough in frequency for half the grid.
_THUMBNAIL = 32
_DIFFERENCE_WEIGHTS, _PICTURE_WEIGHT = (1.0, 0.8, 0.4), 0.4
_COMPARED = len(_DIFFERENCE_WEIGHTS)
_DIFFERENCE_FLOOR, _PICTURE_FLOOR = 0.25, 0.45
# Codecs skip small changes of colour before those of brightness.
_PLANE_WEIGHTS = np.array([1, 0.45, 0.45], np.float32)
_COPY_RATIO = 0.12
_BLEND_RATIO = 0.08
_USUAL_WINDOW = 25


@dataclass(frozen=True)
class FrameNotes:
    chips: np.ndarray
    """[frames, chips], a byte each."""
    novelty: np.ndarray
    """The log of how much more each frame differs from the one before than is usual there."""
    is_copy: np.ndarray
    """Whether it barely differs from the one before, where frames usually do."""
    is_blend: np.ndarray
    """Whether it looks like a mix of the frames before and after, as frames in a slow movement do too."""
    compared: np.ndarray
    """[frames, 3]: the frames whose differences gave the chips, or the frame itself for want of others."""


class ChipReader(ABC):
    """Takes a video's frames in order. Each kind of model has its own way to the chips."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        # Rings of the latest frames. Their pages are not touched until frames arrive.
        self._details = np.empty((_KEPT, 3 * _SIDE, _SIDE), np.float32)
        self._thumbnails = np.empty((_KEPT, _THUMBNAIL**2), np.float32)
        self._shifts = np.empty((_KEPT, 2))
        self._blends = np.zeros(_KEPT, bool)
        self._added = 0
        self._chips, self._is_blend, self._change, self._nearest = array("b"), array("b"), array("f"), array("f")
        self._compared = array("i")

    def add(self, grid: np.ndarray, correction: Correction) -> None:
        place = self._added % _KEPT
        planes = cv2.resize(correction.apply(grid).reshape(-1, GRID), (_SIDE, 3 * _SIDE), interpolation=cv2.INTER_AREA)
        for plane, detail, sign in zip(np.split(planes, 3), np.split(self._details[place], 3), POLARITY, strict=True):
            cv2.addWeighted(plane, sign, cv2.blur(plane, (5, 5)), -sign, 0, detail)
        self._thumbnails[place] = cv2.resize(planes[:_SIDE], (_THUMBNAIL,) * 2, interpolation=cv2.INTER_AREA).ravel()
        self._shifts[place] = correction.pose.shift
        self._blends[place] = False
        self._blends[place - 1] = self._added > 1 and _is_blend(*(self._details[place - back] for back in (2, 1, 0)))
        self._added += 1
        if self._added > _REACH:
            self._read_next()

    def finish(self, key: int = 0) -> FrameNotes:
        """With the chips under one of the reader's keys."""
        while len(self._change) < self._added:
            self._read_next()
        change, nearest = np.array(self._change), np.pad(np.array(self._nearest), _USUAL_WINDOW // 2, "reflect")
        usual = np.median(np.lib.stride_tricks.sliding_window_view(nearest, _USUAL_WINDOW), 1)
        novelty = np.log(np.maximum((change + 1) / (usual + 1), 1))
        is_copy = change < 0.3 * usual
        is_copy[0] = False
        chips = np.frombuffer(self._chips, np.int8).reshape(len(change), len(self._reader.keys), -1)[:, key]
        return FrameNotes(
            chips, novelty, is_copy, np.array(self._is_blend, bool), np.array(self._compared).reshape(-1, _COMPARED)
        )

    def _read_next(self) -> None:
        frame = len(self._change)
        place = frame % _KEPT
        held = self._thumbnails[: self._added]
        distances = np.abs(held - held[place]).mean(1)
        likest = _likest(distances, place, self._blends)
        self._change.append(distances[(frame - 1) % _KEPT] if frame else 0)
        self._nearest.append(distances[likest[0]] if len(likest) else 0)
        self._is_blend.append(bool(self._blends[place]))
        others = self._added - 1 - (self._added - 1 - likest) % _KEPT
        self._compared.extend([*others.tolist(), *[frame] * (_COMPARED - len(others))])
        self._chips.frombytes(as_bytes(self._chips_of(place, likest)).tobytes())

    @abstractmethod
    def _chips_of(self, place: int, likest: np.ndarray) -> np.ndarray:
        """[key, chip] of the oldest frame that has none, from its place in the rings and those of the likest."""


class DecodedChips(ChipReader):
    """From the decoder network."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self._decoded: deque[np.ndarray] = deque()

    def add(self, grid: np.ndarray, correction: Correction) -> None:
        assert isinstance(self._reader, LearnedReader)
        self._decoded.append(self._reader.logits(grid[None], correction)[0, :, WORD_BITS:])
        super().add(grid, correction)

    def _chips_of(self, place: int, likest: np.ndarray) -> np.ndarray:
        return self._decoded.popleft()


class DifferenceChips(ChipReader):
    """From the keyed basis, in the differences between frames."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self._finder = PoseFinder(Carriers.stacked(reader.keys), reader.model.config.index_spectrum)

    def _chips_of(self, place: int, likest: np.ndarray) -> np.ndarray:
        detail = self._details[place]
        if self._blends[place]:
            # A true blend shows the indices of two frames, and has neither. Only what it adds to them counts.
            before, after = self._details[place - 1], self._details[(place + 1) % _KEPT]
            share, _ = _as_blend(before, detail, after)
            evidence = _whitened(detail - cv2.addWeighted(before, 1 - share, after, share, 0), _DIFFERENCE_FLOOR)
        else:
            evidence = _PICTURE_WEIGHT * _whitened(detail, _PICTURE_FLOOR)
            for other, weight in zip(likest, _DIFFERENCE_WEIGHTS, strict=False):
                cv2.scaleAdd(_whitened(detail - self._details[other], _DIFFERENCE_FLOOR), weight, evidence, evidence)
        rows = (_PLANE_WEIGHTS @ evidence.reshape(3, -1)).reshape(-1, TILE // 2, _SIDE).sum(0)
        tile = rows.reshape(TILE // 2, -1, TILE // 2).sum(1)
        return self._finder.slots(tile.repeat(2, 0).repeat(2, 1), self._shifts[place]).imag


def as_bytes(chips: np.ndarray) -> np.ndarray:
    return np.rint(127 * chips / (np.abs(chips).max(-1, keepdims=True) + 1e-12)).astype(np.int8)


def _likest(distances: np.ndarray, own: int, blends: np.ndarray) -> np.ndarray:
    """The places of the most similar frames, passing over copies and blends, which would cancel the index too."""
    order = np.argsort(distances)
    order = order[(order != own) & ~blends[order]]
    if not len(order):
        return order
    least = _COPY_RATIO * min(distances[order[:8][-1]], 3.0)
    return order[distances[order] >= least][:_COMPARED]


def _as_blend(before: np.ndarray, frame: np.ndarray, after: np.ndarray) -> tuple[float, float]:
    """The share of `after` in the mix most like `frame`, and what that leaves, over the whole change."""
    whole, first, second = (
        cv2.norm(a, b, cv2.NORM_L2SQR) for a, b in ((before, after), (before, frame), (frame, after))
    )
    share = (first - second + whole) / (2 * whole + 1e-9)
    return share, first / (whole + 1e-9) - share * share


def _is_blend(before: np.ndarray, frame: np.ndarray, after: np.ndarray) -> bool:
    share, left = _as_blend(before, frame, after)
    return 0.15 < share < 0.85 and left < _BLEND_RATIO


def _whitened(detail: np.ndarray, floor: float) -> np.ndarray:
    variance = cv2.blur(detail * detail, (5, 5))
    variance += floor
    return np.divide(detail, variance, out=variance)
