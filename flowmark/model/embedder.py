"""The marking side: mask predictor, message-conditioned encoder, and equation 3."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowmark.model.blocks import UNet, conv_block, shrink
from flowmark.model.colour import BLACK_LEVEL, LUMA_LEVELS
from flowmark.model.config import ModelConfig
from flowmark.model.perception import dark_mask, jnd
from flowmark.model.views import summary_channels, view
from flowmark.schemes import scheme_of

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
            conv_block(inputs, width, depth=2, groups=0),
            nn.MaxPool2d(2),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.Conv2d(width, width, 1),
            nn.ReLU(),
            conv_block(width, width, depth=1, groups=0),
            last,
        )
        # Starting with everything switched on gives the decoder something to find.
        last.bias = nn.Parameter(torch.ones(1))

    def forward(self, summary: Tensor) -> Tensor:
        return self.layers(summary).float().sigmoid()


class MessageLayers(nn.Module, ABC):
    """A scheme's part of the embedder. Called on a message, it gives `channels` maps for the encoder."""

    channels: int
    message_shape: tuple[int, ...]

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.reduction = config.reduction

    @abstractmethod
    def new_head(self, width: int) -> nn.Conv2d:
        """The encoder's last layer."""

    @abstractmethod
    def output(self, head: Tensor, tolerance: Tensor | float, grid: Tensor) -> Tensor:
        """`Embedding.unmasked`, from the last layer's output and the change that each place tolerates, in levels."""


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
        inputs = summary_channels(config.reduction) + 2 * config.sees_scene
        self.mask_predictor = MaskPredictor(inputs, config.mask_width)
        self.message = scheme_of(config).message_layers()(config)
        inputs += self.message.channels
        self.encoder = UNet(inputs, config.encoder_widths, depth=config.depth, groups=config.groups)
        self.head = self.message.new_head(config.encoder_widths[0])

    def forward(self, grid: Tensor, message: Tensor, scene: Tensor, use_dark_mask: bool = True) -> Embedding:
        """`message` is the word's pattern [N, 1, H, W] for a keyed model, and otherwise signs [N, length].

        `scene` [N, 2] is the smallness and the motion.
        """
        config = self.config
        summary = view(grid, config.reduction).summary
        if config.sees_scene:
            told = torch.stack([scene[:, 0] / 2, (scene[:, 1] + 1).log() - 1.5], 1)
            summary = torch.cat([summary, told[..., None, None] * torch.ones_like(summary[:, :1])], 1)
        mask = binarise(self.mask_predictor(summary)) if config.mask_predictor else torch.ones_like(summary[:, :1])
        head = self.head(self.encoder(torch.cat([summary, self.message(message)], 1))).float()
        with torch.autocast(grid.device.type, enabled=False):
            luma = ((shrink(grid[:, :1], config.reduction) - BLACK_LEVEL) / LUMA_LEVELS).clamp(0, 1)
            tolerance = config.strength * (jnd(255 * luma) if config.jnd else _USUAL_JND)
            unmasked = self.message.output(head, tolerance, grid)
            dark = dark_mask(luma) if use_dark_mask and config.dark_mask else torch.ones_like(luma)
            return Embedding(functional.interpolate(mask * dark, unmasked.shape[-2:]) * unmasked, mask, dark, unmasked)
