"""`flowmark promote`: the decision, its record on the version, and the move."""

import re
from dataclasses import dataclass
from pathlib import Path

from flowmark.errors import InputError
from flowmark.evaluation.comparison import try_out
from flowmark.model.folder import SHIPPED
from flowmark.model.runtime import Model
from flowmark.storage.scratch import scratch_folder
from pipelines import registry
from pipelines.promotion.evidence import Evidence, PromotionSettings, gather
from pipelines.promotion.history import ROLLED_BACK, History, Move, move_alias
from pipelines.registry import SHIPPED_NAME
from pipelines.tracking import Experiment

REFUSED = "refused"


@dataclass(frozen=True)
class Decision:
    verdict: str
    """promoted, refused, seeded, unchanged or rolled back. In a dry run, what it would have been."""
    version: int | None
    """None for the shipped model in a dry run, which does not register it."""
    previous: int | None
    evidence: Evidence | None = None
    mlflow_run: str | None = None


class RegisteredModel:
    """One name in the registry. In a dry run, nothing of it changes."""

    def __init__(self, name: str, *, dry_run: bool = False) -> None:
        registry.check_name(name)
        self._name, self._dry_run = name, dry_run
        self._experiment = Experiment()
        self._client = self._experiment.client

    def promote(self, candidate: str, settings: PromotionSettings) -> Decision:
        """With no champion yet, the candidate has to match the shipped model, which has made the marks so far."""
        version = self._shipped_version() if candidate == SHIPPED_NAME else self._version(candidate)
        champion = History.read(self._client, self._name).champion
        if champion is None and candidate == SHIPPED_NAME:
            return self._carry_out(Decision("seeded", version, None))
        if champion == version:
            return Decision("unchanged", version, champion)

        with scratch_folder() as scratch:
            old, new = (self._open(each, scratch) for each in (champion, version))
            params = {
                "model_name": self._name,
                "candidate": version or SHIPPED_NAME,
                "champion": champion or SHIPPED_NAME,
                "candidate_fingerprint": new.fingerprint,
                "champion_fingerprint": old.fingerprint,
                "dry_run": self._dry_run,
            }
            run_id = self._experiment.start_run(
                "promote", params | vars(settings) | {"clips": settings.clips or "sample"}
            )
            with self._experiment.running(run_id):
                evidence = gather(old.folder, new.folder, settings)
                evidence.log(self._experiment, run_id)
                verdict = REFUSED if "failed" in evidence.gates.values() else "promoted"
                return self._carry_out(Decision(verdict, version, champion, evidence, run_id))

    def roll_back(self) -> Decision:
        """No gate applies: the earlier champion has been through them, and a rollback is wanted at once."""
        history = History.read(self._client, self._name)
        if history.champion is None:
            raise InputError(f"There is no champion to roll back. `flowmark promote {SHIPPED_NAME}` makes the first.")
        earlier = next(filter(self._exists, history.predecessors()), None)
        if earlier is None:
            raise InputError(f"Version {history.champion} is the champion, and no earlier one is left to go back to.")
        if not self._dry_run:
            move_alias(self._client, self._name, Move(ROLLED_BACK, history.champion, earlier))
            self._tag(history.champion, {"verdict": ROLLED_BACK})
        return Decision(ROLLED_BACK, earlier, history.champion)

    def _carry_out(self, decision: Decision) -> Decision:
        version, evidence = decision.version, decision.evidence
        if self._dry_run or version is None:
            return decision
        if evidence:  # Before the move, so that no champion is without its evidence.
            tags = {
                "verdict": REFUSED if decision.verdict == REFUSED else "passed",
                "against": str(decision.previous or SHIPPED_NAME),
                "clips": str(evidence.settings.clips or "sample"),
                "caveat": evidence.caveat or "none",
                "run_id": str(decision.mlflow_run),
            }
            self._tag(version, tags | evidence.gates)
        if decision.verdict != REFUSED:
            move_alias(self._client, self._name, Move(decision.verdict, decision.previous, version))
            self._tag(version, {"verdict": decision.verdict})
        return decision

    def _tag(self, version: int, tags: dict[str, str]) -> None:
        for name, value in tags.items():
            self._client.set_model_version_tag(self._name, str(version), f"promotion.{name}", value)

    def _version(self, text: str) -> int:
        model = f"models:/{self._name}"
        if not re.fullmatch(rf"({re.escape(model)}/)?([0-9]{{1,9}}|latest)|{re.escape(model)}@[\w-]+", text):
            raise InputError(
                f"VERSION is {text!r}; give a number, {model}/NUMBER, latest or {SHIPPED_NAME}. "
                "Another registered model needs --model-name."
            )
        version = int(registry.pinned(text if text.startswith(model) else f"{model}/{text}").rpartition("/")[2])
        if not self._exists(version):
            newest = self._client.search_model_versions(f"name = '{self._name}'", 10, ["version_number DESC"])
            known = ", ".join(str(each.version) for each in newest) or "none; `flowmark train` registers one"
            raise InputError(f"The model {self._name} has no version {version}. Its newest are: {known}.")
        return version

    def _exists(self, version: int) -> bool:
        return bool(self._client.search_model_versions(f"name = '{self._name}' and version_number = {version}"))

    def _shipped_version(self) -> int | None:
        """The version that holds this release's weights, which is made on first use."""
        client, fingerprint = self._client, Model(device="cpu").fingerprint
        if found := client.search_model_versions(f"name = '{self._name}' and tags.{SHIPPED_NAME} = '{fingerprint}'"):
            return int(found[0].version)
        if self._dry_run:
            return None
        run_id = self._experiment.start_run(SHIPPED_NAME, {"fingerprint": fingerprint})
        with self._experiment.running(run_id):
            uri = registry.register(client, run_id, SHIPPED, {SHIPPED_NAME: fingerprint}, self._name)
        return int(uri.rpartition("/")[2])

    def _open(self, version: int | None, scratch: Path) -> Model:
        """Here, so that a damaged one is refused before Ray starts."""
        folder = registry.download(f"models:/{self._name}/{version}", scratch / str(version)) if version else SHIPPED
        try:
            try_out(model := Model(folder, "cpu"))
        except InputError as error:
            raise InputError(f"Version {version} cannot be used. {error}") from error
        return model
