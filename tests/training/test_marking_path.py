from dataclasses import replace

import av
import numpy as np
import pytest
import torch

import flowmark
from flowmark.format.carriers import GRID, Carriers
from flowmark.format.frame_index import IndexCode
from flowmark.format.payload import signs
from flowmark.format.trace import TraceLayer
from flowmark.marking.marker import Marker
from flowmark.marking.patterns import Patterns
from flowmark.marking.scene import SceneFollower
from flowmark.media.picture import Picture
from flowmark.model.export import load_networks
from flowmark.model.folder import SHIPPED
from flowmark.training.drawn import KINDS
from flowmark.training.keyed import KeyedTraining
from flowmark.training.marking import to_tensors
from flowmark.training.recipe import load_recipe
from flowmark.training.replay import stack
from flowmark.training.samples import make_sample
from flowmark.training.trainer import Trainer
from flowmark.training.transcoding import Transcoder
from tests.footage import frames_of
from tests.training.conftest import with_stages


@pytest.mark.parametrize("first_index", [0, 100])
def test_training_and_embed_give_the_same_residual(first_index, source, key, monkeypatch):
    model = flowmark.Model()
    # Feedback needs the key's own reading, which training's random keys cannot stand in for.
    model.config = replace(model.config, tuning=replace(model.config.tuning, adaptation=0, cancellation=0))
    picture = Picture.from_frame(frames_of(source, 1)[0].reformat(1280, 720))
    grid, scene = picture.grid(), SceneFollower(start_at_cut=first_index == 0)(picture, picture.glance())
    added, add = [], picture.add
    monkeypatch.setattr(picture, "add", lambda residual: added.append(residual) or add(residual))
    marker = Marker(model, key, "0123456789abcdef", first_index=first_index)
    marker(picture)

    patterns, code = Patterns(model.config, Carriers.of(key), scene), IndexCode(key)
    sample = {
        "frames": grid[None],
        "scenes": np.array([scene]),
        "word_tile": patterns.word(signs(marker.word)),
        "index_tiles": patterns.index(code.chips(first_index) * code.cover(marker.word))[None],
        "trace": patterns.trace_rms * TraceLayer(key, marker.word).pattern(first_index),
    }
    training = KeyedTraining(model.config)
    trained = training.mark(load_networks(SHIPPED)[0], to_tensors(stack([sample]), "cpu"), True, 1).residual
    assert np.linalg.norm(trained[0, 0].numpy() - added[0]) < 0.01 * np.linalg.norm(added[0])

    stored, written = training.stored(trained)[0, 0, 0].numpy().ravel(), (picture.grid() - grid)[0].ravel()
    assert np.corrcoef(stored, written)[0, 1] > 0.92
    assert 0.75 < written @ stored / (stored @ stored) < 1.1


def test_the_gradient_reaches_the_embedder_through_the_limiter(rows, rng):
    recipe = load_recipe("compact")
    embedder = load_networks(SHIPPED)[0].requires_grad_(True)
    batch = to_tensors(stack([make_sample(rows[0], recipe, recipe.stages[0], rng)]), "cpu")
    training = KeyedTraining(recipe.model)
    training.stored(training.mark(embedder, batch, True, 1).residual).square().mean().backward()
    assert embedder.head.bias.grad.item() > 0


def test_the_embedder_heeds_size_and_motion(source):
    embedder, grid = load_networks(SHIPPED)[0], torch.tensor(Picture.from_frame(frames_of(source, 1)[0]).grid())
    scenes = torch.tensor([[0.0, 1], [2, 1], [0, 12]])
    usual, small, moving = embedder(grid.expand(3, -1, -1, -1), torch.ones(3, 1, GRID, GRID), scenes).output
    assert min((small - usual).abs().mean(), (moving - usual).abs().mean()) > 0.01 * usual.mean()


@pytest.mark.parametrize("draw", KINDS)
def test_drawn_footage_has_flat_areas_and_hard_edges(draw, rng):
    pictures = draw((320, 180), 3, rng)
    assert [av.VideoFrame.from_ndarray(each).width for each in pictures] == [320] * 3
    steps = np.abs(np.diff(pictures[0][..., 1].astype(int)))
    assert (steps == 0).mean() > 0.5 and steps.max() > 60


def test_a_platforms_downscale_and_second_encode_add_to_the_damage(rows):
    def damage(platform_share):
        recipe = with_stages("smoke", codecs=(("h264", 1, 18, 18),), platform_share=platform_share, noise_delay=-9)
        transcoder = Transcoder(recipe)
        transcoder.load_snapshot(Trainer(recipe, 3).snapshot())
        sample = transcoder(rows[0], np.random.default_rng(1))
        return np.std(sample["received"] - sample["frames"] - sample["sent"])

    assert damage(1) > 1.2 * damage(0)
