import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowmark.errors import InputError
from flowmark.media import planes
from flowmark.media.orientation import Orientation
from flowmark.media.picture import Picture
from tests.media.clips import frame_of, gains, residual, scene

COLOUR_FORMATS = [
    *("yuv420p", "yuvj420p", "yuv422p10le", "yuv444p12be", "yuv411p", "yuva420p", "yuv420p16le", "nv12", "p010le"),
    *("yuyv422", "rgb24", "bgra", "0rgb", "argb", "gbrp", "gbrap10le", "rgb48be", "rgba64le", "gbrpf32le"),
]


def flat(pixel_format, value, width=640, height=360):
    frame = av.VideoFrame(width, height, pixel_format)
    for samples in planes.components(frame):
        samples[...] = value
    return Picture.from_frame(frame)


@pytest.mark.parametrize("pixel_format", COLOUR_FORMATS)
def test_every_format_gives_the_same_grid_and_takes_the_same_residual(pixel_format):
    picture = Picture.from_frame(frame_of(pixel_format, 320, 288))
    before, rgb = picture.grid(), picture.rgb().astype(float)
    assert before.dtype == np.float32
    assert np.abs((before - Picture.from_rgb(scene(320, 288)).grid()).mean(axis=(1, 2))).max() < 0.6

    error = picture.add(residual())
    assert gains(picture.grid() - before, residual()) == pytest.approx([1, 1, 1], abs=0.03)
    assert error == pytest.approx(np.square(picture.rgb() - rgb).mean(), rel=0.2)


def test_bt601_levels_of_red():
    grid = Picture.from_rgb(np.full((8, 8, 3), (255, 0, 0), np.uint8)).grid()
    assert grid[:, 0, 0] == pytest.approx([81.481, 90.203, 240], abs=0.01)


@pytest.mark.parametrize("pixel_format", ["gray", "gray16be", "ya8", "monob"])
def test_grey_has_neutral_chroma_and_takes_only_luma(pixel_format):
    picture = Picture.from_frame(frame_of(pixel_format))
    assert not picture.has_colour
    assert picture.add(residual()) > 0
    assert (picture.grid()[1:] == 128).all()


def test_palette_becomes_true_colour():
    palette = np.zeros((256, 4), np.uint8)
    palette[1] = (255, 200, 100, 50)
    picture = Picture.from_frame(av.VideoFrame.from_ndarray((np.ones((8, 8), np.uint8), palette), "pal8"))
    assert picture.frame.format.name == "gbrp"
    assert tuple(picture.rgb()[0, 0]) == (200, 100, 50)


@pytest.mark.parametrize(("pixel_format", "top"), [("yuv420p", 256), ("yuv420p10le", 1024)])
def test_grid_is_the_exact_area_mean(pixel_format, top):
    picture = flat(pixel_format, 0, 1280, 720)
    luma = planes.components(picture.frame)[0]
    luma[...] = np.random.default_rng(0).integers(0, top, luma.shape)
    expected = cv2.resize(luma.astype(np.float32), (256, 256), interpolation=cv2.INTER_AREA) * 256 / top
    assert np.abs(picture.grid()[0] - expected).max() < 0.1


def test_residual_is_interpolated_before_it_is_rounded():
    picture, pattern = flat("yuv420p", 100), residual(0.5, sigma=2)
    picture.add(pattern)
    expected = np.rint(100 + cv2.resize(pattern[0], (640, 360)))
    assert (planes.components(picture.frame)[0] != expected).mean() < 1e-4


@pytest.mark.parametrize(("pixel_format", "top"), [("yuv420p", 255), ("yuv420p10le", 1023), ("rgb48be", 65535)])
def test_add_saturates(pixel_format, top):
    lift = np.zeros((3, 256, 256), np.float32)
    lift[0] = 3
    for value, sign in ((top, 1), (0, -1)):
        picture = flat(pixel_format, value)
        assert picture.add(sign * lift) == 0
        assert all((samples == value).all() for samples in planes.components(picture.frame))


@pytest.mark.parametrize("pixel_format", ["yuva420p", "argb", "rgba64be", "ya8"])
def test_alpha_is_untouched(pixel_format):
    picture = Picture.from_frame(frame_of(pixel_format))
    alpha = planes.interleaved(picture.frame)[..., -1].copy()
    picture.add(residual())
    assert (planes.interleaved(picture.frame)[..., -1] == alpha).all()


@pytest.mark.parametrize("code", range(1, 9))
def test_a_turned_picture_acts_like_its_upright_copy(code):
    turned = Picture.from_frame(frame_of("rgb24", 320, 200), orientation=Orientation.from_exif(code))
    upright = Picture.from_rgb(turned.rgb())
    assert turned.aspect == pytest.approx(upright.aspect)
    for picture in (turned, upright):
        picture.add(residual())
    assert np.abs(turned.grid() - upright.grid()).mean() < 0.02


@given(st.integers(1, 700), st.integers(1, 700), st.sampled_from(["yuv420p", "yuv422p10le", "rgb24"]))
def test_any_size_takes_an_even_residual(width, height, pixel_format):
    picture = flat(pixel_format, 100, width, height)
    before = picture.grid()
    picture.add(np.full((3, 256, 256), 4, np.float32))
    assert np.abs(picture.grid() - before - 4).max() < 0.5


def test_rgb_has_square_pixels_and_can_be_limited():
    picture = Picture(frame_of("yuv420p"), pixel_aspect=2)
    assert (picture.aspect, picture.rgb().shape, picture.rgb(48).shape) == (3, (64, 192, 3), (16, 48, 3))


def test_from_rgb_copies_and_checks():
    rgb = scene()
    picture = Picture.from_rgb(rgb)
    assert (picture.rgb() == rgb).all()
    picture.add(residual())
    assert (rgb == scene()).all()
    with pytest.raises(InputError, match="float64"):
        Picture.from_rgb(rgb / 255)
