"""What happens to a marked clip before the decoder sees it, in each stage of the curriculum."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from kornia.color import rgb_to_grayscale
from torch import Tensor
from torch.nn import functional

from flowmark.model.blocks import enlarge, shrink
from flowmark.model.colour import from_rgb, to_rgb
from flowmark.training.distortions import (
    STAGE_2_VALUEMETRIC,
    STAGE_3_VALUEMETRIC,
    ClipDistortion,
    down_up_resize,
    random_pose,
    warp,
)
from flowmark.training.recipe import Stage

_RESIZE_SHARE = 0.15
_MILD_EDIT_SHARE = 0.2
_SURVIVAL_CELL = 16


@dataclass(frozen=True)
class Route:
    """One clip's way from the encoder to the decoder."""

    codec: bool = False
    edits: tuple[ClipDistortion, ...] = ()
    pose: np.ndarray | None = None
    severity: float = 1.0

    def apply(self, clip: Tensor, rng: np.random.Generator) -> Tensor:
        if not self.edits and self.pose is None:
            return clip
        rgb = to_rgb(clip)
        if self.pose is not None:
            rgb = warp(rgb, self.pose)
        for edit in self.edits:
            rgb = edit(rgb, self.severity, rng)
        return from_rgb(rgb)


def draw_route(
    stage: Stage, step: int, rng: np.random.Generator, autoencoder: Callable[[Tensor], Tensor] | None = None
) -> Route:
    severity = stage.severity(step)
    if severity == 0:
        return Route()
    if autoencoder and rng.random() < stage.autoencoder_share:
        return Route(edits=(lambda rgb, severity, rng: autoencoder(rgb),))
    draw = rng.random()
    codec = stage.uses_codecs and draw >= stage.rehearsal_share
    edits: list[ClipDistortion] = []
    pose = None
    if not codec or draw < stage.rehearsal_share + stage.stacked_share:
        edits.append(_one_of(STAGE_2_VALUEMETRIC, rng))
        if rng.random() < stage.pose_share:
            pose = random_pose(severity, rng, stage.min_crop_area, stage.max_degrees)
    elif rng.random() < _MILD_EDIT_SHARE:
        edits.append(_one_of(STAGE_3_VALUEMETRIC, rng))
    if rng.random() < stage.grey_share:
        edits.append(_without_colour)
    if rng.random() < _RESIZE_SHARE * stage.pose_share:
        edits.append(down_up_resize)
    return Route(codec, tuple(edits), pose, severity)


def _without_colour(rgb: Tensor, severity: float, rng: np.random.Generator) -> Tensor:
    return rgb_to_grayscale(rgb).expand_as(rgb)


def _one_of(table: dict[str, ClipDistortion], rng: np.random.Generator) -> ClipDistortion:
    return list(table.values())[rng.integers(len(table))]


def through_codec(live: Tensor, original: Tensor, sent: Tensor, received: Tensor, *, measured: bool) -> Tensor:
    """The codec's output for the residual `live`, given what it did to the snapshot's residual `sent`.

    Plain straight-through tells the encoder that all of its mark survives, even in flat areas, which codecs wipe
    clean. With `measured`, the gradient is scaled by the share that really came through in each plane and place.
    """
    if not measured:
        return received + live - sent

    def local_mean(values: Tensor) -> Tensor:
        cells = shrink(values.mean(1), _SURVIVAL_CELL)
        return functional.avg_pool2d(cells, 3, 1, 1) + cells

    survival = local_mean((received - original).clamp(-4, 4) * sent) / (local_mean(sent * sent) + 0.02)
    gradient_path = enlarge(survival.clamp(-0.5, 1.5), _SURVIVAL_CELL)[:, None] * live
    return received + gradient_path - gradient_path.detach()


def unwarp(maps: Tensor, routes: list[Route]) -> Tensor:
    """Bring maps [B, T, C, H, W] of posed clips back to the original's coordinates."""
    poses = [route.pose for route in routes]
    return torch.stack([m if p is None else warp(m, np.linalg.inv(p)) for m, p in zip(maps, poses, strict=True)])
