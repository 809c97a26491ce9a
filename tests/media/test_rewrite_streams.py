"""What a rewrite keeps beside the picture."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition
from PIL import Image

from flowmark.errors import DamagedMediaError, InputError
from flowmark.media.reader import is_still, read_pictures, video_tracks
from flowmark.media.rewrite import rewrite
from tests.media.clips import (
    add_subtitles,
    copied_packets,
    copy,
    frame_of,
    frames_in,
    packet_for,
    scene,
    times_in,
    write_clip,
)

CHAPTERS = [
    {"id": 1, "start": 0, "end": 200, "time_base": Fraction(1, 1000), "metadata": {"title": "Été"}},
    {"id": 2, "start": 200, "end": 400, "time_base": Fraction(1, 1000), "metadata": {"title": "Hiver"}},
]


def opened(path):
    return av.open(path, metadata_errors="surrogateescape")


@pytest.mark.parametrize(
    ("old", "new", "audio"),
    [
        (".mp4", ".mp4", "aac"),
        (".mp4", ".mkv", "aac"),
        (".mkv", ".mp4", "ac3"),
        (".mkv", ".mp4", "pcm_s16le"),
        (".mov", ".mov", "pcm_s24le"),
        (".mkv", ".mkv", "libopus"),
        (".ts", ".ts", "mp2"),
    ],
)
def test_audio_is_copied_and_stays_in_step(tmp_path, old, new, audio):
    source, output = write_clip(tmp_path / f"a{old}", audio=audio), tmp_path / f"b{new}"
    assert copy(source, output).not_carried == []
    (before,), (after,) = copied_packets(source), copied_packets(output)
    assert b"".join(data for data, _ in after) == b"".join(data for data, _ in before)
    assert after[0][1] == pytest.approx(before[0][1], abs=0.0011)
    assert times_in(output) == times_in(source)


@pytest.mark.parametrize("layout", ["2 channels", "3.0", "4.0", "quad", "5.0", "5.1", "5.1(side)", "7.1", "6 channels"])
def test_pcm_goes_in_mp4_or_is_refused_before_any_work(tmp_path, layout):
    def add_pcm(container, _video):
        stream = container.add_stream("pcm_s24le", 48000, layout=layout)
        return [packet_for(stream, bytes(range(144)) * stream.layout.nb_channels, duration_ms=1)]

    source = write_clip(tmp_path / ("a.mkv" if "channels" in layout else "a.mov"), prepare=add_pcm)
    if layout == "6 channels":
        with pytest.raises(InputError, match=r"audio track 1 \(pcm_s24le\); write it as \.mkv"):
            copy(source, tmp_path / "b.mp4")
    else:
        copy(source, tmp_path / "b.mp4")
        assert copied_packets(tmp_path / "b.mp4") == copied_packets(source)


def test_joined_transport_streams_stay_in_step(tmp_path):
    part = write_clip(tmp_path / "a.ts", frames=25, audio="mp2").read_bytes()
    (tmp_path / "joined.ts").write_bytes(part * 3)
    assert copy(tmp_path / "joined.ts", tmp_path / "b.mkv").frames == [75]
    assert copied_packets(tmp_path / "b.mkv")[0][-1][1] == pytest.approx(times_in(tmp_path / "b.mkv")[-1], abs=0.06)


def test_subtitles_fonts_chapters_tags_and_dispositions(tmp_path):
    def furnish(container, video):
        container.metadata.update(title="Caf\udce9", PROJECT="Nord")  # The title is Latin-1, not UTF-8.
        container.set_chapters(CHAPTERS)
        video.metadata["title"] = "Main"
        packets = add_subtitles(container, video)
        container.add_attachment("font.ttf", "font/ttf", b"glyphs")
        return packets

    source, output = write_clip(tmp_path / "a.mkv", audio="flac", prepare=furnish), tmp_path / "b.mkv"
    assert copy(source, output).not_carried == []
    assert copied_packets(output) == copied_packets(source)
    with opened(source) as old, opened(output) as new:
        assert (new.metadata["title"], new.metadata["PROJECT"]) == ("Caf\udce9", "Nord")
        assert new.chapters() == old.chapters()
        video, _, subtitles, font = new.streams
        assert video.metadata["title"] == "Main"
        assert (subtitles.language, subtitles.disposition) == ("fra", Disposition.forced)
        assert (font.name, font.mimetype, font.data) == ("font.ttf", "font/ttf", b"glyphs")


@pytest.mark.parametrize(("old", "new"), [(".mp4", ".mp4"), (".mp4", ".mkv"), (".mkv", ".mp4"), (".mov", ".mp4")])
def test_chapters_timecode_and_vendor_tags_cross_containers(tmp_path, old, new):
    def furnish(container, video):
        container.metadata.update({"title": "Reel", "com.example.camera": "A"})
        container.set_chapters(CHAPTERS)
        video.metadata["timecode"] = "10:00:00:05"

    options = {"movflags": "use_metadata_tags+faststart"}
    source = write_clip(tmp_path / f"a{old}", audio="ac3", prepare=furnish, muxer_options=options)
    assert copy(source, tmp_path / f"b{new}").not_carried == []
    with opened(tmp_path / f"b{new}") as container:
        tags = {key.lower(): value for key, value in (container.metadata | container.streams[0].metadata).items()}
        assert (tags["title"], tags["com.example.camera"], tags["timecode"]) == ("Reel", "A", "10:00:00:05")
        assert [(each["metadata"]["title"], each["start"] * each["time_base"]) for each in container.chapters()] == [
            ("Été", 0),
            ("Hiver", Fraction(1, 5)),
        ]
        assert len(container.streams.data) == (2 if new == ".mp4" else 0)
    if ".mkv" not in (old, new):
        data = (tmp_path / f"b{new}").read_bytes()
        assert data.index(b"moov") < data.index(b"mdat")


@pytest.mark.parametrize(("old", "new"), [(".mp4", ".mp4"), (".mp4", ".mkv"), (".mkv", ".mp4"), (".mkv", ".mkv")])
def test_cover_art_is_copied_and_not_marked(tmp_path, old, new):
    file = io.BytesIO()
    Image.fromarray(scene()).save(file, "JPEG")

    def add_cover(container, _video):
        if old == ".mkv":
            container.add_attachment("cover.jpg", "image/jpeg", file.getvalue())
            return None
        cover = container.add_mux_stream("mjpeg", width=96, height=64)
        cover.disposition = Disposition.attached_pic
        return [packet_for(cover, file.getvalue())]

    output = tmp_path / f"b{new}"
    result = copy(write_clip(tmp_path / f"a{old}", prepare=add_cover), output)
    assert (result.frames, result.not_carried, video_tracks(output)) == ([10], [], [0])
    with opened(output) as container:
        assert bytes(next(container.demux(video=1))) == file.getvalue()


@pytest.mark.parametrize("suffix", [".mov", ".mp4"])
def test_timed_metadata_keeps_its_own_description(tmp_path, suffix):
    def add_telemetry(container, _video):
        stream = container.add_data_stream("bin_data")
        stream.time_base = Fraction(1, 1000)
        return [packet_for(stream, b"north", 0), packet_for(stream, b"south", 200)]

    source, output = write_clip(tmp_path / "a.mp4", prepare=add_telemetry), tmp_path / f"b{suffix}"
    source.write_bytes(source.read_bytes().replace(b"gpmd", b"mebx"))  # A type that FFmpeg cannot write.
    assert copy(source, output).not_carried == []
    assert copied_packets(output) == [[(b"north", 0), (b"south", 0.2)]]
    assert b"mebx" in output.read_bytes()
    with pytest.raises(InputError, match=r"its data track 1 .*write it as \.mp4"):
        copy(source, tmp_path / "c.mkv")


def test_every_video_track_gets_its_own_marker(tmp_path):
    def add_second(container, _video):
        second = container.add_stream("libx264", 10, width=64, height=48)
        container.start_encoding()
        return [packet for _ in range(4) for packet in second.encode(frame_of("yuv420p", 64, 48))] + second.encode()

    seen = []

    def make_marker():
        seen.append([])
        widths = seen[-1]
        return lambda picture: widths.append(picture.frame.width)

    source, output = write_clip(tmp_path / "a.mp4", audio="aac", prepare=add_second), tmp_path / "b.mp4"
    assert rewrite(source, output, make_marker).frames == [10, 4]
    assert seen == [[96] * 10, [64] * 4]
    assert video_tracks(output) == [0, 2]
    assert times_in(output, 1) == times_in(source, 1)


@pytest.mark.parametrize(
    ("clip", "suffix", "lost"),
    [
        ({"prepare": add_subtitles}, ".mp4", r"subtitle track 1 \(subrip\)"),
        ({"audio": "aac"}, ".webm", r"audio track 1 \(aac\)"),
        ({"audio": "pcm_s16le"}, ".ts", r"audio track 1 \(pcm_s16le\)"),
        (
            {"prepare": lambda c, _: c.add_attachment("f.ttf", "font/ttf", b"f") and None},
            ".mov",
            r"attachment \(f.ttf\)",
        ),
        ({"prepare": lambda c, _: c.set_chapters(CHAPTERS)}, ".ts", "chapters"),
    ],
)
def test_a_container_that_would_lose_something_is_refused_before_any_work(tmp_path, clip, suffix, lost):
    source = write_clip(tmp_path / "a.mkv", **clip)
    with pytest.raises(InputError, match=rf"without losing its {lost}; write it as \.mkv instead"):
        rewrite(source, tmp_path / f"b{suffix}", lambda: pytest.fail("work began"))
    assert list(tmp_path.iterdir()) == [source]


def test_lost_tags_are_named(tmp_path):
    source = write_clip(tmp_path / "a.mkv", prepare=lambda container, _: container.metadata.update(PROJECT="Nord"))
    assert copy(source, tmp_path / "b.ts").not_carried == ["tag PROJECT"]


@pytest.mark.slow
def test_real_awkward_files(shared, tmp_path):
    slow = ("resolution_change.ivf", "variable_frame_rate.mp4", "no_duration_browser_recording.webm")
    for source in (shared / "awkward").iterdir():
        output = tmp_path / source.name
        if source.name == "truncated.mp4":
            with pytest.raises(DamagedMediaError, match="ends after 100,000 bytes"):
                copy(source, output)
        elif source.suffix not in (".md", ".csv") and source.name not in slow:
            assert copy(source, output, preset="ultrafast").not_carried == [], source.name
            assert np.abs(next(read_pictures(output)).grid() - next(read_pictures(source)).grid()).mean() < 1
            if not is_still(source):
                assert times_in(output) == times_in(source), source.name
                assert copied_packets(output) == copied_packets(source), source.name
    dolby = "hlg_dolby_vision_rotated.mov"
    before, after = (
        [bytes(frame.side_data["DOVI_RPU_BUFFER"]) for frame in frames_in(folder / dolby)]
        for folder in (shared / "awkward", tmp_path)
    )
    assert after == before
    assert b"dvvC" in (tmp_path / dolby).read_bytes()
