"""What a promotion rests on: both models on the same clips, and the gates' checks."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from flowmark.errors import InputError
from flowmark.evaluation import Figures
from flowmark.evaluation.comparison import SHORTEST_CLIP, compare
from flowmark.evaluation.gates import GATES, Check, run_checks
from flowmark.evaluation.summary import as_markdown, flatten, summarise
from flowmark.evaluation.trial import Trial
from flowmark.storage.location import Location
from pipelines.cluster import connect
from pipelines.tracking import Experiment

if TYPE_CHECKING:
    from pipelines.model_files import ModelFiles

USUAL_TRIALS = 4
ENOUGH_VIDEOS = 8


@dataclass(frozen=True)
class PromotionSettings:
    clips: Location | None = None
    """None is the bundled sample."""
    quick: bool = False
    seed: int = 0
    keys: int | None = None
    """How many keys each file is tried under; by default, enough for USUAL_TRIALS."""
    waived: Collection[str] = ()
    device: str = "auto"


@dataclass(frozen=True)
class Evidence:
    settings: PromotionSettings
    trials: list[Figures]
    skipped: dict[str, str]
    checks: list[Check]

    @property
    def gates(self) -> dict[str, str]:
        failed = {check.gate for check in self.checks if not check.passed}
        return {
            gate: "passed" if gate not in failed else "waived" if gate in self.settings.waived else "failed"
            for gate in GATES
        }

    @property
    def caveat(self) -> str | None:
        if self.settings.clips is None:
            return (
                "Weak evidence: the only clip was the bundled sample, which the shipped model was trained on. "
                "Give --clips FOLDER, with footage like yours that neither model was trained on."
            )
        videos = len({trial["file"] for trial in self.trials if trial["champion"]["order"]})
        return f"Weak evidence: {videos} video(s). Give {ENOUGH_VIDEOS} or more." if videos < ENOUGH_VIDEOS else None

    def table(self) -> str:
        lines = ["| Gate | Check | Champion | Candidate | Needed | |", "|---|---|---|---|---|---|"]
        for check in self.checks:
            champion = "" if check.champion is None else f"{check.champion:.4g}"
            needed = f"{'>=' if check.at_least else '<='} {check.limit:.4g}"
            cells = [check.gate, check.name, champion, f"{check.candidate:.4g}", needed]
            lines.append(f"| {' | '.join(cells)} | {'ok' if check.passed else 'FAILED'} |")
        return "\n".join(lines)

    def log(self, experiment: Experiment, run_id: str) -> None:
        client = experiment.client
        for part in ("champion", "candidate"):
            summary = summarise([trial[part] for trial in self.trials])
            experiment.log_metrics(run_id, flatten(summary, f"{part}/"))
            client.log_text(run_id, as_markdown(summary), f"{part}.md")
        client.log_text(run_id, self.table(), "gates.md")
        client.log_dict(run_id, {"trials": self.trials, "skipped": self.skipped}, "trials.json")


def gather(champion: Path, candidate: Path, settings: PromotionSettings) -> Evidence:
    with connect() as cluster:
        from pipelines.evaluate import choose_device, list_files, measure_files
        from pipelines.model_files import ModelFiles

        names = list_files(settings.clips)
        seeds = range(settings.seed, settings.seed + (settings.keys or -(-USUAL_TRIALS // len(names))))
        work = partial(_compare, models=[ModelFiles.of(each) for each in (champion, candidate)], quick=settings.quick)
        trials, skipped = measure_files(
            settings.clips, names, seeds, work, choose_device(settings.device, cluster), cluster
        )
    if not any(trial["champion"]["order"] for trial in trials):
        raise InputError(f"{settings.clips} needs a video of {SHORTEST_CLIP} frames or more, to check frame order on.")
    return Evidence(settings, trials, skipped, run_checks(trials))


def _compare(trial: Trial, device: str, models: list["ModelFiles"], quick: bool) -> Figures:
    champion, candidate = (files.load(device) for files in models)
    return compare(trial, champion, candidate, quick=quick)
