"""From `embed` to the ledger, and from a copy back to its original."""

import csv
import hashlib
import json
from pathlib import Path

import pytest

import flowmark
from flowmark.ledger import Ledger, Row, open_ledgers
from flowmark.storage.accounts import aws_client as client
from pipelines.cli import main
from tests.footage import scene, write_video

ID = "00112233aabbccdd"


@pytest.fixture(autouse=True)
def master(tmp_path, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLOWMARK_KEY", key.secret.hex())
    scene(0, 1, 160, 160)[0].to_image().save("a.png")
    return tmp_path / "a.png"


@pytest.fixture
def run(capsys):
    def run(line, *more):
        code = main([*line.split(), *map(str, more)])
        text = capsys.readouterr().out
        return code, json.loads(text) if "--json" in line else text

    return run


def sha256(name):
    return hashlib.sha256(Path(name).read_bytes()).hexdigest()


def test_a_copy_leads_to_its_original_unasked(master, key, model):
    result = flowmark.embed("a.png", "b.png", labels={"recipient": "Ann"}, model=model)
    row = flowmark.detect("b.png", model=model).original
    assert (row.id, row.status, row.labels, row.frames, row.format) == (result.id, "marked", {"recipient": "Ann"}, 1, 2)
    assert (row.source, row.output_uri) == (str(master), str(master.with_name("b.png")))
    assert (row.source_sha256, row.output_sha256) == (sha256("a.png"), sha256("b.png"))
    assert (row.key_fingerprint, row.model) == (key.fingerprint, model.fingerprint)
    assert flowmark.detect("b.png", model=model, ledger=False).original is None

    flowmark.embed("a.png", "b.png", overwrite=True, model=model)
    assert open_ledgers().originals([result.id])[result.id][0].status == "replaced"


def test_no_copy_gets_its_name_without_a_record(tmp_path, model):
    def lose_the_ledger():
        Path("central").rename("gone")
        Path("central").touch()

    for on_frame in (lose_the_ledger, lambda: pytest.fail("work began")):
        with pytest.raises(flowmark.FlowMarkError, match="Could not write to the ledger"):
            flowmark.embed("a.png", "b.png", ledger="central", model=model, on_frame=on_frame)
        assert {path.name for path in tmp_path.iterdir()} == {"a.png", "central", "gone"}


def test_a_copy_that_cannot_take_its_name_stays_pending(model):
    with pytest.raises(flowmark.InputError, match="already exists"):
        flowmark.embed("a.png", "b.png", model=model, on_frame=Path("b.png").touch)
    assert [row.status for row in open_ledgers().rows()] == ["pending"]


def test_a_source_that_changes_is_not_recorded_with_the_wrong_hash(master, model):
    with pytest.raises(flowmark.FlowMarkError, match="changed while"):
        flowmark.embed("a.png", "b.png", model=model, on_frame=master.touch)
    assert not Path("b.png").exists() and not list(open_ledgers().rows())


def test_the_variable_names_the_default_ledger_and_no_ledger_leaves_no_record(run, monkeypatch):
    monkeypatch.setenv("FLOWMARK_LEDGER", "central")
    assert run("embed a.png b.png --no-ledger --json")[1]["ledger"] is None
    assert not Path("central").exists()
    run("embed a.png c.png")
    assert run("ledger central --json")[1]["count"] == 1


@pytest.mark.slow
def test_every_key_ledger_and_expected_id_is_tried(run):
    for name in "12":
        Path(f"key{name}").write_text(name * 64)
        run(f"embed a.png {name}.png --id {ID} --key-file key{name} --ledger ledger{name} --label to=team{name}")
    for name in "12":
        both = f"detect {name}.png --json --key-file key1 --key-file key2 --ledger ledger1 --ledger ledger2"
        code, found = run(both, "--expect", ID, "--expect", "f" * 16)
        assert (code, [row["labels"] for row in found["originals"]]) == (0, [{"to": f"team{name}"}])
        assert found["key_fingerprint"] == flowmark.Key.parse(name * 64).fingerprint
    code, text = run("detect 2.png --key-file key1 --ledger ledger1 --ledger ledger2")
    assert code == 1 and f"not tried: {found['key_fingerprint']}" in text


def test_a_large_ledger_does_not_weaken_an_expected_id(key, model):
    flowmark.embed("a.png", "b.png", id=ID, model=model, ledger=False)
    columns = {"source": "/a", "key_fingerprint": key.fingerprint, "status": "marked", "time_ns": 1}
    Ledger.at("central").append(Row(id=f"{number:016x}", output=f"/{number}", **columns) for number in range(500))
    bounds = {flowmark.detect("b.png", expect=ID, ledger=each, model=model).false_alarm for each in ("central", False)}
    assert len(bounds) == 1 and min(bounds) < 1e-6


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"labels": {"to": "Ann"}, "ledger": False}, "would be lost"),
        ({"labels": {"to": 7}}, "must be Unicode text"),
        ({"labels": {"a\nb": "c"}}, "one line"),
        ({"labels": {"note": "x" * 20_000}}, "bytes"),
        ({"labels": {"note": bytes(range(32)).hex().upper()}}, "holds the key"),
        ({"ledger": ["one", "two"]}, "one ledger"),
    ],
)
def test_bad_labels_and_ledgers_are_refused(arguments, cause, model, master):
    with pytest.raises(flowmark.InputError, match=cause):
        flowmark.embed("a.png", "b.png", model=model, **arguments)
    assert list(master.parent.iterdir()) == [master] and not open_ledgers()


def test_rows_are_looked_up_and_exported(run):
    labels = {"recipient": "=Ann\x1b[2J\n", "id": "7"}
    rows = [
        Row(id=ID, source="/in/2026/a.mp4", output="/out/a.mp4", labels=labels, status="pending", time_ns=1),
        Row(id=ID, source="/in/2026/a.mp4", output="/out/a.mp4", labels=labels, status="marked", time_ns=2),
        Row(id="1" * 16, source="/in/data.mp4", output="/out/data.mp4", status="marked", time_ns=3),
        Row(source="/in/b.mp4", output="/out/b.mp4", status="failed", error="empty", time_ns=4),
    ]
    Ledger.at("central").append(rows)
    for search in (f"--id 0x{ID.upper()}", "--source a.mp4", "--source a", "--source /in/2026/", "--label id=7"):
        assert [row["id"] for row in run(f"ledger central --json {search}")[1]["rows"]] == [ID]
    assert run("ledger central --source c.mp4")[0] == 1
    assert "/in/b.mp4: empty" in run("ledger central --failures")[1]
    newest, oldest = run("ledger central")[1].splitlines()
    assert "1" * 16 in newest and r"recipient==Ann\x1b[2J\n" in oldest

    assert run("ledger central --csv all.csv") == (0, "Wrote 2 rows to all.csv\n")
    with Path("all.csv").open(encoding="utf-8-sig", newline="") as file:
        first, _ = csv.DictReader(file)
    assert (first["id"], first["recipient"], first["label:id"]) == (f"0x{ID}", "'=Ann\x1b[2J\n", "7")
    assert run("ledger central --csv central/flowmark-ledger/all.csv")[0] == 2


@pytest.mark.cluster
def test_files_reports_and_ledgers_may_all_be_on_s3(bucket, run):
    source, copy, report = (bucket / name for name in ("día#1.mp4", "out/copy.mp4", "report.html"))
    body = write_video(Path("a.mp4"), scene(1, 8, 192, 160)).read_bytes()
    client().put_object(Bucket="videos", Key=source.key, Body=body, CacheControl="no-store", Tagging="deal=7")
    assert run(f"embed {source} {copy} --id {ID} --ledger {bucket} --label to=Ann --lossless")[0] == 0
    head = client().head_object(Bucket="videos", Key=copy.key)
    assert (head["CacheControl"], head["TagCount"]) == ("no-store", 1)

    row = flowmark.detect(copy.uri, ledger=bucket.uri).original
    assert (row.source, row.output_uri, row.labels) == (source.uri, copy.uri, {"to": "Ann"})
    assert row.output_sha256 == hashlib.sha256(copy.read_bytes()).hexdigest()
    assert run(f"verify {copy} --ledger {bucket} --json --report {report}")[1]["original_frames"] == 8
    assert ID.encode() in report.read_bytes()

    (bucket / "text.mp4").write_json("not a video")
    refusals = {
        f"embed {source} {copy}": "already exists",
        f"embed {source} {source} --overwrite": "the source itself",
        f"embed {source} {bucket}/flowmark-ledger/a.mp4": "inside a ledger",
        f"detect {bucket}/absent.mp4": f"{bucket}/absent.mp4 does not exist",
        f"detect {bucket}/text.mp4": f"{bucket}/text.mp4",
    }
    for line, cause in refusals.items():
        code, answer = run(f"{line} --json")
        assert code == 2 and cause in answer["error"]
    assert source.read_bytes() == body
