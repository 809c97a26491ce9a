"""Batches up to the point where the archive needs Ray."""

import json
import shutil
from pathlib import Path

import pytest

from flowmark.ledger import Ledger, Row
from flowmark.storage.location import Location
from pipelines.service.batch_runner import BatchRunner
from pipelines.service.batches import BatchStore, report
from pipelines.service.settings import Settings
from tests.service.conftest import running

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("allowed")


@pytest.fixture(scope="module")
def client(key, root):
    with running(key, allow=(str(root),)) as client:
        yield client


@pytest.fixture
def runner(key, root, tmp_path):
    return BatchRunner(Settings(allow=(str(root),)), key, tmp_path)


def submit(client, root, *files, destination="out"):
    body = json.dumps({"destination": f"{root}/{destination}", "files": files})
    return client.post("/v1/batches", content=body, headers={"Content-Type": "application/json"})


def test_bad_batches_are_refused_whole(client, root, tmp_path):
    (root / "out").mkdir()
    (root / "out/link").symlink_to(tmp_path)
    (root / "out/book").symlink_to(root / "out/flowmark-ledger")
    good = {"source": f"{root}/a.mp4"}
    for file, status, cause in [
        ({"source": f"{tmp_path}/b.mp4"}, 403, "may not read"),
        (good | {"output": "link/b.mp4"}, 403, "may not write"),
        (good | {"output": "../b.mp4"}, 422, "inside the destination"),
        (good | {"output": "flowmark-ledger/journal-1.parquet"}, 422, "ledger"),
        (good | {"output": "book/journal-1.parquet"}, 422, "inside a ledger"),
        ({"source": f"{root}/\ud800.mp4"}, 422, "not a Unicode character"),
        (good | {"output": "\udfff.mp4"}, 422, "not a Unicode character"),
        (good | {"\ud800": 1}, 422, "not a Unicode character"),
        (good | {"output": "b.mp4", "labels": {"": "x"}}, 422, "label's name"),
        (good | {"output": "b.mp4", "id": "12"}, 422, "files.1.id"),
        ({"source": f"{root}/other/a.mp4"}, 422, "listed 2 times"),
    ]:
        answer = submit(client, root, good, file)
        assert answer.status_code == status, answer.text
        assert cause in answer.json()["error"]
    assert submit(client, root, good, destination="out/flowmark-ledger").status_code == 422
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


def test_a_damaged_ledger_or_record_stops_no_later_batch(client, root, runner, monkeypatch, service_log):
    Ledger(Location.parse(root / "damaged")).create()
    [part] = (root / "damaged/flowmark-ledger").iterdir()
    part.write_bytes(part.read_bytes()[:100])
    names = ("unreadable", "damaged", "sound")
    urls = [
        submit(client, root, {"source": f"{root}/absent.mp4"}, destination=name).headers["location"] for name in names
    ]
    record = root / f".flowmark-batches/{Path(urls[0]).name}.json"
    record.write_text("{")
    assert not runner.run_queued()
    damaged, sound = (client.get(url).json() for url in urls[1:])
    assert (damaged["status"], damaged["failed"]) == ("failed", 1) and part.name in damaged["error"]
    assert (sound["status"], sound["failed"]) == ("done", 1)
    assert record.stem in service_log.text
    record.unlink()
    assert runner.run_queued()


def test_a_gif_that_was_once_marked_as_a_video_keeps_its_name(client, root, runner):
    (root / "old").mkdir()
    (root / "old/a.gif.mkv").touch()
    queued = submit(client, root, {"source": f"{root}/a.gif"}, {"source": f"{root}/b.gif"}, destination="old").json()
    assert [Path(file["output"]).name for file in queued["files"]] == ["a.gif.mkv", "b.gif"]
    client.state.batches.dequeue(queued["id"])


@pytest.mark.parametrize("name", ["batch-1.json", "batch-2.json"])
def test_a_record_of_each_format_is_read(name, tmp_path):
    batch_id = json.loads((GOLDEN / name).read_text())["id"]
    (records := tmp_path / ".flowmark-batches").mkdir()
    shutil.copy(GOLDEN / name, records / f"{batch_id}.json")
    status = report(BatchStore(Settings(allow=(str(tmp_path),))).load(batch_id))
    assert (status.status, status.marked, status.files[0].id) == ("done", 1, "00112233aabbccdd")
