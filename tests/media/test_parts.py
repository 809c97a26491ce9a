"""A file that is cut, encoded in parts and joined, against the same file rewritten in a single pass."""

import io
import json
import os
import re
import shutil
import subprocess
import threading
from fractions import Fraction
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate, cycle, islice, pairwise

import av
import cv2
import numpy as np
import pytest

from flowmark.errors import DamagedMediaError
from flowmark.media.parts.cutting import IndivisibleError, cut
from flowmark.media.parts.encoding import encode_part
from flowmark.media.parts.joining import join_parts
from flowmark.media.parts.large_files import SharedFile
from flowmark.media.parts.part_file import BrokenPartError, PartEnd, read_records, write_record
from flowmark.media.reader import read_pictures
from flowmark.media.reading.source import Source
from flowmark.media.rewrite import Encoding, rewrite
from tests.footage import frames_of, write_video
from tests.media.clips import SHORT_GOPS, add_subtitles, copied_packets, frames_in, remux, residual, write_clip

OPEN_H264 = SHORT_GOPS | {"x264-params": "open-gop=1:b-adapt=0:bframes=3"}
OPEN_HEVC = {"x265-params": "log-level=none:keyint=10:min-keyint=10:scenecut=0:open-gop=1:b-adapt=0:pools=1"}
UNEVEN_MS = list(accumulate(islice(cycle([40, 17, 90, 33, 5, 61, 40]), 39), initial=0))
PART_SECONDS = 0.5


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("FLOWMARK_CODEC_THREADS", "1")


def unchanged(_picture):
    pass


def encoded_parts(source, cutting, changes=(unchanged,)):
    """The bytes of each part, for each change. The last part is made first."""
    made = [[io.BytesIO() for _ in cutting.parts] for _ in changes]
    for number, part in reversed(list(enumerate(cutting.parts))):
        files = [each[number] for each in made]
        encode_part(Source.of(source), cutting, part, list(zip(changes, files, strict=True)))
        for file in files:
            write_record(file, PartEnd(0))
    return made


def joined(source, cutting, files, destination):
    records = (record for file in files for record in read_records(file) if not isinstance(record, PartEnd))
    with SharedFile("draft", destination.open("w+b"), lambda: None) as draft:
        return join_parts(Source.of(source), cutting, records, draft)


def described(path):
    """All but the pictures' own bytes."""
    with av.open(f"file:{path}") as container:
        tags = [dict(each.metadata) for each in (container, *container.streams)]
        tags = [{key: value for key, value in each.items() if "uid" not in key and "umid" not in key} for each in tags]
        streams = [(each.type, each.start_time, each.duration, each.disposition) for each in container.streams]
        video = container.streams.video[0]
        shape = (video.codec_context.name, video.codec_context.pix_fmt, video.sample_aspect_ratio)
        header = (tags, streams, shape, container.chapters(), container.duration)
        times = sorted((each.pts, each.is_keyframe) for each in container.demux(video) if each.size)
    return header, times, copied_packets(path)


def errors(path, source):
    pairs = zip(frames_in(path), frames_in(source), strict=True)
    return np.array([cv2.absdiff(*(each.to_ndarray(format="rgb24") for each in pair)).mean() for pair in pairs])


def assert_joins_as_a_single_pass(source, suffix=None, **encoding):
    suffix, settings = suffix or source.suffix, Encoding(**encoding)
    whole, parted = source.with_name(f"whole{suffix}"), source.with_name(f"parted{suffix}")
    cutting = cut(Source.of(source), suffix, settings, PART_SECONDS)

    result = joined(source, cutting, encoded_parts(source, cutting)[0], parted)

    assert len(cutting.parts) >= 3
    assert result == rewrite(source, whole, lambda: unchanged, settings)
    assert described(parted) == described(whole)
    assert (errors(parted, source) <= 1.3 * errors(whole, source).max()).all()
    return parted


def tagged(container, video):
    container.metadata["title"] = "Reel 1"
    video.metadata["language"] = "fra"
    video.set_display_rotation(90)
    container.set_chapters([{"id": 1, "start": 0, "end": 25, "time_base": video.average_rate**-1, "metadata": {}}])


CLIPS = {
    "open-h264.mp4": {
        "options": OPEN_H264,
        "audio": "aac",
        "prepare": tagged,
        "muxer_options": {"movflags": "faststart"},
    },
    "open-h264.mkv": {"options": OPEN_H264, "audio": "libopus", "prepare": add_subtitles},
    "open-h264.ts": {"options": OPEN_H264, "audio": "mp2"},
    "open-hevc.mov": {"codec": "libx265", "pixel_format": "yuv420p10le", "options": OPEN_HEVC},
    "open-hevc.ts": {"codec": "libx265", "options": OPEN_HEVC},
    "uneven.mp4": {"options": OPEN_H264, "times_ms": UNEVEN_MS, "audio": "aac"},
    "uneven.mkv": {"options": SHORT_GOPS, "times_ms": UNEVEN_MS, "settings": {"sample_aspect_ratio": Fraction(4, 3)}},
    "fragments.mp4": {"options": SHORT_GOPS, "audio": "aac", "muxer_options": {"movflags": "frag_keyframe+empty_moov"}},
    "intra.mp4": {"options": {"g": "1"}},
    "rgb.mkv": {"codec": "libx264rgb", "pixel_format": "rgb24", "options": SHORT_GOPS},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "10", "cpu-used": "8"}},
    "vp8.webm": {"codec": "libvpx", "options": {"g": "10"}},
    "av1.mp4": {"codec": "libsvtav1", "options": {"g": "10"}},
    "prores.mov": {"codec": "prores_ks", "pixel_format": "yuv422p10le", "audio": "pcm_s16le"},
    "dnxhr.mxf": {"codec": "dnxhd", "pixel_format": "yuv422p", "size": (256, 128), "options": {"profile": "dnxhr_lb"}},
    "cineform.mov": {"codec": "cfhd", "pixel_format": "yuv422p10le"},
    "dv.avi": {"codec": "dvvideo", "size": (720, 576)},
    "mjpeg.avi": {"codec": "mjpeg", "pixel_format": "yuvj420p", "audio": "pcm_s16le"},
    "ffv1.mkv": {"codec": "ffv1", "options": {"g": "1"}},
    **{f"{name}.avi": {"codec": name, "pixel_format": "yuv422p"} for name in ("huffyuv", "ffvhuff", "utvideo")},
    "magicyuv.avi": {"codec": "magicyuv"},
    "raw.avi": {"codec": "rawvideo"},
    "v210.mov": {"codec": "v210", "pixel_format": "yuv422p10le"},
    **{f"{name}.mov": {"codec": name, "pixel_format": "rgb24"} for name in ("png", "qtrle")},
}


@pytest.mark.parametrize("name", CLIPS)
def test_a_joined_file_is_that_of_a_single_pass(name, tmp_path):
    assert_joins_as_a_single_pass(write_clip(tmp_path / name, frames=40, **CLIPS[name]))


@pytest.mark.parametrize("name", ["open-h264.mp4", "open-h264.ts", "open-hevc.mov", "uneven.mp4"])
def test_every_part_decodes_exactly_the_sources_frames(name, tmp_path):
    source = write_clip(tmp_path / name, frames=40, **CLIPS[name])
    with av.open(source) as container:
        order = [(packet.is_keyframe, packet.pts) for packet in container.demux(video=0) if packet.size]
    assert any(keyframe and later < pts for (keyframe, pts), (_, later) in pairwise(order))
    assert not errors(assert_joins_as_a_single_pass(source, lossless=True, preset="ultrafast"), source).any()


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_frames_at_a_seam_are_no_worse_than_in_a_single_pass(codec, sample_clip, tmp_path):
    footage = frames_of(sample_clip, 100, (192, 108))[50:]
    source = write_video(tmp_path / "a.mp4", footage, preset="ultrafast", crf="10", **SHORT_GOPS)
    parted = assert_joins_as_a_single_pass(source, codec=codec)
    assert (errors(parted, source) < 1.2 * errors(tmp_path / "whole.mp4", source)).all()


def test_another_container_codec_and_interval_of_keyframes(tmp_path):
    source = write_clip(tmp_path / "a.ts", "mpeg2video", frames=50, options={"g": "9", "bf": "2"}, audio="mp2")
    parted = assert_joins_as_a_single_pass(source, ".mkv", codec="h264", keyframe_seconds=0.28)
    assert [number for number, frame in enumerate(frames_in(parted)) if frame.key_frame] == list(range(0, 50, 7))


def test_frames_that_an_edit_list_hides_are_not_counted(tmp_path):
    def earlier(packet):
        shift = round(0.16 / packet.time_base)
        packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
        return packet

    source = remux(write_clip(tmp_path / "a.mp4", frames=44, options=OPEN_H264), tmp_path / "trimmed.mp4", earlier)
    assert len(frames_in(assert_joins_as_a_single_pass(source))) == 40


def test_alpha_is_joined(tmp_path):
    source = write_clip(tmp_path / "a.webm", "libvpx", "yuva420p", frames=40, options={"g": "10"})
    assert_joins_as_a_single_pass(source)
    before, after = (
        [each.frame.to_ndarray(format="rgba")[..., 3] for each in read_pictures(path)]
        for path in (source, tmp_path / "parted.webm")
    )
    assert np.ptp(before) > 200 and np.abs(np.subtract(before, after, dtype=float)).mean() < 1


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_a_mastering_codec_becomes_one_with_gops(codec, tmp_path):
    source = write_clip(tmp_path / "a.mkv", "ffv1", frames=40, options={"g": "1"})
    cutting = cut(Source.of(source), ".mp4", Encoding(codec, lossless=True), PART_SECONDS)
    joined(source, cutting, encoded_parts(source, cutting)[0], tmp_path / "parted.mp4")
    assert len(cutting.parts) == 3 and not errors(tmp_path / "parted.mp4", source).any()


def test_copies_from_one_decoding_do_not_see_each_others_changes(tmp_path):
    source = write_clip(tmp_path / "a.mp4", frames=30, options=OPEN_H264)
    cutting = cut(Source.of(source), ".mp4", Encoding(lossless=True), PART_SECONDS)
    changes = [lambda picture, levels=levels: picture.add(residual(levels)) for levels in (6, -6, 0)]
    for change, files in zip(changes, encoded_parts(source, cutting, changes), strict=True):
        joined(source, cutting, files, tmp_path / "parted.mp4")
        rewrite(source, tmp_path / "whole.mp4", lambda change=change: change, cutting.settings, overwrite=True)
        assert not errors(tmp_path / "parted.mp4", tmp_path / "whole.mp4").any()


def two_recordings(path):
    path.write_bytes(2 * write_clip(path, frames=20, options=SHORT_GOPS).read_bytes())
    return path


def changing_size(path):
    first = write_clip(path, frames=20, options=SHORT_GOPS).read_bytes()
    later = write_clip(path, size=(64, 48), times_ms=list(range(800, 1600, 40)), options=SHORT_GOPS).read_bytes()
    path.write_bytes(first + later)
    return path


@pytest.mark.parametrize(
    ("name", "make", "encoding"),
    [
        ("one-gop.mp4", lambda path: write_clip(path, frames=40, options={"sc_threshold": "0"}), {}),
        ("rate.mp4", lambda path: write_clip(path, frames=40, options=SHORT_GOPS), {"bitrate": 100_000}),
        ("mpeg2.ts", lambda path: write_clip(path, "mpeg2video", frames=40), {}),
        ("live.mkv", lambda path: write_clip(path, frames=400, options=SHORT_GOPS, muxer_options={"live": "1"}), {}),
        ("refresh.mp4", lambda path: write_clip(path, frames=40, options=SHORT_GOPS | {"intra-refresh": "1"}), {}),
        ("spliced.ts", two_recordings, {}),
        ("resized.ts", changing_size, {}),
    ],
)
def test_what_cannot_be_joined_is_left_to_a_single_pass(name, make, encoding, tmp_path):
    source = make(tmp_path / name)
    with pytest.raises(IndivisibleError):
        encoded_parts(source, cut(Source.of(source), source.suffix, Encoding(**encoding), 0.3))


def test_false_keyframes_are_noticed_at_the_seam(tmp_path):
    def flagged(packet):
        packet.is_keyframe = True
        return packet

    still = np.full((64, 96, 3), 200, np.uint8)
    frames = [av.VideoFrame.from_ndarray(np.where(np.arange(64)[:, None, None] == row, 0, still)) for row in range(40)]
    honest = write_video(tmp_path / "a.mov", frames, "qtrle", pixel_format="rgb24", g="100")
    source = remux(honest, tmp_path / "b.mov", flagged)
    cutting = cut(Source.of(source), ".mov", Encoding(), PART_SECONDS)
    with pytest.raises(IndivisibleError, match="depends on earlier ones"):
        joined(source, cutting, encoded_parts(source, cutting)[0], tmp_path / "parted.mov")


def test_a_truncated_source_is_refused_before_any_part(tmp_path):
    source = write_clip(tmp_path / "a.mp4", frames=40, **CLIPS["open-h264.mp4"])
    source.write_bytes(source.read_bytes()[:-300])
    with pytest.raises(DamagedMediaError):
        cut(Source.of(source), ".mp4", Encoding(), PART_SECONDS)


def test_any_cut_or_altered_byte_of_a_part_is_noticed(tmp_path):
    source = write_clip(tmp_path / "a.mp4", frames=30, options=SHORT_GOPS)
    data = encoded_parts(source, cut(Source.of(source), ".mp4", Encoding(), PART_SECONDS))[0][1].getvalue()
    for at in range(0, len(data), 7):
        for broken in (data[:at], data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :]):
            with pytest.raises(BrokenPartError):
                list(read_records(io.BytesIO(broken)))


@pytest.fixture(scope="module")
def for_players(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("players"), []
    for name in ("open-h264.mp4", "uneven.mp4", "vp9.webm", "av1.mp4", "open-hevc.ts"):
        source = write_clip(folder / name, frames=40, **CLIPS[name])
        cutting = cut(Source.of(source), source.suffix, Encoding(), PART_SECONDS)
        joined(source, cutting, encoded_parts(source, cutting)[0], folder / f"parted-{name}")
        made.append(folder / f"parted-{name}")
    return made


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg on PATH")
def test_ffmpeg_plays_every_frame_without_complaint(for_players):
    for path in for_players:
        command = ["ffmpeg", "-v", "warning", "-err_detect", "explode", "-i", path, "-an", "-fps_mode", "passthrough"]
        done = subprocess.run(
            [*command, "-enc_time_base", "1/1000", "-f", "framecrc", "-"], capture_output=True, text=True
        )
        assert (done.returncode, done.stderr, done.stdout.count("\n0,")) == (0, "", 40), path


# The server holds the image back, so that the page is not loaded until the videos have played.
PLAYER = """<pre></pre><img src=held><script>
const played = name => new Promise(resolve => {
  const video = Object.assign(document.createElement("video"), {src: name, muted: true, autoplay: true});
  video.onended = video.onerror = () =>
    resolve([video.error?.message, video.getVideoPlaybackQuality().totalVideoFrames]);
  document.body.append(video);
});
Promise.all(NAMES.map(played)).then(results => {
  document.querySelector("pre").textContent = JSON.stringify(results);
  fetch("played");
});
</script>"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_plays_every_frame(for_players, tmp_path):
    names, folder, played = [path.name for path in for_players[:-1]], for_players[0].parent, threading.Event()
    (folder / "index.html").write_text(PLAYER.replace("NAMES", json.dumps(names)))

    class Pages(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/played":
                played.set()
            if self.path == "/held":
                played.wait(100)
            super().do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Pages, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [
            *("chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
            *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
            *("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"--user-data-dir={tmp_path}"),
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
            *("--dump-dom", f"http://127.0.0.1:{server.server_port}/"),
        ]
        page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
        server.shutdown()
    assert json.loads(re.search("<pre>(.*?)</pre>", page)[1]) == [[None, 40]] * len(names)
