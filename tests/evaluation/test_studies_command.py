import json
import shutil
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from flowmark.errors import InputError
from flowmark.evaluation.studies import Budget, strength
from flowmark.media.picture import Picture
from flowmark.storage.location import Location
from pipelines import registry
from pipelines.cli import main
from pipelines.corpus.sharding import Group, Limits, shard_group
from pipelines.corpus.shards import TRAIN, CorpusManifest
from pipelines.studies import ReadableFiles, StudyJob, choose
from tests.footage import frames_of, write_video
from tests.test_commands import HEAVY, imported_by


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("FLOWMARK_KEY", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def stills(sample_clip, tmp_path_factory):
    """Three stills, a copy of one, and a file that is not media."""
    folder = tmp_path_factory.mktemp("stills")
    for number, frame in enumerate(frames_of(sample_clip, 21, (480, 270))[::10]):
        Image.fromarray(Picture.from_frame(frame).rgb()).save(folder / f"{number}.png")
    shutil.copy(folder / "0.png", folder / "copy.png")
    (folder / "notes.txt").write_text("Not a picture.")
    return folder


def chosen(name, media, **options):
    with ExitStack() as downloads:
        return choose(StudyJob(name, Location.parse(media), Budget(), **options), ReadableFiles(downloads, 2))


@pytest.mark.slow
def test_a_study_prints_its_rows_and_keeps_a_table_and_a_plot(stills, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(strength, "STRENGTHS", (0.5, 1.5))
    assert main(["study", "strength", str(stills), "--files", "1", "--plot", "plot.png", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    weak, strong = result["rows"]
    assert (weak["strength"], strong["strength"], list(result["skipped"])) == (0.5, 1.5, ["notes.txt"])
    assert weak["psnr"] > strong["psnr"] + 3
    assert weak["combined_accuracy"] < strong["combined_accuracy"]

    client, run_id = registry.open_client(), result["mlflow_run"]
    assert [metric.value for metric in client.get_metric_history(run_id, "psnr")] == [weak["psnr"], strong["psnr"]]
    assert {artifact.path for artifact in client.list_artifacts(run_id)} == {"plot.png", "study.json", "table.md"}
    assert np.array_equal(Image.open("plot.png"), Image.open(result["plot"]))
    assert not (tmp_path / "config" / "flowmark").exists()


def test_videos_are_measured_in_preference_to_stills(stills, sample_clip, tmp_path):
    media = shutil.copytree(stills, tmp_path / "media")
    clip = write_video(media / "clip.mp4", frames_of(sample_clip, 2))
    assert chosen("strength", media) == ([clip], [])


def test_one_folder_is_split_so_that_nothing_measured_is_trained_on(stills):
    measured, rows = chosen("ablation", stills)
    assert (len(measured), len(rows)) == (2, 1)
    assert len({*rows, *(path.read_bytes() for path in measured)}) == 3
    with pytest.raises(InputError, match="nothing to train on"):
        chosen("ablation", stills, corpus=Location.parse(stills))


@pytest.mark.slow
def test_shards_are_trained_on_unless_they_hold_a_measured_file(stills, tmp_path):
    media, shards = Location.parse(stills), Location.parse(tmp_path / "shards")
    group = Group(TRAIN, media.files(), Limits())
    part = shard_group(replace(group, sources=group.sources[1:2]), media, shards)
    CorpusManifest("", {}, {TRAIN: part.shards}, [], {}).write(shards)
    with pytest.raises(InputError, match=r"trains on 1\.png"):
        chosen("ablation", stills, corpus=shards)
    (tmp_path / "other").mkdir()
    shutil.copy(stills / "2.png", tmp_path / "other")
    assert chosen("ablation", tmp_path / "other", corpus=shards)[1] == [(stills / "1.png").read_bytes()]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("study strength missing", "is not a folder"),
        ("study strength .", "is a readable video or still"),
        ("study strength . --files 0", "1 or more"),
        ("study strength . --plot missing/plot.png", "folder that exists"),
        ("study strength . --corpus .", "--corpus is for"),
        ("study attacks . --autoencoder none --tuning-steps 5", "with an autoencoder"),
        ("inspect missing.mp4 out.png", "missing.mp4"),
        ("inspect STILL out.jpg", "must end in .png"),
        ("inspect STILL STILL --overwrite", "the source itself"),
    ],
)
def test_bad_input_exits_with_2_and_makes_nothing(arguments, cause, stills, tmp_path, capsys):
    assert main(arguments.replace("STILL", str(stills / "0.png")).split()) == 2
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_inspect_needs_no_key_and_no_heavy_import(sample_clip, tmp_path):
    modules = imported_by("inspect", sample_clip, "picture.png", "--device", "cpu")
    assert "onnxruntime" in modules and not modules & set(HEAVY)
    assert [path.name for path in tmp_path.iterdir()] == ["picture.png"]
    original, marked, *residuals, predicted, decoded, _ = np.array(Image.open("picture.png"), float)[
        4:, 150:534
    ].reshape(8, 220, 384, 3)[:, :216]
    assert 0 < np.abs(marked - original).mean() < 1.5
    assert all(abs(residual.mean() - 128) < 3 < residual.std() for residual in residuals)
    assert predicted.mean() > 150 and decoded.mean() > 150
