"""Figures and pictures of a model in training, on held-out samples."""

from collections.abc import Iterable
from statistics import fmean
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flowmark.media.picture import Picture
from flowmark.media.round_trip import CodecName, round_trip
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
_MILD_CRF = 23


@torch.no_grad()
def validate(networks: Networks, stage: Stage, batches: Iterable[Batch]) -> dict[str, float]:
    """Bit accuracy by distortion, on training windows. `flowmark evaluate` measures whole files."""
    rng = np.random.default_rng(0)
    routes = {name.replace(" ", "_"): Route(edits=(STAGE_2_VALUEMETRIC[name],)) for name in _EDITS}
    routes |= {"resize": Route(edits=(down_up_resize,)), "crop": Route(pose=random_pose(1, rng))}
    codings = {"bit_accuracy/h264": ("h264", _MILD_CRF)}
    for codec, _, lowest, highest in stage.codecs if stage.uses_codecs else ():
        crf = round((lowest + highest) / 2)
        codings[f"codec_accuracy/{codec}_crf{crf}"] = (codec, crf)
    figures = []
    for batch in batches:
        clean = _run(networks, stage, batch, Route(), rng, unmarked=True)
        marked, settled = (batch["frames"] + change for change in (clean.change, clean.change / clean.opening))
        row = {"psnr": -10 * (pixel_loss(to_rgb(settled), to_rgb(batch["frames"])) + 1e-12).log10()}
        row |= _mask_figures(clean) | {"bit_accuracy/clean": clean.accuracy}
        for name, route in routes.items():
            row[f"bit_accuracy/{name}"] = _run(networks, stage, batch, route, rng).accuracy
        for name, (codec, crf) in codings.items():
            coded = batch | {"sent": clean.change, "received": _coded(marked, cast(CodecName, codec), crf)}
            row[name] = _run(networks, stage, coded, Route(codec=True), rng).accuracy
        figures.append(row)
    return {name: fmean(row[name].item() for row in figures) for name in figures[0]}


def _mask_figures(result: Pass) -> dict[str, Tensor]:
    decoded, used = result.decoded_mask > 0.5, result.posed_mask > 0.5
    return {
        "mask_accuracy": (decoded == used).float().mean(),
        "mask_iou": (decoded & used).sum() / (decoded | used).sum().clamp(min=1),
        "mask_coverage": result.posed_mask.mean(),
        "unmarked_coverage": (cast(Tensor, result.unmarked_mask) > 0.5).float().mean(),
    }


@torch.no_grad()
def pictures(networks: Networks, stage: Stage, clip: Batch) -> dict[str, np.ndarray]:
    """The first frame of a batch of one clip, with its residual and masks."""
    result = _run(networks, stage, clip, Route(), np.random.default_rng(0), unmarked=True)
    frame, embedding = clip["frames"][:, 0], result.embedding
    original, marked = to_rgb(frame), to_rgb(frame + result.change[:, 0])
    rows = {"original": original, "marked": marked, "residual": 0.5 + _RESIDUAL_MAGNIFICATION * (marked - original)}
    masks = {"predicted_mask": embedding.mask, "decoded_mask": result.decoded_mask, "dark_mask": embedding.dark}
    for name, mask in (masks | {"unmarked_mask": cast(Tensor, result.unmarked_mask)}).items():
        rows[name] = functional.interpolate(mask[:1], frame.shape[-2:]).expand(-1, 3, -1, -1)
    return {name: _bytes(row)[0] for name, row in rows.items()}


def _run(
    networks: Networks, stage: Stage, batch: Batch, route: Route, rng: np.random.Generator, unmarked: bool = False
) -> Pass:
    return networks(batch, [route] * len(batch["frames"]), rng, stage.uses_dark_mask, unmarked)


def _bytes(rgb: Tensor) -> np.ndarray:
    return (255 * rgb).round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()


def _coded(clips: Tensor, codec: CodecName, crf: int) -> Tensor:
    decoded = []
    for clip in clips:
        enlarged = _bytes(functional.interpolate(to_rgb(clip), scale_factor=2, mode="bicubic"))
        frames = round_trip([Picture.from_rgb(rgb).frame for rgb in enlarged], codec, crf).frames
        decoded.append(windows(frames, clips.shape[-1]))
    return torch.tensor(np.stack(decoded)).to(clips)
