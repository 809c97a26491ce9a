from collections import Counter

import av
import cv2
import numpy as np
import pytest
import torch
from numpy.random import default_rng
from torchvision.transforms import functional as reference

from flowmark.evaluation import protocol
from flowmark.evaluation.protocol import QUICK_STILLS, QUICK_VIDEO, STILLS, VIDEO, apply_all

NAMED = {distortion.name: distortion for distortion in (*STILLS, *VIDEO)}


def picture(width=96, height=54):
    coarse = default_rng(0).integers(0, 256, (9, 16, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def distorted(name, rgb, seed=0):
    return NAMED[name].apply([av.VideoFrame.from_ndarray(rgb)], default_rng(seed))[0].to_ndarray(format="rgb24")


def pixels(frames):
    return np.array([frame.to_ndarray(format="rgb24") for frame in frames])


@pytest.mark.parametrize(
    ("table", "quick", "sizes"),
    [(VIDEO, QUICK_VIDEO, (1, 9, 8, 12, 3, 12)), (STILLS, QUICK_STILLS, (1, 38, 34, 6, 3, 4))],
)
def test_families_are_complete_and_names_unique(table, quick, sizes):
    families = ("clean", "valuemetric", "geometric", "compression", "combined", "extra")
    assert Counter(distortion.family for distortion in table) == dict(zip(families, sizes, strict=True))
    assert len({distortion.name for distortion in table}) == len(table)
    assert {distortion.family for distortion in quick} >= set(families[:5])


@pytest.mark.parametrize(("table", "pixel_format", "count"), [(VIDEO, "yuv420p", 3), (STILLS, "rgb24", 1)])
@pytest.mark.slow
def test_every_distortion_keeps_the_frame_count_and_spares_its_input(table, pixel_format, count):
    frames = [av.VideoFrame.from_ndarray(picture(97, 55)).reformat(format=pixel_format) for _ in range(count)]
    before = pixels(frames)
    results = dict(apply_all(table, frames, seed=0))
    assert set(results) == set(table)
    assert {len(result) for result in results.values()} == {count}
    unchanged = {d.name for d, result in results.items() if np.array_equal(pixels(result), before)}
    assert unchanged <= {"clean", "brightness 1", "contrast 1", "hue 0", "resize 1", "crop 1"}
    np.testing.assert_array_equal(pixels(frames), before)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("brightness 0.5", lambda x: reference.adjust_brightness(x, 0.5)),
        ("brightness 1.5", lambda x: reference.adjust_brightness(x, 1.5)),
        ("contrast 0.5", lambda x: reference.adjust_contrast(x, 0.5)),
        ("contrast 1.5", lambda x: reference.adjust_contrast(x, 1.5)),
        ("saturation 0.5", lambda x: reference.adjust_saturation(x, 0.5)),
        ("saturation 1.5", lambda x: reference.adjust_saturation(x, 1.5)),
        ("hue 0.25", lambda x: reference.adjust_hue(x, 0.25)),
        ("hue -0.4", lambda x: reference.adjust_hue(x, -0.4)),
        ("greyscale", lambda x: reference.rgb_to_grayscale(x, 3)),
        ("blur 3", lambda x: reference.gaussian_blur(x, 3)),
        ("blur 9", lambda x: reference.gaussian_blur(x, 9)),
        ("flip", reference.hflip),
        ("rotate 90", lambda x: reference.rotate(x, 90, expand=True)),
        ("rotate 10", lambda x: reference.rotate(x, 10, reference.InterpolationMode.BILINEAR)),
    ],
)
@pytest.mark.slow
def test_edits_match_torchvision(name, expected):
    wanted = 255 * expected(torch.from_numpy(picture()).movedim(2, 0) / 255).movedim(0, 2).numpy()
    error = np.abs(distorted(name, picture()) - wanted)
    assert error.max() < 1.5 and error.mean() < 0.35


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("crop 0.71", (38, 68)),
        ("resize 0.55", (30, 53)),
        ("combined crf 30", (38, 68)),
        ("square crop", (54, 54)),
        ("letterbox", (72, 96)),
        ("youtube imitation 720p vp9", (54, 96)),
    ],
)
def test_sizes(name, shape):
    assert distorted(name, picture()).shape[:2] == shape


def test_a_ladder_limits_the_short_side():
    assert distorted("facebook imitation 360p h264", picture(400, 600)).shape[:2] == (540, 360)


def test_jpeg_keeps_the_channels_in_order():
    assert np.abs(distorted("jpeg 90", np.full((16, 16, 3), (200, 90, 20), np.uint8)) - (200, 90, 20)).max() <= 2


def test_perspective_keeps_the_middle_and_blackens_the_corners():
    result = distorted("perspective 0.5", np.full((100, 200, 3), 255, np.uint8))
    assert result[26:74, 51:149].min() == 255
    assert not result[[0, 0, -1, -1], [0, -1, 0, -1]].any()


@pytest.mark.parametrize("name", ["crop 0.55", "perspective 0.5"])
def test_one_draw_serves_the_whole_clip(name):
    frames = [av.VideoFrame.from_ndarray(picture())] * 2
    first, second = pixels(NAMED[name].apply(frames, default_rng(0)))
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(first, distorted(name, picture(), seed=1))


def test_combined_shares_its_round_trip_and_draws_the_same_in_a_subset(monkeypatch):
    crfs, round_trip = [], protocol.round_trip

    def counted(frames, codec, crf, **options):
        crfs.append(crf)
        return round_trip(frames, codec, crf, **options)

    monkeypatch.setattr(protocol, "round_trip", counted)
    frames, combined = [av.VideoFrame.from_ndarray(picture())], NAMED["combined crf 30"]
    together = dict(apply_all(QUICK_VIDEO, frames, seed=3))
    assert crfs == [23, 30, 40]
    alone = dict(apply_all([combined], frames, seed=3))
    np.testing.assert_array_equal(pixels(together[combined]), pixels(alone[combined]))
    assert pixels(alone[combined]).max() <= 128
