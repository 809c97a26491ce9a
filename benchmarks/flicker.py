"""Flicker of the mark, beside that of an independent message in every frame."""

import argparse
from pathlib import Path
from statistics import fmean

from flowmark.evaluation.metrics import flicker
from flowmark.evaluation.trial import Trial
from flowmark.marking.marker import Marker
from flowmark.media.picture import Picture
from flowmark.model.runtime import Model

FRAMES = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of videos")
    parser.add_argument("--model")
    args = parser.parse_args()
    model = Model(args.model)
    usual, independent = [], []
    for trial in map(Trial, sorted(args.folder.iterdir())):
        original, each_its_own = trial.frames(FRAMES), trial.frames(FRAMES)
        for index, frame in enumerate(each_its_own):
            Marker(model, trial.key, f"{index:016x}")(Picture.from_frame(frame))
        usual.append(flicker(original, trial.marked(model, count=FRAMES)[0], step=3))
        independent.append(flicker(original, each_its_own, step=3))
    print(f"In RGB levels: {fmean(usual):.2f} as marked, {fmean(independent):.2f} with a new message each frame")


if __name__ == "__main__":
    main()
