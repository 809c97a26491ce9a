"""How a network sees a grid: as plain RGB, or, where it works at reduced resolution, as normalised fine detail."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from flowmark.model.blocks import enlarge, soften
from flowmark.model.colour import to_rgb

_VARIANCE_FLOOR = 0.2


@dataclass(frozen=True)
class View:
    summary: Tensor
    """What each place looks like, at the networks' resolution."""
    detail: Tensor
    """At full resolution: what the summary leaves out."""
    variance: Tensor
    """Of the detail, at the networks' resolution."""


def summary_channels(reduction: int) -> int:
    return 3 if reduction == 1 else 9


def view(grid: Tensor, reduction: int) -> View:
    # Half precision cannot hold a fraction of a level on top of the picture.
    with torch.autocast(grid.device.type, enabled=False):
        if reduction == 1:
            rgb = 2 * to_rgb(grid) - 1
            return View(rgb, rgb, torch.ones_like(rgb))
        coarse = soften(grid - 128, reduction)
        fine = grid - enlarge(coarse + 128, reduction)
        energy = soften(fine * fine, reduction)
        variance = functional.avg_pool2d(energy, 3, 1, 1, count_include_pad=False) + _VARIANCE_FLOOR
        summary = torch.cat([coarse / 96, 0.3 * variance.log(), 0.3 * (energy + 0.02).log()], 1)
        return View(summary.contiguous(memory_format=torch.channels_last), fine, variance)
