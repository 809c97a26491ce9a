"""`flowmark promote`. A comparison is slow, so one real one is made, and the other tests reuse the champion's rows."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import onnx
import pytest

from flowmark.evaluation.gates import run_checks
from flowmark.model.folder import CONFIG, DECODER_GRAPH, SHIPPED
from flowmark.model.runtime import Model
from pipelines import registry
from pipelines.promotion import promote
from pipelines.promotion.evidence import Evidence
from pipelines.promotion.history import History, Move
from pipelines.tracking import Experiment
from tests.footage import frames_of, write_video
from tests.pipelines.commands import flowmark_here, job_here

pytestmark = pytest.mark.cluster
GOLDEN = Path(__file__).parents[1] / "golden"


def register(folder=SHIPPED):
    experiment = Experiment()
    uri = registry.register(experiment.client, experiment.start_run("trial", {}), folder, {})
    return int(uri.rpartition("/")[2])


def history():
    return History.read(registry.open_client())


def tags(version):
    stored = registry.open_client().get_model_version("flowmark", str(version)).tags
    return {name.removeprefix("promotion."): value for name, value in stored.items()}


def run(*arguments, exit_code=0):
    done = flowmark_here("promote", *arguments)
    assert done.returncode == exit_code, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def refusal(joined, sample_clip, tmp_path_factory):
    """On the head and its MLflow server: a barely trained model, whose mark is fine detail, against the shipped one."""
    folder = tmp_path_factory.mktemp("promotion")
    worse = shutil.copytree(GOLDEN / "model-1", folder / "worse")
    config = json.loads((worse / CONFIG).read_text())
    config["model"] |= dict.fromkeys(["word_spectrum", "index_spectrum"], (0, 0, 0, 0, 0.1, 1))
    (worse / CONFIG).write_text(json.dumps(config))
    (clips := folder / "clips").mkdir()
    write_video(clips / "clip.mp4", frames_of(sample_clip, 16, (480, 270)))
    (clips / "notes.txt").write_text("not media")
    champion, version = register(), register(worse)
    registry.open_client().set_registered_model_alias("flowmark", "champion", str(champion))

    done = job_here("jobs/promote.py", version, "--clips", clips, "--quick", "--keys", "1", "--json")
    assert done.returncode == 1, done.stderr
    result = json.loads(done.stdout)
    stored = mlflow.artifacts.load_dict(f"runs:/{result['mlflow_run']}/trials.json")
    return SimpleNamespace(champion=champion, version=version, result=result, trials=stored["trials"])


@pytest.fixture
def measured(refusal, empty_registry, monkeypatch):
    """A new registry, in which each candidate measures as the champion did, unless `trials` is changed."""
    rows = [trial["champion"] | {"wrong_key": False} for trial in refusal.trials]
    trials = [{"file": "clip.mp4"} | dict.fromkeys(["champion", "candidate", "inherited"], row) for row in rows]
    state = SimpleNamespace(trials=trials, meanwhile=lambda: None, against=None)

    def gather(champion, candidate, settings):
        state.against = Model(champion).fingerprint
        state.meanwhile()
        return Evidence(settings, state.trials, {}, run_checks(state.trials))

    monkeypatch.setattr(promote, "gather", gather)
    return state


def test_a_worse_model_is_refused_with_the_evidence_on_its_version(refusal):
    evidence, recorded = refusal.result["evidence"], tags(refusal.version)
    assert refusal.result["verdict"] == recorded["verdict"] == "refused"
    assert history().champion == refusal.result["champion"] == int(recorded["against"]) == refusal.champion
    assert evidence["gates"].items() <= recorded.items()
    assert [recorded[gate] for gate in ("robustness", "compatibility", "false-alarms")] == [
        "failed",
        "failed",
        "passed",
    ]
    failures = {(check["gate"], check["name"]) for check in evidence["checks"] if not check["passed"]}
    assert {("compatibility", "videos: exact_id"), ("compatibility", "videos: frame order")} <= failures
    assert list(evidence["skipped"]) == ["notes.txt"]
    assert "Weak evidence: 1 video" in recorded["caveat"]
    metrics = registry.open_client().get_run(recorded["run_id"]).data.metrics
    accuracy = "videos/distortions/h264 crf 23/bit_accuracy"
    assert metrics[f"champion/{accuracy}"] > metrics[f"candidate/{accuracy}"] + 0.1


def test_seeding_promoting_and_rolling_back_keep_every_move(measured):
    assert "no champion to roll back" in run("--rollback", exit_code=2)
    assert "would be the champion" in run("shipped", "--dry-run")
    assert not registry.open_client().search_registered_models()
    run("shipped")
    assert "already" in run("shipped")
    assert [register(GOLDEN / "model-1"), register()] == [2, 3]

    run("2", "--dry-run")
    assert (history().champion, tags(2)) == (1, {})
    assert "only clip was the bundled sample" in run("2")
    assert (tags(2)["verdict"], tags(2)["against"], tags(2)["clips"]) == ("promoted", "1", "sample")
    run("latest")
    assert measured.against == Model(GOLDEN / "model-1").fingerprint
    run("--rollback", "--dry-run")
    assert registry.pinned("models:/flowmark@champion") == "models:/flowmark/3"

    assert [json.loads(run("--rollback", "--json"))["champion"] for _ in range(2)] == [2, 1]
    assert "no earlier one" in run("--rollback", exit_code=2)
    assert [move.champion for move in history().moves] == [1, 2, 3, 2, 1]
    assert (tags(3)["verdict"], tags(3)["robustness"]) == ("rolled back", "passed")

    run("2"), run("models:/flowmark/3")
    registry.open_client().delete_model_version("flowmark", "2")
    assert "version 1 is now the champion" in run("--rollback")


def test_another_registered_model_has_a_champion_of_its_own(measured):
    run("shipped", "--model-name", "team.a")
    assert registry.pinned("models:/team.a@champion") == "models:/team.a/1"
    assert history() == History(None, [])
    assert "needs --model-name" in run("models:/team.a/1", exit_code=2)
    assert "already" in run("models:/team.a@champion", "--model-name", "team.a")


def test_a_first_champion_must_match_the_shipped_model_unless_gates_are_waived(measured, refusal):
    measured.trials = refusal.trials
    version = register(GOLDEN / "model-1")
    assert "falls short of the shipped model" in run(version, "--waive", "compatibility", exit_code=1)
    assert (history().champion, measured.against) == (None, Model().fingerprint)
    run(version, *(f"--waive={gate}" for gate in ("quality", "robustness", "compatibility")))
    assert (history().champion, tags(version)["compatibility"]) == (version, "waived")


def test_an_alias_that_moved_meanwhile_is_left_alone(measured):
    run("shipped")
    slow, other = register(), register()
    measured.meanwhile = lambda: registry.open_client().set_registered_model_alias("flowmark", "champion", str(other))
    assert f"moved from version 1 to version {other}" in run(slow, exit_code=1)
    assert (history().champion, tags(slow)["verdict"]) == (other, "passed")
    assert "version 1 is now the champion" in run("--rollback")


def test_what_cannot_be_a_candidate_is_named(empty_registry, tmp_path):
    diverged = shutil.copytree(GOLDEN / "model-1", tmp_path / "diverged")
    decoder = onnx.load(diverged / DECODER_GRAPH)
    for weights in (each for each in decoder.graph.initializer if len(each.dims) == 4):
        weights.raw_data = np.full(weights.dims, np.nan, np.float32).tobytes()
    onnx.save(decoder, diverged / DECODER_GRAPH)
    assert "not finite" in run(register(diverged), exit_code=2)
    assert "no version 7. Its newest are: 1." in run("7", exit_code=2)
    assert "give a number" in run("1' or '1", exit_code=2)
    assert "is not a folder" in run("1", "--clips", tmp_path / "missing", exit_code=2)
    assert history() == History(None, [])


@pytest.mark.parametrize(
    ("moves", "champion", "predecessors"),
    [
        ([("seeded", None, 1), ("promoted", 1, 2), ("rolled back", 2, 1), ("promoted", 1, 3)], 3, [1]),
        ([("seeded", None, 1), ("promoted", 1, 2), ("promoted", 2, 1)], 1, [2, 1]),
        ([("seeded", None, 1), ("promoted", 1, 2), ("promoted", 2, 1), ("rolled back", 1, 2)], 2, [1]),
        ([("promoted", 4, 5)], 6, [5, 4]),  # 4 and 6 were set in MLflow itself,
        ([("seeded", None, 1), ("promoted", 1, 2), ("promoted", 2, 3)], 2, [1]),  # and so was this return to 2.
    ],
)
def test_rollbacks_retrace_the_line_of_champions(moves, champion, predecessors):
    assert History(champion, [Move(*move) for move in moves]).predecessors() == predecessors


def test_the_golden_history_is_read():
    model = SimpleNamespace(tags=json.loads((GOLDEN / "moves-1.json").read_text()), aliases={"champion": "1"})
    moves = [Move("seeded", None, 1), Move("promoted", 1, 2), Move("rolled back", 2, 1)]
    assert History.read(SimpleNamespace(get_registered_model=lambda name: model)) == History(1, moves)
