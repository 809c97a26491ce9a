"""Figure 6, left: short runs with messages of several lengths. As in the paper, 16 of the bits stand for the index."""

from dataclasses import replace

from flowmark.evaluation.studies.short_runs import ShortRuns, short_recipe, sweep_result
from flowmark.evaluation.studies.study import Setup, StudyResult
from flowmark.format.frame_index import INDEX_BITS

LENGTHS = (32, 64, 128, 192, 320)


def run(setup: Setup) -> StudyResult:
    recipe = short_recipe(setup)
    variants = [({"bits": bits}, replace(recipe, word_bits=bits - INDEX_BITS)) for bits in LENGTHS]
    return sweep_result(ShortRuns(setup, recipe).compare(variants), "bits")
