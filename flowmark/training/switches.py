"""Each component and loss of the paper's table 3, as the setting of a recipe that turns it off."""

from dataclasses import replace
from typing import Any

from flowmark.training.recipe import Recipe

_STRENGTH_UNDER_JND, _MASK_WEIGHT = 0.08, 0.2
SWITCHES: dict[str, tuple[str, dict[str, Any]]] = {
    "dark mask": ("model", {"dark_mask": False}),
    "JND": ("model", {"jnd": False}),
    "mask predictor": ("model", {"mask_predictor": False}),
    "distortions": ("stages", {"distortions": False}),
    "mask decoder": ("model", {"mask_decoder": False}),
    "mask ratio loss": ("objective", {"mask_ratio": 0.0}),
    "mask decoder loss": ("objective", {"mask": 0.0}),
    "total variation loss": ("objective", {"total_variation": 0.0}),
    "temporal change loss": ("objective", {"temporal_change": 0.0}),
    "LPIPS loss": ("objective", {"lpips": 0.0}),
}


def with_every_part(recipe: Recipe) -> Recipe:
    """`compact` leaves some of them out, so an ablation starts by putting them back."""
    model = replace(recipe.model, dark_mask=True, jnd=True, mask_decoder=True, strength=_STRENGTH_UNDER_JND)
    return replace(recipe, model=model, objective=replace(recipe.objective, mask=_MASK_WEIGHT))


def without(recipe: Recipe, name: str) -> Recipe:
    part, settings = SWITCHES[name]
    if part == "stages":
        return replace(recipe, stages=tuple(replace(stage, **settings) for stage in recipe.stages))
    return replace(recipe, **{part: replace(getattr(recipe, part), **settings)})
