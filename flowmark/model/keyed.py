"""The keyed scheme's layers: the embedder gives the gain of a fixed pattern, and the decoder a map of evidence."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowmark.format.carriers import GRID
from flowmark.model.blocks import UNet, enlarge, shrink
from flowmark.model.config import POLARITY, ModelConfig
from flowmark.model.decoder import Readout
from flowmark.model.embedder import MessageLayers
from flowmark.model.views import View, summary_channels, view

_MAX_GAIN = 4


class KeyedMessage(MessageLayers):
    """The word's pattern, as its local energy. The weights never see a key or a sign."""

    channels = 1
    message_shape = (1, GRID, GRID)

    def forward(self, pattern: Tensor) -> Tensor:
        return shrink(pattern.square(), self.reduction).sqrt() - 1

    def new_head(self, width: int) -> nn.Conv2d:
        head = nn.Conv2d(width, 1, 1)
        nn.init.zeros_(head.weight)
        return head

    def output(self, head: Tensor, tolerance: Tensor | float, grid: Tensor) -> Tensor:
        return tolerance * _MAX_GAIN * (head - 1.3).sigmoid()


class KeyedReadout(Readout):
    """Gives an evidence map, to be correlated with the keyed basis.

    The picture is the mark's main noise, but is seldom strong in every orientation and colour at once. So the stem is
    a filter bank whose outputs are divided by their own local energy, and the U-Net decides how far to trust each.
    """

    summary_channels = staticmethod(summary_channels)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        bands, width = config.stem_width, config.decoder_widths[0]
        self.analysis = nn.Conv2d(3 * self.reduction**2, bands, 3, padding=1, bias=False)
        self.mix = nn.Conv2d(2 * bands + summary_channels(self.reduction), width, 1)
        self.context = UNet(width, config.decoder_widths, depth=config.depth, groups=config.groups)
        self.trust = nn.Conv2d(2 * width, bands, 1)
        self.synthesis = nn.Conv2d(bands + width, self.reduction**2, 3, padding=1, bias=False)
        self.synthesis.weight.data *= 0.1
        # The classic detector, detail over its variance, runs alongside, so the model reads from step 0.
        self.classic = nn.Parameter(0.3 * torch.tensor(POLARITY).view(3, 1, 1))

    def view(self, grid: Tensor) -> View:
        return view(grid, self.reduction)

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
