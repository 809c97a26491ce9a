"""What an archive does with each kind of file. The worker and its child process are real, but Ray is left out."""

import csv
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from queue import Queue

import pytest

import flowmark
from flowmark.keys import Key
from flowmark.ledger.folder import FOLDER, Ledger
from flowmark.storage.location import Location
from pipelines.archive.pool import Pool
from pipelines.archive.request import Request
from pipelines.archive.slots import PoolSize
from pipelines.archive.worker import DISK_VARIABLE, OutageError, Work, Worker
from pipelines.archive.worklist import Worklist, WorkResult
from pipelines.cluster import Cluster, NodeType
from tests.footage import frames_of, write_video
from tests.pipelines.archives import clip, counts, outputs, rows, still
from tests.pipelines.commands import flowmark_here

OTHER_KEY = Key(bytes(range(100, 132)))
ID, OTHER_ID = "00112233aabbccdd", "ffeeddcc99887766"


@pytest.fixture(scope="module")
def children():
    started = {}
    yield started
    for child in started.values():
        child.close()


@pytest.fixture(autouse=True)
def worked(children, key, monkeypatch, tmp_path):
    """The outputs that reached the worker. Functions in `worked.after_planning` run first, once."""

    class Worked(list):
        after_planning = ()

    def run(pool, worklist, work, model_folder, on_progress):
        steps, seen.after_planning = seen.after_planning, ()
        for step in steps:
            step()
        child = work.child(model_folder, "cpu", 1, 600, lambda *_: None)
        child = children.setdefault(pickle.dumps((work.keys, work.known)), child)
        for file in list(worklist.waiting()):
            seen.append(file.output)
            worklist.finish(file.number, Worker(work, child, worklist.root, 0.1, lambda *_: None).process(file))

    seen = Worked()
    monkeypatch.setattr(Pool, "run", run)
    monkeypatch.setenv("FLOWMARK_LEDGER", str(tmp_path / "default"))
    (tmp_path / "other.key").write_text(OTHER_KEY.secret.hex())
    monkeypatch.setenv("FLOWMARK_KEY", key.secret.hex())
    monkeypatch.chdir(tmp_path)
    return seen


@pytest.fixture
def master(tmp_path):
    return clip(tmp_path / "in/a.mp4")


def archive(*arguments):
    return flowmark_here("archive", *(arguments or ("in", "out")), "--json")


def failures(done):
    return {source.rpartition("/")[2]: why for source, why in json.loads(done.stdout)["failures"].items()}


@pytest.mark.slow
def test_every_file_of_a_tree_is_marked_or_accounted_for(master, key, model, tmp_path, worked):
    source, destination = master.parent, master.parent / "marked"
    shutil.copy(master, source / "no extension")
    shutil.copy(master, source / os.fsdecode(b"caf\xe9.mp4"))
    clip(source / ".hidden/día 1/b #2.mp4")
    clip(source / "raw.h264")
    still(source / "c.bmp")
    still(source / "c.bmp.png")
    (source / "cut.mp4").write_bytes(master.read_bytes()[:2000])
    for name in ("notes.txt", "._a.mp4", "camera.r3d"):
        (source / name).write_text("Not footage.\n")
    os.mkfifo(source / "pipe.mp4")
    (source / "dangling.mp4").symlink_to("nowhere")
    (source / "loop").symlink_to(source)

    done = archive(source, destination)

    assert (done.returncode, counts(done)) == (1, (5, 0, 6))
    assert set(failures(done)) == {"caf\\udce9.mp4", "c.bmp", "cut.mp4", "camera.r3d", "pipe.mp4", "dangling.mp4"}
    assert "truncated or damaged" in failures(done)["cut.mp4"]
    assert json.loads(done.stdout)["ignored_files"] == [f"{source}/._a.mp4", f"{source}/notes.txt"]
    made = outputs(destination)
    assert set(made) == {"a.mp4", "no extension", ".hidden/día 1/b #2.mp4", "raw.h264.mkv", "c.bmp.png"}
    assert len({row.id for row in made.values()}) == 5
    row = made["no extension"]
    assert flowmark.detect(destination / "no extension", key=key).id == row.id
    assert (row.frames, row.model, row.key_fingerprint) == (3, model.fingerprint, key.fingerprint)
    assert row.psnr > 40 and row.margin > 1

    worked.clear()
    assert counts(archive(source, destination)) == (0, 5, 6)
    assert sorted(worked) == ["camera.r3d", "cut.mp4"]
    assert len(rows(destination)) == 13
    assert len(list((destination / FOLDER).iterdir())) == 1


def test_a_changed_source_gets_a_new_id_and_its_old_copy_stays_traceable(master, tmp_path):
    archive()
    old_id = outputs("out")["a.mp4"].id
    shutil.copy("out/a.mp4", "leak.mp4")
    clip(master, frames=12)

    assert counts(archive()) == (1, 0, 0)
    new = outputs("out")["a.mp4"]
    assert new.id != old_id
    traced = json.loads(flowmark_here("detect", "leak.mp4", "--ledger", "out", "--json").stdout)["original"]
    assert (traced["id"], traced["source"], traced["status"]) == (old_id, str(master), "replaced")

    (tmp_path / "suspects").mkdir()
    write_video(tmp_path / "suspects/short.mp4", frames_of(tmp_path / "out/a.mp4", 8))
    options = ("--ledger", f"out/{FOLDER}", "--report", "report.html", "--json")
    verified = json.loads(flowmark_here("verify", "suspects/short.mp4", *options).stdout)
    assert f", from {master}, on " in (tmp_path / "report.html").read_text()
    assert (verified["original_frames"], verified["original"]["id"]) == (12, new.id)
    assert [edit["kind"] for edit in verified["edits"]] == ["trim_end"]


@pytest.mark.slow
def test_the_ledger_reads_a_copy_that_is_too_damaged_without_it(master, tmp_path):
    clip(master, frames=12)
    (tmp_path / "list.csv").write_text(f"source,id\nin/a.mp4,{ID}\n")
    archive("list.csv", "out")
    frames = frames_of(tmp_path / "out/in/a.mp4")
    for crf in range(18, 40, 2):
        write_video(tmp_path / "poor.mp4", frames, crf=str(crf), threads="1")
        if flowmark_here("detect", "poor.mp4", "--no-ledger").returncode:
            break
    assert flowmark_here("detect", "poor.mp4", "--no-ledger").stdout == "no mark\n"
    assert f"Original of {ID}: {master}" in flowmark_here("detect", "poor.mp4", "--ledger", "out").stdout


@pytest.mark.slow
def test_ids_outlast_moves_and_lost_outputs_but_differ_between_archives(master, tmp_path):
    archive()
    first = outputs("out")["a.mp4"]
    for name in ("in", "out"):
        shutil.copytree(name, f"moved {name}", copy_function=shutil.copy)

    assert counts(archive("moved in", "moved out")) == (0, 1, 0)
    assert [(row.id, row.source) for row in rows("moved out")] == [(first.id, f"{tmp_path}/moved in/a.mp4")]
    (tmp_path / "moved out/a.mp4").unlink()
    assert counts(archive("moved in", "moved out")) == (1, 0, 0)
    assert outputs("moved out")["a.mp4"].id == first.id

    archive("in", "other")
    assert outputs("other")["a.mp4"].id != first.id
    shutil.rmtree("out")
    archive()
    assert outputs("out")["a.mp4"].id == first.id


@pytest.mark.slow
def test_other_settings_are_told_of_and_used_only_with_redo(master, tmp_path, worked):
    archive("in", "out", "--crf", "20")
    first = outputs("out")["a.mp4"]
    clip(tmp_path / "in/b.mp4", frames=2)
    changed = ("in", "out", "--crf", "12", "--preset", "fast")
    difference = "crf 20, not 12; preset unset, not fast"

    done = archive(*changed)
    assert (counts(done), json.loads(done.stdout)["other_settings"]) == ((1, 1, 0), {difference: 1})
    master.touch()  # Now only a worker can tell that it is finished.
    assert f"Skipped 1 made with other settings: {difference}.\n--redo" in flowmark_here("archive", *changed).stdout

    worked.clear()
    assert (counts(archive(*changed, "--redo")), worked) == ((1, 1, 0), ["a.mp4"])
    again = outputs("out")["a.mp4"]
    assert (again.id, again.output_sha256 != first.output_sha256) == (first.id, True)
    done = archive(*changed, "--redo")
    assert (counts(done), json.loads(done.stdout)["other_settings"]) == ((0, 2, 0), {})


def test_a_row_from_before_settings_were_kept_is_compared_by_its_model(master):
    archive()
    old = replace(row := outputs("out")["a.mp4"], settings=None, time_ns=row.time_ns + 1)
    for stored, told in (
        (old, {}),
        (replace(old, model="0", time_ns=old.time_ns + 1), {f"model 0, not {row.model}": 1}),
    ):
        Ledger(Location.parse("out")).append([stored])
        assert json.loads(archive("in", "out", "--crf", "12").stdout)["other_settings"] == told
    Ledger(Location.parse("out")).append([replace(old, time_ns=old.time_ns + 2)])
    assert counts(archive("in", "out", "--redo")) == (1, 0, 0)


def test_files_that_are_not_ours_are_replaced_only_when_asked(master, tmp_path):
    theirs = clip(tmp_path / "out/a.mp4", frames=2).read_bytes()
    assert "not a copy that this archive made" in failures(archive())["a.mp4"]
    assert (tmp_path / "out/a.mp4").read_bytes() == theirs
    assert counts(archive("in", "out", "--overwrite")) == (1, 0, 0)
    assert [row.status for row in rows("out")] == ["marked"]

    clip(tmp_path / "second/a.mp4", frames=4)
    assert f"copy of another source, {master}" in failures(archive("second", "out"))["a.mp4"]
    assert counts(archive()) == (0, 1, 0)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("link", "name", "target", "reason"),
    [
        (Path.symlink_to, "out/latest", "in/2026", "is itself a source"),
        (Path.symlink_to, "out/latest/a.mp4", "in/2026/a.mp4", "is itself a source"),
        (Path.hardlink_to, "out/latest/a.mp4", "in/2026/a.mp4", "is itself a source"),
        (Path.symlink_to, "in/b.mp4", "out/latest/a.mp4", "is itself a source"),
        (Path.symlink_to, "in/more", "out/latest", "is itself a source"),
        (Path.symlink_to, "out/latest", "in/empty", "is inside the sources' folder"),
        (Path.symlink_to, "out/latest", "older", "leads out of the destination"),
        (Path.symlink_to, "out/latest/a.mp4", "older/a.mp4", "leads out of the destination"),
        (Path.symlink_to, "out/latest", f"out/{FOLDER}", "ledger"),
        (Path.symlink_to, "out/latest", f"another/{FOLDER}", "ledger"),
    ],
)
def test_no_link_makes_an_archive_harm_a_users_file(link, name, target, reason, tmp_path):
    for frames, each in enumerate(["in/2026/a.mp4", "in/latest/a.mp4", "older/a.mp4"], 1):
        clip(tmp_path / each, frames)
    if target.startswith("out/latest"):
        clip(tmp_path / "out/latest/a.mp4", 4)
    for folder in ("in/empty", f"out/{FOLDER}", f"another/{FOLDER}", Path(name).parent):
        Path(folder).mkdir(parents=True, exist_ok=True)
    link(tmp_path / name, tmp_path / target)
    before = contents("in"), contents("older"), contents("another"), contents("out/latest/")

    done = archive("in", "out", "--overwrite")

    assert reason in json.loads(done.stdout)["failures"][f"{tmp_path}/in/latest/a.mp4"]
    assert (contents("in"), contents("older"), contents("another")) == before[:3]
    assert before[3].items() <= contents("out/latest/").items()
    assert not list(Path("out", FOLDER).glob("*.mp4"))


def test_a_link_may_put_copies_on_another_disk_but_not_two_in_one_place(master, tmp_path):
    for frames, name in enumerate(["in/x/b.mp4", "in/y/b.mp4"], 1):
        clip(tmp_path / name, frames)
    for folder in ("out", "disk"):
        Path(folder).mkdir()
    for name in ("out/x", "out/y"):
        Path(name).symlink_to(tmp_path / "disk")
    for done in ((2, 0, 1), (0, 2, 1)):
        assert counts(result := archive("in", "out", "--overwrite")) == done
        assert "is that of another source" in failures(result)["b.mp4"]
    assert len(frames_of(tmp_path / "disk/b.mp4")) == 2


def test_a_manifest_can_replace_neither_a_source_nor_itself(master, tmp_path):
    Path("in/list.csv").write_text("source,output\na.mp4,a.mp4\n")
    Path("in/own.csv").write_text("source,output\na.mp4,own.csv\n")
    before = contents("in")
    assert "is itself a source" in failures(archive("in/list.csv", "in", "--overwrite"))["a.mp4"]
    assert "is the manifest" in failures(archive("in/own.csv", "in", "--overwrite"))["a.mp4"]
    assert before.items() <= contents("in").items()


@pytest.mark.parametrize("output", [f"{FOLDER}/x.parquet", "FlowMark-Ledger/a.mp4", f"2026/{FOLDER}./a.mp4", FOLDER])
def test_no_output_is_named_into_a_ledger(output):
    with pytest.raises(flowmark.InputError, match="must not lead into a ledger"):
        Request(Location("/a.mp4"), output)


def test_two_first_runs_with_different_keys_do_not_share_a_destination(master, key, worked):
    rivals = []
    worked.after_planning = [lambda: rivals.append(archive("in", "out", "--key-file", "other.key"))]
    assert counts(archive()) == (1, 0, 0)
    assert (rivals[0].returncode, f"fingerprint is {key.fingerprint}" in rivals[0].stderr) == (2, True)


def test_a_copy_under_another_key_is_never_taken_as_done(master):
    shutil.copy(master, "in/b.mp4")
    archive()
    theirs = outputs("out")["b.mp4"]
    Ledger(Location.parse("out")).append([replace(theirs, key_fingerprint="0" * 16, time_ns=theirs.time_ns + 1)])
    done = archive()
    assert (counts(done), "marked with another key" in failures(done)["b.mp4"]) == ((0, 1, 1), True)


def traced(path, *options):
    return json.loads(flowmark_here("detect", path, *options, "--json").stdout)["original"]


def test_labels_are_added_to_a_copy_but_never_changed(master):
    def run(recipient, *options):
        Path("list.csv").write_text(f"source,output,recipient\nin/a.mp4,a.mp4,{recipient}\n")
        return archive("list.csv", "out", *options)

    assert counts(run("", "--label", "order=7")) == (1, 0, 0)
    assert counts(run("Acme", "--label", "recipient=nobody")) == (0, 1, 0)
    shutil.copy("out/a.mp4", "acme.mp4")
    assert "was marked for recipient=Acme" in failures(run("Bob"))["a.mp4"]
    assert counts(run("Bob", "--overwrite")) == (1, 0, 0)
    assert traced("acme.mp4")["labels"] == {"order": "7", "recipient": "Acme"}
    assert traced("out/a.mp4")["labels"] == {"recipient": "Bob"}


@pytest.mark.slow
def test_a_central_ledger_leaves_only_copies_in_the_destination(master, tmp_path, worked):
    for name in ("acme", "bob"):
        assert counts(archive("in", name, "--ledger", "central", "--label", f"recipient={name}")) == (1, 0, 0)
        assert os.listdir(name) == ["a.mp4"]  # noqa: PTH208
    worked.clear()
    assert (counts(archive("in", "acme", "--ledger", "central")), worked) == ((0, 1, 0), [])
    for options in ([], ["--ledger", "central"]):
        row = traced("bob/a.mp4", *options)
        assert (row["source"], row["labels"]) == (str(master), {"recipient": "bob"})
    assert counts(archive("in", "third", "--ledger", "central", "--key-file", "other.key")) == (1, 0, 0)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_rerun_without_its_central_ledger_is_refused_and_writes_nothing(master, tmp_path, worked, elsewhere):
    if elsewhere:
        still(tmp_path / "in/b.png")
    archive("in", "out", "--ledger", "central")
    if elsewhere:
        shutil.rmtree("default")
    still(tmp_path / "in/new.png")
    before = contents("out")
    worked.clear()
    for options in ([], ["--ledger", "mistyped"]):
        done = archive("in", "out", *options)
        assert (done.returncode, "another --ledger" in json.loads(done.stdout)["error"]) == (2, True)
    assert (contents("out"), worked) == (before, [])
    assert not Path("out", FOLDER).exists() and not Path("mistyped").exists()


def test_a_destination_can_move_to_a_central_ledger(master):
    archive()
    assert counts(archive("in", "out", "--ledger", "central")) == (0, 1, 0)
    shutil.rmtree(f"out/{FOLDER}")
    before = contents("central"), contents("default")
    assert counts(archive("in", "out", "--ledger", "central")) == (0, 1, 0)
    assert (contents("central"), contents("default")) == before
    assert traced("out/a.mp4", "--ledger", "central")["source"] == str(master)


def test_an_unusable_default_ledger_costs_no_copy(master, caplog):
    Path("default").write_text("Not a folder.")
    assert counts(archive()) == (1, 0, 0)
    assert "The default ledger was not updated" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("name", "former"), [("a.gif", "a.gif.mkv"), ("a.avif", "a.avif.png")])
def test_a_copy_made_before_its_format_could_be_written_keeps_its_name(name, former, tmp_path, worked):
    Path("in").mkdir()
    still(tmp_path / "in" / name)
    Path("list.csv").write_text(f"source,output\nin/{name},{former}\n")
    assert counts(archive("list.csv", "out")) == (1, 0, 0)
    worked.clear()
    assert (counts(archive()), worked, list(outputs("out"))) == ((0, 1, 0), [], [former])
    assert (counts(archive("in", "new")), list(outputs("new"))) == ((1, 0, 0), [name])


def test_a_manifests_ids_are_used_but_never_for_a_second_file(master, tmp_path):
    manifest = tmp_path / "in/list.csv"
    manifest.write_text(f"source,id\na.mp4,{ID}\na.mp4,{ID}\ngone.mp4,\nlist.csv,\n")
    done = archive(manifest, "out")
    assert (counts(done), outputs("out")["a.mp4"].id) == ((1, 0, 2), ID)
    assert failures(done)["gone.mp4"].endswith("does not exist")

    manifest.write_text(f"source,id,output\na.mp4,{OTHER_ID},\na.mp4,{ID},b.mp4\n")
    assert failures(archive(manifest, "out")) == {"a.mp4": f"The ID {ID} already names a.mp4 in the ledger"}
    assert {name: row.id for name, row in outputs("out").items()} == {"a.mp4": OTHER_ID}


def test_a_run_that_another_overtakes_takes_its_work_as_done(master, worked):
    worked.after_planning = [archive]
    assert counts(archive()) == (0, 1, 0)
    assert rows("out") == list(outputs("out").values())


@pytest.mark.parametrize("folder", ["in", "out"])
def test_a_mount_that_goes_away_is_not_blamed_on_the_files(folder, master, tmp_path, worked):
    worked.after_planning = [lambda: (tmp_path / folder).rename("away")]
    with pytest.raises(OutageError, match="every node must see"):
        archive()
    (tmp_path / "away").rename(folder)
    assert rows("out") == []


def report_rows(path="scan.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_scan_names_the_original_key_and_labels_of_each_suspect(master, key, tmp_path):
    archive("in", "out", "--label", "recipient=\t=Acme")
    archive("in", "other", "--key-file", "other.key")
    Path("own.key").write_text(key.secret.hex())
    clip(tmp_path / "suspects/clean.mp4")
    shutil.copy("out/a.mp4", "suspects/leak\x1b[2J\n.mp4")
    shutil.copy("other/a.mp4", "suspects/other.mp4")
    Path("suspects/empty.mp4").touch()
    options = ("suspects", "--key-file", "own.key", "--key-file", "other.key", "--report", "scan.csv")

    for ledgers in ([], ["--ledger", "out", "--ledger", "other"]):
        done = flowmark_here("scan", *options, *ledgers)

        assert (done.returncode, done.stdout.splitlines()[0]) == (1, "2 found, 1 unmarked, 1 failed, 0 ignored")
        assert ("\x1b" in done.stdout, len(done.stdout.splitlines())) == (False, 4)
        assert [(row["status"], row["id"], row["original"], row["key_fingerprint"]) for row in report_rows()] == [
            ("unmarked", "", "", ""),
            ("failed", "", "", ""),
            ("found", f"0x{rows('out')[0].id}", str(master), key.fingerprint),
            ("found", f"0x{rows('other')[0].id}", str(master), OTHER_KEY.fingerprint),
        ]
        assert re.fullmatch(r"'.*=Acme", report_rows()[2]["label:recipient"])


@pytest.mark.slow
def test_a_scan_reads_past_damage_and_never_calls_a_damaged_file_unmarked(key, tmp_path):
    flowmark.embed(clip(tmp_path / "suspects/clean.ts", 12, g="3"), "marked.ts", id=ID, key=key, ledger=False)
    write_video(tmp_path / "suspects/leak.ts", frames_of(tmp_path / "marked.ts"), g="3", crf="12")
    for path in Path("suspects").iterdir():
        whole = path.read_bytes()
        path.write_bytes(whole[: 188 * 8] + whole[188 * 9 :])
    done = flowmark_here("scan", "suspects", "--no-ledger", "--scan-all", "--json")
    found = json.loads(done.stdout)["files"]
    assert (done.returncode, [(each["status"], each["id"]) for each in found]) == (1, [("failed", None), ("found", ID)])
    assert all(f"{each['file']} is truncated or damaged" in each["error"] for each in found)


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_scans_report_replaces_only_an_earlier_report(link, master, tmp_path):
    Path("in/list.csv").write_text("source\na.mp4\n")
    for target in ("list.csv", "a.mp4"):
        before = contents("in")
        link(Path(f"{target}.csv"), tmp_path / "in" / target)
        assert flowmark_here("scan", "in/list.csv", "--report", f"{target}.csv").returncode == 2
        assert contents("in") == before
    for _ in range(2):
        assert flowmark_here("scan", "in", "--report", "in/scan.csv").returncode == 0
    assert len(report_rows("in/scan.csv")) == 3


def test_another_key_is_refused_and_none_is_ever_made(master, monkeypatch, tmp_path):
    archive()
    monkeypatch.setenv("FLOWMARK_KEY", "ab" * 32)
    for done in (archive(), flowmark_here("detect", master, "--ledger", "out")):
        assert done.returncode == 2
        assert f"fingerprint is {rows('out')[0].key_fingerprint}" in done.stderr
    monkeypatch.delenv("FLOWMARK_KEY")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    assert "`flowmark embed` does" in archive().stderr
    assert not (tmp_path / "config").exists()


@pytest.mark.parametrize(
    ("arguments", "manifest", "message"),
    [
        ("in in", "", "a folder of their own"),
        ("missing out", "", "There are no files"),
        ("in/a.mp4 out", "", "use embed"),
        ("in list.csv", "", "is a file"),
        ("in out --workers 0", "", "must be above 0"),
        (f"in out/{FOLDER}/copies", "", "is a ledger or inside one"),
        ("list.csv out", f"source,output\na.mp4,./{FOLDER}\\a.mp4\n", "line 2: .* into a ledger"),
        ("list.csv out", "source,recipient\na.mp4,Acme\na.mp4,Bob\n", "The output a.mp4 is listed 2 times"),
        ("list.csv out", "source\n", "lists no files"),
        ("list.csv out", f"source,id\na.mp4,{ID}\nb.mp4,0x{ID.upper()}\n", f"The ID {ID} is listed 2 times"),
        ("list.csv out", "source,output\na.mp4,c.mp4\nb.mp4,c.mp4\n", "The output c.mp4 is listed 2 times"),
        ("list.csv out", "source\n" + "".join(f"{n}.mp4\n" for n in range(10)), "Is their store mounted?"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(arguments, manifest, message, master, tmp_path):
    (tmp_path / "list.csv").write_text(manifest)
    done = archive(*arguments.split())
    assert done.returncode == 2 and re.search(message, done.stderr), done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_neither_tracing_nor_a_rerun_with_nothing_to_do_imports_ray(master):
    archive()
    code = "import sys; from pipelines.cli import main; main(['archive', 'in', 'out']); "
    code += "main(['detect', 'out/a.mp4', '--ledger', 'out']); assert not {'ray', 'mlflow'} & set(sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "skipped 1" in printed and str(master) in printed


def test_failures_are_not_given_ids(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/empty.mp4").touch()
    assert counts(archive()) == (0, 0, 1)
    assert [(row.status, row.id) for row in rows("out")] == [("failed", None)]


def test_the_workers_of_a_pod_share_its_disk(master, monkeypatch, tmp_path):
    events, go_on = Queue(), Queue()

    class Holding(Work):
        written_per_source_byte = 2

        def handle(self, worker, file, source):
            events.put("working")
            return go_on.get(timeout=60)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv(DISK_VARIABLE, str(5 * master.stat().st_size))
    worker = Worker(Holding(keys=[]), None, None, 1, lambda *_: events.put("waiting"))
    with Worklist.temporary() as worklist, ThreadPoolExecutor(3) as threads:
        worklist.fill(Location.parse("in"))
        (file,), results = worklist.waiting(), []
        for expected in ("working", "working", "waiting"):
            results.append(threads.submit(worker.process, file))
            assert events.get(timeout=60) == expected
        for _ in results:
            go_on.put(WorkResult("marked"))
    assert [each.result().status for each in results] == ["marked"] * 3


def cluster_of(*nodes, cores=None):
    nodes = tuple(NodeType(*node) for node in nodes)
    cpus, gpus = sum(node.cpus * node.count for node in nodes), sum(node.gpus * node.count for node in nodes)
    return Cluster(bool(cores), cpus, gpus, max(node.cpus for node in nodes), cores or 0, nodes)


def test_workers_and_their_threads_fill_the_cores_and_no_more():
    laptop, gpus_only = cluster_of((16, 0, 1), cores=8), cluster_of((0, 0, 1), (24, 1, 4))
    assert Pool().size(laptop, 1000) == PoolSize(8, 1, 0, True)
    assert Pool().size(laptop, 2) == PoolSize(2, 4, 0, True)
    assert Pool().size(gpus_only, 1000) == PoolSize(32, 1, 0.125)
    assert Pool().size(gpus_only, 3) == PoolSize(3, 1, 1)
    assert Pool(threads=5, device="cpu").size(gpus_only, 1000) == PoolSize(16, 5)
    with pytest.raises(flowmark.InputError, match="no GPU"):
        Pool(device="cuda").size(laptop, 1)


def test_a_run_on_cpus_leaves_gpu_nodes_and_spare_cpus_alone():
    cluster = cluster_of((0, 0, 1), (64, 8, 1), (30, 0, 4))
    assert Pool().size(cluster, 1000) == Pool(workers=500).size(cluster, 1000) == PoolSize(120, 1, 0, True)
    assert Pool(device="cuda").size(cluster, 1000) == PoolSize(64, 1, 0.125)
    assert [Pool(spare_cpus=spare).size(cluster, 1000).workers for spare in (32, 500)] == [88, 1]
    with pytest.raises(flowmark.InputError, match="the largest has 30"):
        Pool(threads=40).size(cluster, 1)
