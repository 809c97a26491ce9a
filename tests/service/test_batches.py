"""Batches, with a runner in this process."""

import json
import shutil
from pathlib import Path

import pytest

from flowmark.ledger import Ledger, Row
from flowmark.signing import Signer
from flowmark.storage.location import Location
from pipelines.archive.dispatcher import RunProgress
from pipelines.archive.run import Summary
from pipelines.service.access import Credentials
from pipelines.service.batch_runner import BatchRunner
from pipelines.service.batches import BatchStore, report
from pipelines.service.settings import Settings
from tests.certificates import validated
from tests.service.clients import wait_for
from tests.service.conftest import running

GOLDEN = Path(__file__).parents[1] / "golden"
NOTHING = Summary(0, 0, {}, 0, 0, 0, {}, [], {}, "", "", None)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("allowed")


@pytest.fixture(scope="module")
def client(key, root):
    with running(key, allow=(str(root),)) as client:
        yield client


@pytest.fixture
def runner(key, root, tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.service.batch_runner.RETRY_SECONDS", 3600)
    return BatchRunner(Settings(allow=(str(root),), batch_workers=1), Credentials((key,)), tmp_path, alone=True)


def run_queued(runner):
    """Give each batch a try, and say whether all have ended."""
    runner._retry_at.clear()
    wait_for(lambda: runner.schedule() or not runner.turns)
    return not runner._retry_at


def until(runner, condition):
    return wait_for(lambda: runner.schedule() or condition())


@pytest.fixture
def endless(monkeypatch):
    """Batches run, without marking anything, until their destination's name is put in this set."""
    ended = set()

    def pretend(files, destination, marking, pool, on_progress):
        size = sum(Path(file.source.path).stat().st_size for file in files)
        wait_for(lambda: on_progress(RunProgress(1, 1, 0, 0, 0, size, 0)) or destination.name in ended)
        return NOTHING

    monkeypatch.setattr("pipelines.service.batch_runner.archive", pretend)
    return ended


def submit(client, root, *files, destination="out", **options):
    body = json.dumps({"destination": f"{root}/{destination}", "files": files, **options})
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
    assert not client.state.batches.queue()
    assert client.get(f"/v1/batches/{'0' * 32}").status_code == client.get("/v1/batches/x").status_code == 404


def test_a_link_made_after_submitting_fails_the_batch(client, root, runner, tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.service.batches.MAX_UNFINISHED", 1)
    queued = submit(client, root, {"source": f"{root}/a.mp4"}, destination="later")
    assert (queued.status_code, queued.json()["status"], queued.json()["waiting"]) == (202, "queued", 1)
    assert submit(client, root, {"source": f"{root}/a.mp4"}).status_code == 429
    (root / "later").symlink_to(tmp_path)
    assert run_queued(runner)
    ended = client.get(queued.headers["location"]).json()
    assert ended["status"] == "failed" and "may not write" in ended["error"]
    assert not client.state.batches.queue() and not list(tmp_path.iterdir())


def test_a_batch_waits_while_its_store_is_down(client, root, runner, monkeypatch):
    def unreachable(*arguments):
        raise ConnectionError("the store is down")

    def marks(files, destination, *arguments):
        Ledger(destination).append([row("a.mp4", "0" * 16, 2**62)])
        return NOTHING

    def row(source, video_id, time_ns):
        return Row(source=f"{root}/{source}", output="a.mp4", id=video_id, status="marked", time_ns=time_ns)

    Ledger(Location.parse(root / "retried")).append([row("a.mp4", "f" * 16, 1)])
    url = submit(client, root, {"source": f"{root}/a.mp4"}, destination="retried").headers["location"]
    monkeypatch.setattr("pipelines.service.batch_runner.archive", unreachable)
    assert not run_queued(runner)
    waiting = client.get(url).json()
    assert (waiting["status"], waiting["error"], waiting["files"][0]["id"]) == ("running", "the store is down", None)
    monkeypatch.setattr("pipelines.service.batch_runner.archive", marks)
    assert run_queued(runner)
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
    assert not run_queued(runner)
    damaged, sound = (client.get(url).json() for url in urls[1:])
    assert (damaged["status"], damaged["failed"]) == ("failed", 1) and part.name in damaged["error"]
    assert (sound["status"], sound["failed"]) == ("done", 1)
    assert record.stem in service_log.text
    record.unlink()
    assert run_queued(runner)


def sized(client, root, name, size):
    (root / f"{name}.bin").write_bytes(bytes(size))
    return submit(client, root, {"source": f"{root}/{name}.bin"}, destination=name).headers["location"]


def test_a_small_batch_passes_huge_ones_and_the_oldest_is_never_held_up(client, root, runner, endless, monkeypatch):
    def are(*statuses):
        return lambda: tuple(client.get(url).json()["status"] for url in urls) == statuses

    urls = [sized(client, root, name, size) for name, size in (("oldest", 9000), ("huge", 8000), ("large", 7000))]
    until(runner, are("running", "queued", "running"))
    oldest = runner.turns["main"]
    urls.append(sized(client, root, "small", 10))
    until(runner, are("running", "queued", "queued", "running"))
    endless.add("small")
    until(runner, are("running", "queued", "running", "done"))
    assert runner.turns["main"] is oldest

    monkeypatch.setattr("pipelines.service.batch_runner.EXPRESS_SECONDS", 0)
    endless |= {"oldest", "huge"}
    until(runner, lambda: {lane: turn.batch_id for lane, turn in runner.turns.items()} == {"main": Path(urls[2]).name})
    endless.add("large")
    assert run_queued(runner) and are(*["done"] * 4)()


def test_batches_are_listed_and_cancelled_wherever_they_are(client, root, runner, endless):
    urls = [sized(client, root, f"listed {number}", number) for number in range(3)]
    ids = [Path(url).name for url in urls]
    until(runner, lambda: client.get(urls[1]).json()["status"] == "running")
    first = client.get("/v1/batches?limit=2").json()
    assert [(each["id"], each["status"]) for each in first["batches"]] == [(ids[2], "queued"), (ids[1], "running")]
    rest = client.get(f"/v1/batches?unfinished=true&before={first['next']}").json()
    assert ([(each["id"], each["waiting"]) for each in rest["batches"]], rest["next"]) == ([(ids[0], 1)], None)
    assert 'flowmark_unfinished_batches{replica="test"} 3.0' in client.get("/metrics").text

    for url in urls[::-1]:
        assert client.delete(url).json()["status"] == client.get(url).json()["status"] == "cancelling"
        until(runner, lambda url=url: client.get(url).json()["status"] == "cancelled")
    again = client.delete(urls[0]).json()
    assert (again["status"], again["cancelled"], again["files"][0]["status"]) == ("cancelled", 1, "cancelled")
    assert not client.state.batches.queue()
    assert client.delete(f"/v1/batches/{'0' * 32}").status_code == 404


@pytest.mark.slow
def test_a_batch_is_signed_when_the_service_can_and_redone_when_asked(
    client, root, runner, key, clip, certificates, tmp_path
):
    shutil.copy(clip, root / "signed.mov")
    file, signer = {"source": f"{root}/signed.mov"}, Signer.load(certificates.chain, certificates.key)
    assert "without --sign" in submit(client, root, file, sign=True).json()["error"]
    options = {"destination": "signed", "bitrate": "3M", "keyframe_seconds": 1}
    submit(client, root, file, **options)
    assert run_queued(runner)

    with running(key, signer=signer, allow=(str(root),)) as signing:
        runner = BatchRunner(Settings(allow=(str(root),)), Credentials((key,), None, signer), tmp_path, alone=True)
        urls = [submit(signing, root, file, **options).headers["location"]]
        assert run_queued(runner)
        urls.append(submit(signing, root, file, **options, redo=True).headers["location"])
        assert run_queued(runner)
        skipped, redone = (signing.get(url).json() for url in urls)
    assert skipped["other_settings"] == {f"signer unset, not {signer.fingerprint}": 1}
    assert (redone["other_settings"], redone["files"][0]["id"]) == ({}, skipped["files"][0]["id"])
    assert validated((root / "signed/signed.mov").read_bytes(), certificates)["validation_state"] == "Trusted"
    secret = signer.private_key.splitlines()[1]
    assert not any(secret in path.read_bytes() for path in root.rglob("*") if path.is_file())


def test_a_gif_that_was_once_marked_as_a_video_keeps_its_name(client, root, runner):
    (root / "old").mkdir()
    (root / "old/a.gif.mkv").touch()
    queued = submit(client, root, {"source": f"{root}/a.gif"}, {"source": f"{root}/b.gif"}, destination="old").json()
    assert [Path(file["output"]).name for file in queued["files"]] == ["a.gif.mkv", "b.gif"]
    client.state.batches.dequeue(queued["id"])


@pytest.mark.parametrize("name", ["batch-1.json", "batch-2.json", "batch-3.json"])
def test_a_record_of_each_format_is_read(name, tmp_path):
    batch_id = json.loads((GOLDEN / name).read_text())["id"]
    (records := tmp_path / ".flowmark-batches").mkdir()
    shutil.copy(GOLDEN / name, records / f"{batch_id}.json")
    status = report(BatchStore(Settings(allow=(str(tmp_path),))).load(batch_id))
    assert (status.status, status.marked, status.files[0].id) == ("done", 1, "00112233aabbccdd")
