"""Archives, while decoders, workers, the driver and the store are really killed."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

import flowmark
from flowmark.ledger.folder import FOLDER
from flowmark.storage.accounts import aws_client as _client
from flowmark.storage.listing import walk
from flowmark.storage.location import Location
from pipelines.cluster import connect
from pipelines.service.access import Credentials
from pipelines.service.batch_runner import BatchRunner
from pipelines.service.batches import BatchStore
from pipelines.service.schemas import BatchRequest
from pipelines.service.settings import Settings
from tests.pipelines.archives import clip, counts, outputs, rows
from tests.pipelines.commands import CHECKOUT, flowmark_here, job_here
from tests.pipelines.processes import free_port, started
from tests.pipelines.servers import forget_clients, minio_server
from tests.service.clients import wait_for

pytestmark = pytest.mark.cluster


class Faults:
    """See faults/sitecustomize.py."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def variables(self, **more):
        """For a driver whose workers meet the faults."""
        settings = {"PYTHONPATH": str(Path(__file__).parent / "faults"), "FAULTS": str(self.folder), **more}
        return {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": {"env_vars": settings}}), **more}

    def variables_without_ray(self):
        return {"PYTHONPATH": f"{Path(__file__).parent / 'faults'}{os.pathsep}{CHECKOUT}", "FAULTS": str(self.folder)}

    def set(self, name, action):
        (self.folder / name).write_text(action)

    def reached(self, name, driver):
        """The process that waits there."""
        sign, deadline = self.folder / f"{name}.reached", time.monotonic() + 200
        while not (sign.exists() and sign.read_text()):
            assert driver.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        return psutil.Process(int(sign.read_text()))

    def lift(self, name):
        (self.folder / name).unlink()


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path / "faults")


def test_crashes_and_hangs_cost_only_their_own_file(joined, faults, key, model, caplog, monkeypatch, tmp_path):
    from pipelines.registry import MODEL_NAME, open_client, register

    client = open_client()
    version = register(client, client.create_run("0").info.run_id, model.folder, {})
    client.set_registered_model_alias(MODEL_NAME, "archive", version.rpartition("/")[2])
    struck = {"decode-crash": "crash", "decode-hang": "hang", "decode-bug": "bug", "decode-unlucky": "die once"}
    for frames, (name, action) in enumerate((struck | {"record-published": "die once"}).items(), 2):
        clip(tmp_path / f"in/{name.partition('-')[2]}.mp4", frames)
        faults.set(f"{name}.mp4", action)
    for name, value in faults.variables().items():
        monkeypatch.setenv(name, value)
    options = ["--json", "--workers=2", "--stall=6", f"--model=models:/{MODEL_NAME}@archive"]

    done = job_here("jobs/archive.py", tmp_path / "in", tmp_path / "out", *options)

    assert (done.returncode, counts(done)) == (1, (1, 1, 3))
    errors = {row.output: row.error for row in rows(tmp_path / "out") if row.status == "failed"}
    assert "crashed (Segmentation fault" in errors["crash.mp4"] and "hung" in errors["hang.mp4"]
    assert "A bug in FlowMark: KeyError" in errors["bug.mp4"] and "in _strike" in caplog.text
    made = {name: (row.status, row.model_uri) for name, row in outputs(tmp_path / "out").items()}
    assert made == dict.fromkeys(["unlucky.mp4", "published.mp4"], ("marked", version))
    assert {path.read_text() for path in faults.folder.iterdir()} == {"crash", "hang", "bug"}
    assert all(part in done.stderr for part in ("5/5 files, 3 failed", "frames/s", "left"))

    logs = [path.read_bytes() for path in Path(joined.variables["RAY_TMPDIR"]).rglob("logs/**/*") if path.is_file()]
    written = [*logs, (done.stdout + done.stderr + repr(rows(tmp_path / "out"))).encode()]
    spellings = (key.secret, key.secret.hex().encode(), repr(key.secret)[2:-1].encode())
    assert logs and not any(spelling in text for spelling in spellings for text in written)


def test_sigterm_ends_a_run_as_ctrl_c_does(joined, faults, tmp_path):
    clip(tmp_path / "in/a.mp4")
    faults.set("decode-a.mp4", "wait")
    command = ["flowmark", "archive", tmp_path / "in", tmp_path / "out"]
    with started(command, joined.environment | faults.variables(), stderr=subprocess.PIPE, text=True) as driver:
        faults.reached("decode-a.mp4", driver)
        driver.terminate()
        printed = driver.communicate(timeout=200)[1]
    assert (driver.returncode, printed.splitlines()[-1]) == (130, "flowmark: interrupted"), printed
    assert "PC: @" not in printed and "Traceback" not in printed
    assert [path.suffix for path in (tmp_path / "out").rglob("*") if path.is_file()] == [".parquet"]


def test_a_killed_driver_is_resumed(joined, faults, tmp_path):
    source, destination = tmp_path / "in", tmp_path / "out"
    for frames, name in enumerate(["last", "second", "first"], 2):
        clip(source / f"{name}.mp4", frames)
    faults.set("publish-second.mp4", "wait")
    command = [CHECKOUT / "jobs/archive.py", source, destination, "--workers=1"]
    with started(command, joined.environment | faults.variables()) as driver:
        worker = faults.reached("publish-second.mp4", driver)
        family = [worker, *worker.children()]
        driver.kill()
    while any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family):
        assert time.time() - worker.create_time() < 400, "The worker or its child outlived the driver."
        time.sleep(0.05)
    before = {row.output: row for row in rows(destination)}
    assert {name: row.status for name, row in before.items()} == {"first.mp4": "marked", "second.mp4": "pending"}
    assert list(outputs(destination)) == ["first.mp4"]

    done = flowmark_here("archive", source, destination, "--json", "--workers=1")

    assert (done.returncode, counts(done)) == (0, (2, 1, 0))
    after = outputs(destination)
    assert (after["first.mp4"], after["second.mp4"].id) == (before["first.mp4"], before["second.mp4"].id)
    assert sorted(path.name for path in destination.iterdir()) == ["first.mp4", FOLDER, "last.mp4", "second.mp4"]
    assert pq.read_table(destination / FOLDER)["status"].to_pylist() == ["marked"] * 3


def test_a_killed_store_stops_the_run_and_fails_no_file(faults, key, monkeypatch, request, tmp_path):
    if not shutil.which("minio"):
        pytest.skip("needs `minio` on PATH")
    source, destination, port = Location("s3://videos/in"), Location("s3://videos/in/marked"), free_port()
    names = ["last.mp4", "día 1/50% #2?.mov", "first.mp4"]
    headers = {"ContentType": "video/mp4", "CacheControl": "max-age=60", "Metadata": {"reel": "7"}}
    faults.set("decode-source.mov", "wait")
    command = ["flowmark", "archive", source.uri, destination.uri, "--workers=1", "--patience=0.1", "--json"]
    request.addfinalizer(forget_clients)
    with minio_server(tmp_path / "minio", port) as aws:
        variables = aws | {"AWS_MAX_ATTEMPTS": "1", "FLOWMARK_KEY": key.secret.hex(), "RAY_ADDRESS": ""}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        forget_clients()
        for frames, name in enumerate(names, 2):
            content = clip(tmp_path / f"clip{Path(name).suffix}", frames).read_bytes()
            _client().put_object(Bucket="videos", Key=f"in/{name}", Body=content, Tagging="rights=EU", **headers)
        run = started(command, os.environ | faults.variables_without_ray(), stderr=subprocess.PIPE, text=True)
        driver = run.__enter__()
        request.addfinalizer(lambda: run.__exit__(None, None, None))
        faults.reached("decode-source.mov", driver)
    faults.lift("decode-source.mov")
    assert "can be run again. Storage was unusable" in driver.communicate(timeout=200)[1]
    assert driver.returncode == 1

    with minio_server(tmp_path / "minio", port):
        assert [(row.output, row.status) for row in rows(destination)] == [("first.mp4", "marked")]
        assert counts(flowmark_here(*command[1:])) == (2, 1, 0)
        assert sorted(outputs(destination)) == sorted(names)
        copy = {"Bucket": "videos", "Key": "in/marked/last.mp4"}
        assert headers.items() <= _client().head_object(**copy).items()
        assert _client().get_object_tagging(**copy)["TagSet"] == [{"Key": "rights", "Value": "EU"}]
        assert len(list(walk(destination / FOLDER))) == 1


def test_a_small_batch_runs_beside_a_stuck_one_which_is_then_cancelled(joined, faults, key, monkeypatch, tmp_path):
    settings = Settings(allow=(str(tmp_path),), workers=1, batch_workers=1)
    store, runner = BatchStore(settings), BatchRunner(settings, Credentials((key,)), tmp_path)
    faults.set("decode-stuck.mp4", "wait")
    for name, value in faults.variables().items():
        monkeypatch.setenv(name, value)
    stuck, small = (
        store.submit(BatchRequest(destination=f"{tmp_path}/out", files=[{"source": str(clip(tmp_path / name))}])).id
        for name in ("stuck.mp4", "small.mp4")
    )

    def ended(batch_id):
        return wait_for(lambda: runner.schedule() or store.load(batch_id).results, pause=0.3)

    with connect():
        assert ([file.status for file in ended(small)], store.load(stuck).status) == (["marked"], "running")
        store.cancel(stuck)
        assert [file.status for file in ended(stuck)] == ["cancelled"]
    assert [(row.output, row.status) for row in rows(tmp_path / "out")] == [("small.mp4", "marked")]


def test_a_scan_runs_on_the_same_workers(joined, key, tmp_path):
    flowmark.embed(clip(tmp_path / "a.mp4"), tmp_path / "leak.mp4", id="00112233aabbccdd", key=key)
    (tmp_path / "list.csv").write_text("source\nleak.mp4\n")
    done = flowmark_here("scan", tmp_path / "list.csv", "--json")
    assert (done.returncode, json.loads(done.stdout)["files"][0]["id"]) == (0, "00112233aabbccdd")
