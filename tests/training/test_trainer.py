import json
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

from flowmark.errors import InputError, TrainingError
from flowmark.format.carriers import WORD_SLOTS, Carriers
from flowmark.model.config import COMPACT, PAPER
from flowmark.model.embedder import binarise
from flowmark.model.folder import RECIPE, SHIPPED
from flowmark.reading.geometry import PoseFinder
from flowmark.training.channel import draw_route
from flowmark.training.keyed import KeyedTraining, read_logits
from flowmark.training.learned import LearnedTraining
from flowmark.training.networks import Networks
from flowmark.training.recipe import Recipe, load_recipe
from flowmark.training.replay import replay, stack
from flowmark.training.samples import make_sample
from flowmark.training.trainer import Trainer
from flowmark.training.transcoding import Transcoder
from tests.training.conftest import with_stages

pytestmark = pytest.mark.usefixtures("lpips_weights")


def batch_for(trainer, rows, rng):
    recipe, stage = trainer.recipe, trainer.stage
    if stage.uses_codecs:
        transcoder = Transcoder(recipe)
        transcoder.load_snapshot(trainer.snapshot())
        return next(replay((transcoder(row, rng) for row in rows), stage, rng))
    return stack([make_sample(row, recipe, stage, rng) for row in rows[: stage.batch_size]])


def test_the_paper_preset_has_the_papers_size_and_schedule():
    with torch.device("meta"):
        networks = Networks(PAPER)
    for side in (networks.embedder, networks.decoder):
        assert 28e6 < sum(weight.numel() for weight in side.parameters()) < 38e6
    assert PAPER.message_length == 128
    first, second, third = load_recipe("paper").stages
    assert [first.rate(0), second.rate(100_000), third.rate(200_000)] == pytest.approx([1e-4, 2.5e-5, 0])
    assert [first.severity(50_000), second.severity(5000), second.severity(15_000), third.severity(23_000)] == [
        0,
        0,
        0.5,
        1,
    ]


@pytest.mark.slow
def test_the_paper_preset_lowers_its_loss_on_a_fixed_batch(rows, rng):
    recipe = with_stages("paper", batch_size=1, frames=1, noise_delay=-1, noise_ramp=1, rehearsal_share=0)
    trainer = Trainer(replace(recipe, coded_frames=2), 3)
    batch = batch_for(trainer, rows, rng)
    first, last = trainer.step(batch), trainer.step(batch)
    assert last["loss/total"] < first["loss/total"]
    assert {"loss/lpips", "loss/adversarial", "loss/discriminator", "loss/mask_ratio"} <= set(last)


@pytest.mark.slow
def test_the_compact_model_reads_from_step_zero_and_improves(rows, rng):
    trainer = Trainer(with_stages("compact", batch_size=2, warmup_steps=2, learning_rate=1e-3), 1)
    batch = batch_for(trainer, rows, rng)
    first, *_, last = (trainer.step(batch) for _ in range(12))
    assert first["bit_accuracy"] > 0.8
    assert last["loss/total"] < first["loss/total"]


def test_the_mask_predictor_learns_after_stage_1_only_if_asked(rows, rng):
    for stage, asked, learns in ((1, False, True), (2, False, False), (3, False, False), (3, True, True)):
        trainer = Trainer(with_stages("smoke", tunes_mask=asked), stage)
        weight = trainer.networks.embedder.mask_predictor.layers[-1].weight
        before = weight.detach().clone()
        trainer.step(batch_for(trainer, rows, rng))
        assert (not torch.equal(weight, before)) == learns


def test_the_embedder_learns_at_its_share_of_the_rate(rows, rng):
    trainer = Trainer(with_stages("smoke", embedder_rate_share=0.1), 1)
    biases = (trainer.networks.embedder.head.bias, trainer.networks.decoder.secret_decoder.mix.bias)
    before = [bias.detach().clone() for bias in biases]
    rate = trainer.step(batch_for(trainer, rows, rng))["learning_rate"]
    moved = [(bias - old).abs().max().item() / rate for bias, old in zip(biases, before, strict=True)]
    assert moved == pytest.approx([0.1, 1], rel=0.05)


def test_a_stage_inherits_the_steered_pixel_weight_unless_it_has_its_own(rows, rng, tmp_path):
    first = Trainer(load_recipe("smoke"), 1)
    batch = batch_for(first, rows, rng)
    first.step(batch)
    first.save(tmp_path)
    inheriting, own = (
        Trainer(with_stages("smoke", first_pixel_weight=each), 2, previous=tmp_path) for each in (None, 7)
    )
    assert inheriting.step(batch)["pixel_weight"] == first.step(batch)["pixel_weight"] != first.recipe.objective.pixel
    assert own.step(batch)["pixel_weight"] == 7


def test_the_binary_mask_passes_its_gradient_unchanged():
    soft = torch.tensor([0.2, 0.7], requires_grad=True)
    (hard := binarise(soft)).backward(torch.tensor([3.0, 5.0]))
    assert (hard.tolist(), soft.grad.tolist()) == ([0, 1], [3, 5])


def test_a_restored_trainer_goes_on_exactly_as_the_original(rows, rng, tmp_path):
    recipe = load_recipe("smoke")
    original, restored = Trainer(recipe, 2), Trainer(recipe, 2)
    batch = batch_for(original, rows, rng)
    for _ in range(3):
        original.step(batch)
    original.save(tmp_path)
    restored.restore(tmp_path)
    assert [original.step(batch) for _ in range(2)] == [restored.step(batch) for _ in range(2)]


@pytest.mark.parametrize(("name", "picture_share"), [("checkpoint-1", 1), ("checkpoint-2", 0.5)])
def test_the_golden_checkpoints_still_resume(name, picture_share, rows, rng):
    folder = Path(__file__).parents[1] / "golden" / name
    trainer = Trainer(Recipe.from_dict(json.loads((folder / "checkpoint.json").read_text())["recipe"]), 1)
    trainer.restore(folder)
    assert trainer.steps_done == 2
    metrics = trainer.step(batch_for(trainer, rows, rng))
    assert metrics["bit_accuracy"] > 0.7
    assert metrics["picture_share"] == picture_share


def test_another_models_checkpoint_is_refused(tmp_path):
    Trainer(load_recipe("smoke"), 1).save(tmp_path)
    with pytest.raises(InputError, match="another model"):
        Trainer(replace(load_recipe("smoke"), model=replace(COMPACT, stem_width=32)), 2, previous=tmp_path)


def test_a_loss_that_is_not_finite_stops_the_run(rows, rng):
    trainer = Trainer(load_recipe("smoke"), 1)
    batch = batch_for(trainer, rows, rng)
    batch["frames"][0, 0, 0, 0, 0] = np.nan
    with pytest.raises(TrainingError, match=r"step 0: .*loss/total is not finite"):
        trainer.step(batch)


def test_accuracy_stuck_at_chance_stops_the_run(rows, rng):
    trainer = Trainer(with_stages("smoke", stall_steps=2), 1)
    batch = batch_for(trainer, rows, rng)
    batch["signs"] *= -1
    with pytest.raises(TrainingError, match="at chance"):
        for _ in range(3):
            trainer.step(batch)


@pytest.mark.parametrize("codec", ["h264", "h265", "vp9", "av1"])
def test_stage_3_sends_marked_frames_through_a_real_codec(codec, rows, rng):
    recipe = with_stages("smoke", codecs=((codec, 1, 18, 18),), platform_share=0)
    transcoder = Transcoder(recipe)
    transcoder.load_snapshot(Trainer(recipe, 3).snapshot())
    sample = transcoder(rows[0], rng)
    change, sent = (sample["received"] - sample["frames"]).ravel(), sample["sent"].ravel()
    assert 0.2 < change @ sent / (sent @ sent) < 1.1
    assert np.abs(change - sent).mean() > 0.1


def test_stage_3_rehearses_stage_2(rng):
    routes = [draw_route(load_recipe("paper").stages[2], 100_000, rng) for _ in range(400)]
    assert 70 < sum(not route.codec and bool(route.edits) for route in routes) < 130


def test_the_codec_passes_gradient_only_where_the_mark_survived():
    sent = torch.randn(1, 1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    received, live = sent * (torch.arange(64) < 32), sent.clone().requires_grad_()
    seen = KeyedTraining(COMPACT).through_codec(live, {"frames": 0 * sent, "sent": sent, "received": received})
    seen.sum().backward()
    assert torch.allclose(seen, received, atol=1e-6)
    assert live.grad[..., :8].mean() > 0.9 > 0.1 > live.grad[..., -8:].mean()


def test_what_the_encoder_learned_since_the_snapshot_does_not_get_around_the_codec():
    sent, received, live = torch.randn(3, 1, 1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    seen = LearnedTraining().through_codec(live.requires_grad_(), {"sent": sent, "received": received})
    seen.sum().backward()
    assert torch.equal(seen, received)
    assert (live.grad == 1).all()


def test_training_reads_carriers_as_detection_does(rng):
    evidence, phases = rng.normal(size=(256, 256)).astype("f4"), rng.uniform(0, 6, (3, 128)).astype("f4")
    slots = PoseFinder(Carriers(np.exp(1j * phases)), COMPACT.word_spectrum).slots(evidence, np.zeros(2))
    logits = read_logits(torch.tensor(evidence)[None, None], torch.tensor(phases)[None], COMPACT)
    assert logits[0, 0, :112].numpy() == pytest.approx(slots.real[WORD_SLOTS], abs=1e-3)


def test_replay_draws_one_new_sample_for_every_reuse(rng):
    stage, drawn = replace(load_recipe("smoke").stages[0], batch_size=4, reuse=8, frames=1), []
    samples = ({"frames": np.full((2, 1), drawn.append(n) or n)} for n in range(1000))
    assert all(batch["frames"].shape == (4, 1, 1) for batch in islice(replay(samples, stage, rng), 101))
    assert len(drawn) == 4 + 50


def test_the_compact_preset_is_the_recipe_of_the_shipped_weights():
    assert load_recipe(SHIPPED / RECIPE) == load_recipe("compact")


def test_finetuning_keeps_the_model_and_goes_on_gently_at_full_severity():
    recipe = load_recipe("paper-small")
    tuned = recipe.finetuned()
    assert (tuned.model, tuned.objective, tuned.finetuned()) == (recipe.model, recipe.objective, tuned)
    assert tuned.stages[2].severity(0) == 1
    assert tuned.stages[2].learning_rate < recipe.stages[2].learning_rate / 4
    assert load_recipe("finetune") == load_recipe(SHIPPED / RECIPE).finetuned()


@pytest.mark.slow
def test_smoke_reaches_lpips_the_discriminator_and_every_codec(rows, rng):
    recipe = load_recipe("smoke")
    trainer = Trainer(recipe, 3)
    batch = batch_for(trainer, rows, rng)
    logged = {name for _ in range(trainer.stage.steps) for name in trainer.step(batch)}
    assert {"loss/lpips", "loss/adversarial", "loss/discriminator"} <= logged
    figures = trainer.validate([stack([make_sample(rows[0], recipe, trainer.stage, rng)])])
    coded = {name.partition("/")[2] for name in figures if name.startswith("codec_accuracy/")}
    assert coded == {"h264_crf32", "h265_crf34", "vp9_crf44", "av1_crf44"}


def test_a_misspelt_setting_is_named(tmp_path):
    values = load_recipe("smoke").to_dict()
    values["stages"][0]["step"] = 3
    (tmp_path / "r.json").write_text(json.dumps(values))
    with pytest.raises(InputError, match="Unknown setting 'step'"):
        load_recipe(tmp_path / "r.json")
