import math

import pytest

from flowmark.evaluation.gates import run_checks

FAMILIES = {"clean": "clean", "crop": "geometric", "h264": "compression", "combined": "combined"}


def reading():
    right = {"bit_accuracy": 0.98, "exact_id": True, "wrong_id": False}
    order = {"indices_right": 1.0, "wrong_id": False}
    return {
        "distortions": [{"distortion": name, "family": family, **right} for name, family in FAMILIES.items()],
        "order": [{"case": case, "called_edited": case == "re-cut", **order} for case in ("untouched", "re-cut")],
    }


def equal_models(kind="videos"):
    def own():
        copies = [{"copy": "inset", "blind": True, "with_original": True, "wrong_id": False}]
        quality = {"psnr": 52.0, "flicker": 0.5, "smooth_rms": 0.55, "vmaf_ratio": 0.992, "bitrate_growth": 0.04}
        counts = {"false_alarm": False, "wrong_key": False, "temporal": []}
        return reading() | counts | {"kind": kind, "quality": quality, "copies": copies}

    return {"champion": own(), "candidate": own(), "inherited": reading()}


def changed(path, value, trial=None):
    part = trial = trial or equal_models()
    *steps, last = (int(step) if step.isdigit() else step for step in path.split("."))
    for step in steps:
        part = part[step]
    part[last] = value
    return trial


def failed(trials):
    return {check.gate for check in run_checks(trials) if not check.passed}


@pytest.mark.parametrize(
    ("path", "value", "gates"),
    [
        ("candidate.quality.psnr", 50.4, set()),
        ("candidate.quality.psnr", 60.0, set()),
        ("candidate.quality.psnr", 50.1, {"quality"}),
        ("candidate.quality.psnr", math.nan, {"quality"}),
        ("candidate.quality.flicker", 0.6, set()),
        ("candidate.quality.flicker", 0.7, {"quality"}),
        ("candidate.quality.smooth_rms", 0.7, set()),
        ("candidate.quality.smooth_rms", 0.85, {"quality"}),
        ("candidate.quality.vmaf_ratio", 0.987, {"quality"}),
        ("candidate.quality.bitrate_growth", 0.07, {"quality"}),
        ("candidate.copies.0.blind", False, {"robustness"}),
        ("candidate.copies.0.with_original", False, {"robustness"}),
        ("candidate.distortions.2.bit_accuracy", 0.97, set()),
        ("candidate.distortions.2.bit_accuracy", 0.9, {"robustness"}),
        ("candidate.distortions.2.exact_id", False, {"robustness"}),
        ("candidate.order.1.indices_right", 0.5, {"robustness"}),
        ("inherited.distortions.2.bit_accuracy", 0.85, {"compatibility"}),
        ("inherited.order.1.indices_right", 0.5, {"compatibility"}),
    ],
)
def test_a_change_in_every_trial_fails_its_own_gate_alone(path, value, gates):
    assert failed([changed(path, value) for _ in range(12)]) == gates


@pytest.mark.parametrize(
    ("path", "value", "gates"),
    [
        ("candidate.distortions.3.bit_accuracy", 0.5, set()),
        ("inherited.distortions.3.exact_id", False, set()),
        ("inherited.distortions.0.exact_id", False, {"compatibility"}),
        ("candidate.distortions.3.wrong_id", True, {"false-alarms"}),
        ("inherited.distortions.3.wrong_id", True, {"false-alarms"}),
        ("inherited.order.0.called_edited", True, {"false-alarms"}),
        ("candidate.temporal", [{"case": "no edit, crf 30", "called_edited": True}], {"false-alarms"}),
        ("candidate.copies.0.blind", False, set()),
        ("candidate.copies.0.wrong_id", True, {"false-alarms"}),
        ("candidate.quality.bitrate_growth", 0.2, {"quality"}),
        ("candidate.false_alarm", True, {"false-alarms"}),
        ("candidate.wrong_key", True, {"false-alarms"}),
    ],
)
def test_one_unlucky_reading_is_excused_but_no_wrong_answer_or_lost_master(path, value, gates):
    assert failed([changed(path, value), *(equal_models() for _ in range(11))]) == gates


def test_clips_that_neither_model_can_mark_prove_nothing():
    trial = equal_models()
    for part in trial:
        changed(f"{part}.distortions.0.exact_id", False, trial)
    assert failed([trial]) == {"robustness"}


def test_many_stills_do_not_hide_a_loss_in_video():
    stills = [equal_models("stills") for _ in range(40)]
    assert failed([changed("candidate.quality.psnr", 49.5), *stills]) == {"quality"}


def test_on_clips_where_the_champion_is_past_a_limit_the_candidate_may_match_it():
    def trials(psnr):
        return [changed("candidate.quality.psnr", psnr, changed("champion.quality.psnr", 48.0)) for _ in range(12)]

    assert (failed(trials(48.0)), failed(trials(47.7))) == (set(), {"quality"})


def test_a_model_that_spends_the_allowance_on_robustness_passes_and_cannot_be_undone():
    trials = [changed("champion.distortions.2.bit_accuracy", 0.9) for _ in range(12)]
    for trial in trials:
        trial["candidate"]["quality"] |= {"psnr": 50.5, "smooth_rms": 0.7, "flicker": 0.58}
    assert failed(trials) == set()
    assert failed([each | {"champion": each["candidate"], "candidate": each["champion"]} for each in trials]) == {
        "robustness"
    }


def test_trials_that_were_stored_before_there_were_copies_are_still_judged():
    trial = equal_models()
    for part in ("champion", "candidate"):
        del trial[part]["copies"]
    assert failed([trial]) == set()
