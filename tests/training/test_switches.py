import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from flowmark.errors import InputError
from flowmark.model.autoencoder import Autoencoder
from flowmark.model.folder import RECIPE, SHIPPED
from flowmark.training.channel import Route, draw_route
from flowmark.training.keyed import read_logits
from flowmark.training.marking import to_tensors
from flowmark.training.networks import Networks
from flowmark.training.recipe import Recipe, load_recipe
from flowmark.training.replay import stack
from flowmark.training.samples import make_sample, random_message
from flowmark.training.switches import SWITCHES, with_every_part, without
from flowmark.training.trainer import Trainer

COMPACT = load_recipe("compact")
COMPLETE = with_every_part(COMPACT)


@pytest.fixture(scope="module")
def batch(rows):
    return stack([make_sample(rows[0], COMPACT, COMPACT.stages[0], np.random.default_rng(0))])


def test_a_recipe_without_the_newer_settings_is_stored_as_it_always_was():
    stored = json.loads((Path(__file__).parents[1] / "golden" / "model-1" / RECIPE).read_text())
    assert Recipe.from_dict(stored).to_dict() == stored


@pytest.mark.parametrize("name", SWITCHES)
def test_a_switch_is_kept_in_the_stored_recipe(name):
    assert Recipe.from_dict(without(COMPLETE, name).to_dict()) == without(COMPLETE, name) != COMPLETE


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("dark mask", lambda result: result.embedding.dark),
        ("JND", lambda result: result.embedding.unmasked),
        ("mask predictor", lambda result: result.embedding.mask),
        ("mask decoder", lambda result: result.decoded_mask),
    ],
)
def test_a_component_that_is_off_treats_every_place_alike(name, part, batch, rng):
    @torch.no_grad()
    def output(recipe):
        torch.manual_seed(0)
        networks = Networks(recipe.model)
        networks.embedder.mask_predictor.layers[-1].bias.fill_(-9)
        return part(networks(to_tensors(batch, "cpu"), [Route()], rng, True))

    off = output(without(COMPLETE, name))
    assert off.min() == off.max() > 0
    assert not torch.allclose(off, output(COMPLETE))


def test_without_distortions_the_last_stage_trains_on_clean_frames(rng):
    stage = without(COMPACT, "distortions").stages[2]
    assert not stage.uses_codecs
    assert draw_route(stage, 5000, rng) == Route()


@pytest.mark.parametrize("bits", [1, 48, 112, 304, 336])
def test_a_word_of_any_length_reads_back_from_its_pattern(bits, rng):
    message = to_tensors(stack([random_message(replace(COMPACT, word_bits=bits), 1, rng)]), "cpu")
    logits = read_logits(message["word_tile"][:, None], message["phases"], COMPACT.model, bits)
    assert torch.equal(logits[..., :bits].sign(), message["signs"][..., :bits])


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: replace(COMPACT, word_bits=337), "from 1 to 336"),
        (lambda: replace(COMPACT, coded_frames=17), "from 2 to 16"),
        (lambda: replace(COMPACT.model.tuning, trace_share=1), "trace_share must be"),
        (lambda: replace(COMPACT.model.tuning, level=0), "level must be above 0"),
        (lambda: replace(load_recipe("paper"), word_bits=48), "from 112 to 112"),
        (lambda: replace(COMPACT.stages[2], autoencoder="name"), "autoencoder_share is 0"),
        (lambda: replace(COMPACT.stages[2], clips_per_pass=0), "clips_per_pass must be above 0"),
        (lambda: replace(COMPACT.stages[2], codecs=(("mpeg2", 1, 20, 30),)), "not mpeg2"),
        (lambda: replace(COMPACT.objective, warm_start_accuracy=90), "between 0.5 and 1"),
        (lambda: replace(COMPACT.objective, warm_start_ramp=0), "at least 1"),
    ],
)
def test_impossible_settings_are_refused(build, cause):
    with pytest.raises(InputError, match=cause):
        build()


def test_a_folder_that_holds_no_autoencoder_is_refused(tmp_path):
    with pytest.raises(InputError, match="Cannot load the autoencoder"):
        Autoencoder(str(tmp_path))
    (tmp_path / "config.json").write_text('{"_class_name": "UNet2DModel"}')
    with pytest.raises(InputError, match="holds a UNet2DModel"):
        Autoencoder(str(tmp_path))


@pytest.mark.slow
def test_stage_4_starts_from_a_model_folder_and_trains_through_the_autoencoder(autoencoder, batch, rng):
    recipe = COMPACT.against(autoencoder)
    assert Recipe.from_dict(recipe.to_dict()) == recipe
    recipe = replace(recipe, stages=(*COMPACT.stages, replace(recipe.stages[3], autoencoder_share=1)))
    trainer = Trainer(recipe, 4, previous=SHIPPED)
    assert Trainer(recipe, 1, previous=SHIPPED).step(batch)["bit_accuracy"] > 0.9
    assert trainer.step(batch)["bit_accuracy"] < 0.7

    route = draw_route(recipe.stages[3], 0, rng, Autoencoder(autoencoder))
    frames = torch.tensor(batch["frames"][0], requires_grad=True)
    route.apply(frames, rng).sum().backward()
    assert frames.grad.any()
