"""Letterboxing, rotation and perspective leave the picture inside a flat border, which gives its corners."""

import cv2
import numpy as np

from flowmark.format.carriers import GRID

_FILL_TOLERANCE = 2.5
_MIN_AREA, _MAX_AREA = 0.04, 0.985
_ZOOM = 4
_FRAMES = 4


def corners_inside_border(grids: np.ndarray) -> np.ndarray | None:
    """Of the four-sided picture inside a border, if there is one, as `outlines` gives them."""
    grids = grids[:: -(-len(grids) // _FRAMES)]
    rim = np.concatenate([grids[0, :, 0], grids[0, :, -1], grids[0, :, :, 0], grids[0, :, :, -1]], 1)
    difference = np.abs(grids - np.median(rim, 1)[:, None, None]).max((0, 1))
    # An edge sample is part picture, part border; the edge itself lies where it is half of its inner neighbours.
    nearby = cv2.dilate(difference, np.ones((3, 3), np.uint8))
    share = np.where(difference > _FILL_TOLERANCE, np.minimum(difference / np.clip(0.8 * nearby, 1, None), 1), 0)
    share = np.maximum(share, cv2.erode((difference > _FILL_TOLERANCE).astype(np.float32), np.ones((3, 3), np.uint8)))
    inside = cv2.resize(share.astype(np.float32), None, fx=_ZOOM, fy=_ZOOM) > 0.5
    outlines, _ = cv2.findContours(inside.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    outlines = [outline for outline in outlines if cv2.contourArea(outline) > (4 * _ZOOM) ** 2]
    if not outlines:
        return None
    hull = cv2.convexHull(np.concatenate(outlines)).astype(np.float32)
    if len(hull) < 4 or not _MIN_AREA < cv2.contourArea(hull) / inside.size < _MAX_AREA:
        return None
    corners = (cv2.approxPolyN(hull, 4).reshape(4, 2) + 0.5) / (_ZOOM * GRID)
    return corners[np.argsort(np.arctan2(*(corners - corners.mean(0)).T[::-1]))]
