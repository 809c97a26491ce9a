"""Each frame's index chips, and how it looks beside its neighbours.

The picture and the video's word change little from frame to frame, and the index changes entirely. So the difference
from a neighbour shows the index best, and needs no network.
"""

from array import array
from collections import deque
from dataclasses import dataclass

import cv2
import numpy as np

from flowmark.model.config import POLARITY
from flowmark.reading.geometry import PoseFinder
from flowmark.reading.reader import Correction, Reader

_REACH = 3
_THUMBNAIL = 32
_DIFFERENCE_FLOOR, _PICTURE_FLOOR = 0.2, 0.6
_PICTURE_WEIGHT = 0.5
_COPY_RATIO = 0.15
_USUAL_WINDOW = 25


@dataclass(frozen=True)
class FrameNotes:
    chips: np.ndarray
    """[frames, chips], a byte each."""
    novelty: np.ndarray
    """The log of how much more each frame differs from the one before than is usual there."""
    is_copy: np.ndarray
    """Whether it barely differs from the one before, where frames usually do."""


@dataclass(frozen=True)
class _Frame:
    detail: np.ndarray
    thumbnail: np.ndarray
    correction: Correction

    def distance(self, other: "_Frame") -> float:
        return cv2.norm(self.thumbnail, other.thumbnail, cv2.NORM_L1) / self.thumbnail.size


class ChipReader:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._finder = PoseFinder(reader.carriers, reader.model.config.index_spectrum)
        self._behind: deque[_Frame] = deque(maxlen=_REACH)
        self._ahead: deque[_Frame] = deque()
        self._chips, self._change, self._nearest = array("b"), array("f"), array("f")

    def add(self, grid: np.ndarray, correction: Correction) -> None:
        if not self._reader.model.config.keyed:
            self._note(self._reader.read(grid[None], correction).chips[0])
        grid = correction.apply(grid)
        detail = np.empty_like(grid)
        for plane, target in zip(grid, detail, strict=True):
            cv2.subtract(plane, cv2.blur(plane, (9, 9)), target)
        thumbnail = cv2.resize(grid[0], (2 * _THUMBNAIL, 2 * _THUMBNAIL), interpolation=cv2.INTER_AREA)
        self._ahead.append(_Frame(detail, thumbnail, correction))
        if len(self._ahead) > _REACH:
            self._read_next()

    def finish(self) -> FrameNotes:
        while self._ahead:
            self._read_next()
        change, nearest = np.array(self._change), np.pad(np.array(self._nearest), _USUAL_WINDOW // 2, "reflect")
        usual = np.median(np.lib.stride_tricks.sliding_window_view(nearest, _USUAL_WINDOW), 1)
        novelty = np.log(np.maximum((change + 1) / (usual + 1), 1))
        is_copy = change < 2 * _COPY_RATIO * usual
        is_copy[0] = False
        return FrameNotes(np.frombuffer(self._chips, np.int8).reshape(len(change), -1), novelty, is_copy)

    def _read_next(self) -> None:
        frame = self._ahead.popleft()
        neighbours = [_likest(frame, list(side)) for side in (self._behind, self._ahead) if side]
        self._change.append(frame.distance(self._behind[-1]) if self._behind else 0)
        self._nearest.append(min((frame.distance(other) for other in neighbours), default=0))
        self._behind.append(frame)
        if self._reader.model.config.keyed:
            evidence = _PICTURE_WEIGHT * _whitened(frame.detail, _PICTURE_FLOOR)
            for neighbour in neighbours:
                evidence += _whitened(frame.detail - neighbour.detail, _DIFFERENCE_FLOOR)
            self._note(self._finder.slots(evidence, frame.correction.pose.shift).imag)

    def _note(self, chips: np.ndarray) -> None:
        self._chips.frombytes(np.rint(127 * chips / (np.abs(chips).max() + 1e-12)).astype(np.int8).tobytes())


def _likest(frame: _Frame, others: list[_Frame]) -> _Frame:
    """The most similar, passing over foreign frames, and over copies, which would cancel the index too."""
    distances = np.array([frame.distance(other) for other in others])
    usable = distances >= _COPY_RATIO * np.minimum(distances.max(), 3.0)
    return others[int(np.where(usable, distances, np.inf).argmin())]


def _whitened(detail: np.ndarray, floor: float) -> np.ndarray:
    """Each plane over its local variance, added up with the mark's polarity."""
    total = np.zeros(detail.shape[1:], np.float32)
    for plane, sign in zip(detail, POLARITY, strict=True):
        variance = cv2.sqrBoxFilter(plane, -1, (7, 7))
        variance += floor
        total += cv2.divide(plane, variance, scale=sign)
    return total
