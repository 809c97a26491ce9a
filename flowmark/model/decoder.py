"""The reading side: the U2-Net-style mask decoder, then the secret decoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowmark.model.blocks import UNet, conv_block, enlarge, shrink
from flowmark.model.config import ModelConfig
from flowmark.model.views import View
from flowmark.schemes import scheme_of


class NestedBlock(nn.Module):
    """U2-Net's residual U-block: a small U-Net added to its own input."""

    def __init__(self, inputs: int, width: int, *, groups: int) -> None:
        super().__init__()
        self.enter = conv_block(inputs, width, depth=1, groups=groups)
        self.inner = UNet(width, (width, width), depth=1, groups=groups)

    def forward(self, features: Tensor) -> Tensor:
        features = self.enter(features)
        return features + self.inner(features)


class MaskDecoder(nn.Module):
    """A U of nested blocks, with a side output at every scale."""

    def __init__(self, inputs: int, widths: Sequence[int], *, groups: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(NestedBlock(a, b, groups=groups) for a, b in pairwise([inputs, *widths]))
        self.up = nn.ModuleList(conv_block(a + b, a, depth=1, groups=groups) for a, b in pairwise(widths))
        self.sides = nn.ModuleList(nn.Conv2d(width, 1, 1) for width in widths)

    def forward(self, features: Tensor) -> Tensor:
        levels: list[Tensor] = []
        for block in self.down:
            levels.append(block(shrink(levels[-1], 2) if levels else features))
        for level in reversed(range(len(self.up))):
            coarse = functional.interpolate(levels[level + 1], scale_factor=2)
            levels[level] = self.up[level](torch.cat([levels[level], coarse], 1))
        sides = [enlarge(side(levels[level]).float(), 2**level) for level, side in enumerate(self.sides)]
        # Bounded logits: a mask that starts all on would otherwise saturate the sigmoid for good.
        return (4 * functional.softsign(sum(sides[1:], sides[0]) + 0.5)).sigmoid()


class Readout(nn.Module, ABC):
    """A scheme's secret decoder. Called on a view and its decoded mask, it gives the evidence."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.reduction = config.reduction

    @staticmethod
    @abstractmethod
    def summary_channels(reduction: int) -> int: ...

    @abstractmethod
    def view(self, grid: Tensor) -> View:
        """The grid as this and the mask decoder see it."""


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        readout = scheme_of(config).readout()
        inputs = readout.summary_channels(config.reduction)
        self.mask_decoder = MaskDecoder(inputs, config.mask_decoder_widths, groups=config.groups)
        self.secret_decoder = readout(config)

    def forward(self, grid: Tensor) -> tuple[Tensor, Tensor]:
        """Evidence (a map [N, 1, H, W] for a keyed model, and otherwise logits [N, length]), and the decoded mask."""
        seen = self.secret_decoder.view(grid)
        mask = self._mask(seen)
        return self.secret_decoder(seen, mask), mask

    def mask(self, grid: Tensor) -> Tensor:
        return self._mask(self.secret_decoder.view(grid))

    def _mask(self, seen: View) -> Tensor:
        return self.mask_decoder(seen.summary) if self.config.mask_decoder else torch.ones_like(seen.summary[:, :1])
