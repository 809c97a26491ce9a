"""`flowmark train` on its own Ray. Starting Ray is slow, so one run is put through several ordeals."""

import ipaddress
import json
import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import mlflow
import psutil
import pytest

from flowmark.training.recipe import load_recipe
from flowmark.training.trainer import Trainer
from tests.pipelines.processes import kill_family, user_environment
from tests.pipelines.recipes import write_recipe

pytestmark = pytest.mark.cluster
STEPS = 10
# Ray places and counts these, though they are not there.
LOGICAL_GPUS = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 2}', "CUDA_VISIBLE_DEVICES": "90,91"}
PLACED_AS_ON_GPUS = """
import sys
from dataclasses import replace
from pipelines.cli import main
from pipelines.training.resources import ResourceRequest

plan = ResourceRequest.plan
ResourceRequest.plan = lambda *arguments: replace(plan(*arguments), device="cpu")
sys.exit(main())
"""


class Training:
    """A running `flowmark train`."""

    def __init__(self, program, arguments, environment):
        command = [*program, "train", *arguments, "--json"]
        self.process = psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        self.lines = []

    def read_until(self, text):
        for line in self.process.stderr:
            self.lines.append(line)
            if text in line:
                return line
        pytest.fail(f"{text!r} never came:\n{''.join(self.lines)}")

    def descendants(self, title=""):
        return [child for child in self.process.children(recursive=True) if _title(child).startswith(title)]


def _title(process):
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def step_of(line):
    return int(re.search(r"step (\d+)/", line)[1])


@pytest.fixture(scope="module")
def ordeal(media, tmp_path_factory):
    """Two trainers in stage 3. One is killed, then the whole job is; then the same command runs to the end.

    The first job is placed as on GPUs, but computes on the CPU. The second finds out that the GPUs are no use.
    """
    folder = tmp_path_factory.mktemp("embedded")
    recipe = write_recipe(folder / "recipe.json", steps=STEPS, checkpoint_every=2, log_every=1)
    Trainer(load_recipe(recipe), 2).save(folder / "weights")
    arguments = [media, "--recipe", recipe, "--stage", "3", "--init", folder / "weights", "--workers", "2"]
    environment = user_environment(folder) | LOGICAL_GPUS
    seen = SimpleNamespace(folder=folder)

    first = Training([sys.executable, "-c", PLACED_AS_ON_GPUS], arguments, environment)
    try:
        seen.saved_before_worker_kill = step_of(first.read_until("checkpoint saved"))
        trainers = first.descendants("ray::RayTrainWorker")
        seen.trainers = len(trainers)
        trainers[-1].suspend()  # Holds both trainers still, however long the listing takes.
        seen.addresses = addresses([first.process, *first.descendants()])
        trainers[-1].kill()
        first.read_until("a worker failed; restarting in 3 s")
        seen.recovered_at = step_of(first.read_until("resumed"))
        seen.saved_before_job_kill = step_of(first.read_until("checkpoint saved"))
    finally:
        kill_family(first.process)
    seen.first_lines = first.lines

    second = Training([Path(sys.executable).with_name("flowmark")], arguments, environment)
    try:
        seen.resumed_at = step_of(second.read_until("resumed"))
        output, rest = second.process.communicate()
        assert second.process.returncode == 0, rest
    finally:
        kill_family(second.process)
    seen.second_lines = second.lines
    seen.result = json.loads(output)
    return seen


def addresses(processes):
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                found |= {address.ip for address in (connection.laddr, connection.raddr) if address}
    return found


def test_a_killed_worker_recovers_from_the_last_checkpoint(ordeal):
    assert 0 < ordeal.saved_before_worker_kill <= ordeal.recovered_at < ordeal.saved_before_job_kill


def test_a_killed_job_resumes_and_finishes(ordeal):
    assert ordeal.saved_before_job_kill <= ordeal.resumed_at < STEPS
    assert ordeal.result["stages"][0]["checkpoint"].endswith(f"step-{STEPS:07d}")


def test_each_gpu_gets_one_trainer_and_one_embedder_also_after_a_restart(ordeal):
    placed = Counter(re.findall(r"stage 3: (.+) on GPU (\d+)", "".join(ordeal.first_lines)))
    assert placed == {(role, gpu): 2 for role in ("trainer", "embedder") for gpu in ("90", "91")}


def test_auto_leaves_gpus_that_torch_cannot_drive(ordeal):
    assert any(line.startswith("Using CPUs, because") for line in ordeal.second_lines)
    assert not any("on GPU" in line for line in ordeal.second_lines)


def test_two_workers_end_with_equal_weights(ordeal):
    first, second = ordeal.result["stages"][0]["weights_sha256"]
    assert ordeal.trainers == 2
    assert first == second


def test_unreadable_files_are_listed_with_a_reason(ordeal):
    skipped = [line for line in ordeal.first_lines if line.startswith("Skipped")]
    assert [line.split()[1] for line in skipped] == ["credits.csv:", "empty.mp4:", "truncated.mp4:"]
    assert "truncated or damaged" in skipped[2]


def test_embedded_ray_stays_on_loopback_and_out_of_the_home_folder(ordeal):
    assert ordeal.addresses
    assert all(ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback for each in ordeal.addresses)
    assert not list((ordeal.folder / "home").glob("*ray*"))


def test_mlflow_has_one_run_for_both_jobs_with_every_kind_of_record(ordeal):
    client = mlflow.MlflowClient(f"sqlite:///{ordeal.folder}/home/.local/share/flowmark/mlflow.db")
    child, parent = client.search_runs([client.get_experiment_by_name("flowmark").experiment_id])
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id == ordeal.result["mlflow_run_id"]
    assert child.info.status == parent.info.status == "FINISHED"
    assert child.data.params["corpus_fingerprint"] == ordeal.result["corpus_fingerprint"]
    assert child.data.params["stage.steps"] == str(STEPS)
    assert {"loss/total", "loss/discriminator", "data/wait_share", "speed/samples_per_second"} < set(child.data.metrics)
    assert any(name.startswith("validation/") for name in child.data.metrics)
    assert {1, STEPS} < {metric.step for metric in client.get_metric_history(child.info.run_id, "loss/total")}
    pictures = " ".join(each.path for each in client.list_artifacts(child.info.run_id, "pictures"))
    assert "mask" in pictures
    assert "residual" in pictures
