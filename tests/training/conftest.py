from dataclasses import replace

import numpy as np
import pytest

from flowmark.errors import FlowMarkError
from flowmark.model.lpips import load_lpips
from flowmark.training.clips import cut
from flowmark.training.recipe import load_recipe
from tests.autoencoder import autoencoder  # noqa: F401


@pytest.fixture(scope="session")
def rows(sample_clip):
    clips = cut(sample_clip)
    return [next(clips).data for _ in range(2)]


@pytest.fixture(scope="session")
def lpips_weights():
    try:
        load_lpips()
    except FlowMarkError as error:
        pytest.skip(str(error))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def with_stages(name, **changes):
    recipe = load_recipe(name)
    return replace(recipe, stages=tuple(replace(stage, **changes) for stage in recipe.stages))
