"""What a step of `paper` holds on a GPU, counted on fake tensors, which have shapes and no values."""

import weakref

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flowmark.model.lpips import Lpips
from flowmark.training.recipe import load_recipe
from flowmark.training.trainer import Trainer

GIB = 2**30
# A 40 GB A100 offers 39.4 GiB. Stage 3's marking process shares it, and CUDA's context and workspaces need some.
ROOM_GIB = 39.4 - 4 - 5


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.held, self.peak, self._counted = 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            return 1.0 if args[0].is_floating_point() else 1
        result = operation(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if storage not in self._counted:
                self._counted.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


@pytest.fixture
def cuda_autocast(monkeypatch):
    """CUDA's autocast runs these in float32, where the CPU's would leave them in bfloat16."""

    def in_float32(function):
        return lambda values, *args, **options: function(values.float(), *args, **options)

    for name in ("group_norm", "interpolate"):
        monkeypatch.setattr(functional, name, in_float32(getattr(functional, name)))
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)


def peak_gib(recipe, stage_number):
    """Weights, gradients, activations, and twice the weights for AdamW's moments and once for DDP's buckets."""
    stage = recipe.stages[stage_number - 1]
    clips = np.broadcast_to(np.float32(0), (stage.batch_size, stage.frames, 3, recipe.window, recipe.window))
    signs = np.ones((stage.batch_size, stage.frames, recipe.model.message_length))
    with FakeTensorMode(allow_non_fake_inputs=True), PeakMemory() as memory:
        trainer = Trainer(recipe, stage_number)
        trainer._lpips = Lpips().requires_grad_(False)
        trainer.step({"frames": clips, "sent": clips, "received": clips, "signs": signs, "scenes": signs[..., :4]})
    return (memory.peak + 3 * sum(weight.nbytes for weight in trainer.networks.parameters())) / GIB


@pytest.mark.slow
def test_a_step_of_the_papers_batch_fits_a_40_gb_card(cuda_autocast, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, *_, **__: module)  # Fake weights cannot be moved.
    recipe = load_recipe("paper")
    assert {(stage.batch_size, stage.frames, stage.clips_per_pass) for stage in recipe.stages} == {(6, 16, 1)}
    # Stage 1 holds the most, since it alone trains the mask predictor.
    assert 15 < peak_gib(recipe, 1) < ROOM_GIB
