"""How far a measurement moves from seed to seed, which sets promotion's tolerances.

Each file goes through the quick protocol, with the costly quality metrics, under several seeds.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from tables import print_header, print_row

from flowmark.evaluation.comparison import read_order_of
from flowmark.evaluation.gates import SEED_SPREADS, reading_figures
from flowmark.evaluation.measure import measure, quality
from flowmark.evaluation.trial import Trial
from flowmark.model.runtime import Model

_READING_FAMILIES = ("clean", "valuemetric", "geometric", "compression", "combined", "extra", "reframed", "reposted")


def figures_of(trial: Trial, model: Model) -> dict[str, list[float]]:
    marked, _ = trial.marked(model)
    result = measure(trial, model, quick=True, families=_READING_FAMILIES)
    (result["order"],) = read_order_of(trial, marked, model)
    looks = quality(trial.frames(), marked, still=False, quick=False)
    return {name: [value] for name, value in looks.items() if name in SEED_SPREADS} | reading_figures(result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--model")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    model, variances = Model(args.model), defaultdict(list)
    for path in args.videos:
        runs = [figures_of(Trial(path, seed), model) for seed in range(args.seeds)]
        for figure in runs[0]:
            variances[figure].append(np.var([np.mean(run[figure]) for run in runs], ddof=1) * len(runs[0][figure]))
    caption = f"{len(args.videos)} files under {args.seeds} seeds: the spread of one measurement within a file."
    print_header(caption, "Figure", "Spread", "The gates assume")
    for name, each in variances.items():
        print_row(name, f"{np.sqrt(np.mean(each)):.2g}", f"{SEED_SPREADS[name]:g}")


if __name__ == "__main__":
    main()
