import av
import numpy as np
import pytest
from av.video.frame import PictureType

from flowmark.errors import InputError
from flowmark.media.round_trip import EXACT_CONVERSION, round_trip

FASTEST_PRESETS = {"h264": "ultrafast", "h264rgb": "ultrafast", "h265": "ultrafast", "vp9": "8", "av1": "12"}
every_codec = pytest.mark.parametrize("codec", FASTEST_PRESETS)


def moving_colours(width=64, height=48, count=5, noise=0):
    y, x = np.mgrid[:height, :width]
    rng = np.random.default_rng(0)
    pictures = (np.dstack([200 - x, 40 + y + 10 * t, 90 + 30 * np.sin(x / 9 + t)]) for t in range(count))
    return [av.VideoFrame.from_ndarray((p + rng.uniform(-noise, noise, p.shape)).astype(np.uint8)) for p in pictures]


def rgb(frames):
    return np.array([frame.to_ndarray(format="rgb24", interpolation=EXACT_CONVERSION) for frame in frames], float)


@every_codec
@pytest.mark.parametrize("size", [(64, 48), (65, 47), (16, 16), (7, 5)])
def test_frames_come_back_in_order_at_their_size_and_quietly(codec, size, capfd):
    frames = moving_colours(*size)
    result = round_trip(frames, codec, 10)
    assert result.frames[0].format.name == ("gbrp" if codec == "h264rgb" else "yuv420p")
    assert np.abs(rgb(result.frames) - rgb(frames)).mean() < 2
    assert capfd.readouterr() == ("", "")


@every_codec
@pytest.mark.parametrize(("pixel_format", "levels"), [("yuv420p", "MPEG"), ("yuv420p", "JPEG"), ("yuvj420p", "JPEG")])
def test_colours_of_tagged_frames_are_kept(codec, pixel_format, levels):
    frames = [
        f.reformat(format=pixel_format, dst_colorspace="ITU709", dst_color_range=levels) for f in moving_colours()
    ]
    shift = rgb(round_trip(frames, codec, 10).frames) - rgb(frames)
    assert np.abs(shift).mean() < 1.5


@every_codec
def test_result_depends_on_pixels_alone_and_input_is_untouched(codec):
    frames = [frame.reformat(format="yuv420p") for frame in moving_colours(noise=20)]
    before = rgb(frames)
    first = round_trip(frames, codec, 30, preset=FASTEST_PRESETS[codec])
    for frame in frames:
        frame.pict_type, frame.pts = PictureType.I, 7
    second = round_trip(frames, codec, 30, preset=FASTEST_PRESETS[codec])
    assert first.size_bytes == second.size_bytes
    np.testing.assert_array_equal(rgb(first.frames), rgb(second.frames))
    np.testing.assert_array_equal(rgb(frames), before)
    assert {(frame.pict_type, frame.pts) for frame in frames} == {(PictureType.I, 7)}


@every_codec
def test_a_higher_crf_or_a_bitrate_cap_makes_the_clip_smaller(codec):
    frames = moving_colours(96, 64, count=24, noise=30)
    full = round_trip(frames, codec, 15).size_bytes
    assert round_trip(frames, codec, 45).size_bytes < 0.7 * full
    assert round_trip(frames, codec, 15, bitrate=50_000).size_bytes < 0.7 * full


@every_codec
def test_one_frame_is_a_clip(codec):
    assert len(round_trip(moving_colours(count=1), codec, 30).frames) == 1


@pytest.mark.parametrize(
    ("frames", "codec", "crf", "message"),
    [
        (moving_colours(), "mpeg2", 30, "'mpeg2'; choose from h264, "),
        (moving_colours(), "h264", 60, "CRF 60 is outside 0 to 51"),
        ([], "h264", 30, "one or more frames"),
        (moving_colours() + moving_colours(32, 32), "h264", 30, r"\(32, 32\), \(64, 48\)"),
    ],
)
def test_bad_arguments_are_named(frames, codec, crf, message):
    with pytest.raises(InputError, match=message):
        round_trip(frames, codec, crf)


@pytest.mark.parametrize(("pixel_format", "levels"), [("yuv420p", "MPEG"), ("yuvj420p", "JPEG")])
def test_lossless_coding_shifts_neither_range_nor_chroma_siting(pixel_format, levels):
    frames = [frame.reformat(format=pixel_format, dst_color_range=levels) for frame in moving_colours()]
    np.testing.assert_array_equal(rgb(round_trip(frames, "h264", 0).frames), rgb(frames))
