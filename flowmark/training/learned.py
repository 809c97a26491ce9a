"""Training the paper's scheme: the networks do everything, and gradients pass straight through the codec."""

from typing import cast

from torch import Tensor

from flowmark.model.decoder import Decoder
from flowmark.model.embedder import Embedder
from flowmark.model.learned import LearnedMessage, LearnedReadout
from flowmark.training.channel import Route
from flowmark.training.marking import Batch, Marked


class LearnedTraining:
    def initialise(self, embedder: Embedder, decoder: Decoder) -> None:
        cast(LearnedReadout, decoder.secret_decoder).match(cast(LearnedMessage, embedder.message))

    def mark(self, embedder: Embedder, batch: Batch, use_dark_mask: bool, hold: int) -> Marked:
        grids, signs, scenes = (batch[name].flatten(0, 1) for name in ("frames", "signs", "scenes"))
        embedding = embedder(grids, signs, scenes[:, :2], use_dark_mask)
        return Marked(embedding.output.view_as(batch["frames"]), embedding, {})

    def stored(self, residual: Tensor) -> Tensor:
        return residual

    def through_codec(self, live: Tensor, batch: Batch) -> Tensor:
        # Adding what has changed since the snapshot would let the encoder carry its bits around the codec.
        return batch["received"] + (live - live.detach())

    def read(self, evidence: Tensor, batch: Batch, routes: list[Route]) -> tuple[Tensor, dict[str, Tensor]]:
        return evidence, {}
