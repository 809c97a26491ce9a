"""The eight ways in which stored samples can be turned and mirrored for display."""

import struct
from dataclasses import dataclass

import av
import numpy as np


@dataclass(frozen=True)
class Orientation:
    """From stored to displayed: transpose first, then mirror."""

    transposed: bool = False
    mirrored: bool = False
    upside_down: bool = False

    @classmethod
    def of_frame(cls, frame: av.VideoFrame) -> "Orientation":
        matrix = display_matrix(frame)
        if matrix is None:
            return cls()
        a, b, _, c, d, *_ = matrix
        return cls(False, a < 0, d < 0) if abs(a) >= abs(b) else cls(True, c < 0, b < 0)

    @classmethod
    def from_exif(cls, code: object) -> "Orientation":
        return cls(code in (5, 6, 7, 8), code in (2, 3, 6, 7), code in (3, 4, 7, 8))

    def displayed(self, stored: np.ndarray) -> np.ndarray:
        """A view of `stored`, whose first two axes are rows and columns, the way it is shown."""
        return self._flipped(stored.swapaxes(0, 1) if self.transposed else stored)

    def stored(self, displayed: np.ndarray) -> np.ndarray:
        flipped = self._flipped(displayed)
        return flipped.swapaxes(0, 1) if self.transposed else flipped

    def _flipped(self, array: np.ndarray) -> np.ndarray:
        return array[:: -1 if self.upside_down else 1, :: -1 if self.mirrored else 1]


def display_matrix(frame: av.VideoFrame) -> tuple[int, ...] | None:
    data = frame.side_data.get("DISPLAYMATRIX")
    return None if data is None else struct.unpack("9i", bytes(data))
