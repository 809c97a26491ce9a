import math

import av
import cv2
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from flowmark.errors import FlowMarkError, InputError
from flowmark.evaluation import metrics

SIDE = 64
RGB_PER_LUMA = 255 / 219


def yuv(luma, cb=128):
    planes = np.full((SIDE * 3 // 2, SIDE), 128, np.uint8)
    planes[:SIDE], planes[SIDE : SIDE * 5 // 4] = luma, cb
    return av.VideoFrame.from_ndarray(planes, format="yuv420p")


def still(rgb):
    return [av.VideoFrame.from_ndarray(np.broadcast_to(rgb, (SIDE, SIDE, 3)).astype(np.uint8, order="C"))]


def noise(amplitude, seed=0, shape=(SIDE, SIDE)):
    return np.random.default_rng(seed).integers(-amplitude, amplitude + 1, shape)


def panning(mark=0, blur=1):
    scene = cv2.resize(128.0 + noise(80, shape=(16, 16)), (SIDE, SIDE))
    return [yuv(cv2.blur(np.roll(scene, t, axis=1), (blur, blur)) + noise(mark, seed=t)) for t in range(4)]


def test_psnr_pools_one_error_over_the_clip_without_rounding():
    assert metrics.psnr([yuv(100)], [yuv(101)]) == pytest.approx(20 * math.log10(219), abs=0.01)
    assert metrics.psnr([yuv(100)] * 2, [yuv(100), yuv(102)]) == pytest.approx(10 * math.log10(219**2 / 2), abs=0.01)
    assert metrics.psnr(still(100), still(101)) == pytest.approx(20 * math.log10(255))
    assert metrics.psnr(panning(), panning()) == math.inf


def test_psnr_counts_chroma():
    blue = 1.772 / 224
    green = blue * 0.114 / 0.587
    expected = -10 * math.log10((blue**2 + green**2) / 3)
    assert metrics.psnr([yuv(100)], [yuv(100, cb=129)]) == pytest.approx(expected, abs=0.03)


def test_ssim_matches_its_definition():
    a = 200.0 + noise(6, shape=(SIDE, SIDE, 3))
    b = a + 2 + noise(3, seed=1, shape=a.shape)
    bell = np.exp(-(np.arange(-5, 6) ** 2) / (2 * 1.5**2))

    def mean(values):
        return sliding_window_view(values, (11, 11), axis=(0, 1)) @ bell @ bell / bell.sum() ** 2

    ma, mb, c1, c2 = mean(a), mean(b), 2.55**2, 7.65**2
    numerator = (2 * ma * mb + c1) * (2 * (mean(a * b) - ma * mb) + c2)
    denominator = (ma**2 + mb**2 + c1) * (mean(a * a) - ma**2 + mean(b * b) - mb**2 + c2)
    assert metrics.ssim(still(a), still(b)) == pytest.approx((numerator / denominator).mean(), abs=1e-5)
    assert metrics.ssim(still(a), still(a)) == 1


@pytest.mark.slow
def test_lpips_grows_with_the_mark():
    try:
        none, faint, strong = (metrics.lpips_distance(panning(), panning(mark)) for mark in (0, 1, 10))
    except FlowMarkError as error:
        pytest.skip(str(error))
    assert 0 == none < faint < strong


@pytest.mark.slow
def test_vmaf_compares_with_the_sources_own_score(capfd):
    same, blurred = metrics.vmaf(panning(), panning()), metrics.vmaf(panning(), panning(blur=5))
    assert same.score > 95 and same.ratio == 1
    assert blurred.ratio == pytest.approx(blurred.score / same.score)
    assert blurred.ratio < 0.8
    assert metrics.vmaf(*[still(128 + noise(50, shape=(SIDE, SIDE, 1)))] * 2).score > 95
    assert capfd.readouterr() == ("", "")


def test_flicker_is_the_change_of_the_mark_and_not_of_the_picture():
    original = [yuv(50), yuv(150)]
    assert metrics.flicker(original, [yuv(51), yuv(151)]) == pytest.approx(0, abs=0.01)
    assert metrics.flicker(original, [yuv(51), yuv(149)]) == pytest.approx(2 * RGB_PER_LUMA, abs=0.01)
    assert metrics.flicker(still(50), still(51)) == 0


def test_smooth_block_rms_ignores_textured_blocks():
    textured = np.arange(SIDE) >= 32
    luma = 100 + textured * noise(30)
    rms = metrics.smooth_block_rms([yuv(luma)], [yuv(luma + np.where(textured, 9, 1))])
    assert (rms.luma, rms.rgb) == pytest.approx((1, RGB_PER_LUMA), abs=0.01)
    rms = metrics.smooth_block_rms(still(100), still(101))
    assert (rms.luma, rms.rgb) == pytest.approx((1 / RGB_PER_LUMA, 1), abs=1e-4)
    assert metrics.smooth_block_rms(panning(), panning(1)) is None


def test_noise_costs_bitrate():
    assert metrics.bitrate_growth(panning(), panning()) == 0
    assert metrics.bitrate_growth(panning(), panning(30)) > 0.1


@pytest.mark.parametrize(
    ("original", "marked", "message"),
    [
        (panning(), panning()[1:], "4 and 3 frames"),
        ([], [], "not empty"),
        ([yuv(100)], [av.VideoFrame(32, 32)], r"\(32, 32\), \(64, 64\)"),
        ([av.VideoFrame(32, 32)], [av.VideoFrame(32, 32)], "64 pixels a side or more, but frames are 32x32"),
    ],
)
def test_clips_that_cannot_be_compared_are_refused(original, marked, message):
    with pytest.raises(InputError, match=message):
        metrics.vmaf(original, marked)
