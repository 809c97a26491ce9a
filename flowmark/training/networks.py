"""One forward pass through every trained network but the discriminator, and the losses on its result."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from flowmark.model.blocks import half_precision, shrink
from flowmark.model.colour import to_rgb
from flowmark.model.config import POLARITY, ModelConfig
from flowmark.model.decoder import Decoder
from flowmark.model.embedder import Embedder
from flowmark.training import losses
from flowmark.training.channel import Route, through_codec, unwarp
from flowmark.training.distortions import warp
from flowmark.training.marking import Batch, Marked, mark_clips, read_logits, read_margin, soft_round, word_accuracy

_BLACK = (16, 128, 128)
_CELL = 4
_SMOOTH_ENERGY, _SMOOTH_VARIANCE = 0.55**2, 3.0**2


class Pass(NamedTuple):
    marked: Marked
    change: Tensor
    """The residual as it is stored, [B, T, 3, S, S]."""
    logits: Tensor
    accuracy: Tensor
    margin: Tensor
    decoded_mask: Tensor
    posed_mask: Tensor


class Networks(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedder = Embedder(config)
        self.decoder = Decoder(config)

    def forward(self, batch: Batch, routes: list[Route], rng: np.random.Generator, use_dark_mask: bool) -> Pass:
        frames, keyed = batch["frames"], self.config.keyed
        shape = frames.shape[:2]
        word_bits = batch["signs"].shape[-1] - self.config.index_chips
        with half_precision(frames.device):
            marked = mark_clips(self.embedder, batch, use_dark_mask)
        # A keyed model's planes differ only in sign, so one rounding serves all three.
        change = marked.residual
        if keyed:
            change = soft_round(change[:, :, :1]) * change.new_tensor(POLARITY).view(3, 1, 1)
        clean = coded = frames + change
        if any(route.codec for route in routes):
            coded = through_codec(change, frames, batch["sent"], batch["received"], measured=keyed)
        seen = [route.apply(b if route.codec else a, rng) for route, a, b in zip(routes, clean, coded, strict=True)]
        with half_precision(frames.device):
            evidence, decoded_mask = self.decoder(torch.cat(seen))

        evidence = evidence.unflatten(0, shape)
        logits, margin = evidence, evidence.new_zeros(len(frames))
        if keyed:
            evidence = unwarp(evidence, routes)[:, :, 0]
            logits = 0.25 * read_logits(evidence, batch["phases"], self.config, word_bits)
            margin = read_margin(evidence, batch, self.config, word_bits)
        masks = marked.embedding.mask.detach().unflatten(0, shape)
        posed = [m if r.pose is None else warp(m, r.pose) for m, r in zip(masks, routes, strict=True)]
        accuracy = word_accuracy(logits, batch["signs"], word_bits)
        return Pass(marked, change, logits, accuracy, margin, decoded_mask, torch.cat(posed))


def cheap_losses(result: Pass, batch: Batch, coverage: float, keyed: bool) -> dict[str, Tensor]:
    """The unweighted losses of every step, by the name of their weight in `Objective`."""
    # These losses depend on the difference alone, so they can take it as the marked version of black.
    marked = to_rgb(result.change + result.change.new_tensor(_BLACK).view(3, 1, 1))
    original = marked.new_zeros(()).expand_as(marked)
    terms = {
        "mask_ratio": losses.mask_ratio_loss(result.marked.embedding.mask, coverage),
        "pixel": losses.pixel_loss(marked, original),
        "total_variation": losses.total_variation_loss(marked),
        "temporal_change": losses.temporal_change_loss(marked, original),
        "bits": losses.bit_loss(result.logits.sigmoid(), batch["signs"] > 0),
        "mask": losses.mask_loss(result.decoded_mask, result.posed_mask),
    }
    if keyed:
        # The arctangent spends the model's effort on clips that are near the edge of readable.
        terms["margin"] = 1 - (2 / torch.pi) * torch.atan(result.margin / 2).mean()
        energy = 255**2 * marked.square().mean(2).flatten(0, 1)[:, None]
        terms["smooth_excess"] = smooth_excess_loss(energy, batch["frames"].flatten(0, 1)[:, :1])
    return terms


def smooth_excess_loss(energy: Tensor, luma: Tensor) -> Tensor:
    """How far the mark's local energy, in squared RGB levels, goes over a soft form of `embed`'s limiter."""

    def local_mean(values: Tensor) -> Tensor:
        return functional.avg_pool2d(shrink(values, _CELL), 3, 1, 1, count_include_pad=False)

    variance = local_mean((luma - 128).square()) - local_mean(luma - 128).square()
    limit = _SMOOTH_ENERGY * (variance / _SMOOTH_VARIANCE).clamp(min=1)
    return (local_mean(energy) - limit).relu().mean()
