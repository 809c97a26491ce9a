"""Where a picture may lie inside another: four long straight edges that stay put and meet at their ends."""

from collections.abc import Sequence
from itertools import combinations

import cv2
import numpy as np

from flowmark.format.carriers import GRID
from flowmark.reading.pose import Pose
from flowmark.reading.samples import Box, Sample

_SIDE = 2 * GRID
_FRAMES = 4
_SLOPES = np.arange(-40, 41) / GRID
_LINES = 14
_LEAST_LENGTH = 0.12 * _SIDE
_LEAST_COVER = 0.4
"""The share of each side along which an edge must show."""
_FLAT_STEP = 0.4
"""In levels, between neighbours."""
_BEZEL = 0.06 * _SIDE
_CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], np.float32) * GRID / 2


def outlines(samples: Sequence[Sample], count: int) -> list[np.ndarray]:
    """The clearest, each as corners [4, (x, y)] clockwise from the top left, in shares of the picture."""
    # Whatever moves is blurred in the mean, and the outline is not.
    mean = np.mean([sample.picture.grid(_SIDE) for sample in samples[:: -(-len(samples) // _FRAMES)]], 0)
    rows, row_cover = _lines(mean)
    columns, column_cover = _lines(np.ascontiguousarray(mean.transpose(0, 2, 1)))
    (y0, dy), (x0, dx) = rows.T[:, :, None], columns.T[:, None]
    x = (x0 + dx * y0) / (1 - dx * dy)
    crossings = np.stack([x, y0 + dy * x], -1)

    row_pairs, column_pairs = (np.array(list(combinations(range(len(each)), 2))) for each in (rows, columns))
    top, bottom = row_pairs.repeat(len(column_pairs), 0).T
    left, right = np.tile(column_pairs, (len(row_pairs), 1)).T
    corners = crossings[np.stack([top, top, bottom, bottom], 1), np.stack([left, right, right, left], 1)]
    places = np.rint(corners).astype(int).clip(0, _SIDE)
    sides = [(top, 0, 1, 0), (bottom, 3, 2, 0), (left, 0, 3, 1), (right, 1, 2, 1)]
    score, is_closed = np.zeros(len(corners)), np.ones(len(corners), bool)
    for line, first, last, axis in sides:
        cover, start, end = (row_cover, column_cover)[axis], places[:, first, axis], places[:, last, axis]
        is_rim = (line == 0) | (line == len(cover) - 1)
        shown = np.where(is_rim, 0, cover[line, end] - cover[line, start] - _LEAST_COVER * (end - start))
        score += shown
        is_closed &= (shown >= 0) & (end - start >= _LEAST_LENGTH)
    # A page or a player has clearer edges than the picture in it, but is mostly flat.
    score *= _detailed_share(mean[0], places.min(1), places.max(1))
    order = np.argsort(-score)
    corners, found = corners[order[(is_closed & (score > 0))[order]]], list[np.ndarray]()
    while len(corners) and len(found) < count:
        # A screen's bezel or a player's frame gives a second outline just outside the picture's own.
        is_near = np.abs(corners - corners[0]).max((1, 2)) < _BEZEL
        innermost = min(np.flatnonzero(is_near), key=lambda n: cv2.contourArea(corners[n].astype(np.float32)))
        found += [corners[n] / _SIDE for n in dict.fromkeys((0, int(innermost)))]
        corners = corners[~is_near]
    centred = _centred(rows, row_cover, 1) + _centred(columns, column_cover, 0)
    return found[:count] + [new for new in centred if not any(np.allclose(new, old) for old in found[:count])]


def _detailed_share(luma: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Of each box between corners [N, (x, y)]. Lone edges are no detail."""
    steps = np.abs(luma[1:, 1:] - luma[1:, :-1] - luma[:-1, 1:] + luma[:-1, :-1]) + np.minimum(
        np.abs(luma[1:, 1:] - luma[1:, :-1]), np.abs(luma[1:, 1:] - luma[:-1, 1:])
    )
    is_detailed = cv2.blur((steps > _FLAT_STEP).astype(np.float32), (7, 7)) > 0.3
    sums = cv2.integral(np.pad(is_detailed, (0, 1)).astype(np.uint8))
    (left, top), (right, bottom) = low.T, high.T
    detailed = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    return (detailed + 1) / ((high - low).prod(1) + 1)


def _centred(lines: np.ndarray, cover: np.ndarray, axis: int) -> list[np.ndarray]:
    """A picture set over its own blur has faint edges, but they are level and mirror each other about the middle."""
    heights, shown = lines[1:-1, 0] / _SIDE, np.where(lines[1:-1, 1] == 0, cover[1:-1, -1], 0)
    is_pair = (np.abs(heights[:, None] + heights - 1) < 2.5 / _SIDE) & (
        heights - heights[:, None] > _LEAST_LENGTH / _SIDE
    )
    scores = is_pair * np.minimum.outer(shown, shown)
    if not scores.any():
        return []
    corners = _CORNERS / GRID + 0.5
    corners[:, axis] = heights[list(divmod(scores.argmax(), len(scores)))][corners[:, axis].astype(int)]
    return [corners]


def framing(corners: np.ndarray) -> tuple[Box, Pose]:
    """The box to cut out, and the pose that then stretches an outline over the grid."""
    low, high = corners.min(0).clip(0, 1), corners.max(0).clip(0, 1)
    inside = (((corners - low) / (high - low) - 0.5) * GRID).astype(np.float32)
    is_upright = np.abs(inside - _CORNERS).max() < 0.1
    pose = Pose() if is_upright else Pose(cv2.getPerspectiveTransform(_CORNERS, inside))
    return Box(*low.tolist(), *high.tolist()), pose


def _lines(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Nearly level lines from top to bottom, the rims included, as (height at the left, slope).

    With each, the running count of the columns in which an edge shows on it.
    """
    steps = np.sum([np.abs(cv2.blur(plane[2:] - plane[:-2], (7, 1))) for plane in picture], 0)
    is_peak = (steps == cv2.dilate(steps, np.ones((3, 1), np.uint8))) & (steps > 1.6 * cv2.blur(steps, (1, 13)) + 1.5)
    is_peak[:3] = is_peak[-3:] = False
    row, column = np.nonzero(is_peak)
    above, peak, below = (steps[row + offset, column] for offset in (-1, 0, 1))
    x, y = column + 0.5, row + 1.5 + (below - above) / (2 * (peak - np.minimum(above, below)) + 1e-6)
    heights = y[:, None].astype("f4") - np.outer(x - _SIDE / 2, _SLOPES).astype("f4")
    cells = (heights + _SIDE / 2).astype(np.int32) + 2 * _SIDE * np.arange(len(_SLOPES), dtype=np.int32)
    votes, unused = np.bincount(cells.ravel(), minlength=2 * _SIDE * len(_SLOPES)), np.ones(len(x), bool)
    lines = [(0.0, 0.0), (float(_SIDE), 0.0)]
    for _ in range(_LINES):
        paired = votes[:-1] + votes[1:]
        if paired.max() < _LEAST_COVER * _LEAST_LENGTH:
            break
        slope, cell = divmod(int(paired.argmax()), 2 * _SIDE)
        misses = np.abs(heights[:, slope] + _SIDE / 2 - cell - 1)
        lines.append(_fitted(x[unused & (misses <= 1)], y[unused & (misses <= 1)]))
        taken = unused & (misses < 2)
        np.subtract.at(votes, cells[taken].ravel(), 1)
        unused &= ~taken
    lines[2:] = sorted(lines[2:], key=lambda line: line[0] + line[1] * _SIDE / 2)
    lines.append(lines.pop(1))
    shows = np.zeros((len(lines), _SIDE + 1))
    for shown, (height, tilt) in zip(shows, lines, strict=True):
        shown[1 + column[np.abs(y - height - tilt * x) < 1]] = 1
    return np.array(lines), shows.cumsum(1)


def _fitted(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Exactly level if most of the points are, since an overlay's edges are, and stray points would tilt it."""
    level = float(np.median(y))
    if np.mean(np.abs(y - level) < 0.3) > 0.6:
        return level, 0.0
    slope, height = np.polyfit(x, y, 1)
    return float(height), float(slope)
