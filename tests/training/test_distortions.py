import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng

from flowmark.training import distortions
from flowmark.training.distortions import drop_frames, random_pose, warp, window_average

EVERY = {
    **{f"stage 2 {name}": distort for name, distort in distortions.STAGE_2_VALUEMETRIC.items()},
    **{f"stage 3 {name}": distort for name, distort in distortions.STAGE_3_VALUEMETRIC.items()},
    "down-up resize": distortions.down_up_resize,
}
seeds = st.integers(0, 2**32)


def clip():
    """Two equal frames of an odd size, with a black and a grey patch."""
    y, x = torch.meshgrid(torch.arange(67), torch.arange(75), indexing="ij")
    texture = 0.1 * torch.rand(67, 75, generator=torch.Generator().manual_seed(0))
    frame = torch.stack([0.2 + x / 150, 0.2 + y / 150, 0.7 - x / 200]) + texture
    frame[:, :16, :16], frame[:, -3:, -11:] = 0, 0.5
    return frame.repeat(2, 1, 1, 1)


@pytest.mark.parametrize("name", EVERY)
def test_full_severity_changes_a_clip_repeatably_and_passes_gradients(name):
    rgb = clip().requires_grad_()
    results = torch.stack([EVERY[name](rgb, 1.0, default_rng(seed)) for seed in range(4)])
    assert results.shape[1:] == rgb.shape
    assert (results - rgb).abs().max() > 1e-3
    assert torch.equal(results[3], EVERY[name](rgb, 1.0, default_rng(3)))
    if "noise" not in name:
        torch.testing.assert_close(results[:, 0], results[:, 1])
    results.square().sum().backward()
    assert rgb.grad.isfinite().all() and rgb.grad.abs().mean() > 0.1


@pytest.mark.parametrize("name", EVERY)
def test_no_severity_is_nearly_the_identity(name):
    tolerance = 0.01 if "jpeg" in name else 1e-6  # JPEG halves the chroma at any quality.
    assert (EVERY[name](clip(), 0, default_rng(0)) - clip()).abs().mean() < tolerance


@pytest.mark.parametrize("name", EVERY)
def test_marked_pictures_may_leave_the_gamut_and_run_under_autocast(name):
    rgb = (1.5 * clip() - 0.05).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        result = EVERY[name](rgb, 1.0, default_rng(0))
    result.sum().backward()
    assert result.isfinite().all() and rgb.grad.isfinite().all()


@pytest.mark.parametrize(
    ("table", "spread"), [(distortions.STAGE_2_VALUEMETRIC, 0.5), (distortions.STAGE_3_VALUEMETRIC, 0.1)]
)
def test_brightness_covers_the_papers_range(table, spread):
    rng = default_rng(0)
    factors = [2 * table["brightness"](torch.full((1, 3, 1, 1), 0.5), 1.0, rng).mean().item() for _ in range(200)]
    assert (min(factors), max(factors)) == pytest.approx((1 - spread, 1 + spread), abs=0.01)


@given(seeds, st.integers(1, 16))
def test_window_average_keeps_brightness_and_stays_local(seed, frames):
    mix = window_average(frames, 1.0, default_rng(seed))
    np.testing.assert_allclose(mix.sum(axis=1), 1, rtol=1e-6)
    assert (mix >= 0).all() and (mix.diagonal() > 0.4).all()
    assert not np.triu(mix, 2).any() and not np.tril(mix, -3).any()
    assert frames == 1 or mix[1, 0] > 0
    np.testing.assert_array_equal(window_average(frames, 0, default_rng(seed)), np.eye(frames))


def test_dropped_frames_are_replaced_by_a_neighbour():
    shifts = np.array(drop_frames(5000, 1.0, default_rng(0))) - np.arange(5000)
    assert set(shifts) == {-1, 0, 1}
    assert np.abs(shifts).mean() == pytest.approx(0.12, abs=0.015)
    assert drop_frames(50, 0, default_rng(0)) == list(range(50))
    assert drop_frames(1, 1.0, default_rng(0)) == [0]


def test_poses_crop_inside_the_picture_and_flip_half_the_time():
    rng = default_rng(0)
    back = np.linalg.inv([random_pose(1.0, rng) for _ in range(500)])
    width, height = np.abs(back[:, 0, 0]), back[:, 1, 1]
    assert ((width * height).min(), (width * height).max()) == pytest.approx((0.7, 1), abs=0.01)
    assert np.abs(np.log(width / height)).max() <= np.log(4 / 3)
    assert np.abs(back @ [[-1, 1], [-1, 1], [1, 1]]).max() <= 1 + 1e-9
    assert (back[:, 0, 0] < 0).mean() == pytest.approx(0.5, abs=0.06)
    np.testing.assert_array_equal(random_pose(0, rng, max_degrees=30), np.eye(3))


def test_warp_moves_points_where_the_pose_says():
    images = clip()[..., :64, :64]
    torch.testing.assert_close(warp(images, np.diag([-1, 1, 1])), images.flip(-1))
    right = warp(images, np.array([[1, 0, 0.5], [0, 1, 0], [0, 0, 1]]))
    torch.testing.assert_close(right[..., 16:], images[..., :-16])
    assert not right[..., :16].any()


def test_a_crop_at_the_edge_has_no_dark_border():
    ones = torch.ones(1, 1, 64, 64)
    torch.testing.assert_close(warp(ones, np.array([[2, 0, 1], [0, 2, 1], [0, 0, 1]])), ones)


@given(seeds)
def test_undoing_a_pose_restores_what_was_visible_and_blanks_the_rest(seed):
    pose = random_pose(1.0, default_rng(seed), min_area=0.3, max_degrees=10)
    ramp = (1 + torch.arange(80) / 80 + torch.arange(64)[:, None] / 128)[None, None]
    restored, visible = (warp(warp(x, pose), np.linalg.inv(pose)) for x in (ramp, torch.ones_like(ramp)))
    assert visible.mean().item() == pytest.approx(1 / abs(np.linalg.det(pose)), abs=0.1)
    torch.testing.assert_close(restored, ramp * visible, atol=0.02, rtol=0)
