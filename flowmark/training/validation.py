"""Figures and pictures of a model in training, on held-out samples."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flowmark.media.picture import Picture
from flowmark.media.round_trip import round_trip
from flowmark.model.colour import to_rgb
from flowmark.training.channel import Route
from flowmark.training.distortions import STAGE_2_VALUEMETRIC, down_up_resize, random_pose
from flowmark.training.losses import pixel_loss
from flowmark.training.marking import Batch
from flowmark.training.networks import Networks, Pass
from flowmark.training.recipe import Stage
from flowmark.training.samples import windows

_EDITS = ("brightness", "contrast", "greyscale", "gaussian blur", "jpeg")
_RESIDUAL_MAGNIFICATION = 40
_CODEC_CRF = 23


@torch.no_grad()
def validate(networks: Networks, stage: Stage, batches: list[Batch]) -> dict[str, float]:
    """Bit accuracy by distortion, on training windows. `flowmark evaluate` measures whole files."""
    rng = np.random.default_rng(0)
    routes = {name.replace(" ", "_"): Route(edits=(STAGE_2_VALUEMETRIC[name],)) for name in _EDITS}
    routes |= {"resize": Route(edits=(down_up_resize,)), "crop": Route(pose=random_pose(1, rng))}
    routes["h264"] = Route(codec=True)
    figures = []
    for batch in batches:
        clean = _run(networks, stage, batch, Route(), rng)
        error = pixel_loss(to_rgb(batch["frames"] + clean.change), to_rgb(batch["frames"])).item()
        row = {
            "psnr": -10 * math.log10(error + 1e-12),
            "mask_accuracy": ((clean.decoded_mask > 0.5) == (clean.posed_mask > 0.5)).float().mean().item(),
            "mask_coverage": clean.posed_mask.mean().item(),
            "bit_accuracy/clean": clean.accuracy.item(),
        }
        coded = batch | {"sent": clean.change, "received": _h264(batch["frames"] + clean.change)}
        for name, route in routes.items():
            row[f"bit_accuracy/{name}"] = _run(networks, stage, coded, route, rng).accuracy.item()
        figures.append(row)
    return {name: float(np.mean([row[name] for row in figures])) for name in figures[0]}


@torch.no_grad()
def pictures(networks: Networks, stage: Stage, batch: Batch) -> dict[str, np.ndarray]:
    """The first frame of each sample, side by side."""
    result = _run(networks, stage, batch, Route(), np.random.default_rng(0))
    frames, embedding = batch["frames"], result.marked.embedding
    original, marked = to_rgb(frames[:, 0]), to_rgb(frames[:, 0] + result.change[:, 0])
    masks = {"predicted_mask": embedding.mask, "decoded_mask": result.decoded_mask, "dark_mask": embedding.dark}
    rows = {"original": original, "marked": marked, "residual": 0.5 + _RESIDUAL_MAGNIFICATION * (marked - original)}
    for name, mask in masks.items():
        rows[name] = functional.interpolate(mask[:: frames.shape[1]], frames.shape[-2:]).expand(-1, 3, -1, -1)
    return {name: np.hstack(list(_bytes(row))) for name, row in rows.items()}


def _run(networks: Networks, stage: Stage, batch: Batch, route: Route, rng: np.random.Generator) -> Pass:
    return networks(batch, [route] * len(batch["frames"]), rng, stage.uses_dark_mask)


def _bytes(rgb: Tensor) -> np.ndarray:
    return (255 * rgb).round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()


def _h264(clips: Tensor) -> Tensor:
    decoded = []
    for clip in clips:
        enlarged = _bytes(functional.interpolate(to_rgb(clip), scale_factor=2, mode="bicubic"))
        frames = round_trip([Picture.from_rgb(rgb).frame for rgb in enlarged], "h264", _CODEC_CRF).frames
        decoded.append(windows(frames, clips.shape[-1]))
    return torch.tensor(np.stack(decoded)).to(clips)
