"""The paper's layers: a learned projection of the message, a free residual, and a learned read-out.

With a reduction, each block of pixels is the channels of one place, in the residual and in what is read.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowmark.format.carriers import GRID
from flowmark.model.blocks import UNet, conv_block
from flowmark.model.colour import from_rgb, to_rgb
from flowmark.model.config import ModelConfig
from flowmark.model.decoder import Readout
from flowmark.model.embedder import MessageLayers
from flowmark.model.views import View, summary_channels, view

MESSAGE_GRID = 64
"""L of the paper's L x L message grid."""
_USUAL_MARK_VARIANCE = 4.0


class LearnedMessage(MessageLayers):
    """Signs -> L x L grid -> the networks' resolution -> three Conv-Norm-ReLU layers."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.channels, self.message_shape = config.encoder_widths[0], (config.message_length,)
        self.project = nn.Linear(config.message_length, MESSAGE_GRID**2)
        # No bit's pattern disturbs another's, and each cell has a variance of 1.
        nn.init.orthogonal_(self.project.weight, MESSAGE_GRID / config.message_length**0.5)
        self.refine = conv_block(1, self.channels, depth=3, groups=config.groups)

    def forward(self, signs: Tensor) -> Tensor:
        cells = self.project(signs).unflatten(1, (1, MESSAGE_GRID, MESSAGE_GRID))
        return self.refine(functional.interpolate(cells, scale_factor=GRID // self.reduction // MESSAGE_GRID))

    def new_head(self, width: int) -> nn.Conv2d:
        head = nn.Conv2d(width, 3 * self.reduction**2, 1)
        # The pixels of a block start alike. A mark that starts fine stays fine, and codecs drop it.
        for weights in head.parameters():
            weights.data = weights.data[:3].repeat_interleave(self.reduction**2, 0)
        return head

    def output(self, head: Tensor, tolerance: Tensor | float, grid: Tensor) -> Tensor:
        if self.reduction > 1:  # The encoder has not seen every pixel, so it gives the change and not the picture.
            return functional.pixel_shuffle(tolerance * head, self.reduction).contiguous()
        rgb = to_rgb(grid)
        return from_rgb(rgb + tolerance / 255 * (head - rgb)) - grid


class LearnedReadout(Readout):
    """The paper's secret decoder: stem, U-Net, L x L grid, and a linear layer that gives each bit's logit."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = config.decoder_widths[0]
        self.layers = nn.Sequential(
            conv_block(self.summary_channels(self.reduction), config.stem_width, depth=1, groups=config.groups),
            UNet(config.stem_width, config.decoder_widths, depth=config.depth, groups=config.groups),
            conv_block(width, width, depth=1, groups=config.groups),
            cells := nn.Conv2d(width, 1, 1),
            nn.AvgPool2d(GRID // self.reduction // MESSAGE_GRID),
            nn.Flatten(),
            nn.Linear(MESSAGE_GRID**2, config.message_length),
        )
        cells.weight.data *= 0.1  # Thousands of cells add up to a logit, which would saturate.

    def match(self, message: LearnedMessage) -> None:
        """Start as the projection's transpose. The convolutions then have only to pass the cells along."""
        self.layers[-1].get_parameter("weight").data.copy_(message.project.weight.T)

    @staticmethod
    def summary_channels(reduction: int) -> int:
        return summary_channels(reduction) + (3 * reduction**2 if reduction > 1 else 0)

    def view(self, grid: Tensor) -> View:
        seen = view(grid, self.reduction)
        if self.reduction == 1:
            return seen
        blocks = functional.pixel_unshuffle(seen.detail, self.reduction).unflatten(1, (3, -1))
        levelled = (blocks * (seen.variance + _USUAL_MARK_VARIANCE).rsqrt()[:, :, None]).flatten(1, 2)
        return replace(
            seen, summary=torch.cat([seen.summary, levelled.contiguous(memory_format=torch.channels_last)], 1)
        )

    def forward(self, seen: View, mask: Tensor) -> Tensor:
        blank = -1 if self.reduction == 1 else 0  # Black, or no detail.
        return self.layers((seen.summary - blank) * mask + blank).float()
