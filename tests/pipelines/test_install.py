"""What each size of install can do, outside the checkout. test_readme.py runs the README's examples on them."""

import json
import subprocess

import pytest

from tests.footage import frames_of, write_video
from tests.pipelines.installs import libraries
from tests.pipelines.processes import user_environment

pytestmark = pytest.mark.slow


@pytest.fixture
def run(installed, tmp_path):
    environment = user_environment(tmp_path) | {"PYTHONPATH": ""}

    def run(extra, program, *arguments):
        command = [installed(extra) / program, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_each_extra_holds_the_one_before(wheel):
    base, cluster, train, dev = (libraries(wheel, extra).keys() for extra in ("", "cluster", "train", "dev"))
    assert base < cluster < train < dev
    assert not base & {"ray", "mlflow", "torch", "pandas"}
    assert not [name for name in cluster if name.startswith(("torch", "nvidia", "triton"))]


def test_the_base_install_is_light(wheel):
    records = [library.read_text("RECORD") for library in libraries(wheel, "").values()]
    assert sum(int(line.rpartition(",")[2] or 0) for record in records for line in record.splitlines()) < 800e6


def test_the_base_install_marks_and_traces(run, sample_clip, tmp_path):
    write_video(tmp_path / "a.mp4", frames_of(sample_clip, 8, (640, 360)))

    def flowmark(*arguments):
        done = run("", "flowmark", *arguments, "--json")
        assert done.returncode == 0, done.stderr
        return done.stdout

    video_id = json.loads(flowmark("embed", "a.mp4", "marked.mp4", "--label", "to=acme"))["id"]
    assert json.loads(flowmark("detect", "marked.mp4"))["original"]["labels"] == {"to": "acme"}
    assert json.loads(flowmark("verify", "marked.mp4"))["verdict"] == "intact"
    assert video_id in flowmark("ledger", "--id", video_id)


@pytest.mark.parametrize(
    ("have", "command", "lack"),
    [
        ("", "archive . out", "cluster"),
        ("", "serve", "cluster"),
        ("", "detect a.mp4 --model models:/flowmark/1", "cluster"),
        ("", "train .", "train"),
        ("cluster", "train .", "train"),
        ("cluster", "evaluate .", "train"),
    ],
)
def test_a_command_that_lacks_its_extra_names_the_pip_line(run, have, command, lack):
    done = run(have, "flowmark", *command.split())
    assert done.returncode == 2
    assert done.stderr.endswith(f"Run: pip install 'flowmark-video[{lack}]'\n")


@pytest.mark.parametrize(
    ("extra", "modules"),
    [
        ("cluster", "service.launch service.deployment service.app service.batch_runner promotion.promote evaluate"),
        ("train", "training.train training.worker studies"),
    ],
    ids=["cluster", "train"],
)
def test_an_extra_has_what_its_commands_import(run, extra, modules):
    imports = ", ".join(f"pipelines.{module}" for module in modules.split())
    done = run(extra, "python", "-c", f"from flowmark.extras import require; require({extra!r}, ''); import {imports}")
    assert done.returncode == 0, done.stderr


def test_only_a_command_sets_environment_variables(run):
    script = """if True:
        import os
        before = dict(os.environ)
        import flowmark.cli, pipelines.cli, pipelines.archive, pipelines.service, pipelines.training
        assert os.environ == before
        pipelines.cli.main(["sample", "sample.mp4"])
        assert all(os.environ[f"{name}_DISABLE_TELEMETRY"] for name in ("HF_HUB", "MLFLOW", "ORT"))
    """
    done = run("", "python", "-c", script)
    assert done.returncode == 0, done.stderr
