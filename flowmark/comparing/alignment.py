"""How far a copy's frame is from frames of the original, and the placement that brings it nearest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from flowmark.comparing.views import CELLS, CORNERS, SKETCH, WHOLE, CopyFrame, GridView, placed, shrunk, to_pixels
from flowmark.media.picture import Picture

_BLANK_ENERGY = 4e-3
"""Of a sketch of 0.6 levels, which is what the mark and a codec leave in a blank picture."""
_KEPT_CORRELATION, _KEPT_SHARE, _LEAST_TEXTURED_CELLS = 0.85, 0.25, 12
_LEAST_SHOWN = 0.04
_SETTLED_SAMPLES, _SAME_SAMPLES = 0.03, 0.12
_MOST_STEPS = 8
_DOWN, _ACROSS = (np.mgrid[:SKETCH, :SKETCH].astype(np.float32).reshape(2, -1) + 0.25) / (SKETCH / 2) - 1
_LANDMARKS, _LEAST_INLIERS, _INLIER_PIXELS = 800, 8, 2.5
_MIRROR = np.diag([-1.0, 1, 1])
_QUARTER_TURN = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])


def distances(copy: GridView, originals: Sequence[GridView], *, shaken: bool = False) -> np.ndarray:
    """One less the correlation of the sketches: 0 for the same picture, and about 1 for another.

    If `shaken`, it is what would remain after the best small change of placement.
    """
    if copy.shown is not None and copy.shown.mean() < _LEAST_SHOWN:
        return np.ones(len(originals))
    own, others = copy.sketch.ravel(), np.stack([view.sketch.ravel() for view in originals])
    if copy.shown is not None:
        own, others = own * copy.shown.ravel(), others * copy.shown.ravel()
    blank = _BLANK_ENERGY * (own.size if copy.shown is None else float(copy.shown.sum()))
    own_energy, energies = own @ own + blank, np.einsum("ij,ij->i", others, others) + blank
    found = 1 - (others @ own + blank) / np.sqrt(own_energy * energies)
    if shaken:
        motions = _motions(copy) if copy.shown is None else _motions(copy) * copy.shown.ravel()
        pulls = (others @ motions.T) / np.sqrt(energies)[:, None] - motions @ own / np.sqrt(own_energy)
        found -= np.sum(pulls * np.linalg.solve(_damped(motions @ motions.T), pulls.T).T, 1) / 2
    return np.maximum(found, 0)


def outline_distance(copy: GridView, original: GridView) -> float:
    """As `distances`, of the largest shapes alone, which no codec removes."""
    shown = 1 if copy.shown is None else shrunk(copy.shown, CELLS).ravel()
    own, other, blank = copy.thumbnail() * shown, original.thumbnail() * shown, _BLANK_ENERGY * CELLS**2
    return float(1 - (own @ other + blank) / np.sqrt((own @ own + blank) * (other @ other + blank)))


def shares_a_part(copy: GridView, original: GridView) -> bool:
    """Whether a fair share of the original's detail is in its place, whatever covers the rest."""
    a, b = (view.sketch * (1 if copy.shown is None else copy.shown) for view in (copy, original))
    own, other, both = (shrunk(product, CELLS // 2) for product in (a * a, b * b, a * b))
    textured = other > _BLANK_ENERGY
    kept = textured & (both > _KEPT_CORRELATION * np.sqrt(own * other))
    return bool(kept.sum() >= max(_KEPT_SHARE * textured.sum(), _LEAST_TEXTURED_CELLS))


def refined(frame: CopyFrame, placement: np.ndarray, view: GridView, original: GridView) -> tuple[np.ndarray, GridView]:
    """By Gauss-Newton steps that give little weight to places where the pictures differ anyway."""
    for _ in range(_MOST_STEPS):
        shown = 1 if view.shown is None else view.shown
        gain = np.linalg.norm(view.sketch * shown) / (np.linalg.norm(original.sketch * shown) + 1e-6)
        misfit = gain * original.sketch - view.sketch
        spread = cv2.blur(misfit * misfit * shown, (9, 9))
        weights = (shown / (1 + spread / (3 * spread.mean() + 1e-9)) ** 2).ravel()
        motions = _motions(view)
        weighted = motions * weights
        step = np.linalg.solve(_damped(weighted @ motions.T), weighted @ misfit.ravel()) / (SKETCH / 2)
        before, placement = placement, placement @ (WHOLE + np.append(step, 0).reshape(3, 3))
        if not is_plausible(placement):
            return before, view
        view = frame.view(placement)
        if samples_apart(before, placement) < _SETTLED_SAMPLES:
            break
    return (WHOLE, frame.view(WHOLE)) if samples_apart(placement, WHOLE) < _SAME_SAMPLES else (placement, view)


def samples_apart(first: np.ndarray, second: np.ndarray) -> float:
    """How far the middles of the original's quarters move between two placements, in samples of a sketch."""
    return float(np.abs(placed(np.linalg.inv(first) @ second, CORNERS / 2) - CORNERS / 2).max() * SKETCH / 2)


def is_plausible(placement: np.ndarray) -> bool:
    depths = CORNERS @ placement[2, :2] + placement[2, 2]
    if not np.isfinite(placement).all() or depths.min() < 0.3 * depths.max():
        return False
    largest, smallest = np.linalg.svd(placement[:2, :2] / placement[2, 2], compute_uv=False)
    return bool(smallest > 0.08 and largest < 12)


def _motions(view: GridView) -> np.ndarray:
    """[8, samples]: how the sketch changes with each free number of a placement."""
    across, down = (cv2.Sobel(view.sketch, -1, *order, ksize=1, scale=0.5).ravel() for order in ((1, 0), (0, 1)))
    radial = -(across * _ACROSS + down * _DOWN)
    return np.stack(
        [
            *(across * _ACROSS, across * _DOWN, across),
            *(down * _ACROSS, down * _DOWN, down),
            *(radial * _ACROSS, radial * _DOWN),
        ]
    )


def _damped(curvature: np.ndarray) -> np.ndarray:
    """A lone edge pins down only some of the numbers; the others should stay as they are."""
    return curvature + (1e-3 * np.trace(curvature) / 8 + 1e-2) * np.eye(8)


def usual_placements(copy_aspect: float, original_aspect: float) -> Iterator[np.ndarray]:
    """Those that need no texture to find: stretched, fitted or filled; mirrored; and turned by quarters."""
    ratio = original_aspect / copy_aspect
    shapes = [WHOLE, np.diag([ratio, 1, 1]), np.diag([1, 1 / ratio, 1])] if abs(ratio - 1) > 0.002 else [WHOLE]
    yield from (shape @ side for shape in shapes for side in (WHOLE, _MIRROR))
    yield from (np.linalg.matrix_power(_QUARTER_TURN, turns) for turns in (1, 2, 3))


@dataclass(frozen=True)
class Landmarks:
    """A picture's SIFT features, at points in pixels, with the matrix from a placement's coordinates to those."""

    points: np.ndarray
    descriptors: Any
    to_pixels: np.ndarray

    @classmethod
    def of(cls, picture: Picture, longest_side: int, *, mirrored: bool = False) -> "Landmarks":
        grey = cv2.cvtColor(picture.rgb(longest_side), cv2.COLOR_RGB2GRAY)
        grey = cv2.createCLAHE(2.0, (4, 4)).apply(cv2.flip(grey, 1) if mirrored else grey)
        found, descriptors = cv2.SIFT.create(_LANDMARKS, contrastThreshold=0.01).detectAndCompute(grey, None)
        pixels = to_pixels(*grey.shape[::-1]) @ (_MIRROR if mirrored else WHOLE)
        return cls(np.array([each.pt for each in found], np.float32), descriptors, pixels)

    def placements_in(self, copy: "Landmarks") -> Iterator[tuple[int, np.ndarray]]:
        """A similarity and a homography, where enough landmarks agree on them, each with how many do."""
        if min(len(self.points), len(copy.points)) < _LEAST_INLIERS:
            return
        nearest = cv2.BFMatcher().knnMatch(self.descriptors, copy.descriptors, k=2)
        pairs = {best.trainIdx: best.queryIdx for best, next_ in nearest if best.distance < 0.8 * next_.distance}
        if len(pairs) < _LEAST_INLIERS:
            return
        points = self.points[list(pairs.values())], copy.points[list(pairs)]
        for matrix, inliers in (
            cv2.estimateAffinePartial2D(*points, ransacReprojThreshold=_INLIER_PIXELS),
            cv2.findHomography(*points, cv2.USAC_DEFAULT, _INLIER_PIXELS),
        ):
            if matrix is not None and inliers.sum() >= _LEAST_INLIERS:
                placement = np.linalg.inv(copy.to_pixels) @ np.vstack([matrix, WHOLE[len(matrix) :]]) @ self.to_pixels
                if is_plausible(placement):
                    yield int(inliers.sum()), placement / placement[2, 2]
