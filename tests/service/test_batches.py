"""Batches up to the point where the archive needs Ray."""

import json
import shutil
from pathlib import Path

import pytest

from flowmark.ledger.folder import Ledger, Row
from flowmark.storage.location import Location
from pipelines.service.batch_runner import BatchRunner
from pipelines.service.batches import Batches, report
from pipelines.service.prefixes import Prefixes
from pipelines.service.settings import Settings
from tests.service.conftest import running

GOLDEN = Path(__file__).parents[1] / "golden" / "batch-1.json"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("allowed")


@pytest.fixture(scope="module")
def client(key, root):
    Ledger(Location.parse(root / "archive")).create()
    with running(key, allow=(str(root),), ledger=str(root / "archive")) as client:
        yield client


@pytest.fixture
def runner(key, root, tmp_path):
    return BatchRunner(Settings(allow=(str(root),)), key, tmp_path)


def submit(client, root, *files, destination="out"):
    return client.post("/v1/batches", json={"destination": f"{root}/{destination}", "files": files})


def test_bad_batches_are_refused_whole(client, root, tmp_path):
    (root / "out").mkdir()
    (root / "out/link").symlink_to(tmp_path)
    good = {"source": f"{root}/a.mp4"}
    for file, status, cause in [
        ({"source": f"{tmp_path}/b.mp4"}, 403, "may not read"),
        (good | {"output": "link/b.mp4"}, 403, "may not write"),
        (good | {"output": "../b.mp4"}, 422, "inside the destination"),
        (good | {"output": "b.mp4", "id": "12"}, 422, "files.1.id"),
        ({"source": f"{root}/other/a.mp4"}, 422, "listed 2 times"),
    ]:
        answer = submit(client, root, good, file)
        assert answer.status_code == status, answer.text
        assert cause in answer.json()["error"]
    assert not client.state.batches.unfinished()
    assert client.get(f"/v1/batches/{'0' * 32}").status_code == client.get("/v1/batches/x").status_code == 404


def test_a_link_made_after_submitting_fails_the_batch(client, root, runner, tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.service.batches.MAX_UNFINISHED", 1)
    queued = submit(client, root, {"source": f"{root}/a.mp4"}, destination="later")
    assert (queued.status_code, queued.json()["status"], queued.json()["waiting"]) == (202, "queued", 1)
    assert submit(client, root, {"source": f"{root}/a.mp4"}).status_code == 429
    (root / "later").symlink_to(tmp_path)
    assert runner.run_queued()
    ended = client.get(queued.headers["location"]).json()
    assert ended["status"] == "failed" and "may not write" in ended["error"]
    assert not client.state.batches.unfinished() and not list(tmp_path.iterdir())


def test_a_batch_waits_while_its_store_is_down(client, root, runner, monkeypatch):
    def unreachable(*arguments):
        raise ConnectionError("the store is down")

    def marks(files, destination, *arguments):
        Ledger(destination).append([row("a.mp4", "0" * 16, 2**62)])

    def row(source, video_id, time_ns):
        return Row(source=f"{root}/{source}", output="a.mp4", id=video_id, status="marked", time_ns=time_ns)

    Ledger(Location.parse(root / "retried")).append([row("a.mp4", "f" * 16, 1)])
    url = submit(client, root, {"source": f"{root}/a.mp4"}, destination="retried").headers["location"]
    monkeypatch.setattr("pipelines.service.batch_runner.archive", unreachable)
    assert not runner.run_queued()
    waiting = client.get(url).json()
    assert (waiting["status"], waiting["error"], waiting["files"][0]["id"]) == ("running", "the store is down", None)
    monkeypatch.setattr("pipelines.service.batch_runner.archive", marks)
    assert runner.run_queued()
    done = client.get(url).json()
    assert (done["status"], done["error"], done["files"][0]["id"]) == ("done", None, "0" * 16)


def test_a_ledger_names_the_original_and_shows_a_trimmed_end(client, root, clip, key):
    marked = client.post("/v1/embed", content=clip.read_bytes())
    video_id = marked.headers["x-flowmark-id"]
    row = Row(source="s3://in/a.mov", output="a.mov", id=video_id, frames=50, status="marked", time_ns=1)
    Ledger(Location.parse(root / "archive")).append([row])
    assert client.post("/v1/detect", content=marked.content).json()["original"]["source"] == "s3://in/a.mov"
    assert client.post("/v1/verify", content=marked.content).json()["original_frames"] == 50


def test_a_record_of_format_1_is_read(tmp_path):
    prefixes, batch_id = Prefixes.of(Settings(allow=(str(tmp_path),))), json.loads(GOLDEN.read_text())["id"]
    Path(prefixes.records.path).mkdir()
    shutil.copy(GOLDEN, Path(prefixes.records.path, f"{batch_id}.json"))
    status = report(Batches(prefixes).load(batch_id))
    assert (status.status, status.marked, status.files[0].id) == ("done", 1, "00112233aabbccdd")
