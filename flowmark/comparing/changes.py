"""From each frame's odds of an edit to changes with frames and a box."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from flowmark.comparing.views import CELLS, CORNERS, placed

SUSPECT_LOG_ODDS = 0.0
PROVING_LOG_ODDS = 6.0
"""In a frame that is little worn. `benchmarks/fit_differences.py` shows what untouched copies reach."""
_WORN_DISTANCE, _WEAR_LOG_ODDS = 0.04, 3.0
_FRAMES_THAT_ADD = 10
_EDGE_SHARE, _EDGE_CELLS = 0.45, 0.35
"""The cells on a patch's edge are only partly in it."""
_LONGEST_GAP = 3
_MOST_SUSPECTS = 6


class Box(NamedTuple):
    """In fractions of a picture."""

    x: float
    y: float
    width: float
    height: float

    def corners(self) -> np.ndarray:
        """In a placement's coordinates."""
        return 2 * np.array([self.x, self.y]) - 1 + (CORNERS + 1) * [self.width, self.height]

    def overlaps(self, other: "Box") -> bool:
        """By a third of the smaller one."""
        width = min(self.x + self.width, other.x + other.width) - max(self.x, other.x)
        height = min(self.y + self.height, other.y + other.height) - max(self.y, other.y)
        return 3 * max(width, 0) * max(height, 0) >= min(self.width * self.height, other.width * other.height)


def box_around(points: np.ndarray) -> Box:
    """Of points in a placement's coordinates, cut to the picture."""
    (left, top), (right, bottom) = (((extreme(points, 0) + 1) / 2).clip(0, 1).tolist() for extreme in (np.min, np.max))
    return Box(*(round(each, 4) for each in (left, top, right - left, bottom - top)))


@dataclass(frozen=True)
class Change:
    """Frames `start` up to but not including `end` of the copy differ from the original within `box`."""

    start: int
    end: int
    box: Box
    """Of the copy's picture."""
    clearest: int
    """The frame that shows it best."""
    original_frame: int = 0
    original_box: Box | None = None
    """The same frame and place in the original."""
    start_seconds: float = 0.0
    end_seconds: float = 0.0


def proving_log_odds(distance: float) -> float:
    """A codec that is far out of bits can wreck one part of a frame and spare the rest, so there it takes more."""
    return PROVING_LOG_ODDS + _WEAR_LOG_ODDS * math.log(max(distance / _WORN_DISTANCE, 1))


class Suspect(NamedTuple):
    position: int
    log_odds: float
    box: Box


def find_suspects(position: int, log_odds: np.ndarray, placement: np.ndarray) -> list[Suspect]:
    """The patches of one frame that look edited. A patch is as large as the part of it that stands out most."""
    if log_odds.max() <= SUSPECT_LOG_ODDS:
        return []
    count, labels = cv2.connectedComponents((log_odds > 0).astype(np.uint8))
    suspects = []
    for label in range(1, count):
        values = np.sort(log_odds[labels == label])[::-1]
        if values[0] > SUSPECT_LOG_ODDS:
            down, across = np.nonzero((labels == label) & (log_odds > _EDGE_SHARE * values[0]))
            edges = [(cells.min() + _EDGE_CELLS, cells.max() + 1 - _EDGE_CELLS) for cells in (across, down)]
            corners = list(product(*edges))
            box = box_around(placed(placement, np.array(corners) / (CELLS / 2) - 1))
            suspects.append(Suspect(position, float(values[:4].sum() / max(len(values[:4]), 2)), box))
    return sorted(suspects, key=lambda suspect: -suspect.log_odds)[:_MOST_SUSPECTS]


@dataclass
class Trail:
    """Suspects at about one place in frames that follow each other."""

    suspects: list[Suspect] = field(default_factory=list)

    @property
    def log_odds(self) -> float:
        """Frames share their errors, so several say only a little more than one."""
        odds = np.sort(list(self._best_by_frame().values()))[::-1][:_FRAMES_THAT_ADD]
        counts = np.arange(1, len(odds) + 1)
        return float((np.cumsum(odds) / counts + 1.5 * np.log(counts)).max())

    def change(self) -> Change:
        """A codec carries traces of an edit into the frames beside it, so only the clear part counts."""
        peak = max(self.suspects, key=lambda suspect: suspect.log_odds)
        clear = [each for each in self.suspects if each.log_odds >= min(0.4 * peak.log_odds, PROVING_LOG_ODDS)]
        edges = np.array([(b.x, b.y, b.x + b.width, b.y + b.height) for b in (each.box for each in clear)])
        corners = np.array([np.quantile(edges[:, :2], 0.1, axis=0), np.quantile(edges[:, 2:], 0.9, axis=0)])
        return Change(clear[0].position, clear[-1].position + 1, box_around(2 * corners - 1), peak.position)

    def _best_by_frame(self) -> dict[int, float]:
        return {each.position: each.log_odds for each in sorted(self.suspects, key=lambda each: each.log_odds)}


def link_suspects(suspects: Iterable[Suspect]) -> Iterator[Trail]:
    """`suspects` come in order of position."""
    open_trails: list[Trail] = []
    for suspect in suspects:
        horizon = suspect.position - _LONGEST_GAP - 1
        yield from (trail for trail in open_trails if trail.suspects[-1].position < horizon)
        open_trails = [trail for trail in open_trails if trail.suspects[-1].position >= horizon]
        near = (t for t in open_trails if any(each.box.overlaps(suspect.box) for each in t.suspects[-_LONGEST_GAP:]))
        if (trail := next(near, None)) is None:
            open_trails.append(trail := Trail())
        trail.suspects.append(suspect)
    yield from open_trails
