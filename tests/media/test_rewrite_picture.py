"""What a rewrite keeps of the video track itself."""

from fractions import Fraction

import av
import numpy as np
import pytest
from av.codec.context import Flags

from flowmark.errors import InputError
from flowmark.media import planes
from flowmark.media.orientation import display_matrix
from flowmark.media.reader import read_pictures, sample_pictures
from flowmark.media.writing.encoders import ENCODERS, Encoding
from tests.media.clips import copy, frames_in, mark, packet_for, remux, residual, times_in, write_clip

HDR10 = {"color_primaries": 9, "color_trc": 16, "colorspace": 9}
MASTERING = "master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50):max-cll=1000,400"
CAPTION = b"\xfc\xc8\xe9"


def keyframes_in(path):
    return [number for number, frame in enumerate(frames_in(path)) if frame.key_frame]


def samples_in(path):
    return [[each.tolist() for each in planes.components(picture.frame)] for picture in read_pictures(path)]


@pytest.mark.parametrize(
    ("name", "encoder", "pixel_format", "codec"),
    [
        ("a.mp4", "libx264", "yuv420p", "h264"),
        ("a.mp4", "libx264", "yuvj420p", "h264"),
        ("a.mov", "libx264", "yuv422p10le", "h264"),
        ("a.mkv", "libx264rgb", "rgb24", "h264"),
        ("a.mp4", "libx265", "yuv420p10le", "hevc"),
        ("a.mkv", "libx265", "gray", "hevc"),
        ("a.mp4", "libsvtav1", "yuv420p", "av1"),
        ("a.webm", "libvpx", "yuv420p", "vp8"),
        ("a.mp4", "libvpx-vp9", "yuv444p", "vp9"),
        ("a.mov", "prores_ks", "yuv422p10le", "prores"),
        ("a.mkv", "ffv1", "yuv444p16le", "ffv1"),
        ("a.avi", "mpeg4", "yuv420p", "mpeg4"),
        ("a.avi", "mjpeg", "yuvj422p", "mjpeg"),
        ("a.avi", "libx264", "yuv420p", "h264"),
        ("a.avi", "rawvideo", "bgr24", "rawvideo"),
        ("a.mov", "rawvideo", "uyvy422", "rawvideo"),
        ("a.mov", "v210", "yuv422p10le", "v210"),
        ("a.mpg", "mpeg2video", "yuv420p", "mpeg2video"),
        ("a.mxf", "mpeg2video", "yuv422p", "mpeg2video"),
        ("a.m2ts", "libx264", "yuv420p", "h264"),
        ("a.wmv", "wmv2", "yuv420p", "wmv2"),
        ("a.flv", "flv", "yuv420p", "h264"),
    ],
)
def test_codec_and_pixel_format_stay_and_the_mark_arrives(tmp_path, name, encoder, pixel_format, codec):
    source = write_clip(tmp_path / name, encoder, pixel_format)
    output = tmp_path / f"marked{source.suffix.upper()}"
    result, gains = mark(source, output, residual(4))
    assert (result.frames, result.codec, result.not_carried) == ([10], codec, [])
    assert gains[: 1 if pixel_format == "gray" else 3].min() > 0.6
    before, after = list(read_pictures(source)), list(read_pictures(output))
    assert [picture.seconds for picture in after] == pytest.approx([picture.seconds for picture in before])
    assert after[0].frame.format.name == before[0].frame.format.name
    assert planes.is_full_range(after[0].frame) == planes.is_full_range(before[0].frame)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".mov", ".ts"])
def test_uneven_times_and_a_late_start(tmp_path, suffix):
    source = write_clip(tmp_path / "a.mkv", times_ms=[500, 505, 540, 2110, 2111, 2150, 2300])
    copy(source, tmp_path / f"b{suffix}")
    assert times_in(tmp_path / f"b{suffix}") == times_in(source)


@pytest.mark.parametrize("times_ms", [[0, 40, 80, 120, 160, 2000, 4000], [0, 2000, 4000, 4040, 4080, 4120, 4160]])
def test_uneven_times_keep_the_duration(tmp_path, times_ms):
    source = write_clip(tmp_path / "a.mp4", times_ms=times_ms, options={"bf": "0"})
    copy(source, tmp_path / "b.mp4")
    assert times_in(tmp_path / "b.mp4") == times_in(source)
    with av.open(source) as old, av.open(tmp_path / "b.mp4") as new:
        assert new.duration == old.duration


def test_uneven_times_do_not_go_in_avi(tmp_path):
    source = write_clip(tmp_path / "a.mp4", times_ms=[0, 40, 80, 500, 540])
    with pytest.raises(InputError, match=r"variable frame rate; write it as \.mp4"):
        copy(source, tmp_path / "b.avi")


@pytest.mark.parametrize("suffix", [".mp4", ".webm", ".mkv", ".mov"])
def test_odd_size(tmp_path, suffix):
    copy(write_clip(tmp_path / "a.webm", "libvpx-vp9", size=(97, 65), frames=2), tmp_path / f"b{suffix}")
    assert [(frame.width, frame.height) for frame in frames_in(tmp_path / f"b{suffix}")] == [(97, 65)] * 2


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [(".ts", None), (".mp4", None), (".mkv", None), (".mp4", "hevc"), (".mkv", "hevc"), (".webm", None)],
)
def test_joined_streams_of_different_sizes(tmp_path, suffix, codec):
    sizes = [(96, 64), (128, 96), (96, 64)]
    source, output = tmp_path / "joined.ts", tmp_path / f"b{suffix}"
    source.write_bytes(b"".join(write_clip(tmp_path / "a.ts", size=size, frames=20).read_bytes() for size in sizes))
    copy(source, output, codec=codec, preset="ultrafast")
    assert [(frame.width, frame.height) for frame in frames_in(output)] == [size for size in sizes for _ in range(20)]
    assert np.diff(times_in(output)) == pytest.approx(0.04, abs=1e-3)
    _, (after_seek,) = sample_pictures(output, 2, 1)
    assert after_seek.seconds > 0.7
    assert after_seek.frame.width == sizes[round(after_seek.seconds / 0.8)][0]


@pytest.mark.parametrize(("suffix", "codec"), [(".mp4", None), (".mkv", None), (".mov", "hevc")])
def test_rotation_mirroring_and_pixel_aspect(tmp_path, suffix, codec):
    source = write_clip(
        tmp_path / "a.mp4",
        settings={"sample_aspect_ratio": Fraction(4, 3)},
        prepare=lambda _, video: video.set_display_rotation(90, hflip=True),
    )
    output = tmp_path / f"b{suffix}"
    result, gains = mark(source, output, residual(4), codec=codec)
    assert result.not_carried == []
    assert gains.min() > 0.6
    assert next(read_pictures(output)).aspect == pytest.approx(0.5)
    assert display_matrix(frames_in(output)[0]) == display_matrix(frames_in(source)[0])
    with pytest.raises(InputError, match=r"its rotation; write it as \.mp4"):
        copy(source, tmp_path / "c.ts")


@pytest.mark.parametrize(("encoder", "suffix"), [("mpeg2video", ".mov"), ("libx264", ".mkv"), ("libx264", ".mp4")])
@pytest.mark.parametrize(("first_field", "orders"), [("tff", (2, 4)), ("bff", (3, 5))])
def test_interlacing(tmp_path, encoder, suffix, first_field, orders):
    fields = {"flags": Flags.interlaced_dct | Flags.interlaced_me}
    source, output = (
        write_clip(
            tmp_path / "a.ts",
            encoder,
            options={"x264-params": f"{first_field}=1"},
            settings=fields,
            first_field=first_field,
        ),
        tmp_path / f"b{suffix}",
    )
    copy(source, output)
    assert [frame.interlaced_frame for frame in frames_in(output)] == [True] * 10
    with av.open(source) as old, av.open(output) as new:
        assert old.streams[0].codec_context.field_order in orders
        assert new.streams[0].codec_context.field_order in orders


@pytest.mark.parametrize(
    ("suffix", "codec"), [(".mp4", None), (".mkv", None), (".mp4", "h264"), (".mp4", "av1"), (".ts", None)]
)
def test_hdr10(tmp_path, suffix, codec):
    options = {"x265-params": f"log-level=none:{MASTERING}"}
    source = write_clip(tmp_path / "a.mp4", "libx265", "yuv420p10le", frames=4, options=options, settings=HDR10)
    assert copy(source, tmp_path / f"b{suffix}", codec=codec).not_carried == []
    old, new = frames_in(source)[0], frames_in(tmp_path / f"b{suffix}")[0]
    assert (new.format.name, {tag: getattr(new, tag) for tag in HDR10}) == ("yuv420p10le", HDR10)
    assert bytes(new.side_data["CONTENT_LIGHT_LEVEL"]) == bytes(old.side_data["CONTENT_LIGHT_LEVEL"])
    old_terms, new_terms = (np.frombuffer(f.side_data["MASTERING_DISPLAY_METADATA"], "i")[:20] for f in (old, new))
    assert new_terms[::2] / new_terms[1::2] == pytest.approx(old_terms[::2] / old_terms[1::2], abs=1e-4)


@pytest.mark.parametrize("codec", ["h264", "hevc", "av1", "vp9"])
@pytest.mark.parametrize("frames", [1, 2, 150])
def test_any_length(tmp_path, codec, frames):
    source = write_clip(tmp_path / "a.mp4", frames=frames)
    copy(source, tmp_path / "b.mp4", codec=codec, preset="superfast")
    assert times_in(tmp_path / "b.mp4") == times_in(source)


@pytest.mark.parametrize(("encoder", "suffix"), [("ffv1", ".mkv"), ("libvpx-vp9", ".webm"), ("libx264", ".mkv")])
@pytest.mark.parametrize("ratio", [Fraction(10, 11), Fraction(2)])
def test_matroska_states_the_pixel_aspect(tmp_path, encoder, suffix, ratio):
    shape, named = {"sample_aspect_ratio": ratio}, lambda _, video: video.metadata.update(title="Main")
    source = write_clip(tmp_path / "a.mp4", encoder, audio="libopus", settings=shape, prepare=named)
    assert copy(source, tmp_path / f"b{suffix}").not_carried == []
    copy(tmp_path / f"b{suffix}", tmp_path / f"c{suffix}")
    with av.open(tmp_path / f"c{suffix}", options={"err_detect": "crccheck+explode"}) as container:
        assert (container.streams[0].sample_aspect_ratio, len(list(container.decode(video=0)))) == (ratio, 10)
        assert "Main" in container.streams[0].metadata.values()


@pytest.mark.parametrize("codec", ["h264", "hevc", "vp8", "vp9", "av1", "mpeg2video", "mpeg4"])
def test_keyframes_stay_where_the_source_has_them(tmp_path, codec):
    parts = [write_clip(tmp_path / "a.h264", frames=frames).read_bytes() for frames in (7, 1, 22, 40)]
    (tmp_path / "a.h264").write_bytes(b"".join(parts))
    copy(tmp_path / "a.h264", tmp_path / "b.mkv", codec=codec, preset="superfast")
    assert keyframes_in(tmp_path / "b.mkv") == [0, 7, 8, 30]


def test_a_mastering_codec_does_not_make_every_frame_a_keyframe(tmp_path):
    copy(write_clip(tmp_path / "a.mkv", "ffv1", options={"g": "1"}), tmp_path / "b.mp4", codec="h264")
    assert keyframes_in(tmp_path / "b.mp4") == [0]


def test_a_lower_crf_means_higher_quality_for_amf_too():
    levels = [Encoding(crf=crf).options(ENCODERS["h264_amf"], {})["qvbr_quality_level"] for crf in (1, 18, 51)]
    assert levels == ["51", "34", "1"]


def test_hevc_is_tagged_for_apple_players(tmp_path):
    copy(write_clip(tmp_path / "a.mkv", "libx265", frames=4), tmp_path / "b.mp4")
    with av.open(tmp_path / "b.mp4") as container:
        assert container.streams[0].codec_context.codec_tag == "hvc1"


@pytest.mark.parametrize(
    ("name", "encoder", "pixel_format"),
    [
        ("a.webm", "libvpx-vp9", "yuva420p"),
        ("a.webm", "libvpx", "yuva420p"),
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("a.mov", "qtrle", "argb"),
    ],
)
@pytest.mark.parametrize("suffix", [None, ".mkv", ".mov"])
def test_alpha(tmp_path, name, encoder, pixel_format, suffix):
    source = write_clip(tmp_path / name, encoder, pixel_format, frames=2)
    output = tmp_path / f"b{suffix or source.suffix}"
    mark(source, output, residual())
    alpha = next(read_pictures(output)).frame.to_ndarray(format="rgba")[..., 3]
    assert np.abs(alpha - np.linspace(0, 255, 96)).max() < 6


def test_alpha_is_never_dropped(tmp_path):
    source = write_clip(tmp_path / "a.webm", "libvpx-vp9", "yuva420p", frames=2)
    with pytest.raises(InputError, match=r"cannot hold yuva420p samples.*choose another codec"):
        copy(source, tmp_path / "b.mkv", codec="h264")


@pytest.mark.parametrize(("suffix", "codec"), [(".mp4", None), (".mkv", "hevc"), (".ts", "mpeg2video")])
def test_captions_in_the_bitstream(tmp_path, suffix, codec):
    def with_caption(packet):
        payload = b"\xb5\x00\x31GA94\x03\x41\xff" + CAPTION + b"\xff"
        sei = b"\0\0\0\1\x06\x04" + bytes([len(payload)]) + payload + b"\x80"
        data = bytes(packet)
        at = data.index(b"\0\0\1\x65" if packet.is_keyframe else b"\0\0\1\x41")
        captioned = packet_for(packet.stream, data[:at] + sei + data[at:], packet.pts // 90, 40)
        captioned.is_keyframe = packet.is_keyframe
        return captioned

    source = remux(write_clip(tmp_path / "a.ts", options={"bf": "0"}), tmp_path / "cc.ts", with_caption)
    copy(source, tmp_path / f"b{suffix}", codec=codec)
    assert [bytes(frame.side_data["A53_CC"]) for frame in frames_in(tmp_path / f"b{suffix}")] == [CAPTION] * 10
    with pytest.raises(InputError, match=r"cannot hold the captions.*write it as \.ts"):
        copy(source, tmp_path / "c.webm")


@pytest.mark.parametrize(
    ("name", "encoder", "pixel_format"),
    [
        ("a.mp4", "libx264", "yuv420p"),
        ("a.mp4", "libx264", "yuvj420p"),
        ("a.mp4", "libx265", "yuv420p10le"),
        ("a.webm", "libvpx-vp9", "yuv420p"),
        ("a.mp4", "libsvtav1", "yuv420p10le"),
        ("a.mov", "prores_ks", "yuv422p10le"),
        ("a.mkv", "ffv1", "gbrp16le"),
        ("a.mov", "png", "rgb48be"),
    ],
)
def test_lossless_is_lossless(tmp_path, name, encoder, pixel_format):
    source = write_clip(tmp_path / name, encoder, pixel_format, frames=3)
    copy(source, tmp_path / f"b{source.suffix}", lossless=True)
    assert samples_in(tmp_path / f"b{source.suffix}") == samples_in(source)


def test_defaults_and_settings_reach_the_encoder(tmp_path):
    source = write_clip(tmp_path / "a.mp4")
    copy(source, tmp_path / "b.mp4")
    copy(source, tmp_path / "c.mp4", crf=30.5, preset="ultrafast")
    assert all(word in (tmp_path / "b.mp4").read_bytes() for word in (b"crf=18.0", b"subme=7", b"sliced_threads=0"))
    assert all(word in (tmp_path / "c.mp4").read_bytes() for word in (b"crf=30.5", b"subme=0"))


def test_another_codec_is_chosen_when_the_container_or_a_crf_demands_it(tmp_path):
    source = write_clip(tmp_path / "a.mov", "prores_ks", "yuv422p10le", frames=2)
    assert copy(source, tmp_path / "b.mp4").codec == copy(source, tmp_path / "b.mov", crf=20).codec == "h264"
    assert frames_in(tmp_path / "b.mp4")[0].format.name == "yuv422p10le"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"codec": "divx"}, "unknown codec 'divx'; choose from h264"),
        ({"preset": "quick"}, "unknown preset 'quick'; choose from ultrafast"),
        ({"crf": 60}, "CRF 60 is out of range for libx264: 0 to 51"),
        ({"crf": float("nan")}, "out of range"),
        ({"crf": 20, "lossless": True}, "exclude each other"),
        ({"codec": "av1", "lossless": True}, "has no lossless mode"),
        ({"codec": "prores"}, r"does not go in \.mp4.*write it as \.mkv"),
    ],
)
def test_bad_settings(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        copy(write_clip(tmp_path / "a.mp4", frames=1), tmp_path / "b.mp4", **settings)


def test_a_hardware_encoder_works_or_is_refused_before_any_work(tmp_path):
    source, output = write_clip(tmp_path / "a.mp4", size=(256, 256), frames=2), tmp_path / "b.mp4"
    try:
        assert copy(source, output, codec="h264_nvenc").frames == [2]
    except InputError as error:
        assert "h264_nvenc does not open here" in str(error)
        assert list(tmp_path.iterdir()) == [source]
