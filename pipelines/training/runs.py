"""A run's folder in storage: which stages have finished, from what, and where their weights are."""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any

from flowmark.errors import InputError
from flowmark.storage.location import Location
from flowmark.training.recipe import Recipe
from pipelines.corpus.sharding import digest

FORMAT_VERSION = 1
MODEL = "model"  # The usable model, inside a stage's last checkpoint.
FINISHED = "finished.json"
_WITHOUT_EFFECT_ON_WEIGHTS = ("checkpoint_every", "log_every")


@dataclass(frozen=True)
class Attempt:
    """One stage, with given settings, from given weights. Only an equal attempt resumes its checkpoints."""

    name: str
    stage: int
    settings: dict[str, Any]
    previous: Location | None
    follows: str | None = None  # The attempt that made `previous`, unless the user gave it.


@dataclass(frozen=True)
class Finished:
    attempt: str
    follows: str | None
    settings: dict[str, Any]
    checkpoint: str  # Relative to the run's folder, which can thus be moved.
    validation: dict[str, float]
    weights_sha256: list[str]  # Of each trainer.


@dataclass(frozen=True)
class Run:
    name: str
    folder: Location
    recipe: Recipe
    corpus_fingerprint: str

    def attempt(self, stage: int, init: Location | None = None) -> Attempt:
        """What training `stage` means now: from `init`, or else from this run's latest previous stage."""
        settings = self._settings(stage)

        def named(origin: str | None) -> str:
            return f"stage{stage}-{digest([settings, origin])}"

        if init or stage == 1:
            return Attempt(named(folder_fingerprint(init) if init else None), stage, settings, init)
        earlier = self._latest(stage - 1)
        previous = self.folder / earlier.checkpoint
        return Attempt(named(earlier.attempt + earlier.weights_sha256[0]), stage, settings, previous, earlier.attempt)

    def finished(self, attempt: Attempt) -> Finished | None:
        return _read(self.folder / attempt.name / FINISHED)

    def has_other_attempts(self, attempt: Attempt) -> bool:
        names = {entry.name.partition("/")[0] for entry in self.folder.files()}
        return attempt.name not in names and any(name.startswith(f"stage{attempt.stage}-") for name in names)

    def record(self, attempt: Attempt, finished: Finished) -> None:
        """Mark the attempt as done, and as the one that the next stage starts from."""
        for place in (self.folder / attempt.name / FINISHED, self.folder / f"stage{attempt.stage}.json"):
            place.write_json({"run_format": FORMAT_VERSION, **asdict(finished)})

    def _settings(self, stage: int) -> dict[str, Any]:
        """Everything that shapes this stage's weights, by dotted name, and nothing of the other stages."""
        recipe = self.recipe.to_dict()
        own = recipe.pop("stages")[stage - 1]
        own = {name: value for name, value in own.items() if name not in _WITHOUT_EFFECT_ON_WEIGHTS}
        return _flatten({**recipe, "stage": own, "corpus_fingerprint": self.corpus_fingerprint})

    def _latest(self, stage: int) -> Finished:
        finished = _read(self.folder / f"stage{stage}.json")
        advice = f"Run jobs/stage{stage}.py or `flowmark train --stage {stage}` first, or give weights with --init."
        if finished is None:
            raise InputError(f"Stage {stage} has not finished in {self.folder}. {advice}")
        settings = self._settings(stage)
        changed = sorted(
            name for name in settings | finished.settings if settings.get(name) != finished.settings.get(name)
        )
        if changed:
            raise InputError(
                f"Stage {stage} in {self.folder} was trained with other values of {', '.join(changed)} "
                f"(its weights are in {self.folder / finished.checkpoint}). {advice}"
            )
        before = _read(self.folder / f"stage{stage - 1}.json")
        if finished.follows and before and finished.follows != before.attempt:
            raise InputError(f"Stage {stage} in {self.folder} came from an earlier stage {stage - 1}. {advice}")
        return finished


def _read(place: Location) -> Finished | None:
    if not place.is_file():
        return None
    fields = place.read_json()
    version = fields.pop("run_format", None)
    if version != FORMAT_VERSION:
        raise InputError(f"{place} has run format {version}; this release reads format {FORMAT_VERSION}.")
    return Finished(**fields)


def folder_fingerprint(checkpoint: Location) -> str:
    sha256 = hashlib.sha256()
    for entry in checkpoint.files():
        sha256.update((checkpoint / entry.name).read_bytes())
    return sha256.hexdigest()


def _flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in json.loads(json.dumps(settings)).items():  # As they will be read back: tuples become lists.
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat
