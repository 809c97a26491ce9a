import shutil
import subprocess

import numpy as np
import pytest

from flowmark.model.folder import SHIPPED
from flowmark.storage.location import Location
from flowmark.training.recipe import load_recipe
from pipelines import tracking
from pipelines.corpus.shards import CorpusManifest
from pipelines.training.coordinator import StepReport
from pipelines.training.runs import Run
from pipelines.training.tracker import Tracker
from tests.pipelines.test_runs import finish


@pytest.mark.slow
def test_a_stage_keeps_its_mlflow_run_and_a_version_names_its_parent_data_and_code(tmp_path, empty_registry):
    run = Run("trial", Location.parse(tmp_path / "trial"), load_recipe("smoke"), "corpus-a")
    corpus = Location.parse("s3://videos/shards"), CorpusManifest("corpus-a", {}, {}, [], {})
    tracker, second = Tracker(run, *corpus), finish(run, 2, Location.parse(SHIPPED))
    run_id = tracker.child(second, "models:/flowmark/7")
    with pytest.raises(KeyboardInterrupt), tracker.running(run_id):
        pictures = {"mask": np.zeros((4, 4, 3), np.uint8)}
        tracker.log(run_id, StepReport(3, {"psnr": 50.0}, {"jpeg (40)": 0.9}, pictures))
        raise KeyboardInterrupt

    next_job = Tracker(run, *corpus)
    assert next_job.child(second) == run_id
    child = tracker.client.get_run(run_id)
    assert child.info.status == "KILLED"
    assert child.data.tags["mlflow.parentRunId"] == tracker.parent_id
    assert child.data.params["corpus_fingerprint"] == "corpus-a"
    assert child.data.metrics == {"psnr": 50.0, "validation/jpeg _40_": 0.9}
    assert [(each.dataset.name, each.dataset.digest) for each in child.inputs.dataset_inputs] == [
        ("shards", "corpus-a")
    ]
    assert list(tmp_path.glob("mlartifacts/*/artifacts/pictures/mask-0000003.png"))
    assert tracker.start_run("evaluate", {}) != tracker.start_run("evaluate", {})

    assert next_job.register(next_job.child(run.attempt(3)), SHIPPED, "mine") == "models:/mine/1"
    lineage = {"parent": "models:/flowmark/7", "corpus": "s3://videos/shards", "corpus_fingerprint": "corpus-a"}
    assert tracker.client.get_model_version("mine", "1").tags == lineage | {"recipe": "smoke"} | tracking.code_tags()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_commit_is_that_of_the_code_that_runs(tmp_path, monkeypatch):
    def commit():
        return tracking.code_tags.__wrapped__().get("mlflow.source.git.commit")

    def git(*arguments):
        settings = ["-c", "user.name=A", "-c", "user.email=a@example.org"]
        return subprocess.check_output(["git", *settings, *arguments], cwd=tmp_path, text=True).strip()

    monkeypatch.setattr(tracking, "_CODE", tmp_path)
    monkeypatch.setenv("FLOWMARK_IMAGE_COMMIT", "of-the-image")
    monkeypatch.delenv("FLOWMARK_COMMIT", raising=False)
    assert commit() is None
    git("init", "-q"), git("commit", "-q", "--allow-empty", "-m", "First")
    assert commit() == git("rev-parse", "HEAD")
    monkeypatch.setenv("FLOWMARK_COMMIT", "stated")
    assert commit() == "stated"
