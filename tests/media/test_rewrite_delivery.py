"""A chosen bit rate, and keyframes at a chosen interval."""

import av
import numpy as np
import pytest

from flowmark import Encoding, InputError
from flowmark.text import parse_bitrate
from tests.footage import write_video
from tests.media.clips import RATE, SHORT_GOPS, copy, frames_in, smooth_noise, stream, write_clip

SECONDS = 8


def keyframes(path):
    return [number for number, frame in enumerate(frames_in(path)) if frame.key_frame]


@pytest.fixture(scope="module")
def restless(tmp_path_factory):
    """Pictures that would take far more than the rates asked for."""
    pictures = (
        (128 + 30 * smooth_noise(64, 96, 2, seed)).clip(0, 255).astype(np.uint8) for seed in range(SECONDS * RATE)
    )
    frames = [av.VideoFrame.from_ndarray(picture) for picture in pictures]
    return write_video(tmp_path_factory.mktemp("restless") / "in.mkv", frames)


@pytest.mark.parametrize("write", [copy, stream])
@pytest.mark.parametrize("codec", ["h264", "hevc", "vp9", "vp8", "av1", "mpeg2video", "mpeg4"])
def test_the_bit_rate_is_kept_to(codec, write, restless, tmp_path):
    write(restless, tmp_path / "out.mkv", codec=codec, bitrate=150_000, preset="ultrafast", keyframe_seconds=2)
    with av.open(tmp_path / "out.mkv") as container:
        assert 8 * sum(packet.size for packet in container.demux()) == pytest.approx(150_000 * SECONDS, rel=0.3)


@pytest.mark.parametrize(
    ("stored", "codec"),
    [
        ("libx264", None),
        ("ffv1", "h264"),
        ("libx264", "hevc"),
        ("libx264", "vp9"),
        ("libx264", "av1"),
        ("mpeg2video", None),
    ],
)
def test_keyframes_come_at_the_interval_and_nowhere_else(stored, codec, tmp_path):
    source = write_clip(tmp_path / "in.mkv", stored, frames=40, options=SHORT_GOPS)
    copy(source, tmp_path / "out.mkv", codec=codec, keyframe_seconds=0.5, preset="ultrafast")
    assert keyframes(tmp_path / "out.mkv") == [0, 13, 25, 38]


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_otherwise_the_sources_keyframes_stay_even_with_alpha(codec, tmp_path):
    source = write_clip(tmp_path / "in.webm", codec, "yuva420p", frames=25, options={"g": "10", "cpu-used": "8"})
    copy(source, tmp_path / "out.webm", preset="ultrafast")
    assert keyframes(tmp_path / "out.webm") == keyframes(source) == [0, 10, 20]


def test_the_interval_follows_time_and_not_the_count_of_frames(tmp_path):
    source = write_clip(tmp_path / "in.mkv", times_ms=[100, 140, 180, 400, 440, 1500, 1540, 1600])
    copy(source, tmp_path / "out.mkv", keyframe_seconds=0.3)
    assert keyframes(tmp_path / "out.mkv") == [0, 3, 5, 7]


def test_a_codec_that_has_no_bit_rate_gives_way_unless_it_was_asked_for(tmp_path):
    source = write_clip(tmp_path / "in.mkv", "ffv1")
    assert copy(source, tmp_path / "out.mkv", bitrate=100_000).codec == "h264"
    with pytest.raises(InputError, match="ffv1 cannot keep to a bit rate"):
        copy(source, tmp_path / "other.mkv", bitrate=100_000, codec="ffv1")


@pytest.mark.parametrize(
    "settings",
    [
        {"bitrate": 5},
        {"bitrate": "5M"},
        {"bitrate": 10**6, "crf": 20},
        {"bitrate": 10**6, "lossless": True},
        {"keyframe_seconds": 0},
        {"keyframe_seconds": float("nan")},
    ],
)
def test_senseless_settings_are_refused(settings):
    with pytest.raises(InputError, match=r"bit rate|keyframes"):
        Encoding(**settings)


def test_a_bit_rate_is_written_as_for_ffmpeg():
    assert [*map(parse_bitrate, ["2.5M", "800k", "64000"])] == [2_500_000, 800_000, 64_000]
    with pytest.raises(InputError, match="such as 5M"):
        parse_bitrate("fast")
