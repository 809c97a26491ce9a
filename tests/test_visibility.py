"""The real mark, by the shipped model, on the frames' own planes."""

from pathlib import Path

import av
import numpy as np
import pytest

import flowmark
from flowmark.detection import detect_pictures
from flowmark.evaluation import metrics
from flowmark.marking.marker import Marker
from flowmark.media.picture import Picture
from flowmark.schemes import scheme_of
from tests.footage import frames_of

ID = "00112233aabbccdd"
SAMPLE = Path(flowmark.__file__).parent / "sample" / "big_buck_bunny.mp4"


def sky_over_gravel(size, count):
    width, height = size
    rng = np.random.default_rng(0)
    rgb = np.linspace((90, 140, 220), (170, 200, 240), height)[:, None].repeat(width, 1)
    rgb[height // 2 :] = rng.uniform(40, 200, (height // 12, width // 8, 1)).repeat(6, 0).repeat(8, 1)
    return [
        av.VideoFrame.from_ndarray(np.roll(rgb, 2 * n, 1).astype("u1")).reformat(format="yuv420p") for n in range(count)
    ]


def marked(frames, key, model=None, **options):
    copies = [av.VideoFrame.from_ndarray(frame.to_ndarray().copy(), format="yuv420p") for frame in frames]
    marker = Marker(model or flowmark.Model(), key, ID, **options)
    for frame in copies:
        marker(Picture.from_frame(frame))
    return copies, marker


def bunny(count):
    return [av.VideoFrame.from_ndarray(f.to_ndarray(), format="yuv420p") for f in frames_of(SAMPLE, count)]


@pytest.mark.parametrize("size", [(640, 360), (1280, 720), (1920, 1080)])
def test_smooth_areas_stay_under_their_limit_even_on_a_shots_first_frame(size, key):
    original = sky_over_gravel(size, 4)
    copies, _ = marked(original, key)
    for number in (0, 3):
        assert 0.2 < metrics.smooth_block_rms([original[number]], [copies[number]]).rgb < 0.7


def test_the_mark_flickers_by_less_than_a_level(key):
    original = bunny(12)
    copies, _ = marked(original, key)
    assert 0.1 < metrics.flicker(original[4:], copies[4:], step=1) < 0.9


def test_a_shot_opens_stronger_and_a_later_part_of_a_video_does_not(key):
    original = bunny(6)

    def fall(**options):
        copies, _ = marked(original, key, **options)
        return metrics.psnr(original[5:], copies[5:]) - metrics.psnr(original[:1], copies[:1])

    assert 2 < fall() < 10
    assert abs(fall(first_index=600)) < 1.5


def test_untagged_hd_is_costed_as_players_show_it(key):
    original = sky_over_gravel((1280, 720), 2)
    untagged = [av.VideoFrame.from_ndarray(frame.to_ndarray(), format="yuv420p") for frame in original]
    copies, marker = marked(untagged, key)
    as_shown = metrics.psnr(untagged, copies)
    assert marker.psnr == pytest.approx(as_shown, abs=0.6)
    for frame in (*untagged, *copies):
        frame.colorspace = 6
    assert as_shown - metrics.psnr(untagged, copies) == pytest.approx(1.1, abs=0.3)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_models_keep_their_format_and_read_the_shipped_ones(version, key):
    stored, shipped = flowmark.Model(Path(__file__).parent / "golden" / f"model-{version}"), flowmark.Model()
    assert scheme_of(stored.config).mark_format == version
    for writer, reader in ((stored, shipped), (shipped, stored)):
        copies, _ = marked(bunny(4), key, writer)
        assert detect_pictures(map(Picture.from_frame, copies), reader, key).id == ID
