"""Archives and scans without Ray: what they publish of themselves, and how they are interrupted."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import flowmark
from flowmark.ledger import Ledger, open_ledgers
from flowmark.signing import Signer
from flowmark.storage.location import Location
from pipelines.archive.child import Child
from pipelines.archive.monitoring import Monitor, Monitoring
from pipelines.archive.pool import Pool
from pipelines.archive.scan import Finding, scan
from pipelines.archive.scan_state import ScanState
from pipelines.archive.worklist import Worklist
from tests.footage import frames_of, write_video
from tests.pipelines.archives import averaged, clip, counts, outputs, rows
from tests.pipelines.commands import flowmark_here
from tests.pipelines.processes import free_port, started, user_environment
from tests.pipelines.test_archive_kills import Faults
from tests.service.clients import wait_for

ID, OTHER_ID = "00112233aabbccdd", "ffeeddcc99887766"


@pytest.fixture(autouse=True)
def alone(key, monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("FLOWMARK_KEY", key.secret.hex())
    monkeypatch.chdir(tmp_path)


def figures(text):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {sample.labels.get("status", sample.name.removeprefix("flowmark_run_")): sample.value for sample in samples}


@pytest.mark.slow
@pytest.mark.cluster
def test_an_interrupted_archive_and_its_rerun_are_in_mlflow_and_prometheus(key, model, tmp_path):
    import mlflow

    for frames, name in enumerate(["last", "first"], 2):
        clip(tmp_path / f"in/{name}.mp4", frames)
    faults, port, tracking = Faults(tmp_path / "faults"), free_port(), f"sqlite:///{tmp_path}/mlflow.db"
    faults.set("decode-last.mp4", "hang")
    environment = user_environment(tmp_path) | {"FLOWMARK_KEY": key.secret.hex(), "MLFLOW_TRACKING_URI": tracking}
    command = ["flowmark", "archive", "in", "out", "--workers=1", "--crf=20", "--json", "--metrics-file=run.prom"]

    def one_is_marked():
        try:
            now = figures(httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text)
        except httpx.ConnectError:
            return None
        return now["marked"] == now["running"] == 1 and now

    with started([*command, f"--metrics-port={port}"], environment | faults.variables_without_ray()) as driver:
        midway, family = wait_for(one_is_marked, pause=0.3), driver.children(recursive=True)
        driver.terminate()
        assert driver.wait(60) == 130
    wait_for(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family), pause=0.2)
    assert (midway["frames_total"], midway["waiting"], midway["end_time_seconds"]) == (3, 0, 0)
    assert [(row.output, row.status) for row in rows("out")] == [("first.mp4", "marked")]

    code = "import sys; from pipelines.cli import main; main(); assert not {'ray', 'mlflow'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, *command[1:]], env=environment, capture_output=True, text=True)

    assert (done.returncode, counts(done), len(outputs("out"))) == (0, (1, 1, 0), 2), done.stderr
    last = figures(Path("run.prom").read_text())
    assert (last["marked"], last["skipped"], last["running"], last["end_time_seconds"] > 0) == (1, 1, 0, True)
    client = mlflow.MlflowClient(tracking)
    rerun, first = client.search_runs([client.get_experiment_by_name("flowmark").experiment_id])
    assert (first.info.status, first.data.metrics["files/marked"]) == ("KILLED", 1)
    assert (rerun.info.status, rerun.info.run_id) == ("FINISHED", json.loads(done.stdout)["mlflow_run_id"])
    assert {"files/marked": 1, "files/skipped": 1, "frames": 2}.items() <= rerun.data.metrics.items()
    assert rerun.data.metrics["speed/frames_per_second"] > 0
    assert {
        "model": model.fingerprint,
        "key_fingerprint": key.fingerprint,
        "crf": "20.0",
    }.items() <= rerun.data.params.items()
    assert key.secret.hex().encode() not in Path("mlflow.db").read_bytes()


@pytest.mark.slow
def test_an_unusable_mlflow_only_warns(monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://")
    with Monitor.running("scan", {"model": "a"}, Monitoring(mlflow=True)) as monitor:
        pass
    assert monitor.mlflow_run_id is None and "not recorded in MLflow" in caplog.text and "nonsense" in caplog.text


@pytest.mark.parametrize("option", ["--metrics-port=70000", "--metrics-file=in/a.mp4", "--metrics-file=no/a.prom"])
def test_metrics_with_nowhere_to_go_are_refused_before_the_work(option, tmp_path):
    before = clip(tmp_path / "in/a.mp4").read_bytes()
    assert flowmark_here("archive", "in", "out", option).returncode == 2
    assert (Path("out").exists(), Path("in/a.mp4").read_bytes()) == (False, before)


@pytest.mark.slow
def test_a_scan_goes_on_from_where_it_was_interrupted(key, model, tmp_path):
    class Interrupted(Exception):
        pass

    def interrupt(progress):
        if progress.done == progress.files:
            raise Interrupted

    flowmark.embed(clip(tmp_path / "in/changed.mp4"), "in/leak.mp4", id=ID, key=key)
    Path("in/failed.mp4").touch()
    with pytest.raises(Interrupted):
        scan(Location.parse("in"), [key], model, None, Pool(1), interrupt, state=Location.parse("state"))
    shutil.copy("in/leak.mp4", "in/changed.mp4")
    for name in ("other question", "redone"):
        shutil.copytree("state", name)

    def scanned(state, *options):
        answer = json.loads(flowmark_here("scan", "in", "--json", "--workers=1", "--state", state, *options).stdout)
        assert [each["id"] for each in answer["files"]] == [ID, None, ID]
        return answer["resumed"]

    assert (scanned("state"), list(Path("state").iterdir())) == (1, [])
    assert scanned("other question", "--scan-all") == scanned("redone", "--redo") == 0


@pytest.fixture(scope="module")
def issued(sample_clip, key, certificates, tmp_path_factory):
    """An original, a ledger, and in `suspects` an average of the copies of two recipients."""
    folder, signer = tmp_path_factory.mktemp("issued"), Signer.load(certificates.chain, certificates.key)
    original = write_video(folder / "original.mp4", frames_of(sample_clip, 8, (640, 360)))
    for name in (ID, OTHER_ID):
        options = {"ledger": folder / "book", "labels": {"to": name[0]}, "signer": signer}
        flowmark.embed(original, folder / f"{name}.mp4", id=name, key=key, **options)
    (folder / "suspects").mkdir()
    shutil.copytree(folder / "book", folder / "suspects/book")  # Its files are no suspects.
    averaged(folder / "suspects/average.mp4", folder / f"{ID}.mp4", folder / f"{OTHER_ID}.mp4")
    return folder


@pytest.mark.slow
def test_a_scan_names_every_recipient_with_the_evidence(issued):
    options = ["--ledger", issued / "book", "--original", issued / "original.mp4", "--pages", "pages", "--json"]
    found = json.loads(flowmark_here("scan", issued / "suspects", *options).stdout)["files"]
    assert sorted((each["id"], each["labels"]["to"]) for each in found) == [(ID, "0"), (OTHER_ID, "f")]
    for each in found:
        assert (each["compared_with"], each["read_from"]) == (str(issued / "original.mp4"), "trace layer")
        assert Path(each["credentials"]).is_file() and each["id"] in Path(each["page"]).read_text()


@pytest.mark.slow
def test_a_worker_that_cannot_see_the_ledger_still_has_its_ids_and_says_so(issued, key, model, tmp_path):
    known = (open_ledgers(issued / "book").known_ids(key),)
    Ledger.at(tmp_path / "its own").create()
    for ledger, sees in ((issued / "book", True), (tmp_path / "its own", False), (tmp_path / "none", False)):
        child = Child(lambda *_: None, model.folder, "cpu", [key], known)
        found = child.detect(clip(tmp_path / "a.mp4", 1), "a.mp4", (Location.parse(ledger),), {"original": None}, None)
        assert any("cannot see the ledger" in note for note in found.notes) != sees


@pytest.mark.parametrize("option", ["--original=gone.mp4", "--original=a.txt", "--region=0,0,1,1", "--pages=a.txt"])
def test_what_would_fail_every_file_of_a_scan_is_refused_first(option, tmp_path):
    clip(tmp_path / "in/a.mp4")
    Path("a.txt").write_text("Not footage.")
    assert flowmark_here("scan", "in", option).returncode == 2


def test_a_stored_scan_is_read(tmp_path):
    state = ScanState(Location.parse(tmp_path), "question")
    (state.folder / "a.json").upload(Path(__file__).parents[1] / "golden/scan-1.json")
    with Worklist.temporary() as worklist:
        worklist.execute("INSERT INTO files (source, version, labels) VALUES ('/suspects/a.mp4', '4-1', '{}')")
        assert state.restore(worklist) == 1
        [(_, result)] = worklist.results()
    assert (result.status, Finding("a", "found", **result.details["marks"][0]).id) == ("found", ID)
