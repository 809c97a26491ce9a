"""Marking and reading batches of clips with gradients."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from flowmark.format.carriers import FREQUENCIES, GRID, RADII, SLOTS, TILE, WORD_SLOTS
from flowmark.format.payload import WORD_BITS
from flowmark.model.config import ModelConfig, amplitudes
from flowmark.model.embedder import Embedder, Embedding
from flowmark.training.samples import Sample

Batch = dict[str, Tensor]


class Marked(NamedTuple):
    residual: Tensor
    """[B, T, 3, S, S] levels, before rounding."""
    embedding: Embedding
    """Of the B x T frames."""
    pattern: Tensor


def to_tensors(batch: Sample, device: torch.device | str) -> Batch:
    return {name: torch.tensor(values, dtype=torch.float32, device=device) for name, values in batch.items()}


def mark_clips(embedder: Embedder, batch: Batch, use_dark_mask: bool = True, hold: int = 1) -> Marked:
    """With `hold`, the networks see every n-th frame and their gain serves until the next, as in `embed`."""
    clips, frames, _, side, _ = batch["frames"].shape
    seen = batch["frames"][:, ::hold]
    if embedder.config.keyed:
        repeats = (side // TILE, side // TILE)
        pattern = (batch["word_tile"][:, None] + batch["index_tiles"]).tile(repeats).flatten(0, 1)[:, None]
        message = batch["word_tile"].tile(repeats).repeat_interleave(seen.shape[1], 0)[:, None]
    else:
        message = pattern = batch["signs"].flatten(0, 1)
    embedding = embedder(seen.flatten(0, 1), message, use_dark_mask)
    output = embedding.output if hold == 1 else embedding.output.repeat_interleave(hold, 0)
    return Marked(embedder.residual(output, pattern).unflatten(0, (clips, frames)), embedding, pattern)


def soft_round(levels: Tensor) -> Tensor:
    """Close to rounding, with a true gradient: most of the mark is under one level, so rounding shapes it."""
    turns = 2 * math.pi * levels
    once = turns - turns.sin()
    # The linear part lets a gain that has fallen below half a level come back.
    return levels.lerp((once - once.sin()) / (2 * math.pi), 0.88)


def read_logits(evidence: Tensor, phases: Tensor, config: ModelConfig, word_bits: int = WORD_BITS) -> Tensor:
    """[B, T, word and chips] from evidence maps [B, T, S, S]: the torch twin of `Carriers.demodulate`."""
    repeats = evidence.shape[-1] // TILE
    tile = evidence.unflatten(3, (repeats, TILE)).unflatten(2, (repeats, TILE)).sum((2, 4))
    x, y = torch.tensor(FREQUENCIES, device=evidence.device).unbind(-1)
    values = torch.fft.rfft2(tile, norm="ortho")[..., y, x] * torch.exp(-1j * phases[:, None])
    dealt = (values.real * evidence.new_tensor(amplitudes(config.word_spectrum)))[..., torch.tensor(WORD_SLOTS)]
    dealt = dealt.flatten(2)
    word = functional.pad(dealt, (0, -dealt.shape[2] % word_bits)).unflatten(2, (-1, word_bits)).sum(2)
    chips = (values.imag * evidence.new_tensor(amplitudes(config.index_spectrum))).sum(2)
    return torch.cat([word, chips], -1)


def read_margin(evidence: Tensor, batch: Batch, config: ModelConfig, word_bits: int) -> Tensor:
    """[B]: the signal-to-noise ratio that one bit of the word would have on whole frames like these.

    Noise is measured on every frequency of the band, not on the carriers alone, which steadies the gradient.
    """
    side, device = evidence.shape[-1], evidence.device
    down, across = torch.fft.fftfreq(side, device=device)[:, None], torch.fft.rfftfreq(side, device=device)
    radius = torch.hypot(down, across)
    band = (radius >= RADII.min() - 1e-3) & (radius <= RADII.max() + 1e-3) & (down != 0) & (across != 0)
    sent = torch.fft.rfft2(batch["word_tile"].tile(side // TILE, side // TILE), norm="ortho")[:, band]
    sent = torch.sgn(sent) * (sent.abs() > 1e-2)
    sent = sent / sent.abs().square().mean(1, keepdim=True).sqrt()
    weights = evidence.new_tensor(amplitudes(config.word_spectrum, radius[band].cpu().numpy()))
    received = torch.fft.rfft2(evidence.mean(1), norm="ortho")[:, band] * weights
    signal = (received * sent.conj()).real.mean(1)
    noise = (received.real.square() + received.imag.square()).mean(1) - signal.square()
    return signal * (noise + 1e-8).rsqrt() * (2 * band.sum() / SLOTS * (WORD_BITS / word_bits)).sqrt() * (GRID / side)


def word_accuracy(logits: Tensor, signs: Tensor, word_bits: int) -> Tensor:
    """Evidence is summed over frames, then thresholded."""
    return (logits[..., :word_bits].sum(1) * signs[:, 0, :word_bits] > 0).float().mean()
