"""`flowmark promote`: the decision, its record on the version, and the move."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from mlflow import MlflowClient

from flowmark.errors import InputError
from flowmark.evaluation.comparison import try_out
from flowmark.model.folder import SHIPPED
from flowmark.model.runtime import Model
from pipelines import registry
from pipelines.promotion.evidence import Evidence, Settings, gather
from pipelines.promotion.history import ROLLED_BACK, History, Move, move_alias
from pipelines.registry import MODEL_NAME
from pipelines.tracking import Experiment

SHIPPED_NAME = "shipped"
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


def promote(name: str, settings: Settings, *, dry_run: bool = False) -> Decision:
    """With no champion yet, the candidate has to match the shipped model, which has made the marks so far."""
    experiment = Experiment()
    client = experiment.client
    version = _shipped_version(experiment, dry_run) if name == SHIPPED_NAME else _version(client, name)
    champion = History.read(client).champion
    if champion is None and name == SHIPPED_NAME:
        return _carry_out(client, Decision("seeded", version, None), dry_run)
    if champion == version:
        return Decision("unchanged", version, champion)

    with tempfile.TemporaryDirectory(prefix="flowmark-") as scratch:
        old, new = (_model(each, Path(scratch)) for each in (champion, version))
        params = {"candidate": version or SHIPPED_NAME, "champion": champion or SHIPPED_NAME, "dry_run": dry_run}
        params |= {"candidate_fingerprint": new.fingerprint, "champion_fingerprint": old.fingerprint}
        run_id = experiment.start_run("promote", params | vars(settings) | {"clips": settings.clips or "sample"})
        with experiment.running(run_id):
            evidence = gather(old.folder, new.folder, settings)
            evidence.log(experiment, run_id)
            verdict = REFUSED if "failed" in evidence.gates.values() else "promoted"
            return _carry_out(client, Decision(verdict, version, champion, evidence, run_id), dry_run)


def roll_back(*, dry_run: bool = False) -> Decision:
    """No gate applies: the earlier champion has been through them, and a rollback is wanted at once."""
    client = Experiment().client
    history = History.read(client)
    if history.champion is None:
        raise InputError(f"There is no champion to roll back. `flowmark promote {SHIPPED_NAME}` makes the first.")
    earlier = next((version for version in history.predecessors() if _exists(client, version)), None)
    if earlier is None:
        raise InputError(f"Version {history.champion} is the champion, and no earlier one is left to go back to.")
    if not dry_run:
        move_alias(client, Move(ROLLED_BACK, history.champion, earlier))
        _tag(client, history.champion, {"verdict": ROLLED_BACK})
    return Decision(ROLLED_BACK, earlier, history.champion)


def _carry_out(client: MlflowClient, decision: Decision, dry_run: bool) -> Decision:
    version, evidence = decision.version, decision.evidence
    if dry_run or version is None:
        return decision
    if evidence:  # Before the move, so that no champion is without its evidence.
        tags = {
            "verdict": REFUSED if decision.verdict == REFUSED else "passed",
            "against": str(decision.previous or SHIPPED_NAME),
            "clips": str(evidence.settings.clips or "sample"),
            "caveat": evidence.caveat or "none",
            "run_id": str(decision.mlflow_run),
        }
        _tag(client, version, tags | evidence.gates)
    if decision.verdict != REFUSED:
        move_alias(client, Move(decision.verdict, decision.previous, version))
        _tag(client, version, {"verdict": decision.verdict})
    return decision


def _tag(client: MlflowClient, version: int, tags: dict[str, str]) -> None:
    for name, value in tags.items():
        client.set_model_version_tag(MODEL_NAME, str(version), f"promotion.{name}", value)


def _version(client: MlflowClient, name: str) -> int:
    prefix = f"models:/{MODEL_NAME}/"
    if not re.fullmatch(rf"({prefix})?([0-9]{{1,9}}|latest)|models:/{MODEL_NAME}@[\w-]+", name):
        raise InputError(f"VERSION is {name!r}; give a number, {prefix}NUMBER, latest or {SHIPPED_NAME}.")
    version = int(registry.pinned(name if name.startswith("models:/") else prefix + name).removeprefix(prefix))
    if not _exists(client, version):
        newest = client.search_model_versions(f"name = '{MODEL_NAME}'", 10, ["version_number DESC"])
        known = ", ".join(str(each.version) for each in newest) or "none; `flowmark train` registers one"
        raise InputError(f"The model {MODEL_NAME} has no version {version}. Its newest are: {known}.")
    return version


def _exists(client: MlflowClient, version: int) -> bool:
    return bool(client.search_model_versions(f"name = '{MODEL_NAME}' and version_number = {version}"))


def _shipped_version(experiment: Experiment, dry_run: bool) -> int | None:
    """The version that holds this release's weights, which is made on first use."""
    client, fingerprint = experiment.client, Model(device="cpu").fingerprint
    if found := client.search_model_versions(f"name = '{MODEL_NAME}' and tags.{SHIPPED_NAME} = '{fingerprint}'"):
        return int(found[0].version)
    if dry_run:
        return None
    run_id = experiment.start_run(SHIPPED_NAME, {"fingerprint": fingerprint})
    with experiment.running(run_id):
        return int(registry.register(client, run_id, SHIPPED, {SHIPPED_NAME: fingerprint}).rpartition("/")[2])


def _model(version: int | None, scratch: Path) -> Model:
    """Opened here so that a damaged one is refused before Ray starts."""
    folder = registry.download(f"models:/{MODEL_NAME}/{version}", scratch / str(version)) if version else SHIPPED
    try:
        try_out(model := Model(folder, "cpu"))
    except InputError as error:
        raise InputError(f"Version {version} cannot be used. {error}") from error
    return model
