"""How well the decoded mask shows where the mark is."""

from collections.abc import Iterator
from statistics import fmean

import cv2
import numpy as np

from flowmark.evaluation import Figures
from flowmark.evaluation.protocol import Frames
from flowmark.format.carriers import GRID
from flowmark.media.picture import Picture
from flowmark.reading.reader import Correction, Reader

_STEP = 24


def mask_figures(
    original: Frames, marked: Frames, reader: Reader, word: np.ndarray, rng: np.random.Generator
) -> Figures:
    """Of single frames: the IoU when the original is put back over half, and the share that is on in the original."""
    overlaps, shares = [], []
    # Counted from the last, because a shot's first frame is marked more strongly than the rest.
    for frames in zip(original[::-_STEP], marked[::-_STEP], strict=True):
        before, after = (Picture.from_frame(frame).grid() for frame in frames)
        shares.append(float(is_on(before, reader, word).mean()))
        overlaps += [iou(is_on(np.where(kept, after, before), reader, word), kept) for kept in halves(rng)]
    return {"mask_iou": fmean(overlaps), "mask_on_unmarked": fmean(shares)}


def is_on(grid: np.ndarray, reader: Reader, word: np.ndarray) -> np.ndarray:
    return reader.mask(grid, Correction(), word) > 0.5


def iou(a: np.ndarray, b: np.ndarray) -> float:
    return float((a & b).sum() / max((a | b).sum(), 1))


def halves(rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Half of the grid: beside a line at any angle, around a box, inside a disc, and in blobs."""
    y, x = np.mgrid[:GRID, :GRID] / GRID - 0.5
    angle, (across, down) = rng.uniform(0, 2 * np.pi), rng.uniform(-0.1, 0.1, 2)
    for heights in (
        x * np.cos(angle) + y * np.sin(angle),
        np.maximum(np.abs(x - across), np.abs(y - down)),
        -np.hypot(x + across, y + down),
        cv2.resize(rng.random((4, 4)), (GRID, GRID), interpolation=cv2.INTER_CUBIC),
    ):
        yield heights > np.median(heights)
