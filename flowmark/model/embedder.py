"""The marking side: mask predictor, message-conditioned encoder, and equation 3."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowmark.format.carriers import GRID
from flowmark.model.blocks import UNet, conv_block, enlarge, shrink
from flowmark.model.colour import BLACK_LEVEL, LUMA_LEVELS, from_rgb, to_rgb
from flowmark.model.config import POLARITY, ModelConfig
from flowmark.model.perception import dark_mask, jnd
from flowmark.model.views import summary_channels, view

MESSAGE_GRID = 64
"""L of the paper's L x L message grid."""
_MAX_GAIN = 4
_USUAL_JND = 14.0


def binarise(soft: Tensor) -> Tensor:
    """Hard threshold forwards, identity backwards."""
    return (soft > 0.5).to(soft.dtype) + (soft - soft.detach())


class MaskPredictor(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        last = nn.Conv2d(width, 1, 1)
        nn.init.constant_(last.weight, 0.01)
        self.layers = nn.Sequential(
            conv_block(inputs, width, depth=2, norm=False),
            nn.MaxPool2d(2),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.Conv2d(width, width, 1),
            nn.ReLU(),
            conv_block(width, width, depth=1, norm=False),
            last,
        )
        # Starting with everything switched on gives the decoder something to find.
        last.bias = nn.Parameter(torch.ones(1))

    def forward(self, summary: Tensor) -> Tensor:
        return self.layers(summary).float().sigmoid()


class LearnedMessage(nn.Module):
    """Signs -> L x L grid -> full size -> three Conv-Norm-ReLU layers."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.channels = config.encoder_widths[0]
        self.project = nn.Linear(config.message_length, MESSAGE_GRID**2)
        self.refine = conv_block(1, self.channels, depth=3, norm=config.norm)

    def forward(self, signs: Tensor) -> Tensor:
        cells = self.project(signs).unflatten(1, (1, MESSAGE_GRID, MESSAGE_GRID))
        return self.refine(functional.interpolate(cells, scale_factor=GRID // MESSAGE_GRID))


class KeyedMessage(nn.Module):
    """The word's pattern, as its local energy. The weights never see a key or a sign."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.channels = 1
        self.reduction = config.reduction

    def forward(self, pattern: Tensor) -> Tensor:
        return shrink(pattern.square(), self.reduction).sqrt() - 1


class Embedding(NamedTuple):
    output: Tensor
    """The residual in levels; or, for a keyed model, the gain of the pattern at the networks' resolution."""
    mask: Tensor
    dark: Tensor
    unmasked: Tensor
    """`output` before the two masks."""


class Embedder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        inputs = summary_channels(config.reduction)
        self.mask_predictor = MaskPredictor(inputs, config.mask_width)
        self.message = KeyedMessage(config) if config.keyed else LearnedMessage(config)
        self.encoder = UNet(inputs + self.message.channels, config.encoder_widths, depth=config.depth, norm=config.norm)
        self.head = nn.Conv2d(config.encoder_widths[0], 1 if config.keyed else 3, 1)
        if config.keyed:
            nn.init.zeros_(self.head.weight)

    def forward(self, grid: Tensor, message: Tensor, use_dark_mask: bool = True) -> Embedding:
        """`message` is the word's pattern [N, 1, H, W] for a keyed model, and otherwise signs [N, length]."""
        config = self.config
        summary = view(grid, config.reduction).summary
        mask = binarise(self.mask_predictor(summary)) if config.mask_predictor else torch.ones_like(summary[:, :1])
        raw = self.head(self.encoder(torch.cat([summary, self.message(message)], 1))).float()
        with torch.autocast(grid.device.type, enabled=False):
            luma = ((shrink(grid[:, :1], config.reduction) - BLACK_LEVEL) / LUMA_LEVELS).clamp(0, 1)
            tolerance = config.strength * (jnd(255 * luma) if config.jnd else _USUAL_JND)
            if config.keyed:
                unmasked = tolerance * _MAX_GAIN * (raw - 1.3).sigmoid()
            else:
                rgb = to_rgb(grid)
                unmasked = from_rgb(rgb + tolerance / 255 * (raw - rgb)) - grid
            dark = dark_mask(luma) if use_dark_mask and config.dark_mask else torch.ones_like(luma)
            return Embedding(mask * dark * unmasked, mask, dark, unmasked)

    def residual(self, output: Tensor, pattern: Tensor) -> Tensor:
        """The change to a grid, from `Embedding.output` and the frame's whole pattern."""
        if not self.config.keyed:
            return output
        return enlarge(output, self.config.reduction) * pattern * output.new_tensor(POLARITY).view(3, 1, 1)
