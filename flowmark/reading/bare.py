"""Regions that lack the mark while the rest of the picture shows it. Codecs do that too, so it proves no edit."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from flowmark.comparing.changes import Box, box_around
from flowmark.format.carriers import GRID
from flowmark.reading.identify import Identifier
from flowmark.reading.pose import Pose
from flowmark.reading.reader import Correction, Reader

_RUN_FRAMES, _STRIDE = 24, 3
_LEAST_MARKED_SHARE = 0.75
_LEAST_SIDE, _LEAST_AREA = 25, 0.03
"""In the grid, and as a share of it. The mask has smaller holes of its own."""
_LEGIBLE_DETAIL = (2.0, 15.0)
"""In levels. Codecs wipe the mark from flatter places, and busier ones drown it."""


@dataclass(frozen=True)
class BareRegion:
    """Frames `start` up to but not including `end`, to within a second, show no mark in `box`."""

    start: int
    end: int
    box: Box
    start_seconds: float = 0.0
    end_seconds: float = 0.0


class BareRegions:
    """Takes a scan's frames in order, and looks at the mean of each second."""

    def __init__(self, reader: Reader, identifier: Identifier) -> None:
        self._reader, self._identifier = reader, identifier
        self._found: list[BareRegion] = []
        self._grids: list[np.ndarray] = []
        self._correction = Correction()
        self._start = self._frames = 0

    def add(self, grid: np.ndarray, correction: Correction) -> None:
        last = self._correction
        is_moved = correction.box != last.box or not np.array_equal(correction.pose.shift, last.pose.shift)
        if is_moved or self._frames - self._start == _RUN_FRAMES:
            self._close_run()
        if (self._frames - self._start) % _STRIDE == 0:
            self._grids.append(correction.apply(grid))
        self._correction = correction
        self._frames += 1

    def finish(self) -> list[BareRegion]:
        self._close_run()
        return sorted(self._found, key=lambda region: region.start)

    def _close_run(self) -> None:
        if self._identifier.proofs and 2 * (self._frames - self._start) >= _RUN_FRAMES:
            for box in self._bare_boxes():
                self._extend(BareRegion(self._start, self._frames, box))
        self._start, self._grids = self._frames, []

    def _extend(self, region: BareRegion) -> None:
        for place, earlier in enumerate(self._found):
            if earlier.end == region.start and earlier.box.overlaps(region.box):
                self._found[place] = replace(earlier, end=region.end)
                return
        self._found.append(region)

    def _bare_boxes(self) -> list[Box]:
        mean, pose = np.mean(self._grids, 0), self._correction.pose
        shifted, (proof, *others) = Correction(Pose(shift=pose.shift)), self._identifier.proofs
        if others:
            soft = self._reader.read(mean[None], shifted).soft[0]
            proof = max(proof, *others, key=lambda each: float(each.agreement(soft)))
        mask, is_visible = self._reader.mask(mean, shifted, proof.word, proof.key), pose.visible() > 0.5
        if (mask[is_visible] > 0.5).mean() < _LEAST_MARKED_SHARE:
            return []
        is_bare = ((mask < 0.5) & is_visible).astype(np.uint8)
        count, labels = cv2.connectedComponents(cv2.morphologyEx(is_bare, cv2.MORPH_OPEN, np.ones((_LEAST_SIDE,) * 2)))
        luma = self._grids[len(self._grids) // 2][0]
        detail = np.sqrt(cv2.blur(np.square(luma - cv2.blur(luma, (5, 5))), (9, 9)).clip(0))
        regions, (flat, busy) = (labels == label for label in range(1, count)), _LEGIBLE_DETAIL
        return [self._in_copy(r) for r in regions if r.mean() > _LEAST_AREA and flat < np.median(detail[r]) < busy]

    def _in_copy(self, region: np.ndarray) -> Box:
        points = np.argwhere(region)[None, :, ::-1] + 0.5 - GRID / 2
        shares = cv2.perspectiveTransform(points, self._correction.pose.matrix)[0] / GRID + 0.5
        low, high = np.reshape(self._correction.box, (2, 2))
        return box_around(2 * (low + shares * (high - low)) - 1)
