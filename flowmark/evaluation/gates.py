"""Whether a candidate model may replace the champion, from `compare`'s rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from flowmark.evaluation import Figures

GATES = ("quality", "robustness", "false-alarms", "compatibility")

# How much worse than the champion's each figure may be. A negative step is for a figure that should be high.
_QUALITY_STEPS = {
    "psnr": -0.5,
    "ssim": -0.0005,
    "vmaf_ratio": -0.003,
    "lpips": 0.005,
    "smooth_rms": 0.1,
    "flicker": 0.1,
    "bitrate_growth": 0.02,
}
_READING_STEPS = {"bit_accuracy": -0.01, "exact_id": -0.05}
_FAMILY_STEP = -0.02
_ORDER_STEP = -0.05
_LEAST_CLEAN_IDS = 0.9


@dataclass(frozen=True)
class Check:
    gate: str
    name: str
    champion: float | None
    candidate: float
    limit: float
    at_least: bool

    @property
    def passed(self) -> bool:
        """Never when a figure is NaN."""
        return self.candidate >= self.limit if self.at_least else self.candidate <= self.limit


def run_checks(trials: Sequence[Figures]) -> list[Check]:
    """Videos and stills are judged apart, so that many of one kind cannot hide a loss in the other."""
    checks = list(_false_alarms(trials))
    for kind in ("videos", "stills"):
        if chosen := [trial for trial in trials if trial["champion"]["kind"] == kind]:
            old, new, inherited = ([trial[part] for trial in chosen] for part in ("champion", "candidate", "inherited"))
            checks += [*_quality(kind, old, new), *_robustness(kind, old, new), *_compatibility(kind, old, inherited)]
    return sorted(checks, key=lambda check: GATES.index(check.gate))


def _quality(kind: str, old: list[Figures], new: list[Figures]) -> Iterator[Check]:
    for figure, step in _QUALITY_STEPS.items():
        pairs = [
            (before["quality"][figure], after["quality"].get(figure, math.nan))
            for before, after in zip(old, new, strict=True)
            if figure in before["quality"]
        ]
        if pairs:
            champion, candidate = map(fmean, zip(*pairs, strict=True))
            yield Check("quality", f"{kind}: {figure}", champion, candidate, champion + step, at_least=step < 0)


def _robustness(kind: str, old: list[Figures], new: list[Figures]) -> Iterator[Check]:
    # Were only the champion the measure, clips that neither model can mark would let anything through.
    before, after = (fmean(_means(part, "distortions", "exact_id", distortion="clean")) for part in (old, new))
    yield Check("robustness", f"{kind}: exact_id, clean", before, after, _LEAST_CLEAN_IDS, at_least=True)
    yield from _readings("robustness", kind, old, new)
    for family in dict.fromkeys(row["family"] for row in old[0]["distortions"]):
        accuracies = (_means(part, "distortions", "bit_accuracy", family=family) for part in (old, new))
        yield _paired("robustness", f"{kind}: bit_accuracy, {family}", _FAMILY_STEP, *accuracies)


def _compatibility(kind: str, old: list[Figures], inherited: list[Figures]) -> Iterator[Check]:
    before, after = (_means(part, "distortions", "exact_id", distortion="clean") for part in (old, inherited))
    lost = sum(was > now for was, now in zip(before, after, strict=True))
    yield Check("compatibility", f"{kind}: clean IDs lost", None, lost, 0, at_least=False)
    tried = {row["distortion"] for row in inherited[0]["distortions"]}
    same = [each | {"distortions": [row for row in each["distortions"] if row["distortion"] in tried]} for each in old]
    yield from _readings("compatibility", kind, same, inherited)


def _readings(gate: str, kind: str, old: list[Figures], new: list[Figures]) -> Iterator[Check]:
    for figure, step in _READING_STEPS.items():
        yield _paired(gate, f"{kind}: {figure}", step, *(_means(part, "distortions", figure) for part in (old, new)))
    before, after = (_means(part, "order", "indices_right") for part in (old, new))
    if before:
        yield _paired(gate, f"{kind}: frame order", _ORDER_STEP, before, after)


def _false_alarms(trials: Sequence[Figures]) -> Iterator[Check]:
    own = [trial["candidate"] for trial in trials]
    read = own + [trial["inherited"] for trial in trials]
    untouched = [row for each in read for row in each["order"] if row["case"] == "untouched"]
    untouched += [row for each in own for row in each["temporal"] if row["case"].startswith("no edit")]
    counts = {
        "wrong IDs": sum(row["wrong_id"] for each in read for row in (*each["distortions"], *each["order"])),
        "IDs in unmarked files": sum(each["false_alarm"] for each in own),
        "IDs under another key": sum(each["wrong_key"] for each in own),
        "untouched clips called edited": sum(row["called_edited"] for row in untouched),
    }
    for name, count in counts.items():
        yield Check("false-alarms", name, None, count, 0, at_least=False)


def _means(results: list[Figures], table: str, figure: str, **where: str) -> list[float]:
    """The figure's mean in each trial that has rows with these values."""
    values = ([row[figure] for row in result[table] if where.items() <= row.items()] for result in results)
    return [fmean(each) for each in values if each]


def _paired(gate: str, name: str, step: float, before: list[float], after: list[float]) -> Check:
    """A reading near its limit succeeds or fails by chance, so the differences' standard error is allowed as well.

    That excuses one unlucky trial, and no loss that the trials share.
    """
    error = float(np.std(np.subtract(after, before), ddof=1)) / math.sqrt(len(before)) if len(before) > 1 else 0.0
    return Check(gate, name, fmean(before), fmean(after), fmean(before) + step - error, at_least=True)
