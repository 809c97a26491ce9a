"""Which weights a stage starts from, and which checkpoints it may resume."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from flowmark.errors import InputError
from flowmark.storage.location import Location
from flowmark.training.recipe import load_recipe
from pipelines.training.runs import Attempt, Finished, Run


def finish(run, stage, init=None):
    attempt = run.attempt(stage, init)
    run.record(
        attempt, Finished(attempt.name, attempt.follows, attempt.settings, f"{attempt.name}/last", {}, [attempt.name])
    )
    return attempt


def with_stage(run, number, **changes):
    stages = tuple(replace(stage, **changes) if stage.number == number else stage for stage in run.recipe.stages)
    return replace(run, recipe=replace(run.recipe, stages=stages))


@pytest.fixture
def run(tmp_path):
    return Run("trial", Location.parse(tmp_path / "trial"), load_recipe("compact"), "corpus-a")


def test_a_stage_finds_the_previous_weights_or_names_the_job_to_run(run):
    with pytest.raises(InputError, match=r"Stage 1 has not finished .* Run jobs/stage1\.py"):
        run.attempt(2)
    first = finish(run, 1)
    assert run.attempt(2).previous == run.folder / first.name / "last"
    with pytest.raises(InputError, match=r"Run jobs/stage2\.py"):
        run.attempt(3)


def test_changing_a_later_stage_or_the_logging_keeps_finished_stages(run):
    first, second, third = (finish(run, stage) for stage in (1, 2, 3))
    changed = with_stage(with_stage(run, 3, batch_size=99), 1, log_every=7, checkpoint_every=49)
    assert [changed.attempt(1), changed.attempt(2)] == [first, second]
    assert changed.finished(second)
    assert changed.attempt(3).name != third.name
    assert not changed.finished(changed.attempt(3))
    assert changed.has_other_attempts(changed.attempt(3))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda run: replace(run, corpus_fingerprint="corpus-b"), "corpus_fingerprint"),
        (lambda run: replace(run, recipe=replace(run.recipe, seed=99)), "seed"),
        (lambda run: with_stage(run, 1, batch_size=99), "stage.batch_size"),
    ],
)
def test_another_corpus_or_recipe_resumes_nothing(run, change, name):
    first, second = finish(run, 1), finish(run, 2)
    other = change(run)
    assert other.attempt(1).name != first.name
    with pytest.raises(InputError, match=f"other values of {name} "):
        other.attempt(2)
    finish(other, 1)
    assert other.attempt(2).name != second.name


def test_stage_3_refuses_a_stage_2_that_came_from_a_replaced_stage_1(run):
    finish(run, 1), finish(run, 2)
    other = with_stage(run, 1, batch_size=99)
    finish(other, 1)
    with pytest.raises(InputError, match=r"Stage 2 .* earlier stage 1.* Run jobs/stage2\.py"):
        other.attempt(3)


def test_given_weights_start_a_stage_and_are_known_by_content(run, tmp_path):
    init = Location.parse(tmp_path / "weights")
    (init / "state.json").write_json(1)
    second = finish(run, 2, init)
    assert second.previous == init
    assert run.attempt(3).previous == run.folder / second.name / "last"
    (init / "state.json").write_json(2)
    assert run.attempt(2, init).name != second.name


def test_a_golden_record_is_still_read(run):
    attempt = Attempt("stage1-0123456789abcdef", 1, {}, None)
    record = run.folder / attempt.name / "finished.json"
    Path(record.path).parent.mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "golden/finished.json", record.path)
    assert run.finished(attempt).checkpoint == "stage1-0123456789abcdef/step-0000004"
    record.write_json({"run_format": 2})
    with pytest.raises(InputError, match="run format 2; this release reads format 1"):
        run.finished(attempt)
