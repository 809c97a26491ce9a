"""One forward pass through every trained network but the discriminator, and the losses on its result."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from flowmark.model.blocks import half_precision
from flowmark.model.colour import to_rgb
from flowmark.model.config import ModelConfig
from flowmark.model.decoder import Decoder
from flowmark.model.embedder import Embedder, Embedding
from flowmark.schemes import scheme_of
from flowmark.training import losses
from flowmark.training.channel import Route
from flowmark.training.distortions import warp
from flowmark.training.marking import Batch

_BLACK = (16, 128, 128)


class Pass(NamedTuple):
    embedding: Embedding
    change: Tensor
    """The residual as it is stored, [B, T, 3, S, S]."""
    logits: Tensor
    accuracy: Tensor
    """Of the word, with each clip's evidence summed over its frames."""
    decoded_mask: Tensor
    posed_mask: Tensor
    unmarked_mask: Tensor | None
    """Decoded from each clip's first frame without the mark."""
    scheme_losses: dict[str, Tensor]
    opening: Tensor | float


class Networks(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self._scheme = config, scheme_of(config).training()
        self.embedder = Embedder(config)
        self.decoder = Decoder(config)
        self._scheme.initialise(self.embedder, self.decoder)

    def forward(
        self, batch: Batch, routes: list[Route], rng: np.random.Generator, use_dark_mask: bool, unmarked: bool = False
    ) -> Pass:
        frames, signs = batch["frames"], batch["signs"]
        shape, length = frames.shape[:2], frames.shape[1]
        with half_precision(frames.device):
            residual, embedding, marking_losses, opening = self._scheme.mark(
                self.embedder, batch, use_dark_mask, hold=1
            )
        change = self._scheme.stored(residual)
        clean = frames + change
        coded = self._scheme.through_codec(change, batch) if any(route.codec for route in routes) else clean
        clips = [b if route.codec else a for route, a, b in zip(routes, clean, coded, strict=True)]
        if unmarked:  # It shares the clip's edits, so that the mask decoder cannot take those for a mark.
            clips = [torch.cat([clip, original[:1]]) for clip, original in zip(clips, frames, strict=True)]
        seen = [route.apply(clip, rng) for route, clip in zip(routes, clips, strict=True)]
        with half_precision(frames.device):
            evidence, decoded_mask = self.decoder(torch.cat([clip[:length] for clip in seen]))
            unmarked_mask = self.decoder.mask(torch.stack([clip[-1] for clip in seen]).detach()) if unmarked else None

        logits, reading_losses = self._scheme.read(evidence.unflatten(0, shape), batch, routes)
        masks = embedding.mask.detach().unflatten(0, shape)
        posed = torch.cat([m if r.pose is None else warp(m, r.pose) for m, r in zip(masks, routes, strict=True)])
        accuracy = (logits.sum(1) * signs[:, 0] > 0)[:, : -self.config.index_chips].float().mean()
        scheme_losses = marking_losses | reading_losses
        return Pass(embedding, change, logits, accuracy, decoded_mask, posed, unmarked_mask, scheme_losses, opening)

    def cheap_losses(self, result: Pass, batch: Batch, coverage: float) -> dict[str, Tensor]:
        """The unweighted losses of every step, by the name of their weight in `Objective`."""
        # These losses depend on the difference alone, so they can take it as the marked version of black.
        marked = to_rgb(result.change / result.opening + result.change.new_tensor(_BLACK).view(3, 1, 1))
        original = marked.new_zeros(()).expand_as(marked)
        terms = {
            "mask_ratio": losses.mask_ratio_loss(result.embedding.mask, coverage),
            "pixel": losses.pixel_loss(marked, original),
            "total_variation": losses.total_variation_loss(marked),
            "temporal_change": losses.temporal_change_loss(marked, original),
            "bits": losses.bit_loss(result.logits.sigmoid(), batch["signs"] > 0),
            "mask": losses.mask_loss(result.decoded_mask, result.posed_mask),
        }
        if result.unmarked_mask is not None:
            terms["unmarked_mask"] = losses.mask_loss(result.unmarked_mask, torch.zeros_like(result.unmarked_mask))
        return terms | result.scheme_losses
