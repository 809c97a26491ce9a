"""Estimating a mark without its key, to subtract it or to copy it onto other footage."""

from collections.abc import Sequence

import cv2
import numpy as np

from flowmark.evaluation.protocol import Frames
from flowmark.format.carriers import RINGS, SLOTS, Carriers, repeat, synthesise
from flowmark.media.picture import Picture
from flowmark.model.config import amplitudes
from flowmark.model.runtime import Model
from flowmark.schemes import scheme_of

_DETAIL_SIGMA = 2.0
_LARGEST_CHANGE = 2.0
_LEVELS = (0.1, 0.2, 0.35, 0.5, 0.75, 1.0, 1.4, 2.0)
_ROUNDS = 3
_PROBE_FRAMES = 2
_COPY_LEVEL = 1.25
_KEYLESS = Carriers(np.ones((RINGS, SLOTS), np.complex64))


def grids_of(frames: Frames) -> np.ndarray:
    return np.stack([Picture.from_frame(frame).grid() for frame in frames])


def mean_detail(grids: np.ndarray) -> np.ndarray:
    """The published attack, which knows nothing of the method: what all the frames' fine detail has in common."""
    detail = np.stack([plane - cv2.GaussianBlur(plane, (0, 0), _DETAIL_SIGMA) for plane in grids.mean(0)])
    return detail.clip(-_LARGEST_CHANGE, _LARGEST_CHANGE)


class InformedAttacker:
    """Has the weights and the format, which are public, and a marked clip. The decoder's evidence needs no key."""

    def __init__(self, model: Model, grids: np.ndarray) -> None:
        self._model, self._grids = model, grids
        self._readings = self._read(grids)

    def removal(self) -> list[np.ndarray]:
        """For each frame, the change that cancels the mean pattern. Each round goes for what the last one left."""
        changes = np.zeros_like(self._grids)
        for _ in range(_ROUNDS):
            changes = self._cancelled(changes)
        return list(changes)

    def _cancelled(self, changes: np.ndarray) -> np.ndarray:
        left = self._read(self._grids + np.rint(changes)).mean(0)
        residuals = self._residuals(self._grids, [left] * len(changes))
        probe = slice(None, None, -(-len(changes) // _PROBE_FRAMES))

        def evidence_at(level: float) -> float:
            readings = self._read(self._grids[probe] + np.rint(changes[probe] - level * residuals[probe]))
            return float(abs(np.vdot(left, readings.mean(0)).real))

        return changes - min(_LEVELS, key=evidence_at) * residuals

    def forgery(self, grids: np.ndarray, *, frame_by_frame: bool) -> list[np.ndarray]:
        """Changes for as many other frames, or fewer. Frame by frame, each gets its own frame's index too."""
        readings = list(self._readings[: len(grids)]) if frame_by_frame else [self._readings.mean(0)] * len(grids)
        return list(_COPY_LEVEL * self._residuals(grids, readings))

    def _read(self, grids: np.ndarray) -> np.ndarray:
        return _KEYLESS.demodulate(self._model.decode(grids).evidence[:, 0])

    def _residuals(self, grids: np.ndarray, readings: Sequence[np.ndarray]) -> np.ndarray:
        spectrum = amplitudes(self._model.config.word_spectrum)
        patterns = repeat(synthesise(spectrum * np.exp(1j * np.angle(readings)))).astype(np.float32)
        gains = self._model.embed(grids, patterns[:, None]).output
        return np.stack(list(map(scheme_of(self._model.config).change, gains, patterns[:, None])))
