"""Training the keyed scheme: the pattern and its demodulation are fixed, and the networks learn around them."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flowmark.format.carriers import FREQUENCIES, GRID, RADII, SLOTS, TILE, WORD_SLOTS
from flowmark.format.payload import WORD_BITS
from flowmark.marking import path
from flowmark.marking.scene import Scene
from flowmark.model.blocks import enlarge, shrink
from flowmark.model.config import POLARITY, ModelConfig, amplitudes
from flowmark.model.decoder import Decoder
from flowmark.model.embedder import Embedder
from flowmark.training.channel import Route
from flowmark.training.distortions import warp
from flowmark.training.marking import Batch, Marked

_SURVIVAL_CELL = 16
# A mark adds about as many bits to any clip, and a clip's own grow with this power of its motion.
_BITS_BY_MOTION = 0.75


@dataclass(frozen=True)
class KeyedTraining:
    config: ModelConfig

    def initialise(self, embedder: Embedder, decoder: Decoder) -> None:
        """They read each other from the start."""

    def mark(self, embedder: Embedder, batch: Batch, use_dark_mask: bool, hold: int) -> Marked:
        (clips, frames, _, side, _), tuning = batch["frames"].shape, self.config.tuning
        repeats = (side // TILE, side // TILE)
        word = batch["word_tile"].tile(repeats)[:, None, None]
        grids, scenes = (batch[name][:, ::hold] for name in ("frames", "scenes"))
        message = word.expand(-1, grids.shape[1], -1, -1, -1).flatten(0, 1)
        embedding = embedder(grids.flatten(0, 1), message, scenes.flatten(0, 1)[:, :2], use_dark_mask)

        with torch.autocast(grids.device.type, enabled=False):
            held = torch.arange(frames) // hold
            gain = path.floored(torch, embedding.output, tuning).unflatten(0, (clips, -1))[:, held]
            scene = Scene(*batch["scenes"][..., None, None, None].unbind(2))
            hidden = path.hiding_power(torch, batch["frames"][:, held * hold, :1], scene, tuning)
            steady = (word + batch["trace"][:, None, None, :side, :side]).expand(-1, frames, -1, -1, -1)
            index = batch["index_tiles"][:, :, None]
            index_rms = index.square().mean((-2, -1), keepdim=True).sqrt()
            highest = path.highest_gain(torch, hidden, steady, index_rms, scene)
            limited = path.limited(gain, highest, scene, tuning)
            residual = _in_planes(enlarge(limited, path.CELL) * (steady + index.tile(repeats)))

            opening = path.opening_factor(scene, tuning)
            settled, quiet = limited / opening, hidden ** (-1 / 3)
            losses = {
                "smooth_excess": (tuning.level * gain - settled).square().mean(),
                "bitrate": (settled.square() / (1 + scene.motion) ** _BITS_BY_MOTION).mean(),
                "trace": -((settled * quiet).sum((1, 2, 3, 4)) / quiet.sum((1, 2, 3, 4))).log().mean(),
            }
        return Marked(residual, embedding, losses, opening)

    def stored(self, residual: Tensor) -> Tensor:
        # The planes differ only in sign, so one rounding serves all three.
        return _in_planes(soft_round(residual[:, :, :1]))

    def through_codec(self, live: Tensor, batch: Batch) -> Tensor:
        """The gradient is scaled by the share of the mark that came through in each plane and place.

        Plain straight-through tells the encoder that all of it survives, even in flat areas, which codecs wipe clean.
        """

        def local_mean(values: Tensor) -> Tensor:
            cells = shrink(values.mean(1), _SURVIVAL_CELL)
            return functional.avg_pool2d(cells, 3, 1, 1) + cells

        sent, received = batch["sent"], batch["received"]
        survival = local_mean((received - batch["frames"]).clamp(-4, 4) * sent) / (local_mean(sent * sent) + 0.02)
        gradient_path = enlarge(survival.clamp(-0.5, 1.5), _SURVIVAL_CELL)[:, None] * live
        return received + gradient_path - gradient_path.detach()

    def read(self, evidence: Tensor, batch: Batch, routes: list[Route]) -> tuple[Tensor, dict[str, Tensor]]:
        posed = zip(evidence, (route.pose for route in routes), strict=True)
        maps = torch.stack([each if pose is None else warp(each, np.linalg.inv(pose)) for each, pose in posed])[:, :, 0]
        word_bits = batch["signs"].shape[-1] - self.config.index_chips
        logits = 0.25 * read_logits(maps, batch["phases"], self.config, word_bits)
        margin = read_margin(maps, batch, self.config, word_bits)
        # The arctangent spends the model's effort on clips that are near the edge of readable.
        return logits, {"margin": 1 - (2 / torch.pi) * torch.atan(margin / 2).mean()}


def _in_planes(change: Tensor) -> Tensor:
    return change * change.new_tensor(POLARITY).view(3, 1, 1)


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
