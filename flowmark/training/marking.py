"""Marking batches of clips with gradients, and what else differs between the schemes in training."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from flowmark.model.decoder import Decoder
from flowmark.model.embedder import Embedder, Embedding
from flowmark.schemes import scheme_of
from flowmark.training.channel import Route
from flowmark.training.samples import Sample

Batch = dict[str, Tensor]


class Marked(NamedTuple):
    residual: Tensor
    """[B, T, 3, S, S] levels, before rounding."""
    embedding: Embedding
    """Of the B x T frames."""
    losses: dict[str, Tensor]
    """The scheme's own."""
    opening: Tensor | float = 1.0
    """How many times stronger than usual each frame is meant to be. The picture losses leave that out."""


class Training(Protocol):
    """A scheme's part of a training pass."""

    def initialise(self, embedder: Embedder, decoder: Decoder) -> None:
        """Adjust new networks to each other."""

    def mark(self, embedder: Embedder, batch: Batch, use_dark_mask: bool, hold: int) -> Marked: ...

    def stored(self, residual: Tensor) -> Tensor:
        """The residual as a file holds it."""

    def through_codec(self, live: Tensor, batch: Batch) -> Tensor:
        """The codec's output for the residual `live`, given what it did to the snapshot's residual."""

    def read(self, evidence: Tensor, batch: Batch, routes: list[Route]) -> tuple[Tensor, dict[str, Tensor]]:
        """Logits [B, T, length] from the decoder's evidence, and the scheme's own losses on it."""


def to_tensors(batch: Sample, device: torch.device | str) -> Batch:
    return {name: torch.tensor(values, dtype=torch.float32, device=device) for name, values in batch.items()}


def split(batch: Batch, clips: int | None) -> list[Batch]:
    """Parts of at most so many clips."""
    columns = (values.split(clips or len(values)) for values in batch.values())
    return [dict(zip(batch, part, strict=True)) for part in zip(*columns, strict=True)]


def mark_clips(embedder: Embedder, batch: Batch, use_dark_mask: bool = True, hold: int = 1) -> Marked:
    """With `hold`, a keyed model sees every n-th frame and its gain serves until the next, as in `embed`."""
    return scheme_of(embedder.config).training().mark(embedder, batch, use_dark_mask, hold)
