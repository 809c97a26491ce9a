import hashlib
import io
import json
import subprocess
from fractions import Fraction

import av
import numpy as np
import pytest

import flowmark
from flowmark import Encoding, InputError
from flowmark.errors import DamagedMediaError, UnreadableMarkError
from flowmark.ledger import open_ledgers
from flowmark.media import pipes
from tests.footage import frames_of, write_video
from tests.media.clips import (
    SHORT_GOPS,
    Pipe,
    add_subtitles,
    copied_packets,
    frames_in,
    scene,
    stream,
    times_in,
    write_clip,
)
from tests.test_commands import FLOWMARK

ID = "00112233aabbccdd"
FAST = Encoding(preset="veryfast")
FRAGMENTS = {"movflags": "frag_keyframe+empty_moov"}


@pytest.fixture(scope="module")
def footage(sample_clip):
    return frames_of(sample_clip, 72, (480, 270))


@pytest.fixture(scope="module")
def clip(footage, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("clip") / "clip.mkv", footage[:30])


@pytest.fixture
def embed(key, model):
    return lambda *files, **options: flowmark.embed(
        *files, **{"id": ID, "encoding": FAST} | options, key=key, model=model
    )


def streamable(path, **options):
    fragments = FRAGMENTS if path.suffix == ".mp4" else None
    return write_clip(path, **{"frames": 30, "options": SHORT_GOPS, "audio": "aac"} | options, muxer_options=fragments)


@pytest.mark.parametrize("after", [".mkv", ".ts", ".mp4"])
@pytest.mark.parametrize("before", [".mkv", ".ts", ".mp4"])
def test_frames_times_and_sound_pass_between_any_two_containers(before, after, tmp_path):
    source = streamable(tmp_path / f"in{before}")
    result = stream(source, output := tmp_path / f"out{after}")
    assert result.frames == [30] and not result.not_carried
    (old_sound,), (sound,) = copied_packets(source), copied_packets(output)
    assert [data[-5:] for data, _ in sound] == [data[-5:] for data, _ in old_sound]  # ADTS puts a header first.
    assert np.subtract(times_in(output), sound[0][1]) == pytest.approx(
        np.subtract(times_in(source), old_sound[0][1]), abs=0.002
    )
    with av.open(output) as container:
        assert sum(frame.samples for frame in container.decode(audio=0)) >= 48000 * 30 / 25


def test_what_a_header_holds_is_kept_and_what_is_lost_is_named(tmp_path):
    def prepare(container, video):
        container.metadata["title"] = "Final"
        return add_subtitles(container, video)

    shape = {"sample_aspect_ratio": Fraction(4, 3)}
    source = streamable(tmp_path / "in.mkv", codec="libvpx-vp9", settings=shape, prepare=prepare)
    assert not stream(source, tmp_path / "out.mkv").not_carried
    assert copied_packets(tmp_path / "out.mkv") == copied_packets(source)
    with pytest.raises(InputError, match=r"losing its subtitle track 2.*write it as \.mkv"):
        stream(source, tmp_path / "refused.ts")
    assert not (tmp_path / "refused.ts").read_bytes()

    titled = streamable(tmp_path / "titled.mkv", prepare=lambda container, _: container.metadata.update(title="Final"))
    assert stream(titled, tmp_path / "out.ts").not_carried == ["tag title"]


def test_a_track_that_begins_late_is_reported(tmp_path):
    silent = write_clip(tmp_path / "silent.ts", frames=250, options={"preset": "ultrafast"})
    joined = Pipe(silent.read_bytes() + streamable(tmp_path / "spoken.ts").read_bytes())
    result = stream(joined, tmp_path / "out.ts", preset="ultrafast")
    assert result.frames == [280] and "1 track that began after the others" in result.not_carried


@pytest.mark.parametrize("suffix", [".mkv", ".ts", ".mp4"])
def test_output_keeps_up_with_input_beyond_what_is_kept_of_either(suffix, tmp_path, monkeypatch):
    """Delay is counted in frames, so the machine's speed does not matter. Matroska has silent subtitles to wait for."""
    monkeypatch.setattr(pipes, "OPENING_BYTES", 60_000)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.delenv("FLOWMARK_CODEC_THREADS", raising=False)
    subtitles = add_subtitles if suffix == ".mkv" else None
    source = write_clip(
        tmp_path / f"in{suffix}",
        frames=200,
        options={"qp": "5", **SHORT_GOPS},
        audio="aac",
        prepare=subtitles,
        muxer_options=FRAGMENTS if suffix == ".mp4" else None,
    )
    output, pipe, progress = tmp_path / f"out{suffix}", Pipe(source.read_bytes()), []
    result = stream(pipe, output, lambda _: progress.append((pipe.taken, output.stat().st_size)), crf=1, preset="fast")

    def frames_within(path, sizes):
        with av.open(path) as container:
            return np.searchsorted([packet.pos for packet in container.demux(video=0) if packet.size], sizes)

    taken, sent = zip(*progress, strict=True)
    assert (frames_within(source, taken) - frames_within(output, sent)).max() < 50
    assert result.frames == [200] and not result.not_carried
    assert min(source.stat().st_size, output.stat().st_size) > 1.5 * pipes.OPENING_BYTES


@pytest.mark.parametrize("codec", ["h264", "hevc", "vp8", "vp9", "av1", "mpeg2video", "prores", "ffv1", "rawvideo"])
def test_the_watcher_sees_what_a_viewer_will(codec, tmp_path):
    source, seen = write_clip(tmp_path / "in.mkv", "ffv1"), []
    stream(
        source,
        tmp_path / "out.mkv",
        watch=lambda _, picture: seen.append(picture.frame),
        codec=codec,
        preset="ultrafast",
    )
    assert [*map(samples, seen)] == [*map(samples, frames_in(tmp_path / "out.mkv"))] and len(seen) == 10


def samples(frame):
    return frame.to_ndarray(format="gray").tobytes()


@pytest.mark.parametrize("suffix", [".mkv", ".ts", ".mp4"])
def test_a_stream_that_is_cut_off_is_not_taken_for_whole(suffix, tmp_path):
    data = streamable(tmp_path / f"in{suffix}").read_bytes()
    for end in np.random.default_rng(0).integers(len(data) // 2, len(data) - 300, 5):
        with pytest.raises(DamagedMediaError):
            stream(Pipe(data[:end]), tmp_path / f"out{end}{suffix}")


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ConnectionResetError])
def test_a_failure_while_waiting_for_input_is_not_taken_for_its_end(failure, clip, embed, tmp_path):
    with pytest.raises(failure):
        embed(Pipe(clip.read_bytes(), then=failure()), tmp_path / "out.mp4")
    assert not list(tmp_path.iterdir()) and not list(open_ledgers().rows())


def test_a_stream_is_recorded_before_it_is_sent_and_again_when_it_ends(clip, embed, key, model):
    class Listener(io.BytesIO):
        def write(self, data):
            if not self.tell():
                first_rows.extend(open_ledgers().rows())
            return super().write(data)

    first_rows, output = [], Listener()
    result = embed(Pipe(clip.read_bytes()), output, labels={"to": "Ann"})
    embed(clip, io.BytesIO(), id="ffeeddcc99887766", container="ts")

    assert [(row.id, row.status, row.labels) for row in first_rows] == [(ID, "pending", {"to": "Ann"})]
    piped, filed = sorted(open_ledgers().rows(), key=lambda row: row.time_ns)
    assert (piped.status, piped.frames, piped.margin) == ("marked", 30, result.margin)
    assert piped.source_sha256 == filed.source_sha256 == hashlib.sha256(clip.read_bytes()).hexdigest()
    assert (filed.status, filed.source) == ("marked", str(clip))
    verification = flowmark.verify(Pipe(output.getvalue()), key=key, model=model)
    assert (verification.verdict, verification.id) == ("intact", ID)


def test_a_pipe_is_marked_into_an_ordinary_file(clip, embed, key, model, tmp_path):
    first = embed(Pipe(clip.read_bytes()), tmp_path / "out.mov")
    assert flowmark.verify(tmp_path / "out.mov", key=key, model=model).verdict == "intact"
    second = embed(
        Pipe(write_video(tmp_path / "again.mkv", frames_of(tmp_path / "out.mov")).read_bytes()),
        io.BytesIO(),
        id=None,
        strength=2,
    )
    assert (first.previous_id, second.previous_id) == (None, ID)


@pytest.mark.slow
def test_a_faint_mark_is_strengthened_until_it_reads(footage, embed, key, model, tmp_path):
    source = write_video(tmp_path / "in.mkv", footage + footage[::-1] + footage[:48])
    for strength in (1.0, 0.8, 0.64, 0.5, 0.4):
        result = embed(source, output := io.BytesIO(), strength=strength, encoding=Encoding(preset="ultrafast", crf=26))
        if result.strength != strength:
            break
    assert result.strength > strength
    (tmp_path / "out.mkv").write_bytes(output.getvalue())
    assert flowmark.detect(tmp_path / "out.mkv", key=key, model=model, ledger=False).id == ID


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shown", "when"), [(64, "marking stopped at frame 6"), (8, "in any of the 80"), (0, "in any of the 80")]
)
def test_a_mark_that_never_reads_stops_the_stream_unless_the_picture_is_flat(shown, when, embed, tmp_path, monkeypatch):
    monkeypatch.setattr("flowmark.streaming._LOOKS_TO_RAISE", 1)
    monkeypatch.setattr("flowmark.streaming._LOOKS_TO_FAIL", 1)
    picture = scene() * (np.arange(64) < shown)[:, None, None]
    source = write_video(tmp_path / "in.mkv", [av.VideoFrame.from_ndarray(picture)] * 80)
    with pytest.raises(UnreadableMarkError, match=when):
        embed(source, io.BytesIO(), strength=0.01, encoding=Encoding(preset="ultrafast", crf=30))
    assert [row.status for row in open_ledgers().rows()] == ["pending"]


def test_what_cannot_be_streamed_is_refused_before_anything_is_sent(clip, embed, certificates, tmp_path):
    signer = flowmark.Signer.load(certificates.chain, certificates.key)
    for source, options, cause in [
        (Pipe(b""), {}, "is empty"),
        (Pipe(b"no video" * 500), {}, "is not a video"),
        (Pipe(b"\x89PNG\r\n\x1a\n" + bytes(99)), {}, "is a still"),
        (Pipe(write_clip(tmp_path / "a.mp4").read_bytes()), {}, "index at the end"),
        (clip, {"container": "avi"}, "one of mkv, webm, ts, mp4"),
        (clip, {"signer": signer}, "neither may be a pipe"),
    ]:
        with pytest.raises(InputError, match=cause):
            embed(source, output := io.BytesIO(), **options)
        assert not output.getvalue()
    with pytest.raises(InputError, match="losing its timing"):
        embed(Pipe(clip.read_bytes()), tmp_path / "out.avi")
    assert not list(open_ledgers().rows())


@pytest.mark.slow
def test_the_command_keeps_stdout_for_the_stream(clip, key, monkeypatch):
    monkeypatch.setenv("FLOWMARK_KEY", key.secret.hex())
    command = [
        *FLOWMARK,
        "embed",
        "-",
        "-",
        "--container",
        "mp4",
        "--bitrate",
        "1M",
        "--keyframe-seconds",
        "0.4",
        "--json",
    ]
    done = subprocess.run(command, input=clip.read_bytes(), capture_output=True, check=True)
    with av.open(io.BytesIO(done.stdout)) as container:
        assert [frame.key_frame for frame in container.decode()] == [True, *[False] * 9] * 3
    read = subprocess.run([*FLOWMARK, "verify", "-", "--json"], input=done.stdout, capture_output=True, check=True)
    assert json.loads(read.stdout)["id"] == json.loads(done.stderr)["id"]

    with subprocess.Popen([*FLOWMARK, "embed", clip, "-"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        _, complaint = process.stderr.read().decode().splitlines()
    assert (process.returncode, complaint) == (1, "flowmark: could not write the stream: Broken pipe")
