"""Traces the copies that turn up in the wild against their originals, with 1,000 IDs issued for each.

Only the reading against the original is measured. `detect --original` adds the blind search to it. The same readings
then check the false-alarm bound by counting, with IDs that no copy carries and at bounds loose enough to be crossed.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from tables import print_header, print_row

from flowmark.comparing.original import open_original
from flowmark.evaluation.copies import ROUTES, Copy, Release, Route, saved
from flowmark.evaluation.trial import Trial
from flowmark.format.payload import FALSE_ALARM_LIMIT
from flowmark.media.picture import Picture
from flowmark.model.runtime import Model
from flowmark.tracing import Traced, trace_pictures
from flowmark.tracing.proof import Suspects, prove

THRESHOLDS = (1e-1, 1e-2, 1e-3, 1e-4)
_PLACING_FRAMES = 12
_ABSENT_IDS = 100
_AUTOENCODED_FRAMES, _AUTOENCODED_SIDE = (0, 32, 64), 256


@dataclass
class Tally:
    traced: int = 0
    wrong: int = 0
    seconds: float = 0.0
    bounds: list[float] = field(default_factory=list)
    """Of each copy's faintest recipient; 1 for one who was not named."""
    missed: list[str] = field(default_factory=list)


def unmarked(release: Release) -> Copy:
    return Copy(saved(release.trial.frames(release.frames), release.rate, 28).pictures, 0, 0)


def autoencoded(name: str, release: Release) -> Copy:
    import torch

    from flowmark.model.autoencoder import Autoencoder

    network, pictures = Autoencoder(name), []
    for number, picture in enumerate(islice(release.output.pictures(), max(_AUTOENCODED_FRAMES) + 1)):
        if number in _AUTOENCODED_FRAMES:
            small = cv2.resize(picture.rgb(), (_AUTOENCODED_SIDE,) * 2, interpolation=cv2.INTER_AREA)
            with torch.no_grad():
                rebuilt = network(torch.tensor(small).movedim(2, 0)[None] / 255)[0].movedim(0, 2)
            pictures.append(Picture.from_rgb((255 * rebuilt).round().byte().numpy(), seconds=picture.seconds))
            pictures[-1].frame.key_frame = True  # type: ignore[misc]
    return Copy(lambda: iter(pictures))


def is_placed(traced: Traced, span: range | None) -> bool:
    if span is None:
        return True
    ends = [frame for segment in traced.segments for frame in (segment.start, segment.end)]
    return bool(ends) and max(abs(min(ends) - span.start), abs(max(ends) - span.stop)) <= _PLACING_FRAMES


def absent_bounds(
    traced: Traced, release: Release, frames: int, trials: int, rng: np.random.Generator
) -> Iterator[float]:
    """For each trial, the least bound claimed for any ID that is absent, among the real recipients and 100 such."""
    loosening, present = THRESHOLDS[0] / FALSE_ALARM_LIMIT, release.ids[:3]
    for _ in range(trials * traced.is_aligned):
        absent = rng.bytes(8 * _ABSENT_IDS).hex(" ", 8).split()
        named = prove(traced.records, 0, Suspects(release.trial.key, [[*present, *absent]]), loosening, frames)
        yield min((each.false_alarm * loosening for each in named if each.id in absent), default=1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, nargs="+", help="videos, or a folder of them")
    parser.add_argument("--only", metavar="WORD", action="append", help="only the copies whose names hold such a word")
    parser.add_argument("--autoencoder", metavar="NAME", help="such as stabilityai/sd-vae-ft-mse")
    parser.add_argument("--trials", type=int, default=20, help="of the bound, for each copy")
    parser.add_argument("--model", type=Path)
    args = parser.parse_args()
    cv2.setNumThreads(1)
    routes = [*ROUTES, Route("unmarked, crf 28", "", unmarked)]
    if args.autoencoder:
        routes.append(Route("autoencoder, 3 frames at 256", "", partial(autoencoded, args.autoencoder)))
    routes = [route for route in routes if not args.only or any(word in route.name for word in args.only)]
    paths = [path for each in args.clips for path in (sorted(each.iterdir()) if each.is_dir() else [each])]
    model, rng = Model(args.model), np.random.default_rng(0)
    tallies, absent = defaultdict[str, Tally](Tally), defaultdict[str, list[float]](list)
    for path in paths:
        release, original = Release(Trial(path), model), open_original(path)
        for route in routes:
            copy, tally, start = route.make(release), tallies[route.name], time.process_time()
            traced = trace_pictures(copy.pictures(), original, release.trial.key, release.ids)
            tally.seconds += time.process_time() - start
            named, due = {mark.id: mark.false_alarm for mark in traced.marks}, release.ids[: copy.recipients]
            tally.wrong += len(named.keys() - release.ids[: copy.innocent_from])
            tally.bounds.append(max((named.get(each, 1.0) for each in due), default=1.0))
            if named.keys() >= set(due) and is_placed(traced, copy.span):
                tally.traced += 1
            else:
                tally.missed.append(path.stem)
            kind = "Other recipients' copies" if due else "Unmarked re-encodes"
            trials = args.trials * (1 if due else len(ROUTES))
            absent[kind] += absent_bounds(traced, release, len(original.seconds), trials, rng)

    print_header("With the original", "Copy", "Right", "Wrong IDs", "Median bound", "CPU seconds", "Missed")
    for name, tally in tallies.items():
        count = len(tally.bounds)
        figures = f"{sorted(tally.bounds)[count // 2]:.0e}", f"{tally.seconds / count:.1f}"
        print_row(name, f"{tally.traced} of {count}", str(tally.wrong), *figures, ", ".join(tally.missed))
    caption = "Trials that name an absent ID at or under each bound, and (the most that it allows on average)"
    print_header(caption, "Read from", "Trials", *(f"{each:g}" for each in THRESHOLDS))
    for kind, bounds in absent.items():
        counts = (f"{sum(bound <= each for bound in bounds)} ({len(bounds) * each:g})" for each in THRESHOLDS)
        print_row(kind, f"{len(bounds):,}", *counts)


if __name__ == "__main__":
    main()
