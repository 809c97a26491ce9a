"""What an archive does with each kind of file. The worker and its child process are real, but Ray is left out."""

import csv
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

import flowmark
from flowmark.ledger.folder import FOLDER, Ledger
from flowmark.storage.location import Location
from flowmark.storage.scratch import scratch_folder
from pipelines.archive.dispatcher import Dispatcher
from pipelines.archive.pool import Layout, Pool
from pipelines.archive.worker import Bench, OutageError
from pipelines.archive.worklist import Result, Worklist
from pipelines.cluster import Cluster
from tests.footage import frames_of, write_video
from tests.pipelines.archives import clip, counts, outputs, rows, still
from tests.pipelines.commands import flowmark_here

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

    def launch(worklist, work, model_folder, pool, on_progress):
        steps, seen.after_planning = seen.after_planning, ()
        for step in steps:
            step()
        child = children.setdefault(type(work), work.child(model_folder, "cpu", 1, 600, lambda *_: None))
        with scratch_folder() as scratch:
            for task in list(worklist.waiting()):
                seen.append(task.output)
                worklist.finish(task.number, work.process(Bench(child, scratch, worklist.root, 0.1), task))

    seen = Worked()
    for module in ("run", "scan"):
        monkeypatch.setattr(f"pipelines.archive.{module}.launch", launch)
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
    assert f"<dt>Copy of</dt><dd>{master}</dd>" in (tmp_path / "report.html").read_text()
    assert (verified["original_frames"], verified["original"]["id"]) == (12, new.id)
    assert [edit["kind"] for edit in verified["edits"]] == ["trim_end"]


def test_the_ledger_reads_a_copy_that_is_too_damaged_without_it(master, tmp_path):
    clip(master, frames=12)
    (tmp_path / "list.csv").write_text(f"source,id\nin/a.mp4,{ID}\n")
    archive("list.csv", "out")
    frames = frames_of(tmp_path / "out/in/a.mp4")
    for crf in range(18, 40, 2):
        write_video(tmp_path / "poor.mp4", frames, crf=str(crf), threads="1")
        if flowmark_here("detect", "poor.mp4").returncode:
            break
    assert flowmark_here("detect", "poor.mp4").stdout == "no mark\n"
    assert f"Original of {ID}: {master}" in flowmark_here("detect", "poor.mp4", "--ledger", "out").stdout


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


def test_files_that_are_not_ours_are_replaced_only_when_asked(master, tmp_path):
    theirs = clip(tmp_path / "out/a.mp4", frames=2).read_bytes()
    assert "not a copy that this archive made" in failures(archive())["a.mp4"]
    assert (tmp_path / "out/a.mp4").read_bytes() == theirs
    assert counts(archive("in", "out", "--overwrite")) == (1, 0, 0)
    assert [row.status for row in rows("out")] == ["marked"]

    clip(tmp_path / "second/a.mp4", frames=4)
    assert f"copy of another source, {master}" in failures(archive("second", "out"))["a.mp4"]
    assert counts(archive()) == (0, 1, 0)


def test_a_source_is_never_written_over(master, tmp_path):
    before = master.read_bytes()
    (tmp_path / "list.csv").write_text("source,output\nin/a.mp4,a.mp4\n")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/in").symlink_to(master.parent)
    (tmp_path / "linked.csv").write_text("source\nin/a.mp4\n")
    assert "is itself a source" in failures(archive("list.csv", "in", "--overwrite"))["a.mp4"]
    assert "is the source itself" in failures(archive("linked.csv", "out", "--overwrite"))["a.mp4"]
    assert master.read_bytes() == before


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


def test_a_scan_names_the_original_of_each_suspect(master, tmp_path):
    archive()
    clip(tmp_path / "suspects/clean.mp4")
    shutil.copy("out/a.mp4", "suspects/leak.mp4")
    (tmp_path / "suspects/empty.mp4").touch()

    done = flowmark_here("scan", "suspects", "--ledger", "out", "--report", "scan.csv")

    assert (done.returncode, done.stdout.splitlines()[0]) == (1, "1 found, 1 unmarked, 1 failed, 0 ignored")
    with (tmp_path / "scan.csv").open(encoding="utf-8-sig") as file:
        table = [(row["status"], row["id"], row["original"]) for row in csv.DictReader(file)]
    assert table == [("unmarked", "", ""), ("failed", "", ""), ("found", f"0x{rows('out')[0].id}", str(master))]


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
        ("list.csv out", "source\n", "lists no files"),
        ("list.csv out", f"source,id\na.mp4,{ID}\nb.mp4,0x{ID.upper()}\n", f"The ID {ID} is listed 2 times"),
        ("list.csv out", "source,output\na.mp4,c.mp4\nb.mp4,c.mp4\n", "The output c.mp4 is listed 2 times"),
        ("list.csv out", "source\n" + "".join(f"{n}.mp4\n" for n in range(10)), "Is their store mounted?"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(arguments, manifest, message, master, tmp_path):
    (tmp_path / "list.csv").write_text(manifest)
    done = archive(*arguments.split())
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "out").exists()


def test_neither_tracing_nor_a_rerun_with_nothing_to_do_imports_ray(master):
    archive()
    code = "import sys; from pipelines.cli import main; main(['archive', 'in', 'out']); "
    code += "main(['detect', 'out/a.mp4', '--ledger', 'out']); assert not {'ray', 'mlflow'} & set(sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "skipped 1" in printed and str(master) in printed


def test_failures_are_not_given_ids(tmp_path, key):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/empty.mp4").touch()
    assert counts(archive()) == (0, 0, 1)
    assert Ledger(Location.parse("out")).known_ids(key) == ()


def test_scratch_folders_go_when_their_process_is_killed_and_not_before(monkeypatch, tmp_path):
    code = "import os; from flowmark.storage.scratch import *\nwith scratch_folder(): os._exit(9)"
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with scratch_folder() as in_use:
        subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)})
        assert len(list(tmp_path.iterdir())) == 2
        with scratch_folder() as new:
            assert set(tmp_path.iterdir()) == {in_use, new}


def test_a_repeated_shift_gets_its_own_file_again_and_a_late_answer_counts_once(master):
    clip(master.with_name("longer.mp4"), frames=6)
    with Worklist.temporary() as worklist:
        worklist.fill(Location.parse("in"))
        worklist.commit()
        dispatcher = Dispatcher(worklist.path)
        first, _ = dispatcher.take(0)
        assert (first.output, dispatcher.take(0)) == ("longer.mp4", (first, 2))
        dispatcher.finish(0, first.number, Result("marked"))
        second, tries = dispatcher.take(0)
        dispatcher.finish(0, first.number, Result("failed"))
        assert (second.output, tries, dispatcher.take(1), dispatcher.progress().done) == ("a.mp4", 1, None, 1)


def test_workers_and_their_threads_fill_the_cores_and_no_more():
    laptop, cluster = Cluster(True, 16, 0, 16, 8), Cluster(False, 96, 4, 32, 64)
    assert Pool().layout(laptop, 1000, False) == Layout(8, 1, 0)
    assert Pool().layout(laptop, 2, False) == Layout(2, 4, 0)
    assert Pool(threads=4).layout(cluster, 1000, False) == Layout(24, 4, 0)
    assert Pool(device="cuda").layout(cluster, 1000, False) == Layout(32, 1, 0.125)
    assert Pool().layout(cluster, 3, True) == Layout(3, 1, 1)
    with pytest.raises(flowmark.InputError, match="no GPU"):
        Pool(device="cuda").layout(replace(cluster, gpus=0), 1, False)
