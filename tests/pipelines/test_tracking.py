import numpy as np
import pytest

from flowmark.storage.location import Location
from flowmark.training.recipe import load_recipe
from pipelines.training.exchange import Report
from pipelines.training.runs import Run
from pipelines.training.tracker import Tracker


def test_a_stage_keeps_its_mlflow_run_and_runs_without_a_key_are_new(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    run = Run("trial", Location.parse(tmp_path / "trial"), load_recipe("smoke"), "corpus-a")
    tracker = Tracker(run)
    run_id = tracker.child(run.attempt(1))
    with pytest.raises(KeyboardInterrupt), tracker.running(run_id):
        tracker.log(run_id, Report(3, {"psnr": 50.0}, {"jpeg (40)": 0.9}, {"mask": np.zeros((4, 4, 3), np.uint8)}))
        raise KeyboardInterrupt

    assert Tracker(run).child(run.attempt(1)) == run_id
    child = tracker.client.get_run(run_id)
    assert child.info.status == "KILLED"
    assert child.data.tags["mlflow.parentRunId"] == tracker.parent_id
    assert child.data.params["corpus_fingerprint"] == "corpus-a"
    assert child.data.metrics == {"psnr": 50.0, "validation/jpeg _40_": 0.9}
    assert list(tmp_path.glob("mlartifacts/*/artifacts/pictures/mask-0000003.png"))
    assert tracker.start_run("evaluate", {}) != tracker.start_run("evaluate", {})
