"""What was done to the whole picture. None of it is an edit."""

import math
from dataclasses import dataclass

import numpy as np

from flowmark.comparing.changes import Box, box_around
from flowmark.comparing.views import CORNERS, placed
from flowmark.media.picture import Picture

_NOTICEABLE_SHARE, _NOTICEABLE_DEGREES, _NOTICEABLE_LEVELS = 0.012, 0.3, 2.5


@dataclass(frozen=True)
class Treatment:
    """Each is None or False where nothing was done. Boxes are in fractions of a picture."""

    scale: tuple[float, float] | None = None
    """Across and down."""
    crop: Box | None = None
    """The part of the original that is left."""
    borders: Box | None = None
    """Where the picture lies in the copy. Whatever surrounds it was not compared."""
    mirrored: bool = False
    rotation_degrees: float | None = None
    """Clockwise."""
    perspective: bool = False
    moving: bool = False
    """The framing zooms, pans or shakes; the rest describes its middle."""
    colour: float | None = None
    """The change in RMS levels."""
    frame_rate: tuple[float, float] | None = None
    """The original's and the copy's."""


def displayed_size(picture: Picture) -> tuple[float, float]:
    size = picture.frame.width * picture.pixel_aspect, float(picture.frame.height)
    return (size[1], size[0]) if picture.orientation.transposed else size


def describe_treatment(
    placements: np.ndarray,
    sizes: tuple[tuple[float, float], tuple[float, float]],
    bars: tuple[float, float],
    colour_shifts: np.ndarray,
    rates: tuple[float, float] | None,
) -> Treatment:
    """From each matched frame's placement and change of colour. `sizes` and `rates` give the original's first."""
    middles = np.stack([placed(each, CORNERS / 2) for each in placements])
    wander = np.abs(middles - np.median(middles, 0)).max((1, 2))
    placement = placements[wander.argmin()] / placements[wander.argmin(), 2, 2]
    lit = CORNERS * (1 - 2 * np.array(bars))
    crop = box_around(placed(np.linalg.inv(placement), lit))
    borders = box_around(placed(placement, CORNERS).clip(lit[0], lit[2]))
    linear = np.diag(sizes[1]) @ (placement[:2, :2] - np.outer(placement[:2, 2], placement[2, :2])) / sizes[0]
    mirrored = bool(np.linalg.det(linear) < 0)
    across, down = np.linalg.norm(linear, axis=0).tolist()
    degrees = math.degrees(math.atan2(-linear[0, 1], linear[1, 1]))
    colour = float(np.quantile(colour_shifts, 0.8))
    return Treatment(
        scale=(round(across, 3), round(down, 3)) if max(abs(across - 1), abs(down - 1)) > _NOTICEABLE_SHARE else None,
        crop=crop if min(crop.width, crop.height) < 1 - _NOTICEABLE_SHARE else None,
        borders=borders if min(borders.width, borders.height) < 1 - _NOTICEABLE_SHARE else None,
        mirrored=mirrored,
        rotation_degrees=round(degrees, 1) if abs(degrees) > _NOTICEABLE_DEGREES else None,
        perspective=bool(np.abs(placement[2, :2]).max() > _NOTICEABLE_SHARE),
        moving=bool(np.quantile(wander, 0.7) > _NOTICEABLE_SHARE / 3),
        colour=round(colour, 1) if colour > _NOTICEABLE_LEVELS else None,
        frame_rate=rates and (round(rates[0], 3), round(rates[1], 3)),
    )
