"""How many seconds of a 360p repost it takes to trace it, against the repost's CRF."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice, product
from statistics import median_high

from flowmark.errors import InputError
from flowmark.evaluation.copies import Copy, Release, saved
from flowmark.evaluation.scoring import READINGS, is_traced
from flowmark.evaluation.studies import plots
from flowmark.evaluation.studies.study import Figures, Setup, StudyResult, progress
from flowmark.evaluation.videos import Video
from flowmark.media.picture import Picture

CRFS = (26, 29, 32, 35, 38, 41)
_SHORTEST_SECONDS = 0.25


def run(setup: Setup) -> StudyResult:
    if any(len(trial.frames(2)) < 2 for trial in setup.trials):
        raise InputError("The footage study needs videos of two frames or more.")
    releases = [Release(trial, setup.model, frames=setup.budget.frames) for trial in setup.trials]
    needs = [dict(_seconds_needed(release)) for release in progress(releases)]
    rows: list[Figures] = []
    for way, crf in product(READINGS, CRFS):
        seconds = [each[way, crf] for each in needs]
        row = {"reading": way.replace("_", " the "), "crf": crf, "files_traced": sum(map(math.isfinite, seconds))}
        spread = {"least_seconds": min(seconds), "median_seconds": median_high(seconds), "most_seconds": max(seconds)}
        rows.append(row | {name: value for name, value in spread.items() if math.isfinite(value)})
    figure, (needed, traced) = plots.panels(2)
    for reading in dict.fromkeys(row["reading"] for row in rows):
        own = [row for row in rows if row["reading"] == reading]
        needed.plot(CRFS, [row.get("median_seconds", math.nan) for row in own], "o-", label=reading)
        traced.plot(CRFS, [row["files_traced"] for row in own], "o-")
    needed.set(xlabel="CRF at 360p", ylabel="seconds needed, median", xlim=traced.get_xlim(), ylim=(0, None))
    needed.legend(frameon=False)
    traced.set(xlabel="CRF at 360p", ylabel=f"files of {len(needs)} traced at all", ylim=(0, None))
    return StudyResult(rows, plots.drawn(figure))


def _seconds_needed(release: Release) -> Iterator[tuple[tuple[str, int], float]]:
    """Infinite where the whole is not enough. Lengths double, from the one that the CRF before needed."""
    frames = sum(1 for _ in release.output.frames())
    counts = dict.fromkeys(READINGS, min(math.ceil(_SHORTEST_SECONDS * release.rate), frames))
    for crf in CRFS:
        repost = saved(release.output.frames("scale=-2:360"), release.rate, crf, g="48")
        for way, read in READINGS.items():
            while counts[way]:
                copy = Copy(partial(_opening, repost, counts[way]))
                if is_traced(copy, release, read(copy, release)):
                    break
                counts[way] = min(2 * counts[way], frames) if counts[way] < frames else 0
            yield (way, crf), float(counts[way] / release.rate) or math.inf


def _opening(video: Video, count: int) -> Iterator[Picture]:
    return islice(video.pictures(), count)
