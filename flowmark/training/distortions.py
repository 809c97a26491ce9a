"""The training distortions of the paper's section 7, except the video codecs (`flowmark.media.round_trip`).

Each draws one set of parameters for a whole clip, [T, 3, H, W] RGB in [0, 1]. Severity 1 gives the paper's range and
0 the identity, or nearly. Where the paper says only "high" or "low", the range is our choice.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from kornia import color, enhance, filters
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

ClipDistortion = Callable[[Tensor, float, Generator], Tensor]


def _around(centre: float, spread: float, severity: float, rng: Generator) -> float:
    return centre + severity * rng.uniform(-spread, spread)


def _one_of(mild_to_harsh: Sequence[int], severity: float, rng: Generator) -> int:
    """The harsher choices open up as severity grows."""
    return mild_to_harsh[int(severity * rng.random() * len(mild_to_harsh))]


def _straight_through(rgb: Tensor, distorted: Tensor, severity: float) -> Tensor:
    """Fade `distorted` in, with the gradient of the identity."""
    return rgb + severity * (distorted - rgb).detach()


def brightness(rgb: Tensor, severity: float, rng: Generator, spread: float = 0.5) -> Tensor:
    return enhance.adjust_brightness_accumulative(rgb, _around(1, spread, severity, rng))


def contrast(rgb: Tensor, severity: float, rng: Generator, spread: float = 0.5) -> Tensor:
    return enhance.adjust_contrast_with_mean_subtraction(rgb, _around(1, spread, severity, rng))


def saturation(rgb: Tensor, severity: float, rng: Generator, spread: float = 0.5) -> Tensor:
    return enhance.adjust_saturation_with_gray_subtraction(rgb, _around(1, spread, severity, rng))


def hue(rgb: Tensor, severity: float, rng: Generator, turns: float = 0.05) -> Tensor:
    # Straight through: so small a turn is close to the identity, and HSV's own gradient is slow and unstable on grey.
    turned = enhance.adjust_hue(rgb.detach().clamp(0, 1), 2 * math.pi * rng.uniform(-turns, turns) * severity)
    return _straight_through(rgb, turned, 1)


def colour_jiggle(rgb: Tensor, severity: float, rng: Generator, spread: float = 0.1, turns: float = 0.05) -> Tensor:
    """Brightness, contrast, saturation and hue together, in a random order."""
    steps = ((brightness, spread), (contrast, spread), (saturation, spread), (hue, turns))
    for position in rng.permutation(len(steps)):
        step, extent = steps[position]
        rgb = step(rgb, severity, rng, extent)
    return rgb


def greyscale(rgb: Tensor, severity: float, rng: Generator) -> Tensor:
    return color.rgb_to_grayscale(rgb).expand_as(rgb) if rng.random() < 0.5 * severity else rgb


def gaussian_blur(rgb: Tensor, severity: float, rng: Generator) -> Tensor:
    sigma = 0.1 + severity * rng.uniform(0, 1.9)
    return filters.gaussian_blur2d(rgb, _one_of((3, 5, 7), severity, rng), (sigma, sigma))


def box_blur(rgb: Tensor, severity: float, rng: Generator) -> Tensor:
    return rgb.lerp(filters.box_blur(rgb, _one_of((3, 5, 7), severity, rng), separable=True).to(rgb), severity)


def median_blur(rgb: Tensor, severity: float, rng: Generator) -> Tensor:
    return _straight_through(rgb, filters.median_blur(rgb.detach(), 3), severity)


def motion_blur(rgb: Tensor, severity: float, rng: Generator) -> Tensor:
    length = _one_of((5, 7, 9), severity, rng)
    blurred = filters.motion_blur(rgb, length, _around(0, 90, severity, rng), _around(0, 1, severity, rng))
    return rgb.lerp(blurred.to(rgb), severity)


def gaussian_noise(rgb: Tensor, severity: float, rng: Generator) -> Tensor:
    deviation = severity * float(rng.choice((0.02, 0.04, 0.08)))
    generator = torch.Generator(rgb.device).manual_seed(int(rng.integers(2**63)))
    noise = torch.randn(rgb.shape, generator=generator, device=rgb.device, dtype=rgb.dtype)
    return (rgb + deviation * noise).clamp(0, 1)


def posterize(rgb: Tensor, severity: float, rng: Generator) -> Tensor:
    bits = _one_of((8, 7, 6, 5, 4, 3), severity, rng)
    return _straight_through(rgb, enhance.posterize(rgb.detach().clamp(0, 1), bits), 1)


def rgb_shift(rgb: Tensor, severity: float, rng: Generator) -> Tensor:
    return enhance.shift_rgb(rgb, *(rgb.new_tensor([_around(0, 0.1, severity, rng)]) for _ in range(3)))


def sharpness(rgb: Tensor, severity: float, rng: Generator, factors: tuple[float, float] = (0, 2.5)) -> Tensor:
    """A factor under 1 softens and one over 1 sharpens."""
    return enhance.sharpness(rgb, 1 + severity * (rng.uniform(*factors) - 1))


def jpeg(rgb: Tensor, severity: float, rng: Generator) -> Tensor:
    quality = 100 - severity * rng.uniform(0, 60)
    return enhance.jpeg_codec_differentiable(rgb, torch.tensor([quality]))


def down_up_resize(rgb: Tensor, severity: float, rng: Generator) -> Tensor:
    scale = 1 - severity * (1 - rng.uniform(0.5, 0.85))
    size = rgb.shape[-2:]
    small = F.interpolate(rgb, [round(side * scale) for side in size], mode="bilinear", antialias=True)
    return F.interpolate(small, size, mode="bilinear")


STAGE_2_VALUEMETRIC: dict[str, ClipDistortion] = {
    "brightness": brightness,
    "contrast": contrast,
    "hue": hue,
    "saturation": saturation,
    "colour jiggle": colour_jiggle,
    "greyscale": greyscale,
    "gaussian blur": gaussian_blur,
    "box blur": box_blur,
    "median blur": median_blur,
    "gaussian noise": gaussian_noise,
    "motion blur": motion_blur,
    "posterize": posterize,
    "rgb shift": rgb_shift,
    "sharpness": sharpness,
    "jpeg": jpeg,
}

STAGE_3_VALUEMETRIC: dict[str, ClipDistortion] = {
    "brightness": partial(brightness, spread=0.1),
    "contrast": partial(contrast, spread=0.1),
    "hue": partial(hue, turns=0.01),
    "saturation": partial(saturation, spread=0.1),
    "colour jiggle": partial(colour_jiggle, spread=0.05, turns=0.01),
    "sharpness": partial(sharpness, factors=(0.5, 1.5)),
}


def window_average(frames: int, severity: float, rng: Generator) -> np.ndarray:
    """A [frames, frames] matrix whose row t blends frame t with the mean of the 2 to 4 frames around it."""
    window, blend = int(rng.integers(2, 5)), severity * rng.uniform(0.25, 0.6)
    offsets = np.arange(frames) - np.arange(frames)[:, None]
    inside = (offsets >= -(window // 2)) & (offsets < window - window // 2)
    means = inside / inside.sum(axis=1, keepdims=True)
    return ((1 - blend) * np.eye(frames) + blend * means).astype(np.float32)


def drop_frames(frames: int, severity: float, rng: Generator) -> list[int]:
    """The source position of each frame, after some were replaced by a neighbour."""
    positions = list(range(frames))
    for position in range(frames):
        neighbours = [other for other in (position - 1, position + 1) if 0 <= other < frames]
        if neighbours and rng.random() < 0.12 * severity:
            positions[position] = int(rng.choice(neighbours))
    return positions


def random_pose(severity: float, rng: Generator, min_area: float = 0.7, max_degrees: float = 0.0) -> np.ndarray:
    """A rotation, a resized crop and perhaps a flip, as the 3x3 matrix that takes a point (x, y, 1) to its new place.

    Coordinates run from -1 to 1 between the picture's edges. The flip's probability is half the severity.
    """
    area = 1 - severity * rng.uniform(0, 1 - min_area)
    widest = math.log(min(4 / 3, 1 / area))  # Any wider, and the crop would not fit in the picture.
    aspect = math.exp(rng.uniform(-widest, widest))
    width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
    x, y = rng.uniform(-1, 1, 2) * (1 - width, 1 - height)
    crop = np.array([[1 / width, 0, -x / width], [0, 1 / height, -y / height], [0, 0, 1]])

    angle = math.radians(_around(0, max_degrees, severity, rng))
    rotation = np.array([[math.cos(angle), -math.sin(angle), 0], [math.sin(angle), math.cos(angle), 0], [0, 0, 1]])
    flip = np.diag([-1 if rng.random() < 0.5 * severity else 1, 1, 1])
    return flip @ crop @ rotation


def warp(images: Tensor, pose: np.ndarray) -> Tensor:
    """Move [N, C, H, W] images by a pose, bilinearly, keeping their size. What comes from outside them is 0."""
    height, width = images.shape[-2:]
    x = (torch.arange(width, device=images.device) * 2 + 1) / width - 1
    y = (torch.arange(height, device=images.device)[:, None] * 2 + 1) / height - 1
    from_x, from_y, depth = (a * x + b * y + c for a, b, c in np.linalg.inv(pose).tolist())
    from_x, from_y = from_x / depth, from_y / depth
    sources = torch.stack([from_x, from_y], dim=-1).expand(len(images), -1, -1, -1)
    # Zero padding would darken the outer half pixel, which is still inside the picture.
    moved = F.grid_sample(images.float(), sources, padding_mode="border", align_corners=False)
    return (moved * (torch.maximum(from_x.abs(), from_y.abs()) <= 1)).to(images.dtype)
