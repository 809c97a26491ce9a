"""How much change the eye tolerates at each pixel."""

import torch
from torch import Tensor
from torch.nn import functional as F

BACKGROUND_WEIGHTS = [[1, 1, 1, 1, 1], [1, 2, 2, 2, 1], [1, 2, 0, 2, 1], [1, 2, 2, 2, 1], [1, 1, 1, 1, 1]]
SOBEL = [[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]


def jnd(luma: Tensor) -> Tensor:
    """The just noticeable difference, in levels, of [N, 1, H, W] luma in 0..255."""
    sobel = F.pad(luma.new_tensor(SOBEL), (1, 1, 1, 1))
    kernels = torch.stack([luma.new_tensor(BACKGROUND_WEIGHTS) / 32, sobel, sobel.T]).unsqueeze(1)
    background, across, down = F.conv2d(F.pad(luma, (2, 2, 2, 2), mode="replicate"), kernels).split(1, dim=1)

    # The clamp keeps the root's slope finite on black.
    in_the_dark = 17 * (1 - (background / 127).clamp(min=1e-6).sqrt())
    in_the_light = 3 * (background - 127) / 128
    adaptation = torch.where(background <= 127, in_the_dark, in_the_light) + 3

    # Working on the squared magnitude avoids a root, whose slope is infinite in flat areas.
    squared_edge = across * across + down * down
    masking = 0.117 * 16 * squared_edge**1.2 / (squared_edge + 26**2)
    return adaptation + masking - 0.3 * torch.minimum(adaptation, masking)


def dark_mask(luma: Tensor, threshold: float = 0.3, sharpness: float = 10, floor: float = 0.2) -> Tensor:
    """Equation 2: the share of the mark kept at each pixel of luma in 0..1, from `floor` in the dark up to 1."""
    return floor + (1 - floor) * torch.sigmoid((luma - threshold) * sharpness)
