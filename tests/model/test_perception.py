import math

import pytest
import torch

from flowmark.model.colour import from_rgb, to_rgb
from flowmark.model.perception import dark_mask, jnd


@pytest.mark.parametrize(
    ("rgb", "levels"),
    [
        ((0, 0, 0), (16, 128, 128)),
        ((1, 1, 1), (235, 128, 128)),
        ((1, 0, 0), (81.481, 90.203, 240)),
        ((0, 0, 1), (40.966, 240, 109.786)),
    ],
)
def test_colours_have_their_bt601_levels(rgb, levels):
    pixel = torch.tensor(rgb, dtype=torch.float32).view(1, 3, 1, 1)
    assert from_rgb(pixel).flatten().tolist() == pytest.approx(levels, abs=1e-3)


def test_levels_outside_the_gamut_survive_rgb_even_under_autocast():
    grid = 255 * torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.bfloat16):
        rgb = to_rgb(grid)
        assert rgb.min() < 0 and rgb.max() > 1
        torch.testing.assert_close(from_rgb(rgb), grid, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("level", "expected"), [(0, 20), (31.75, 11.5), (127, 3), (191, 4.5), (255, 6)])
def test_jnd_of_a_flat_picture_is_luminance_adaptation_up_to_its_edges(level, expected):
    luma = torch.full((1, 1, 8, 8), float(level), requires_grad=True)
    threshold = jnd(luma)
    torch.testing.assert_close(threshold, torch.full_like(luma, expected), atol=0.02, rtol=0)
    threshold.sum().backward()
    assert luma.grad.isfinite().all()


def test_jnd_of_a_slope_adds_contrast_masking():
    # A slope of 3.25 levels a pixel has a Sobel magnitude of 26; the centre is 127, where adaptation is 3.
    slope = (127 + 3.25 * torch.arange(-4, 5)).expand(1, 1, 9, 9)
    masking = 0.117 * 16 * 26**0.4 / 2
    for luma in (slope, slope.mT):
        assert jnd(luma)[0, 0, 4, 4].item() == pytest.approx(3 + masking - 0.3 * 3, abs=1e-4)


def test_dark_mask_follows_equation_2():
    expected = [0.2 + 0.8 / (1 + math.exp(3)), 0.6, 0.2 + 0.8 / (1 + math.exp(-7))]
    assert dark_mask(torch.tensor([0, 0.3, 1])).tolist() == pytest.approx(expected)
