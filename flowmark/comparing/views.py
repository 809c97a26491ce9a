"""A picture as it is compared: on the original's grid, split into bands of detail."""

import math
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from flowmark.format.carriers import GRID
from flowmark.media.picture import Picture

SKETCH, COARSE, CELLS = GRID // 2, GRID // 4, GRID // 8
"""The sides at which pictures are aligned, matched in colour, and judged."""
WHOLE = np.eye(3)
"""A placement takes points of the original to the copy's picture. Both run from -1 to 1 each way."""
CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], float)
_SKETCH_BLUR = (7, 7)
_EDGE_LEVELS = 10
_SIDE_STEP, _LARGEST_SIDE = 32, 4 * GRID
_BLACK_LEVEL, _WIDEST_BAR = 22, 0.36


def placed(placement: np.ndarray, points: np.ndarray) -> np.ndarray:
    return cv2.perspectiveTransform(points[None].astype(float), placement)[0]


def to_pixels(width: float, height: float) -> np.ndarray:
    """From the coordinates of a placement to those of a picture's samples."""
    return np.array([[width / 2, 0, (width - 1) / 2], [0, height / 2, (height - 1) / 2], [0, 0, 1]])


def shrunk(values: np.ndarray, side: int) -> np.ndarray:
    return cv2.resize(values, (side, side), interpolation=cv2.INTER_AREA)


class GridView:
    """`shown` is 1 where the picture has content, at the sketch's size; None stands for everywhere."""

    def __init__(self, grid: np.ndarray, shown: np.ndarray | None = None) -> None:
        self.luma, self.shown = grid[0].copy(), shown
        self._half = cv2.pyrDown(self.luma)
        self.planes = np.stack([shrunk(each, SKETCH) for each in grid])
        """Y, Cb and Cr at the sketch's size."""
        self.coarse = np.stack([cv2.pyrDown(each) for each in (self._half, *self.planes[1:])])
        self.sketch = np.tanh((self._half - cv2.blur(self._half, _SKETCH_BLUR)) / _EDGE_LEVELS)
        """Edges and texture, with the strong ones held down. Grading leaves it much as it is."""

    @cached_property
    def bands(self) -> tuple[np.ndarray, np.ndarray]:
        """The luma's middle and finest detail."""
        return self._half - cv2.blur(self._half, (3, 3)), self.luma - cv2.blur(self.luma, (3, 3))

    def thumbnail(self) -> np.ndarray:
        small = shrunk(self.coarse[0], CELLS)
        return np.tanh((small - cv2.blur(small, _SKETCH_BLUR)) / (2 * _EDGE_LEVELS)).ravel()


@dataclass
class Bars:
    """Black bars on opposite edges of a copy, as shares of its width and height. They only ever narrow."""

    across: float = _WIDEST_BAR
    down: float = _WIDEST_BAR

    def narrow_to(self, luma: np.ndarray) -> None:
        self.across, self.down = (
            share and min(share, _dark_share(luma.max(axis))) for axis, share in enumerate((self.across, self.down))
        )

    def lit_share(self, original_luma: np.ndarray) -> float:
        """Of the picture, without the bars that are black in the original too."""
        shares = enumerate((self.across, self.down))
        return math.prod(1 - 2 * (share and min(share, _dark_share(original_luma.max(axis)))) for axis, share in shares)

    def added_to(self, original_luma: np.ndarray) -> tuple[float, float]:
        """Those that the original did not have."""
        across, down = (
            share * (share > _dark_share(original_luma.max(axis)) + 2 / GRID)
            for axis, share in enumerate((self.across, self.down))
        )
        return across, down


def _dark_share(brightest: np.ndarray) -> float:
    lit = np.flatnonzero(brightest > _BLACK_LEVEL)
    return int(min(lit[0], len(brightest) - 1 - lit[-1])) / len(brightest) if len(lit) else 0.5


class CopyFrame:
    """One picture of a copy, seen under any placement."""

    def __init__(self, picture: Picture, bars: Bars) -> None:
        self.picture, self._bars = picture, bars
        self._grids: dict[int, np.ndarray] = {}

    def view(self, placement: np.ndarray) -> GridView:
        if np.array_equal(placement, WHOLE):
            grid = self._grid(GRID)
            return GridView(grid, self._shown(placement) if self._bars.across or self._bars.down else None)
        # Squeezed about as much as the original was, the two keep the same detail.
        spans = np.linalg.norm(placement[:2, :2] / placement[2, 2], axis=1)
        side = int(np.clip(_SIDE_STEP * round(GRID / spans.min() / _SIDE_STEP), _SIDE_STEP, _LARGEST_SIDE))
        grid = self._grid(side)
        across, down = 0.3 * np.sqrt(np.maximum(np.square(spans * side / GRID) - 1, 1e-3))
        if max(across, down) > 0.3:
            grid = np.stack([cv2.GaussianBlur(plane, (0, 0), sigmaX=across, sigmaY=down) for plane in grid])
        matrix = to_pixels(side, side) @ placement @ np.linalg.inv(to_pixels(GRID, GRID))
        planes = [
            cv2.warpPerspective(plane, matrix, (GRID, GRID), None, kind | cv2.WARP_INVERSE_MAP, cv2.BORDER_REPLICATE)
            for plane, kind in zip(grid, (cv2.INTER_CUBIC, cv2.INTER_LINEAR, cv2.INTER_LINEAR), strict=True)
        ]
        return GridView(np.stack(planes), self._shown(placement))

    def _grid(self, side: int) -> np.ndarray:
        if side not in self._grids:
            self._grids[side] = self.picture.grid(side)
            self._bars.narrow_to(self._grids[side][0])
        return self._grids[side]

    def _shown(self, placement: np.ndarray) -> np.ndarray:
        """Without the rim, into which whatever lies beyond it is blurred."""
        lit = np.diag([1 - 2 * self._bars.across, 1 - 2 * self._bars.down, 1])
        matrix = to_pixels(GRID, GRID) @ np.linalg.inv(lit) @ placement @ np.linalg.inv(to_pixels(SKETCH, SKETCH))
        flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
        shown = cv2.warpPerspective(np.ones((GRID, GRID), np.float32), matrix, (SKETCH, SKETCH), flags=flags)
        return cv2.erode(shown, np.ones(_SKETCH_BLUR, np.uint8), borderValue=float(np.array_equal(placement, WHOLE)))
