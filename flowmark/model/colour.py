"""Between grids (limited-range Y, Cb, Cr levels) and RGB in [0, 1], by BT.601.

Both directions are elementwise, because autocast would run a matrix product in a precision coarser than the mark.
"""

import torch
from torch import Tensor

RED_WEIGHT, BLUE_WEIGHT = 0.299, 0.114
GREEN_WEIGHT = 1 - RED_WEIGHT - BLUE_WEIGHT
BLACK_LEVEL, LUMA_LEVELS = 16, 219
NEUTRAL_LEVEL, CHROMA_LEVELS = 128, 224
CB_LEVELS = CHROMA_LEVELS / (2 * (1 - BLUE_WEIGHT))
CR_LEVELS = CHROMA_LEVELS / (2 * (1 - RED_WEIGHT))


def to_rgb(grid: Tensor) -> Tensor:
    """[..., 3, H, W] levels to RGB. Nothing is clamped, so `from_rgb` undoes it even outside the gamut."""
    y, cb, cr = grid.unbind(-3)
    luma = (y - BLACK_LEVEL) / LUMA_LEVELS
    red = luma + (cr - NEUTRAL_LEVEL) / CR_LEVELS
    blue = luma + (cb - NEUTRAL_LEVEL) / CB_LEVELS
    green = (luma - RED_WEIGHT * red - BLUE_WEIGHT * blue) / GREEN_WEIGHT
    return torch.stack([red, green, blue], dim=-3)


def from_rgb(rgb: Tensor) -> Tensor:
    """[..., 3, H, W] RGB to levels, unrounded."""
    red, green, blue = rgb.unbind(-3)
    luma = RED_WEIGHT * red + GREEN_WEIGHT * green + BLUE_WEIGHT * blue
    y = BLACK_LEVEL + LUMA_LEVELS * luma
    cb = NEUTRAL_LEVEL + CB_LEVELS * (blue - luma)
    cr = NEUTRAL_LEVEL + CR_LEVELS * (red - luma)
    return torch.stack([y, cb, cr], dim=-3)
