"""The reading side: the U2-Net-style mask decoder, then the secret decoder."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowmark.format.carriers import GRID
from flowmark.model.blocks import UNet, conv_block, enlarge, shrink
from flowmark.model.config import POLARITY, ModelConfig
from flowmark.model.embedder import MESSAGE_GRID
from flowmark.model.views import View, summary_channels, view


class NestedBlock(nn.Module):
    """U2-Net's residual U-block: a small U-Net added to its own input."""

    def __init__(self, inputs: int, width: int, *, norm: bool) -> None:
        super().__init__()
        self.enter = conv_block(inputs, width, depth=1, norm=norm)
        self.inner = UNet(width, (width, width), depth=1, norm=norm)

    def forward(self, features: Tensor) -> Tensor:
        features = self.enter(features)
        return features + self.inner(features)


class MaskDecoder(nn.Module):
    """A U of nested blocks, with a side output at every scale."""

    def __init__(self, inputs: int, widths: Sequence[int], *, norm: bool) -> None:
        super().__init__()
        self.down = nn.ModuleList(NestedBlock(a, b, norm=norm) for a, b in pairwise([inputs, *widths]))
        self.up = nn.ModuleList(conv_block(a + b, a, depth=1, norm=norm) for a, b in pairwise(widths))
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


class LearnedReadout(nn.Module):
    """The paper's secret decoder: stem, U-Net, L x L grid, and a linear layer that gives each bit's logit."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.decoder_widths[0]
        self.layers = nn.Sequential(
            conv_block(3, config.stem_width, depth=1, norm=config.norm),
            UNet(config.stem_width, config.decoder_widths, depth=config.depth, norm=config.norm),
            conv_block(width, width, depth=1, norm=config.norm),
            nn.Conv2d(width, 1, 1),
            nn.AvgPool2d(GRID // MESSAGE_GRID),
            nn.Flatten(),
            nn.Linear(MESSAGE_GRID**2, config.message_length),
        )

    def forward(self, seen: View, mask: Tensor) -> Tensor:
        return self.layers((seen.detail + 1) * mask - 1).float()


class KeyedReadout(nn.Module):
    """Gives an evidence map, to be correlated with the keyed basis.

    The picture is the mark's main noise, but is seldom strong in every orientation and colour at once. So the stem is
    a filter bank whose outputs are divided by their own local energy, and the U-Net decides how far to trust each.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.reduction = config.reduction
        bands, width = config.stem_width, config.decoder_widths[0]
        self.analysis = nn.Conv2d(3 * self.reduction**2, bands, 3, padding=1, bias=False)
        self.mix = nn.Conv2d(2 * bands + summary_channels(self.reduction), width, 1)
        self.context = UNet(width, config.decoder_widths, depth=config.depth, norm=config.norm)
        self.trust = nn.Conv2d(2 * width, bands, 1)
        self.synthesis = nn.Conv2d(bands + width, self.reduction**2, 3, padding=1, bias=False)
        self.synthesis.weight.data *= 0.1
        # The classic detector, detail over its variance, runs alongside, so the model reads from step 0.
        self.classic = nn.Parameter(0.3 * torch.tensor(POLARITY).view(3, 1, 1))

    def forward(self, seen: View, mask: Tensor) -> Tensor:
        companding = enlarge(seen.variance.rsqrt().sqrt(), self.reduction)
        detail = seen.detail * companding
        bands = self.analysis(functional.pixel_unshuffle(detail, self.reduction))
        energy = bands * bands + 0.1
        bands = bands * functional.avg_pool2d(energy, 3, 1, 1).rsqrt()
        local = self.mix(torch.cat([bands, 0.4 * energy.log(), seen.summary.to(bands.dtype)], 1))
        context = self.context(local)
        trust = 2 * self.trust(torch.cat([local.relu(), context], 1)).sigmoid()
        learned = functional.pixel_shuffle(self.synthesis(torch.cat([bands * trust, context], 1)), self.reduction)
        classic = (detail * enlarge(self.classic * (seen.variance + 1) ** -0.75, self.reduction)).sum(1, keepdim=True)
        # Masking the evidence, not the picture, draws no edges for the filters to trip over.
        return (learned + classic) * enlarge(mask.detach(), self.reduction)


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        inputs = summary_channels(config.reduction)
        self.mask_decoder = MaskDecoder(inputs, config.mask_decoder_widths, norm=config.norm)
        self.secret_decoder = KeyedReadout(config) if config.keyed else LearnedReadout(config)

    def forward(self, grid: Tensor) -> tuple[Tensor, Tensor]:
        """Evidence (a map [N, 1, H, W] for a keyed model, and otherwise logits [N, length]), and the decoded mask."""
        seen = view(grid, self.config.reduction)
        mask = self.mask_decoder(seen.summary) if self.config.mask_decoder else torch.ones_like(seen.summary[:, :1])
        return self.secret_decoder(seen, mask), mask
