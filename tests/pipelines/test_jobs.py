"""The jobs on a real Ray head. Corpus, shards and checkpoints are on S3 where MinIO is installed."""

import json
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest

from flowmark.model.folder import read_config
from flowmark.training.recipe import load_recipe
from pipelines import registry
from pipelines.cluster import LEAN_SETTINGS, private_home
from pipelines.storage import Location
from tests.footage import frames_of, write_video
from tests.pipelines.conftest import free_port, serving, user_environment, write_recipe

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def head(media, minio, tmp_path_factory):
    folder, port, dashboard_port = tmp_path_factory.mktemp("jobs"), free_port(), free_port()
    store = Location.parse("s3://videos/jobs" if minio else folder / "store")
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as short_path:
        for name, value in (minio or {}).items():
            patch.setenv(name, value)
        for entry in Location.parse(media).files():
            with (store / "media" / entry.name).staged() as draft:
                shutil.copy(media / entry.name, draft)
        environment = user_environment(folder) | LEAN_SETTINGS | private_home(folder) | (minio or {})
        environment |= {
            "RAY_TMPDIR": short_path,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard_port}",
            "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
            "FLOWMARK_CORPUS": (store / "shards").uri,
            "FLOWMARK_STORAGE": (store / "runs").uri,
            "FLOWMARK_PRESET": "smoke",
        }

        def run(*command):
            """A client's command. Only `flowmark` itself is told where the head is."""
            address = {"RAY_ADDRESS": f"127.0.0.1:{port}"} if command[0] == "flowmark" else {}
            return subprocess.run(command, env=environment | address, cwd=CHECKOUT, capture_output=True, text=True)

        start = ["ray", "start", "--head", "--block", "--num-cpus=2", "--disable-usage-stats"]
        start += [
            f"--port={port}",
            f"--dashboard-port={dashboard_port}",
            f"--dashboard-agent-listen-port={free_port()}",
        ]
        health_url = f"http://127.0.0.1:{dashboard_port}/api/gcs_healthz"
        with serving(start, health_url, environment, cwd=CHECKOUT):
            sharding = run("flowmark", "corpus", (store / "media").uri, (store / "shards").uri, "--json")
            assert sharding.returncode == 0, sharding.stderr
            manifest = json.loads(sharding.stdout)
            yield SimpleNamespace(run=run, store=store, folder=folder, manifest=manifest, environment=environment)


@pytest.fixture(scope="module")
def logs(head):
    """The three stages as jobs, the last with the bare command."""
    uploaded = ["ray", "job", "submit", "--working-dir", ".", "--", "python"]
    commands = [
        [*uploaded, "jobs/stage1.py"],
        [*uploaded, "jobs/stage2.py"],
        ["ray", "job", "submit", "jobs/stage3.py"],
    ]
    outputs = []
    for command in commands:
        done = head.run(*command)
        assert done.returncode == 0, done.stdout + done.stderr
        outputs.append(done.stdout)
    return outputs


def test_corpus_splits_by_source_and_lists_what_it_skipped(head):
    counts = head.manifest["counts"]
    assert [counts["train"][kind] + counts["validation"][kind] for kind in ("sources", "clips", "stills")] == [5, 6, 2]
    assert 0 < len(head.manifest["validation_sources"]) == counts["validation"]["sources"] < 5
    assert list(head.manifest["skipped"]) == ["credits.csv", "empty.mp4", "truncated.mp4"]


def test_corpus_follows_a_changed_folder_and_keeps_both_sides_filled(head, media, tmp_path):
    source, shards = tmp_path / "media", tmp_path / "shards"
    shutil.copytree(media, source)
    head.run("flowmark", "corpus", source, shards)
    for name in head.manifest["validation_sources"]:
        (source / name).write_bytes(b"")
    manifest = json.loads(head.run("flowmark", "corpus", source, shards, "--json").stdout)

    assert manifest["fingerprint"] != head.manifest["fingerprint"]
    assert manifest["counts"]["validation"]["sources"] == 1
    listed = {*manifest["shards"]["train"], *manifest["shards"]["validation"]}
    assert {str(path.relative_to(shards)) for path in shards.rglob("*.parquet")} == listed


def test_three_jobs_end_in_a_registered_model(head, logs, tmp_path, monkeypatch):
    assert "registered as models:/flowmark/1" in logs[2]
    client = mlflow.MlflowClient(head.environment["MLFLOW_TRACKING_URI"])
    third = client.get_run(client.get_model_version("flowmark", "1").run_id)
    family = f"tags.`mlflow.parentRunId` = '{third.data.tags['mlflow.parentRunId']}'"
    children = client.search_runs([third.info.experiment_id], family)
    assert sorted(child.info.run_name for child in children) == ["stage1", "stage2", "stage3"]
    assert {"data/staleness_steps", "data/wait_seconds"} < set(third.data.metrics)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", head.environment["MLFLOW_TRACKING_URI"])
    assert read_config(registry.download("models:/flowmark/1", tmp_path)) == load_recipe("smoke").model


def test_shards_and_checkpoints_are_on_s3(head, logs):
    if head.store.is_local:
        pytest.skip("needs `minio` on PATH")
    names = [entry.name for entry in head.store.files()]
    assert any(name.startswith("shards/train/") and name.endswith(".parquet") for name in names)
    for stage in (1, 2, 3):
        assert any(name.startswith(f"runs/smoke/stage{stage}-") and name.endswith(".safetensors") for name in names)


def test_a_rerun_trains_and_registers_nothing_again(head, logs):
    done = head.run("flowmark", "train", "--json")
    assert done.stderr.count("already finished") == 3
    assert json.loads(done.stdout)["model_uri"] == "models:/flowmark/1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--stage", "3", "--run", "new"], "Run jobs/stage2.py"), (["--workers", "2"], "the run would hang")],
)
def test_a_job_that_cannot_work_says_why(head, arguments, message):
    done = head.run("flowmark", "train", *arguments)
    assert done.returncode == 2
    assert message in done.stderr


def test_a_diverged_run_stops_with_the_reason_and_is_not_retried(head):
    recipe = write_recipe(head.folder / "diverging.json", steps=20, learning_rate=1e30)
    done = head.run("flowmark", "train", "--recipe", recipe)
    assert done.returncode == 1
    assert "finite" in done.stderr.splitlines()[-1]
    assert "restarting" not in done.stderr
    assert "Traceback" not in done.stderr


def test_the_evaluate_job_measures_a_registered_model_and_logs_to_mlflow(head, logs, source, tmp_path):
    write_video(tmp_path / "clip.mp4", frames_of(source, 6))
    frames_of(source, 1)[0].to_image().save(tmp_path / "still.png")
    (tmp_path / "notes.txt").write_text("not media")
    job = ["jobs/evaluate.py", tmp_path, "--quick", "--model", "models:/flowmark/1"]
    done = head.run("ray", "job", "submit", "--", *job)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Skipped notes.txt" in done.stdout and "combined crf 30" in done.stdout

    client = mlflow.MlflowClient(head.environment["MLFLOW_TRACKING_URI"])
    experiment = client.get_experiment_by_name("flowmark").experiment_id
    (run,) = client.search_runs([experiment], "attributes.run_name = 'evaluate'")
    for kind in ("videos", "stills"):
        assert run.data.metrics[f"{kind}/distortions/clean/bit_accuracy"] > 0.9
        assert run.data.metrics[f"{kind}/wrong_ids"] == run.data.metrics[f"{kind}/false_alarms"] == 0
