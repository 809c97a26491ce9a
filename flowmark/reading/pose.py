"""Where the mark's grid lies in a copy, and resampling the copy to undo that."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from flowmark.format.carriers import FREQUENCIES, GRID, TILE

CENTRE = (GRID - 1) / 2
_TO_CENTRED = np.array([[1, 0, -CENTRE], [0, 1, -CENTRE], [0, 0, 1]])
_FROM_CENTRED = np.linalg.inv(_TO_CENTRED)


def homography(linear: np.ndarray) -> np.ndarray:
    matrix = np.eye(3)
    matrix[:2, :2] = linear
    return matrix


def shift_phasors(shifts: np.ndarray) -> np.ndarray:
    """[..., ring, slot]: what undoes a displacement of the tile by `shifts` [..., (x, y)]."""
    angles = np.tensordot(np.asarray(shifts, np.float32), FREQUENCIES.astype(np.float32), (-1, -1))
    angles *= np.float32(2 * np.pi / TILE)
    return np.cos(angles) + 1j * np.sin(angles)


@dataclass(frozen=True, eq=False)
class Pose:
    """A copy's geometry. A crop's place is known only modulo the tile, so the shift is kept apart from the matrix."""

    matrix: np.ndarray = field(default_factory=lambda: np.eye(3))
    """Takes a point of the straightened grid to the copy's grid; both have their origin at the centre."""
    shift: np.ndarray = field(default_factory=lambda: np.zeros(2))
    """Of the tile in the straightened grid."""

    @property
    def is_unchanged(self) -> bool:
        return np.array_equal(self.matrix, np.eye(3))

    @property
    def moves(self) -> bool:
        return not self.is_unchanged or bool(self.shift.any())

    def then(self, inner: "Pose") -> "Pose":
        """The pose of a mark that has pose `inner` once this one is undone."""
        return Pose(self.matrix @ inner.matrix, inner.shift)

    def straighten_map(self, values: np.ndarray) -> np.ndarray:
        """A map in the straightened grid; 0 where the copy shows nothing."""
        return values if self.is_unchanged else self._warp(values, cv2.BORDER_CONSTANT)

    def straighten_grid(self, grid: np.ndarray) -> np.ndarray:
        if self.is_unchanged:
            return grid
        # Shrinking would fold the picture's fine texture onto the mark's band.
        across, down = 0.35 * np.sqrt(np.maximum(np.square(self.matrix[:2, :2]).sum(1) - 1, 1e-4))
        if max(across, down) > 0.3:
            grid = np.stack([cv2.GaussianBlur(plane, (0, 0), sigmaX=across, sigmaY=down) for plane in grid])
        return np.stack([self._warp(plane, cv2.BORDER_REPLICATE) for plane in grid])

    def visible(self) -> np.ndarray:
        return self.straighten_map(np.ones((GRID, GRID), np.float32))

    def _warp(self, values: np.ndarray, border: int) -> np.ndarray:
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        matrix = _FROM_CENTRED @ self.matrix @ _TO_CENTRED
        return cv2.warpPerspective(values, matrix, (GRID, GRID), flags=flags, borderMode=border)
