"""Table 3: short runs, each without one component or loss."""

from flowmark.evaluation.studies import plots
from flowmark.evaluation.studies.short_runs import ShortRuns, short_recipe
from flowmark.evaluation.studies.study import Setup, StudyResult
from flowmark.training.switches import SWITCHES, without

_BASELINE = "nothing"


def run(setup: Setup) -> StudyResult:
    recipe = short_recipe(setup)
    variants = {_BASELINE: recipe} | {name: without(recipe, name) for name in SWITCHES}
    rows = ShortRuns(setup, recipe).compare([({"without": name}, variant) for name, variant in variants.items()])
    figure, panels = plots.panels(2, height=3.4, share_y=True)
    panels[0].set_ylabel("without")
    for panel, column in zip(panels, ("robust_accuracy", "psnr"), strict=True):
        plots.dots(panel, rows, "without", column)
        baseline = [row[column] for row in rows if row["without"] == _BASELINE]
        panel.axvspan(min(baseline), max(baseline), alpha=0.15)
    return StudyResult(rows, plots.drawn(figure))
