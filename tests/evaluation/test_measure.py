import json

import numpy as np
import pytest

import flowmark
from flowmark.evaluation import temporal
from flowmark.evaluation.measure import measure, measure_temporal
from flowmark.evaluation.summary import as_markdown, flatten, summarise
from flowmark.evaluation.trial import Trial
from flowmark.timeline.edits import Edit
from flowmark.verification import Verification
from tests.footage import frames_of, write_video


@pytest.mark.slow
def test_the_temporal_experiment_detects_the_papers_edits(source, model, monkeypatch):
    names = ("no edit", "swap 30%", "drop 30%", "insert 30%", "resample x1.25", "interpolate x2")
    monkeypatch.setattr(temporal, "CASES", [case for case in temporal.CASES if case.name in names])
    trial = Trial(source)
    rows = measure_temporal(trial, model, trial.frames(), trial.marked(model)[0])
    assert [(row["case"], row["right_verdict"]) for row in rows] == [(name, True) for name in names]
    assert np.mean([row["indices_right"] for row in rows]) > 0.93
    assert not any(row["foreign_indexed"] for row in json.loads(json.dumps(rows)))


def test_a_temporal_score_counts_what_was_missed():
    places = np.array([0, 1, -1, -1, 2, 9.0])
    result = Verification("edited", "0" * 16, [0, 1, None, 5, 2, 9], "edited", edits=[Edit("insert", 2, 3, added=1)])
    row = temporal.score(result, places, 10, placed=True)
    assert (row["indices_right"], row["foreign_indexed"], row["count_error"], row["placed"]) == (5 / 6, 1, 1 + 6, 0.5)


@pytest.mark.parametrize("case", temporal.CASES, ids=lambda case: case.name)
def test_every_temporal_case_keeps_the_ends_in_place(case):
    places = case.cut(temporal.SHORTEST_CLIP, np.random.default_rng(0))
    assert (places[0], places[-1]) == (0, temporal.SHORTEST_CLIP - 1)


def test_a_summary_gives_means_worst_cases_and_counts():
    def file(accuracy, smooth, wrong):
        rows = [{"distortion": "flip", "family": "geometric", "bit_accuracy": accuracy, "wrong_id": wrong}]
        quality = {"smooth_rms": smooth}
        return {"kind": "videos", "quality": quality, "false_alarm": False, "distortions": rows, "temporal": []}

    summary = summarise([file(1.0, 0.2, False), file(0.5, 0.6, True)])
    flat = flatten(summary)
    assert flat["videos/families/geometric/bit_accuracy"] == 0.75
    assert (flat["videos/quality/worst_smooth_rms"], flat["videos/wrong_ids"]) == (0.6, 1)
    copies = [{"copy": "inset", "blind": blind, "wrong_id": not blind} for blind in (True, True, False)]
    counted = summarise([file(1.0, 0.2, False) | {"copies": [row]} for row in copies])["videos"]
    assert (counted["copies"], counted["wrong_ids"]) == ({"inset": {"files": 3, "blind": 2, "wrong_id": 1}}, 1)
    assert "| flip        | 0.7500       | 1        |" in as_markdown(summary)


def test_a_trials_key_follows_from_its_name_and_seed(tmp_path):
    assert Trial(tmp_path / "a.mp4").key == Trial(tmp_path / "x" / "a.mp4").key != Trial(tmp_path / "a.mp4", 1).key
    assert isinstance(Trial(tmp_path / "a.mp4").key, flowmark.Key)


@pytest.mark.slow
def test_the_mask_is_off_without_the_mark_and_follows_an_erased_half(source, model, tmp_path):
    trial = Trial(write_video(tmp_path / "short.mp4", frames_of(source, 2)))
    result = measure(trial, model, quick=True, families=["quality"])
    assert result["quality"]["mask_iou"] > 0.75 > 0.05 > result["quality"]["mask_on_unmarked"]
    assert result["distortions"] == result["copies"] == result["temporal"] == []
    assert "mask iou" in as_markdown(summarise([result]))
