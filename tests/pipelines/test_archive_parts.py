"""Archives of files that are long enough to be cut."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

import flowmark
from flowmark.embedding import BOOSTS
from flowmark.ledger.folder import FOLDER
from flowmark.storage.listing import PARTS_FOLDER
from pipelines.archive.pool import Pool
from pipelines.archive.worker import DISK_VARIABLE
from tests.certificates import validated
from tests.footage import scene, write_video
from tests.ledger.conftest import aws, bucket  # noqa: F401
from tests.masters import FRAMES, PART_SECONDS, write_master
from tests.pipelines.archives import counts, outputs, rows
from tests.pipelines.commands import CHECKOUT, flowmark_here

pytestmark = pytest.mark.slow
HOOK = Path(__file__).parent / "preemption"
OPTIONS = (f"--part-seconds={PART_SECONDS}", "--preset=ultrafast", "--crf=8", "--json")


class Preemptions:
    """See preemption/sitecustomize.py."""

    def __init__(self, folder):
        self._folder = folder
        self.variables = {"PYTHONPATH": f"{HOOK}{os.pathsep}{CHECKOUT}", "PREEMPTIONS": str(folder)}
        folder.mkdir()

    def strike_at(self, first_frame):
        (self._folder / str(first_frame)).touch()

    @property
    def marked(self):
        return [int(line) for line in (self._folder / "marked").read_text().split()]


@pytest.fixture
def preemptions(key, monkeypatch, tmp_path):
    monkeypatch.setenv("FLOWMARK_KEY", key.secret.hex())
    monkeypatch.chdir(tmp_path)
    made = Preemptions(tmp_path / "preemptions")
    monkeypatch.setenv("PREEMPTIONS", made.variables["PREEMPTIONS"])
    monkeypatch.syspath_prepend(HOOK)  # A child gets its parent's path.
    return made


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture
def pool_sizes(monkeypatch):
    sizes, size = [], Pool.size
    monkeypatch.setattr(Pool, "size", lambda *arguments: sizes.append(size(*arguments)) or sizes[-1])
    return sizes


def test_a_killed_run_loses_only_the_part_in_hand_and_a_damaged_one_is_marked_again(alone, preemptions, key, tmp_path):
    write_master(tmp_path / "in/a.mp4")
    preemptions.strike_at(24)
    command = ["flowmark", "archive", "in", "out", "--workers=1", "--threads=1", *OPTIONS]
    assert subprocess.run(command, env=os.environ | preemptions.variables).returncode == -signal.SIGKILL
    assert not outputs("out")
    (first,) = Path("out", PARTS_FOLDER).glob("*/00000000-*")
    first.write_bytes(first.read_bytes()[:1000])

    done = flowmark_here(*command[1:])

    assert (done.returncode, counts(done), preemptions.marked) == (0, (1, 0, 0), [0, 12, 24, 24, 0])
    row = outputs("out")["a.mp4"]
    assert (row.status, row.frames, flowmark.detect("out/a.mp4", key=key).id) == ("marked", FRAMES, row.id)
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.mp4", FOLDER]


def test_each_recipient_gets_its_own_copy_and_what_cannot_be_cut_goes_whole(alone, preemptions, key, tmp_path):
    master = write_master(tmp_path / "a.mp4")
    (tmp_path / "twice.ts").write_bytes(2 * write_master(tmp_path / "once.ts").read_bytes())
    (tmp_path / "cut.mp4").write_bytes(master.read_bytes()[:-500])
    (tmp_path / "out").mkdir()
    (tmp_path / "out/taken.mp4").write_text("Not ours.")
    listed = [f"a.mp4,{name}" for name in ("one.mp4", "other.mkv", "taken.mp4", "two.mp4")] + ["twice.ts,", "cut.mp4,"]
    (tmp_path / "list.csv").write_text("\n".join(["source,output", *listed]))

    done = flowmark_here("archive", "list.csv", "out", "--workers=2", *OPTIONS)

    assert counts(done) == (4, 0, 2)
    errors = {row.output: row.error for row in rows("out") if row.status == "failed"}
    assert "not a copy that this archive made" in errors["taken.mp4"] and "truncated or damaged" in errors["cut.mp4"]
    (tmp_path / "out/taken.mp4").unlink()
    made = outputs("out")
    assert {name: flowmark.detect(f"out/{name}", key=key).id for name in made} == {n: r.id for n, r in made.items()}
    assert len({row.id for row in made.values()}) == 4 and made["twice.ts"].frames == 2 * FRAMES
    assert preemptions.marked.count(0) == 4 and not Path("out", PARTS_FOLDER).exists()


def test_a_mark_that_does_not_read_back_is_strengthened_and_then_refused(alone, preemptions, pool_sizes, tmp_path):
    (tmp_path / "in").mkdir()
    write_video(tmp_path / "in/tiny.mp4", scene(0, 24, 16, 16), preset="ultrafast", g="6", sc_threshold="0")

    done = flowmark_here("archive", "in", "out", "--workers=2", *OPTIONS)

    assert (counts(done), pool_sizes[-1].workers) == ((0, 0, 1), 2)
    assert "too small" in next(iter(json.loads(done.stdout)["failures"].values()))
    assert sorted(preemptions.marked) == sorted([0, 12] * len(BOOSTS))
    assert [path.name for path in Path("out").iterdir()] == [FOLDER]


@pytest.mark.cluster
def test_a_master_too_large_for_the_disk_is_marked_and_signed_in_object_storage(
    alone,
    preemptions,
    bucket,  # noqa: F811
    certificates,
    monkeypatch,
    tmp_path,
):
    master = write_master(tmp_path / "a.mp4")
    (bucket / "in/a.mp4").upload(master)
    monkeypatch.setenv(DISK_VARIABLE, str(master.stat().st_size // 2))
    signing = (f"--sign={certificates.chain}", f"--sign-key={certificates.key}")

    done = flowmark_here("archive", bucket / "in", bucket / "out", "--workers=1", *signing, *OPTIONS)

    assert (done.returncode, counts(done)) == (0, (1, 0, 0))
    row = outputs(bucket / "out")["a.mp4"]
    assert validated((bucket / "out/a.mp4").read_bytes(), certificates)["validation_state"] == "Trusted"
    assert (bucket / f"out/{FOLDER}/manifests/{row.output_sha256}.c2pa").is_file()
    assert not (bucket / f"out/{PARTS_FOLDER}").files()


def test_on_ray_a_preempted_worker_costs_one_part(joined, preemptions, monkeypatch, tmp_path):
    write_master(tmp_path / "in/a.mp4")
    preemptions.strike_at(12)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"runtime_env": {"env_vars": preemptions.variables}}))

    done = flowmark_here("archive", tmp_path / "in", tmp_path / "out", "--workers=2", *OPTIONS)

    assert (done.returncode, counts(done), sorted(preemptions.marked)) == (0, (1, 0, 0), [0, 12, 12, 24])
    assert outputs("out")["a.mp4"].frames == FRAMES
