"""The jobs on a real Ray head and MLflow server. Corpus, shards and checkpoints are on S3 where MinIO is installed."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import ray
from ray.util import placement_group, remove_placement_group

from flowmark.model.folder import read_config
from flowmark.storage.location import Location
from flowmark.training.recipe import Recipe, load_recipe
from pipelines import registry, scheduling
from pipelines.cluster import connect
from tests.footage import frames_of, write_video
from tests.pipelines.commands import flowmark_here, job_here
from tests.pipelines.recipes import write_recipe

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def store(joined):
    return joined.store / "jobs"


@pytest.fixture(scope="module")
def manifest(store, media):
    for entry in Location.parse(media).files():
        with (store / "media" / entry.name).staged() as draft:
            shutil.copy(media / entry.name, draft)
    done = flowmark_here("corpus", store / "media", store / "shards", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def variables(store, manifest):
    """What the training jobs are told, here and on the head."""
    variables = {
        "FLOWMARK_CORPUS": (store / "shards").uri,
        "FLOWMARK_STORAGE": (store / "runs").uri,
        "FLOWMARK_PRESET": "smoke",
        "FLOWMARK_CPUS_PER_WORKER": "1",
        "FLOWMARK_DATA_WORKERS": "1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield variables


@pytest.fixture(scope="module")
def trained(head, variables):
    """The URI that three jobs end in: one with an uploaded checkout, one run in place and one with the bare command."""
    submit = ["ray", "job", "submit", "--runtime-env-json", json.dumps({"env_vars": variables})]
    for job in (
        lambda: head.run(*submit, "--working-dir", ".", "--", "python", "jobs/stage1.py"),
        lambda: job_here("jobs/stage2.py"),
        lambda: head.run(*submit, "jobs/stage3.py"),
    ):
        done = job()
        assert done.returncode == 0, done.stdout + done.stderr
    return re.search(r"registered as (models:/flowmark-smoke/\d+)", done.stdout)[1]


def test_corpus_splits_by_source_and_lists_what_it_skipped(manifest):
    counts = manifest["counts"]
    assert [counts["train"][kind] + counts["validation"][kind] for kind in ("sources", "clips", "stills")] == [5, 6, 2]
    assert 0 < len(manifest["validation_sources"]) == counts["validation"]["sources"] < 5
    assert list(manifest["skipped"]) == ["credits.csv", "empty.mp4", "truncated.mp4"]


def test_corpus_follows_a_changed_folder_and_keeps_both_sides_filled(manifest, media, tmp_path):
    source, shards = tmp_path / "media", tmp_path / "shards"
    shutil.copytree(media, source)
    flowmark_here("corpus", source, shards)
    for name in manifest["validation_sources"]:
        (source / name).write_bytes(b"")
    changed = json.loads(flowmark_here("corpus", source, shards, "--json").stdout)

    assert changed["fingerprint"] != manifest["fingerprint"]
    assert changed["counts"]["validation"]["sources"] == 1
    listed = {*changed["shards"]["train"], *changed["shards"]["validation"]}
    assert {str(path.relative_to(shards)) for path in shards.rglob("*.parquet")} == listed


def test_three_jobs_end_in_a_registered_model(trained, tmp_path):
    client = registry.open_client()
    third = client.get_run(client.get_model_version("flowmark-smoke", trained.rpartition("/")[2]).run_id)
    family = f"tags.`mlflow.parentRunId` = '{third.data.tags['mlflow.parentRunId']}'"
    children = client.search_runs([third.info.experiment_id], family)
    assert sorted(child.info.run_name for child in children) == ["stage1", "stage2", "stage3"]
    assert {"data/staleness_steps", "data/wait_seconds", "loss/lpips", "loss/discriminator"} < set(third.data.metrics)
    assert read_config(registry.download(trained, tmp_path)) == load_recipe("smoke").model


def test_shards_and_checkpoints_are_on_s3(store, trained):
    if store.is_local:
        pytest.skip("needs `minio` on PATH")
    names = [entry.name for entry in store.files()]
    assert any(name.startswith("shards/train/") and name.endswith(".parquet") for name in names)
    for stage in (1, 2, 3):
        assert any(name.startswith(f"runs/smoke/stage{stage}-") and name.endswith(".safetensors") for name in names)


def test_a_rerun_trains_and_registers_nothing_again(trained):
    done = flowmark_here("train", "--json")
    assert done.stderr.count("already finished") == 3
    assert json.loads(done.stdout)["model_uri"] == trained


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--stage", "3", "--run", "new"], "Run jobs/stage2.py"), (["--workers", "4"], "the run would hang")],
)
def test_a_job_that_cannot_work_says_why(variables, arguments, message):
    done = flowmark_here("train", *arguments)
    assert done.returncode == 2
    assert message in done.stderr


def test_a_diverged_run_stops_with_the_reason_and_is_not_retried(variables, tmp_path):
    done = flowmark_here("train", "--recipe", write_recipe(tmp_path / "diverging.json", steps=20, learning_rate=1e30))
    assert done.returncode == 1
    # Around it is Ray's own log of the worker's failure, which a user's cluster is allowed to show.
    assert re.search(r"(?m)^flowmark: .*finite", done.stderr), done.stderr
    assert "; restarting in" not in done.stderr


def test_finetuning_goes_on_from_a_version_and_names_it(trained, variables, monkeypatch):
    finetuned = Recipe.finetuned

    def briefly(recipe):
        whole = finetuned(recipe)
        return replace(whole, stages=(*whole.stages[:2], replace(whole.stages[2], steps=1)))

    monkeypatch.setattr(Recipe, "finetuned", briefly)
    latest = "models:/flowmark-smoke/latest"
    done = flowmark_here("train", "--preset", "finetune", "--init", latest, "--model-name", "tuned", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert ([stage["stage"] for stage in result["stages"]], result["model_uri"]) == ([3], "models:/tuned/1")
    assert registry.open_client().get_model_version("tuned", "1").tags["parent"] == trained


def test_work_that_waits_for_a_cpu_says_so(joined, monkeypatch):
    notes = []
    with connect() as cluster:
        everything = placement_group([{"CPU": cluster.cpus}])
        ray.get(everything.ready())
        monkeypatch.setattr(scheduling, "PATIENCE_SECONDS", 0.5)
        monkeypatch.setattr(scheduling, "note", lambda text: notes.append(text) or remove_placement_group(everything))
        assert list(scheduling.run_tasks(abs, [-2], cluster)) == [2]
    assert notes[0] == f"Waiting for a CPU. Free now: 0 of {cluster.cpus:g} CPUs and 0 of 0 GPUs."


def test_evaluate_refuses_a_gpu_that_the_cluster_lacks(joined, media):
    done = flowmark_here("evaluate", media, "--quick", "--device", "cuda")
    assert done.returncode == 2
    assert "the cluster has no GPU" in done.stderr


def test_the_evaluate_job_measures_a_registered_model_and_logs_to_mlflow(trained, source, tmp_path):
    write_video(tmp_path / "clip.mp4", frames_of(source, 6))
    frames_of(source, 1)[0].to_image().save(tmp_path / "still.png")
    (tmp_path / "notes.txt").write_text("not media")
    done = job_here("jobs/evaluate.py", tmp_path, "--quick", "--model", trained)
    assert done.returncode == 0, done.stderr
    assert "Skipped notes.txt" in done.stdout and "combined crf 30" in done.stdout

    client = registry.open_client()
    experiment = client.get_experiment_by_name("flowmark").experiment_id
    (run,) = client.search_runs([experiment], f"params.media = '{tmp_path}'")
    assert (run.data.params["model_uri"], run.data.params["device"]) == (trained, "cpu")
    for kind in ("videos", "stills"):
        assert run.data.metrics[f"{kind}/distortions/clean/bit_accuracy"] > 0.9
        assert run.data.metrics[f"{kind}/wrong_ids"] == run.data.metrics[f"{kind}/false_alarms"] == 0
