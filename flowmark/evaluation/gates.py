"""Whether a candidate model may replace the champion, from `compare`'s rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from flowmark.evaluation import Figures

GATES = ("quality", "robustness", "false-alarms", "compatibility")

SEED_SPREADS = {
    "psnr": 0.1,
    "ssim": 0.00005,
    "vmaf_ratio": 0.0004,
    "lpips": 0.0009,
    "smooth_rms": 0.011,
    "flicker": 0.005,
    "bitrate_growth": 0.0054,
    "bit_accuracy": 0.044,
    **{f"bit_accuracy, {family}": 0.006 for family in ("clean", "valuemetric", "geometric")},
    **{f"bit_accuracy, {family}": 0.047 for family in ("compression", "extra")},
    "bit_accuracy, combined": 0.13,
    "exact_id": 0.24,
    "frame order": 0.04,
    "copies, blind": 0.33,
    "copies, with_original": 0.24,
}
"""The standard deviation of one measurement from seed to seed. docs/promotion.md says how each was found."""
_STANDARD_ERRORS = 3
"""Among some thirty checks, an equal model then fails one by chance about once in 25 promotions."""
_LEAST_PSNR = {"videos": 50.4, "stills": 49.0}
_LEAST_VMAF_RATIO = 0.99
_MOST_SMOOTH_RMS = 0.7
_MOST_MEAN_GROWTH, _MOST_GROWTH = 0.05, 0.15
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


def reading_figures(result: Figures) -> dict[str, list[float]]:
    """One model's measurements in one trial, by the name of their check."""
    rows, copies = result["distortions"], result.get("copies", ())
    values = {name: [row[name] for row in rows] for name in ("bit_accuracy", "exact_id")}
    for row in rows:
        if "family" in row:
            values.setdefault(f"bit_accuracy, {row['family']}", []).append(row["bit_accuracy"])
    values["frame order"] = [row["indices_right"] for row in result["order"]]
    for way in ("blind", "with_original"):
        values[f"copies, {way}"] = [row[way] for row in copies if way in row]
    return {name: each for name, each in values.items() if each}


def _quality(kind: str, old: list[Figures], new: list[Figures]) -> Iterator[Check]:
    """Visibility may be spent up to the limits. On clips where the champion is past one, it sets the limit."""

    def check(figure: str, limit: Callable[[float], float], *, worst: bool = False) -> Iterator[Check]:
        pairs = zip((each["quality"] for each in old), (each["quality"] for each in new), strict=True)
        if not (values := [(a[figure], b.get(figure, math.nan)) for a, b in pairs if figure in a]):
            return
        champion, candidate = map(float, (np.max if worst else np.mean)(values, 0))
        at_least, slack = figure in ("psnr", "ssim", "vmaf_ratio"), _seed_tolerance(figure, 1 if worst else len(values))
        needed = min(limit(champion), champion) - slack if at_least else max(limit(champion), champion) + slack
        yield Check("quality", f"{kind}: {figure}{', worst file' * worst}", champion, candidate, needed, at_least)

    yield from check("psnr", lambda _: _LEAST_PSNR[kind])
    yield from check("vmaf_ratio", lambda _: _LEAST_VMAF_RATIO)
    yield from check("smooth_rms", lambda _: _MOST_SMOOTH_RMS, worst=True)
    yield from check("bitrate_growth", lambda _: _MOST_MEAN_GROWTH)
    yield from check("bitrate_growth", lambda _: _MOST_GROWTH, worst=True)
    # These have no limit of their own, so they may grow as the mark's energy may.
    room = 10 ** ((fmean(each["quality"]["psnr"] for each in old) - _LEAST_PSNR[kind]) / 10)
    yield from check("ssim", lambda champion: 1 - (1 - champion) * room)
    yield from check("lpips", lambda champion: champion * room)
    yield from check("flicker", lambda champion: champion * room**0.5)


def _robustness(kind: str, old: list[Figures], new: list[Figures]) -> Iterator[Check]:
    # Were only the champion the measure, clips that neither model can mark would let anything through.
    before, after = (fmean(_clean_ids(part)) for part in (old, new))
    yield Check("robustness", f"{kind}: exact_id, clean", before, after, _LEAST_CLEAN_IDS, at_least=True)
    yield from _readings("robustness", kind, old, new)


def _compatibility(kind: str, old: list[Figures], inherited: list[Figures]) -> Iterator[Check]:
    lost = sum(was > now for was, now in zip(_clean_ids(old), _clean_ids(inherited), strict=True))
    yield Check("compatibility", f"{kind}: clean IDs lost", None, lost, 0, at_least=False)
    tried = {row["distortion"] for row in inherited[0]["distortions"]}
    same = [each | {"distortions": [row for row in each["distortions"] if row["distortion"] in tried]} for each in old]
    yield from _readings("compatibility", kind, same, inherited)


def _readings(gate: str, kind: str, old: list[Figures], new: list[Figures]) -> Iterator[Check]:
    """A reading near its limit can fail outright, so the differences' own standard error is allowed as well.

    That excuses one unlucky trial, and no loss that the trials share.
    """
    pairs, counts = defaultdict(list), Counter[str]()
    for was, now in zip(map(reading_figures, old), map(reading_figures, new), strict=True):
        for name in filter(now.__contains__, was):
            pairs[name].append((fmean(was[name]), fmean(now[name])))
            counts[name] += len(now[name])
    for name, values in pairs.items():
        before, after = np.mean(values, 0).tolist()
        error = float(np.diff(values).std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else 0.0
        needed = before - _seed_tolerance(name, counts[name]) - error
        yield Check(gate, f"{kind}: {name}", before, after, needed, at_least=True)


def _seed_tolerance(figure: str, measurements: int) -> float:
    """For the difference of two means, each of that many."""
    return _STANDARD_ERRORS * SEED_SPREADS[figure] * math.sqrt(2 / measurements)


def _false_alarms(trials: Sequence[Figures]) -> Iterator[Check]:
    own = [trial["candidate"] for trial in trials]
    read = own + [trial["inherited"] for trial in trials]
    untouched = [row for each in read for row in each["order"] if row["case"] == "untouched"]
    untouched += [row for each in own for row in each["temporal"] if row["case"].startswith("no edit")]
    named = [row for each in read for table in ("distortions", "order", "copies") for row in each.get(table, ())]
    counts = {
        "wrong IDs": sum(row["wrong_id"] for row in named),
        "IDs in unmarked files": sum(each["false_alarm"] for each in own),
        "IDs under another key": sum(each["wrong_key"] for each in own),
        "untouched clips called edited": sum(row["called_edited"] for row in untouched),
    }
    for name, count in counts.items():
        yield Check("false-alarms", name, None, count, 0, at_least=False)


def _clean_ids(results: list[Figures]) -> list[bool]:
    return [row["exact_id"] for result in results for row in result["distortions"] if row["distortion"] == "clean"]
