"""From a shard row to a training sample: a few frames, a random message and, for a keyed model, a random key."""

import io
from collections.abc import Sequence
from contextlib import closing
from itertools import islice

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, Colorspace

from flowmark.format.carriers import GRID
from flowmark.media import planes
from flowmark.media.picture import Picture
from flowmark.media.reader import read_pictures
from flowmark.media.round_trip import EXACT_CONVERSION
from flowmark.schemes import scheme_of
from flowmark.training.recipe import Recipe, Stage

Sample = dict[str, np.ndarray]
"""`frames` [T, 3, S, S] grids, `signs` [T, length], `phases` [ring, slot], `word_tile`, `index_tiles` [T, 64, 64]."""

_FRAME_SHAPES = ((16, 9), (16, 9), (16, 9), (9, 16), (4, 3), (1, 1))
_SHORT_SIDES = (420, 1200)
_MAX_PAN_PIXELS = 2.0


def make_sample(data: bytes, recipe: Recipe, stage: Stage, rng: np.random.Generator) -> Sample:
    clip = native_clip(data, stage.frames, recipe, rng)
    return {"frames": windows(clip, recipe.window), **random_message(recipe, stage.frames, rng)}


def random_message(recipe: Recipe, frames: int, rng: np.random.Generator) -> Sample:
    word = rng.choice(np.array([-1, 1], np.float32), recipe.word_bits)
    chips = rng.choice(np.array([-1, 1], np.float32), (frames, recipe.model.index_chips))
    return {"signs": np.hstack([np.tile(word, (frames, 1)), chips])} | scheme_of(recipe.model).drawn(word, chips, rng)


def windows(frames: Sequence[av.VideoFrame], side: int) -> np.ndarray:
    """The grids of yuv420p frames, at a window's size."""
    return np.array([[planes.squeezed(plane, 8, side) for plane in planes.components(frame)] for frame in frames])


def native_clip(data: bytes, frames: int, recipe: Recipe, rng: np.random.Generator) -> list[av.VideoFrame]:
    """Frames that each fill one window, in yuv420p. A still is panned across; a short clip is looped."""
    with closing(read_pictures(io.BytesIO(data))) as reader:
        pictures = list(islice(reader, frames))
    whole = recipe.window == GRID
    sources = [_planes(picture, GRID if whole else None) for picture in pictures]
    height, width = sources[0][0].shape
    size = (width, height) if whole else _window_size(width, height, recipe.window, rng)
    room = np.array([width - size[0], height - size[1]])
    corner = rng.integers(room // 2 + 1) * 2
    pan = rng.uniform(-1, 1, 2) * _MAX_PAN_PIXELS * rng.random() * (len(pictures) == 1 and not whole)
    mirrored = rng.random() < 0.5
    return [_cut(sources[n % len(sources)], corner + n * pan, size, mirrored) for n in range(frames)]


def _planes(picture: Picture, side: int | None) -> list[np.ndarray]:
    frame = picture.frame
    width, height = (side or max(length // 2 * 2, 16) for length in (frame.width, frame.height))
    from_rgb = frame.format.is_rgb or frame.format.has_palette
    converted = frame.reformat(
        width,
        height,
        "yuv420p",
        dst_colorspace=Colorspace.ITU601 if from_rgb else None,
        dst_color_range=ColorRange.MPEG if planes.is_full_range(frame) else None,
        interpolation=EXACT_CONVERSION,
        threads=1,
    )
    return planes.components(converted)


def _window_size(width: int, height: int, window: int, rng: np.random.Generator) -> tuple[int, int]:
    """The native pixels that a window covers in a frame of some usual shape and size."""
    shape = np.array(_FRAME_SHAPES[rng.integers(len(_FRAME_SHAPES))])
    wanted = shape / shape.min() * rng.uniform(*_SHORT_SIDES) * window / GRID
    wanted *= min(1, width / wanted[0], height / wanted[1])
    across, down = (max(int(length) // 2 * 2, 16) for length in wanted)
    return across, down


def _cut(source: list[np.ndarray], corner: np.ndarray, size: tuple[int, int], mirrored: bool) -> av.VideoFrame:
    frame = av.VideoFrame(*size, "yuv420p")
    for plane, target, step in zip(source, planes.components(frame), (1, 2, 2), strict=True):
        (x, y), (height, width) = corner / step, target.shape
        if np.all(corner % 2 == 0) and corner.min() >= 0 and y + height <= len(plane) and x + width <= plane.shape[1]:
            part = plane[int(y) : int(y) + height, int(x) : int(x) + width]
        else:
            shift = np.array([[1, 0, -x], [0, 1, -y]])
            part = cv2.warpAffine(plane, shift, (width, height), borderMode=cv2.BORDER_REFLECT)
        target[...] = cv2.flip(part, 1) if mirrored else part
    return frame
