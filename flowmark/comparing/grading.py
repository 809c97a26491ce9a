"""Taking out of a copy whatever was done to the colours of the whole picture."""

import cv2
import numpy as np

_KNOTS = np.array([-1.1, -0.4, 0.4, 1.1], np.float32)[:, None]
_FITTED_SAMPLES = 1200
_SHOWN = 0.9


class Grading:
    """For the frames of one copy, in order and `side` samples each way. Each fit starts from the last."""

    def __init__(self, side: int) -> None:
        self.down, self.across = (np.mgrid[:side, :side].astype(np.float32).reshape(2, -1) + 0.5) / (side / 2) - 1
        self._fitted = slice(None, None, side * side // _FITTED_SAMPLES | 1)
        self._grading: np.ndarray | None = None

    def misfit(self, copy: np.ndarray, original: np.ndarray, shown: np.ndarray) -> tuple[np.ndarray, float]:
        """The copy less the original under the best grading, and what that grading changes, in RMS levels.

        It is fitted so that a small region cannot bend it.
        """
        terms, change, shown = self._terms(original), (copy - original).reshape(3, -1), shown.ravel()
        some_terms, some_change = np.ascontiguousarray(terms[:, self._fitted]), change[:, self._fitted]
        is_shown = shown[self._fitted] > _SHOWN
        grading = np.zeros((3, len(terms)), np.float32) if self._grading is None else self._grading
        for _ in range(4 if self._grading is None else 2):
            squares = np.square(some_change - grading @ some_terms).sum(0)
            typical = np.sort(squares[is_shown])[is_shown.sum() * 6 // 10] if is_shown.any() else 0
            weighted = some_terms * (is_shown / (1 + squares / (3 * typical + 1)) ** 2).astype(np.float32)
            curvature = weighted @ some_terms.T + 0.02 * np.eye(len(terms))
            grading = np.linalg.solve(curvature, weighted @ some_change.T).T.astype(np.float32)
        self._grading, graded = grading, grading @ terms
        colour_shift = np.sqrt(np.square(graded).sum(0) @ shown / (shown.sum() + 1))
        return (change - graded).reshape(copy.shape), float(colour_shift)

    def _terms(self, original: np.ndarray) -> np.ndarray:
        """Tone curves, changes of matrix and saturation, uneven lighting, and blur."""
        y, u, v = (original.reshape(3, -1) - 128) / np.array([[64], [24], [24]], np.float32)
        sharpness = cv2.Laplacian(original[0], -1).ravel() / 16
        colour = (u, v, y * u, y * v, u * u, v * v, u * v)
        radius = self.down**2 + self.across**2
        lighting = (self.across, self.down, self.across**2, self.down**2, radius * y, radius**2 * (y + 2))
        return np.vstack([np.ones_like(y), y, np.maximum(y - _KNOTS, 0), *colour, *lighting, sharpness])
