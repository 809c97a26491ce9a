from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowmark.evaluation.studies import (
    Budget,
    ablation,
    attacks,
    efficiency,
    footage,
    mask_ratio,
    message_length,
    occlusion,
    secrets,
)
from flowmark.evaluation.studies.study import Setup, over_files
from flowmark.evaluation.summary import markdown_table
from flowmark.evaluation.trial import Trial
from flowmark.model.config import COMPACT
from flowmark.training.clips import first_clips
from tests.footage import frames_of, write_video


@pytest.fixture(scope="module")
def setup(sample_clip, model, tmp_path_factory):
    folder, frames = tmp_path_factory.mktemp("clips"), frames_of(sample_clip, 112, (512, 288))
    first, second, third = (write_video(folder / f"{n}.mp4", frames[n : n + 12]) for n in (0, 50, 100))
    budget = Budget(frames=3, steps=3, samples=4, seeds=1)
    return Setup([Trial(first), Trial(second)], model, budget, corpus=first_clips(third, 1))


def by(rows, column):
    return {row[column]: row for row in rows}


def test_rows_are_averaged_over_files_and_truths_are_counted():
    rows = [{"case": 2, "psnr": 50.0, "found": True}, {"case": 2, "psnr": 53.0, "found": True}, {"case": 1, "x": 0.5}]
    table = markdown_table(over_files(rows, "case")).splitlines()
    assert table[2:] == ["| 2    | 51.50 | 2     |        |", "| 1    |       |       | 0.5000 |"]


@given(st.sampled_from(occlusion.AREAS), st.sampled_from(occlusion.FRAGMENTS), st.integers(0, 1000))
def test_occluding_rectangles_cover_the_area_asked(area, count, seed):
    covered = occlusion.rectangles((360, 640), area, count, np.random.default_rng(seed))
    assert covered.mean() == pytest.approx(area, abs=0.01)


@pytest.mark.slow
def test_a_partly_erased_mark_reads_and_a_wholly_erased_one_does_not(setup, monkeypatch):
    for name, values in (("AREAS", (0.2,)), ("FRAGMENTS", (3,)), ("DROPPED", (1.0,))):
        monkeypatch.setattr(occlusion, name, values)
    rows = by(occlusion.run(replace(setup, trials=setup.trials[:1])).rows, "erased")
    assert rows["area"]["exact_id_rate"] == rows["fragments"]["exact_id_rate"] == 1
    assert rows["dropped pixels"]["exact_id_rate"] == 0
    assert rows["dropped pixels"]["bit_accuracy"] < 0.7
    assert rows["area"]["mask_iou"] > 0.8


@pytest.mark.slow
def test_a_fine_repost_is_traced_from_its_opening_and_a_wrecked_one_never(setup, monkeypatch):
    monkeypatch.setattr(footage, "CRFS", (10, 51))
    rows = footage.run(replace(setup, trials=setup.trials[:1], budget=Budget(frames=8))).rows
    assert [(row["files_traced"], row.get("median_seconds")) for row in rows] == [(1, 7 / 25), (0, None)] * 2


@pytest.mark.slow
def test_another_secret_changes_the_pattern_but_not_where_it_is_strong(setup):
    rows = by(secrets.run(setup).rows, "changed")
    assert rows["frame index"]["correlation"] > 0.3 > rows["ID"]["correlation"]
    assert abs(rows["key"]["correlation"]) < 0.2 < 0.6 < rows["key"]["envelope_correlation"]


@pytest.mark.slow
def test_a_wider_network_is_counted_as_costlier(setup, monkeypatch):
    monkeypatch.setattr(efficiency, "PRESETS", {"compact": COMPACT, "wide": replace(COMPACT, stem_width=128)})
    monkeypatch.setattr(efficiency, "_TIMED_FOR_SECONDS", 0)
    compact, wide = efficiency.run(setup).rows
    assert (compact["embed_parameters"], compact["extract_parameters"]) == (30_442, 172_773)
    assert compact["embed_gflops"] == wide["embed_gflops"] < compact["extract_gflops"] < wide["extract_gflops"]


@pytest.mark.slow
def test_the_ablation_repeats_only_its_baseline(setup, monkeypatch):
    monkeypatch.setattr(ablation, "SWITCHES", ["JND"])
    rows = ablation.run(replace(setup, budget=replace(setup.budget, seeds=2))).rows
    assert [(row["without"], row["seed"]) for row in rows] == [("nothing", 0), ("nothing", 1), ("JND", 0)]
    assert len({row["psnr"] for row in rows}) == 3


@pytest.mark.slow
def test_a_longer_message_reads_worse(setup, monkeypatch):
    monkeypatch.setattr(message_length, "LENGTHS", (32, 320))
    short, long = message_length.run(setup).rows
    assert short["robust_accuracy"] > long["robust_accuracy"] + 0.05 > 0.55


@pytest.mark.slow
def test_the_mask_ratio_reaches_the_recipe(setup, monkeypatch):
    def report(runs, variants):
        figures = ("psnr", "clean_accuracy", "robust_accuracy", "mask_accuracy")
        return [case | dict.fromkeys(figures, recipe.objective.coverage) for case, recipe in variants]

    monkeypatch.setattr(mask_ratio.ShortRuns, "compare", report)
    assert [row["psnr"] for row in mask_ratio.run(setup).rows] == list(mask_ratio.RATIOS)


@pytest.mark.slow
def test_an_informed_attacker_removes_and_copies_a_mark_without_the_key(setup):
    rows = by(attacks.run(setup).rows, "attack")
    assert rows["none"]["exact_id"] == rows["copy, informed"]["exact_id"] == 2
    assert rows["subtract, informed"]["bit_accuracy"] < rows["none"]["bit_accuracy"] - 0.05
    assert rows["copy, informed"]["intact"] == 0
    assert not any(row["wrong_id"] for row in rows.values())


@pytest.mark.slow
def test_reconstruction_is_measured_before_and_after_stage_4(setup, autoencoder, monkeypatch):
    monkeypatch.setattr(attacks, "_averaging", lambda *_: [])
    monkeypatch.setattr(attacks, "AUTOENCODER_SIDES", (256,))
    tuning = replace(setup, autoencoder=autoencoder, budget=replace(setup.budget, tuning_steps=1))
    rows = by(attacks.run(tuning).rows, "attack")
    for suffix in ("", ", after stage 4"):
        assert rows[f"resize to 256{suffix}"]["bit_accuracy"] > 0.9
        assert rows[f"autoencoder at 256{suffix}"]["bit_accuracy"] < 0.7
