"""One decoded frame or still, seen as a grid and changed on its native planes."""

from dataclasses import dataclass, field
from functools import cache

import av
import numpy as np

from flowmark.errors import InputError
from flowmark.format.carriers import GRID
from flowmark.media import planes
from flowmark.media.orientation import Orientation

_GRID_ZERO = np.array([16, 128, 128], np.float32)
_GRID_SPAN = np.array([219, 224, 224], np.float32)
BT709, _UNTAGGED, _BT601 = 1, 2, 6
_LEAST_HD_SIDES = (720, 1280)
# Red's and blue's share of luma, by FFmpeg's number for the matrix.
_LUMA_SHARES = {BT709: (0.2126, 0.0722), _BT601: (0.299, 0.114), 9: (0.2627, 0.0593)}


@cache
def grid_to_rgb(colorspace: int = _BT601) -> np.ndarray:
    """The matrix that turns a change in grid levels into one in 8-bit full-range R, G, B."""
    red, blue = _LUMA_SHARES.get(colorspace, _LUMA_SHARES[_BT601])
    green = 1 - red - blue
    from_cr, from_cb = 2 * (1 - red), 2 * (1 - blue)
    matrix = [[1, 0, from_cr], [1, -from_cb * blue / green, -from_cr * red / green], [1, from_cb, 0]]
    return np.array(matrix, np.float32) * 255 / _GRID_SPAN


_RGB_TO_GRID = np.linalg.inv(grid_to_rgb())


def shown_matrix(frame: av.VideoFrame) -> int:
    """The matrix through which players show a frame's grid. They take untagged HD for BT.709."""
    if planes.layout_of(frame.format.name).family != "yuv":
        return _BT601
    sides = zip(sorted((frame.width, frame.height)), _LEAST_HD_SIDES, strict=True)
    return BT709 if frame.colorspace == _UNTAGGED and any(side >= least for side, least in sides) else frame.colorspace


@dataclass(eq=False)
class Picture:
    """Build one with `from_frame` or `from_rgb`.

    `frame` is the decoder's own, except that formats whose samples are not whole bytes of one component each
    (NV12, YUYV, palettes, RGB565) are unpacked to planar ones.
    """

    frame: av.VideoFrame
    seconds: float = 0.0
    orientation: Orientation = field(default_factory=Orientation)
    pixel_aspect: float = 1.0
    damaged: bool = False
    """Decoded between damage and the next keyframe, so parts of it may be the decoder's guess."""

    @classmethod
    def from_frame(
        cls, frame: av.VideoFrame, *, seconds: float = 0.0, orientation: Orientation | None = None
    ) -> "Picture":
        return cls(planes.addressable(frame), seconds, orientation or Orientation.of_frame(frame))

    @classmethod
    def from_rgb(cls, rgb: np.ndarray, *, seconds: float = 0.0) -> "Picture":
        """A picture of its own copy of `rgb`."""
        if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3 or not rgb.size:
            raise InputError(f"a picture must be uint8 of shape (height, width, 3), not {rgb.dtype} {rgb.shape}")
        frame = av.VideoFrame(rgb.shape[1], rgb.shape[0], "gbrp")
        for channel, samples in enumerate(planes.components(frame)):
            samples[...] = rgb[..., channel]
        return cls(frame, seconds)

    @property
    def aspect(self) -> float:
        """Displayed width over displayed height."""
        stored = self.frame.width * self.pixel_aspect / self.frame.height
        return 1 / stored if self.orientation.transposed else stored

    @property
    def has_colour(self) -> bool:
        return self._layout.family != "grey"

    def grid(self, side: int = GRID) -> np.ndarray:
        """Y, Cb and Cr as displayed, float32 [3, side, side] in 8-bit limited-range levels."""
        grid = np.zeros((3, side, side), np.float32)
        for target, samples, (zero, gain) in zip(grid, planes.components(self.frame), self._levels(), strict=False):
            target[...] = self.orientation.displayed(planes.squeezed(samples, self._layout.bits, side))
            target -= zero
            target /= gain
        if self._layout.family == "rgb":
            grid = np.einsum("ij,jhw->ihw", _RGB_TO_GRID, grid)
        grid += _GRID_ZERO[:, None, None]
        return grid

    def add(self, residual: np.ndarray) -> float:
        """Add a grid-shaped residual in place. Returns the mean squared error caused, in 8-bit RGB levels."""
        if residual.shape != (3, GRID, GRID):
            raise ValueError(f"a residual must have shape (3, {GRID}, {GRID}), not {residual.shape}")
        is_rgb = self._layout.family == "rgb"
        if is_rgb:
            residual = np.einsum("ij,jhw->ihw", grid_to_rgb(), residual)

        self.frame.make_writable()  # The decoder may still predict later frames from these planes.
        made = np.zeros((3, *planes.PROBE_SHAPE), np.float32)
        for samples, change, (_, gain), probed in zip(
            planes.components(self.frame), residual, self._levels(), made, strict=False
        ):
            if change.any():
                native = np.multiply(self.orientation.stored(change), gain, dtype=np.float32, order="C")
                before = planes.probe(samples)
                planes.add_stretched(samples, self._layout.bits, native)
                probed[...] = (planes.probe(samples) - before) / gain
        in_rgb = made if is_rgb else grid_to_rgb(shown_matrix(self.frame)) @ made.reshape(3, -1)
        return float(np.square(in_rgb).mean())

    def glance(self) -> np.ndarray:
        """A few samples of the first component, in 8-bit levels: enough to notice motion and cuts."""
        return planes.probe(planes.components(self.frame)[0]) / np.float32(2 ** (self._layout.bits - 8))

    def rgb(self, max_side: int | None = None) -> np.ndarray:
        """uint8 [height, width, 3] as displayed, with square pixels. HDR is not tone-mapped."""
        width, height = self.frame.width * self.pixel_aspect, self.frame.height
        scale = min(1.0, max_side / max(width, height)) if max_side else 1.0
        converted = self.frame.reformat(
            max(1, round(width * scale)),
            max(1, round(height * scale)),
            "rgb24",
            interpolation=planes.ACCURATE,
            threads=1,
        )
        return self.orientation.displayed(converted.to_ndarray()).copy()

    @property
    def _layout(self) -> planes.SampleLayout:
        return planes.layout_of(self.frame.format.name)

    def _levels(self) -> list[tuple[float, float]]:
        """For each component: its native zero, and its native levels per grid level (per 8-bit level, for RGB)."""
        top, shift = 2**self._layout.bits - 1, 2 ** (self._layout.bits - 8)
        if self._layout.family == "rgb":
            return [(0, top / 255)] * 3
        if planes.is_full_range(self.frame):
            return [(0, top / 219), (128 * shift, top / 224), (128 * shift, top / 224)]
        return [(16 * shift, shift), (128 * shift, shift), (128 * shift, shift)]
