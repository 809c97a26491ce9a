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
from flowmark.marking.scene import Scene, SceneFollower
from flowmark.media import planes
from flowmark.media.picture import Picture
from flowmark.media.reader import read_pictures
from flowmark.media.round_trip import EXACT_CONVERSION
from flowmark.schemes import scheme_of
from flowmark.training.drawn import KINDS
from flowmark.training.recipe import Recipe, Stage

Sample = dict[str, np.ndarray]
"""`frames` [T, 3, S, S] grids, `scenes` [T, 4], `signs` [T, length], and what the scheme draws of the message."""
PER_FRAME = ("frames", "scenes", "sent", "received", "signs", "index_tiles")

_FRAME_SHAPES = ((16, 9), (16, 9), (16, 9), (9, 16), (4, 3), (1, 1))
_MAX_PAN_PIXELS = 2.0
_HELD_SHARE = 0.3
_OPENING_SHARE = 0.6
_LEAD_IN_FRAMES = 16


def make_sample(data: bytes, recipe: Recipe, stage: Stage, rng: np.random.Generator) -> Sample:
    return sample_of(native_clip(data, stage.frames, recipe, rng), recipe, rng)


def sample_of(clip: Sequence[av.VideoFrame], recipe: Recipe, rng: np.random.Generator) -> Sample:
    """The clip either opens a shot or lies within one. Then it is first played to and fro, to show its motion."""
    opens, pictures = bool(rng.random() < _OPENING_SHARE), [Picture(frame) for frame in clip]
    follow = SceneFollower(start_at_cut=opens, picture_share=(recipe.window / GRID) ** 2)
    lead_in = [] if opens else (pictures + pictures[-2:0:-1]) * (_LEAD_IN_FRAMES // len(pictures))
    scenes = [follow(picture, picture.glance()) for picture in lead_in + pictures][len(lead_in) :]
    return {"frames": windows(clip, recipe.window), **random_message(recipe, len(clip), rng, scenes)}


def random_message(recipe: Recipe, frames: int, rng: np.random.Generator, scenes: Sequence[Scene] = ()) -> Sample:
    scenes = scenes or [Scene()] * frames
    word = rng.choice(np.array([-1, 1], np.float32), recipe.word_bits)
    chips = rng.choice(np.array([-1, 1], np.float32), (frames, recipe.model.index_chips))
    message = {"signs": np.hstack([np.tile(word, (frames, 1)), chips]), "scenes": np.array(scenes, np.float32)}
    return message | scheme_of(recipe.model).drawn(word, chips, scenes[-1], rng)


def windows(frames: Sequence[av.VideoFrame], side: int) -> np.ndarray:
    """The grids of yuv420p frames, at a window's size."""
    return np.array([[planes.squeezed(plane, 8, side) for plane in planes.components(frame)] for frame in frames])


def native_clip(data: bytes, frames: int, recipe: Recipe, rng: np.random.Generator) -> list[av.VideoFrame]:
    """Frames that each fill one window, in yuv420p. A still is held or panned across; a short clip is looped."""
    if recipe.drawn_share and rng.random() < recipe.drawn_share:
        draw = KINDS[rng.integers(len(KINDS))]
        pictures = [Picture.from_rgb(rgb) for rgb in draw(_usual_size(recipe, rng), frames, rng)]
    else:
        with closing(read_pictures(io.BytesIO(data))) as reader:
            pictures = list(islice(reader, frames))
    whole = recipe.window == GRID
    sources = [_planes(picture, GRID if whole else None) for picture in pictures]
    height, width = sources[0][0].shape
    size = (width, height) if whole else _window_size(width, height, len(pictures) > 1, recipe, rng)
    room = np.array([width - size[0], height - size[1]])
    corner = rng.integers(room // 2 + 1) * 2
    is_panned = len(pictures) == 1 and not whole and rng.random() > _HELD_SHARE
    pan = rng.uniform(-1, 1, 2) * _MAX_PAN_PIXELS * rng.random() * is_panned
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


def _usual_size(recipe: Recipe, rng: np.random.Generator) -> tuple[int, int]:
    shape = np.array(_FRAME_SHAPES[rng.integers(len(_FRAME_SHAPES))])
    across, down = (int(length) // 2 * 2 for length in shape / shape.min() * rng.uniform(*recipe.short_sides))
    return across, down


def _window_size(width: int, height: int, is_video: bool, recipe: Recipe, rng: np.random.Generator) -> tuple[int, int]:
    """The native pixels that a window covers: in the video's own frame, or in one of some usual shape and size."""
    frame_size = (width, height) if is_video and rng.random() < recipe.true_size_share else _usual_size(recipe, rng)
    wanted = np.array(frame_size) * recipe.window / GRID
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
