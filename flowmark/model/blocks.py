"""Building blocks that the networks of every preset share."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


def half_precision(device: torch.device) -> torch.autocast:
    """bfloat16, where the device is quick in it."""
    is_quick = torch.cuda.is_bf16_supported() if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=is_quick)


def conv_block(inputs: int, outputs: int, *, depth: int, groups: int, dilation: int = 1) -> nn.Sequential:
    """`depth` times Conv-Norm-ReLU. Group norm (none with 0 groups) keeps frames and workers independent."""
    layers: list[nn.Module] = []
    for channels in [inputs] + [outputs] * (depth - 1):
        conv = nn.Conv2d(channels, outputs, 3, padding=dilation, dilation=dilation)
        nn.init.kaiming_uniform_(conv.weight, nonlinearity="relu")
        layers += [conv, nn.GroupNorm(groups, outputs), nn.ReLU()] if groups else [conv, nn.ReLU()]
    return nn.Sequential(*layers)


@cache
def _interpolation(side: int, factor: int) -> np.ndarray:
    """[side * factor, side]: linear interpolation between sample centres."""
    places = (np.arange(side * factor) + 0.5) / factor - 0.5
    return np.stack([np.interp(places, np.arange(side), unit) for unit in np.eye(side)], 1).astype(np.float32)


def _resample(maps: Tensor, matrix: np.ndarray) -> Tensor:
    """Apply `matrix` along both axes of square maps: on few channels, many times faster than torch's resizing."""
    with torch.autocast(maps.device.type, enabled=False):
        rows = torch.tensor(matrix, device=maps.device)
        return rows @ (maps.float() @ rows.T)


def enlarge(maps: Tensor, factor: int) -> Tensor:
    """Bilinear."""
    return maps if factor == 1 else _resample(maps, _interpolation(int(maps.shape[-1]), factor))


def soften(maps: Tensor, factor: int) -> Tensor:
    """Shrink under a triangular window, which aliases far less than `shrink`'s box."""
    return _resample(maps, _interpolation(int(maps.shape[-1]) // factor, factor).T / factor)


def shrink(maps: Tensor, factor: int) -> Tensor:
    return maps if factor == 1 else functional.avg_pool2d(maps, factor)


class UNet(nn.Module):
    """Halves the resolution between consecutive `widths`, and comes back with skip connections."""

    def __init__(self, inputs: int, widths: Sequence[int], *, depth: int, groups: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(conv_block(a, b, depth=depth, groups=groups) for a, b in pairwise([inputs, *widths]))
        self.narrow = nn.ModuleList(nn.Conv2d(wide, narrow, 1) for narrow, wide in pairwise(widths))
        self.up = nn.ModuleList(conv_block(2 * width, width, depth=depth, groups=groups) for width in widths[:-1])

    def forward(self, features: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            features = block(shrink(features, 2) if skips else features)
            skips.append(features)
        for level in reversed(range(len(self.up))):
            coarse = functional.interpolate(self.narrow[level](features), scale_factor=2)
            features = self.up[level](torch.cat([skips[level], coarse], 1))
        return features
