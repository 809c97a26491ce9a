"""The paper's own method: it learns fresh messages, after a warm start, and its model serves `embed` and `detect`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import flowmark
from flowmark.media.picture import Picture
from flowmark.training.replay import stack
from flowmark.training.samples import random_message
from flowmark.training.trainer import Trainer
from tests.footage import frames_of, write_video
from tests.training.conftest import with_stages

STEPS = 70


def small(frames=1, clips_per_pass=None, **objective):
    recipe = with_stages("paper-small", steps=3 * STEPS, warmup_steps=2, frames=frames, clips_per_pass=clips_per_pass)
    return replace(recipe, objective=replace(recipe.objective, **{"lpips": 0.0} | objective))


@pytest.fixture(scope="module")
def grids(sample_clip):
    return np.stack([Picture.from_frame(frame).grid() for frame in frames_of(sample_clip, 24)[::3]])


def fresh_batch(recipe, grids, clips, rng):
    frames = recipe.stages[0].frames
    pictures = grids[rng.integers(len(grids), size=(clips, frames))]
    return stack([{"frames": each, **random_message(recipe, frames, rng)} for each in pictures])


@pytest.fixture(scope="module")
def run(grids):
    trainer, rng = Trainer(small(), 1), np.random.default_rng(0)
    return trainer, [trainer.step(fresh_batch(trainer.recipe, grids, 3, rng)) for _ in range(STEPS)]


@pytest.mark.slow
def test_messages_that_were_never_seen_are_learned(run):
    _, history = run
    assert history[0]["bit_accuracy"] < 0.75
    assert np.mean([metrics["bit_accuracy"] for metrics in history[-10:]]) > 0.95


@pytest.mark.slow
def test_the_picture_losses_wait_for_the_bits_and_then_rise(run):
    _, history = run
    shares = np.array([metrics["picture_share"] for metrics in history])
    waited = np.count_nonzero(shares == 0)
    assert 5 < waited < STEPS - 1
    assert np.mean([metrics["bit_accuracy"] for metrics in history[:waited]]) == pytest.approx(0.9, abs=0.02)
    assert np.diff(shares[waited - 1 :]) == pytest.approx(1 / small().objective.warm_start_ramp)


@pytest.mark.slow
def test_a_learned_model_finds_the_id_that_it_embedded(run, sample_clip, key, tmp_path):
    trainer, _ = run
    trainer.export(tmp_path / "model")
    options = {"key": key, "model": flowmark.Model(tmp_path / "model"), "ledger": False}
    source = write_video(tmp_path / "source.mp4", frames_of(sample_clip, 6, (480, 270)))
    flowmark.embed(source, tmp_path / "marked.mp4", id="00112233aabbccdd", **options)
    assert flowmark.detect(tmp_path / "marked.mp4", **options).id == "00112233aabbccdd"
    assert not flowmark.detect(source, **options).found
    assert not flowmark.detect(tmp_path / "marked.mp4", **options | {"key": flowmark.Key(bytes(range(1, 33)))}).found


def test_the_warm_start_leaves_out_the_picture_losses_and_no_other(grids, rng):
    recipe = small(frames=2, costly_every=1)
    metrics = Trainer(recipe, 1).step(fresh_batch(recipe, grids, 1, rng))
    kept = ("mask_ratio", "bits", "mask", "unmarked_mask")
    total = sum(getattr(recipe.objective, name) * metrics[f"loss/{name}"] for name in kept)
    assert metrics["loss/total"] == pytest.approx(total, rel=1e-6)
    assert metrics["loss/total_variation"] > 1e-3


@pytest.mark.slow
def test_the_warm_start_goes_on_from_a_checkpoint_and_is_over_for_a_finished_model(grids, rng, tmp_path):
    recipe = small(warm_start_ramp=4)
    batch, trainer = fresh_batch(recipe, grids, 1, rng), Trainer(recipe, 1)
    trainer.step(batch)
    trainer.save(tmp_path)
    resumed = Trainer(recipe, 1)
    resumed.restore(tmp_path)
    assert [each.step(batch)["picture_share"] for each in (resumed, Trainer(recipe, 2, previous=tmp_path))] == [0, 0]
    trainer.export(tmp_path / "model")
    assert Trainer(recipe, 3, previous=tmp_path / "model").step(batch)["picture_share"] == 1


@pytest.mark.slow
def test_a_step_in_several_passes_has_the_gradient_of_one_pass(grids, rng, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    batch, results = fresh_batch(small(frames=2), grids, 3, rng), []
    for clips_per_pass in (None, 2):
        recipe = small(2, clips_per_pass, warm_start_accuracy=None, costly_every=1, costly_frames=None)
        stages = tuple(replace(stage, noise_delay=-1, noise_ramp=1) for stage in recipe.stages)
        trainer = Trainer(replace(recipe, stages=stages), 2)
        metrics = trainer.step(batch)
        weights = (weight for module in (trainer.networks, trainer._discriminator) for weight in module.parameters())
        results.append((metrics, torch.cat([weight.grad.flatten() for weight in weights if weight.grad is not None])))
    (whole, whole_gradient), (parts, parts_gradient) = results
    assert parts == pytest.approx(whole, rel=1e-3)
    assert (parts_gradient - whole_gradient).norm() < 0.01 * whole_gradient.norm()
