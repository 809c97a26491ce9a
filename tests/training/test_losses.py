import math

import pytest
import torch
from torch import nn

from flowmark.errors import FlowMarkError
from flowmark.model import lpips
from flowmark.training import losses


def test_mask_ratio_is_squared_for_each_sample():
    masks = torch.tensor([[1.0, 1, 1, 1], [1, 0, 0, 0]]).view(2, 1, 2, 2)
    assert losses.mask_ratio_loss(masks, 0.5).item() == pytest.approx((0.5**2 + 0.25**2) / 2)


@pytest.mark.parametrize("loss", [losses.pixel_loss, losses.mask_loss, losses.bit_loss])
def test_mean_squared_errors(loss):
    value = loss(torch.tensor([[0.9, 0.2], [0.5, 1.0]]), torch.tensor([[1.0, 0], [0, 1]]))
    assert value.item() == pytest.approx((0.01 + 0.04 + 0.25) / 4)


def test_total_variation():
    residual = torch.tensor([[0.0, 1], [3, -1]]).expand(2, 3, 2, 2)
    assert losses.total_variation_loss(residual).item() == pytest.approx((1 + 4 + 3 + 2) / 4)


def test_temporal_change_sees_the_mark_and_not_the_motion():
    original = torch.tensor([0.1, 0.7, 0.2]).view(1, 3, 1, 1, 1).expand(2, 3, 3, 4, 4)
    marked = original + torch.tensor([0.1, 0.1, -0.1]).view(1, 3, 1, 1, 1)
    assert losses.temporal_change_loss(marked, original).item() == pytest.approx((0 + 0.2**2) / 2)
    assert losses.temporal_change_loss(marked[:, :1], original[:, :1]).item() == 0


@pytest.fixture
def discriminator():
    """D(x) = 3 red + 4 green, whose gradient has norm 5 everywhere."""
    layer = nn.Conv2d(3, 1, 1, bias=False)
    layer.weight.data = torch.tensor([3.0, 4, 0]).view(1, 3, 1, 1)
    return layer


def grey(level):
    return torch.full((2, 3, 1, 1), level, requires_grad=True)


def test_discriminator_loss(discriminator):
    fake = grey(1 / 7)
    loss = losses.discriminator_loss(discriminator, grey(2 / 7), fake, penalty_weight=10)
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-2)) + math.log(1 + math.exp(1)) + 10 * (5 - 1) ** 2)
    loss.backward()
    assert fake.grad is None


def test_gradient_penalty_trains_the_discriminator(discriminator):
    losses.discriminator_loss(discriminator, grey(0.0), grey(0.0), penalty_weight=1).backward()
    assert discriminator.weight.grad.flatten().tolist() == pytest.approx([2 * 4 * 3 / 5, 2 * 4 * 4 / 5, 0])


def test_adversarial_loss_pushes_marked_pictures_towards_real(discriminator):
    fake = grey(1 / 7)
    loss = losses.adversarial_loss(discriminator, fake)
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-1)))
    loss.backward()
    assert (fake.grad[:, :2] < 0).all()


@pytest.fixture(scope="module")
def real_lpips():
    try:
        return lpips.load_lpips()
    except FlowMarkError as error:
        pytest.skip(str(error))


def ramp_and_rippled():
    ramp = torch.linspace(0, 1, 3 * 32 * 32).view(1, 3, 32, 32)
    return ramp, ramp + 0.05 * torch.arange(3 * 32 * 32.0).sin().view_as(ramp)


def test_lpips_matches_the_reference_implementation(real_lpips):
    ramp, rippled = ramp_and_rippled()
    rippled.requires_grad_()
    distances = real_lpips(torch.cat([ramp, ramp]), torch.cat([rippled, ramp]))
    # From lpips 0.1.4's own network, given the same VGG weights.
    assert distances.tolist() == pytest.approx([0.387147, 0], abs=1e-4)
    distances.sum().backward()
    assert rippled.grad.isfinite().all() and rippled.grad.any()
    assert not any(parameter.requires_grad for parameter in real_lpips.parameters())


def test_lpips_is_a_weighted_distance_between_unit_features(real_lpips):
    a, b = ramp_and_rippled()
    expected = 0
    for weights, x, y in zip(real_lpips.channel_weights, *map(real_lpips.activations, (a, b)), strict=True):
        x, y = x[0].flatten(1), y[0].flatten(1)
        expected += (weights.flatten() @ (x / x.norm(dim=0) - y / y.norm(dim=0)) ** 2).mean().item()
    assert real_lpips(a, b).item() == pytest.approx(expected, rel=1e-4)


def test_missing_lpips_weights_are_explained(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(FlowMarkError, match=r"timm/vgg16\.tv_in1k .* not cached"):
        lpips.load_lpips()
