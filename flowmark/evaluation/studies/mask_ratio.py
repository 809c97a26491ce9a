"""Figure 6, right: short runs with several targets for the mask's coverage, rho of equation 1."""

from dataclasses import replace

from flowmark.evaluation.studies.short_runs import ShortRuns, short_recipe, sweep_result
from flowmark.evaluation.studies.study import Setup, StudyResult
from flowmark.training.recipe import Objective

RATIOS = (0.1, 0.3, 0.5, 0.75, 0.95)


def run(setup: Setup) -> StudyResult:
    recipe = short_recipe(setup)
    # The paper's weight. Under compact's lighter one, the other losses hold the mask well above a low target.
    recipe = replace(recipe, objective=replace(recipe.objective, mask_ratio=Objective.mask_ratio))
    variants = [
        ({"mask_ratio": ratio}, replace(recipe, objective=replace(recipe.objective, coverage=ratio)))
        for ratio in RATIOS
    ]
    return sweep_result(ShortRuns(setup, recipe).compare(variants), "mask_ratio", "mask_accuracy")
