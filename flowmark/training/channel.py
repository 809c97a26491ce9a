"""What happens to a marked clip before the decoder sees it, in each stage of the curriculum."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from kornia.color import rgb_to_grayscale
from torch import Tensor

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
