"""Whatever a file holds is kept or listed, and an ordinary file lists nothing."""

import re
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition

from flowmark.media.containers.boxes import join_boxes, split_boxes
from flowmark.media.reading.source import Source
from flowmark.media.writing.mpeg2 import RateLimit
from flowmark.media.writing.output import Output
from flowmark.media.writing.source_track import source_tracks
from tests.media.clips import copied_packets, copy, frames_in, packet_for, remux, times_in, write_clip

C2PA = bytes.fromhex("d8fec3d61b0e483c92975828877ec481")
FILM = Fraction(24000, 1001)


def lost(source, suffix=None, **encoding):
    return copy(source, source.with_name(f"b{suffix or source.suffix}"), **encoding).not_carried


def append(path, data):
    path.write_bytes(path.read_bytes() + data)
    return path


def with_box(data, path, box, skips=(0,) * 8):
    """Adds `box` within the boxes of `path`, each of which has a header of its own of `skips` bytes."""
    if not path:
        return data + join_boxes([box])
    return join_boxes(
        [
            (kind, each[: skips[0]] + with_box(each[skips[0] :], path[1:], box, skips[1:]) if kind == path[0] else each)
            for kind, each in split_boxes(data)
        ]
    )


def first_track(path):
    source = Source.of(path)
    with source.container() as container:
        track = source_tracks(source, container)[0]
        return track.headers.rate_limit, track.stream.codec_context.framerate


@pytest.mark.parametrize(
    ("name", "codec", "audio"),
    [
        ("a.mp4", "libx264", "aac"),
        ("a.mov", "libx264", "aac"),
        ("a.mkv", "libx264", "ac3"),
        ("a.webm", "libvpx", "libopus"),
        ("a.ts", "libx264", "ac3"),
        ("a.m2ts", "libx264", "ac3"),
        ("a.mpg", "mpeg2video", "mp2"),
        ("a.avi", "mpeg4", "ac3"),
        ("a.flv", "libx264", "aac"),
        ("a.mxf", "mpeg2video", "pcm_s16le"),
    ],
)
def test_an_ordinary_file_lists_nothing(tmp_path, name, codec, audio):
    source = write_clip(tmp_path / name, codec, audio=audio)
    assert {suffix: lost(source, suffix) for suffix in {source.suffix, ".mkv"}} == {source.suffix: [], ".mkv": []}


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize(
    ("path", "skips", "box", "label"),
    [
        ("", (), (b"uuid", C2PA + b"manifest"), "C2PA content credentials"),
        ("", (), (b"uuid", bytes(range(16))), "box uuid 000102030405060708090a0b0c0d0e0f"),
        ("", (), (b"sefd", b"vendor"), "box sefd"),
        ("moov trak", (0, 0), (b"novl", b"vendor"), "box moov/trak/novl"),
        ("moov trak mdia minf stbl stsd avc1", (0, 0, 0, 0, 0, 8, 78), (b"hfov", bytes(4)), "box moov/.*/stsd/hfov"),
    ],
)
def test_an_unknown_box_lists_itself(tmp_path, suffix, path, skips, box, label):
    source = write_clip(tmp_path / "a.mp4", frames=2)
    source.write_bytes(with_box(source.read_bytes(), path.encode().split(), box, skips))
    (entry,) = lost(source, suffix)
    assert re.fullmatch(label, entry)


def test_a_vendor_tag_is_listed_only_where_it_is_lost(tmp_path):
    source = write_clip(tmp_path / "a.mp4", frames=2)
    source.write_bytes(with_box(source.read_bytes(), [b"moov", b"udta"], (b"GPMF", b"camera")))
    assert (lost(source), lost(source, ".mkv")) == ([], ["box moov/udta/GPMF"])


def test_a_trailer_is_listed(tmp_path):
    assert lost(append(write_clip(tmp_path / "a.mp4", frames=2), b"\xff" * 2000)) == ["2,000 bytes after the last box"]


def test_an_unknown_matroska_element_lists_itself(tmp_path):
    source = write_clip(tmp_path / "a.mkv", frames=2, prepare=lambda container, _: container.metadata.update(title="T"))
    source.write_bytes(source.read_bytes().replace(b"\x7b\xa9\x81T", b"\x7b\xaa\x81T"))
    assert lost(source) == ["Matroska element 0x7baa"]


def test_an_unknown_avi_chunk_lists_itself(tmp_path):
    source = append(write_clip(tmp_path / "a.avi", "mpeg4", frames=2), b"_PMX\4\0\0\0<x/>")
    data = source.read_bytes()
    source.write_bytes(b"RIFF" + (len(data) - 8).to_bytes(4, "little") + data[8:])
    assert lost(source) == ["AVI chunk _PMX"]


def test_a_lost_flag_is_listed(tmp_path):
    def commentary(container, _video):
        container.streams.audio[0].disposition = Disposition.comment

    source = write_clip(tmp_path / "a.mkv", audio="aac", prepare=commentary)
    assert (lost(source), lost(source, ".flv")) == ([], ["flag comment of track 1"])


@pytest.fixture
def gopro(tmp_path):
    """A data track whose samples all last no time, beside chapters."""

    def furnish(container, _video):
        container.set_chapters(
            [{"id": 1, "start": 0, "end": 4, "time_base": Fraction(1, 10), "metadata": {"title": "A"}}]
        )
        stream = container.add_data_stream("bin_data")
        stream.time_base = Fraction(1, 1000)
        return [packet_for(stream, b"north", 0, 123), packet_for(stream, b"south", 123, 123)]

    source = write_clip(tmp_path / "a.mp4", prepare=furnish)
    durations = b"stts" + bytes(4) + (1).to_bytes(4) + (2).to_bytes(4)
    data = source.read_bytes().replace(b"gpmd", b"fdsc")
    assert durations + (123).to_bytes(4) in data
    source.write_bytes(data.replace(durations + (123).to_bytes(4), durations + bytes(4)))
    return source


def test_a_track_without_durations_is_kept(gopro, tmp_path):
    assert lost(gopro) == []
    assert [data for data, _ in copied_packets(tmp_path / "b.mp4")[0]] == [b"north", b"south"]
    assert b"fdsc" in (tmp_path / "b.mp4").read_bytes()


def test_a_track_that_was_meant_to_be_copied_but_did_not_arrive_is_listed(gopro, monkeypatch):
    monkeypatch.setattr(Output, "copy", lambda *_: None)
    (entry,) = lost(gopro)
    assert entry.startswith("data track 1 ")


@pytest.mark.parametrize(("name", "codec", "audio"), [("a.mpg", "mpeg2video", "mp2"), ("a.flv", "flv", "aac")])
def test_a_track_that_starts_late_is_kept(tmp_path, name, codec, audio):
    source, seconds = tmp_path / name, 100
    with av.open(source, "w", container_options={"max_interleave_delta": "1"}) as container:
        video, sound = container.add_stream(codec, 25, width=32, height=32), container.add_stream(audio, 44100)
        for number in range(0, 25 * (seconds + 1), 12):
            frame = av.VideoFrame.from_ndarray(np.full((48, 32), number % 251, np.uint8), "yuv420p")
            frame.pts, frame.time_base = number, Fraction(1, 25)
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
        tone = av.AudioFrame.from_ndarray(np.sin(np.arange(44100, dtype=np.float32) / 9)[None] / 4, "fltp", "mono")
        tone.sample_rate, tone.pts, tone.time_base = 44100, 44100 * seconds, Fraction(1, 44100)
        container.mux(sound.encode(tone) + sound.encode(None))
    if name == "a.flv":
        data = source.read_bytes()
        source.write_bytes(data[:4] + b"\1" + data[5:])  # A live recording's header need not announce sound.
    with av.open(source) as container:
        assert name == "a.flv" or not any(stream.sample_rate for stream in container.streams.audio)
    result = copy(source, tmp_path / "b.mkv", preset="ultrafast")
    assert (result.frames, result.not_carried) == ([len(frames_in(source))], [])
    assert copied_packets(tmp_path / "b.mkv")[0][0][1] == pytest.approx(seconds, abs=1)


@pytest.fixture
def broadcast(tmp_path):
    return write_clip(
        tmp_path / "a.ts",
        audio="mp2",
        prepare=lambda container, _: container.metadata.update(service_name="Télé Ω", service_provider="Example"),
        muxer_options={"mpegts_service_id": "4164", "mpegts_transport_stream_id": "7", "mpegts_pmt_start_pid": "99"},
    )


def test_a_service_keeps_its_name_and_number(broadcast, tmp_path):
    assert lost(broadcast) == []
    assert (tmp_path / "b.ts").read_bytes()[: 2 * 188] == broadcast.read_bytes()[: 2 * 188]  # The SDT and the PAT.
    assert lost(broadcast, ".mp4") == ["programme 4164 (Télé Ω, Example)"]


def test_other_tables_of_a_broadcast_are_listed(broadcast):
    append(broadcast, b"".join(b"\x47" + pid.to_bytes(2) + b"\x10" + b"\xff" * 184 for pid in (0x14, 0x777, 0x1FFF)))
    assert lost(broadcast) == ["time table (PID 0x14)", "packets (PID 0x777)"]


@pytest.mark.parametrize("suffix", [".mxf", ".ts", ".mov"])
@pytest.mark.parametrize("constant", [True, False])
def test_mpeg2_keeps_its_rate_and_gops(tmp_path, suffix, constant):
    options = {"b": "800k", "maxrate": "800k", "bufsize": "491520", "g": "12", "bf": "2", "gop_timecode": "10:00:00:05"}
    options |= {"minrate": "800k"} if constant else {"b": "100k", "qmin": "8"}
    source, output = write_clip(tmp_path / "a.mxf", "mpeg2video", frames=50, options=options), tmp_path / f"b{suffix}"
    assert lost(source, suffix) == (["tag timecode"] if suffix == ".ts" else [])
    assert first_track(output) == (RateLimit(800_000, 491_520, constant), 25)
    before, after = (
        [(frame.pict_type, frame.metadata.get("timecode")) for frame in frames_in(path)] for path in (source, output)
    )
    assert after == before
    assert frames_in(output)[0].metadata["timecode"] == "10:00:00:05"


@pytest.mark.parametrize(
    ("name", "codec", "options", "label"),
    [
        ("a.mp4", "libx264", {}, "constant bit rate"),
        ("a.mkv", "libx265", {}, "constant bit rate"),
        ("a.mpg", "mpeg1video", {"minrate": "800k"}, "constant bit rate of 0.8 Mb/s"),
    ],
)
def test_a_constant_rate_that_is_not_kept_is_listed(tmp_path, name, codec, options, label):
    source = write_clip(tmp_path / name, codec, options={"b": "800k", "maxrate": "800k", "bufsize": "327680"} | options)
    assert lost(source) == [f"{label} (video track 0)"]


@pytest.mark.parametrize("suffix", [".mp4", ".ts"])
@pytest.mark.parametrize(
    ("codec", "unit", "label"),
    [
        ("libx264", b"\x0c\xff\xff\x80", "constant bit rate"),
        ("libx265", b"\x4c\x01\xff\x80", "constant bit rate"),
        ("libx265", b"\x7e\x01\x02\x01\x80", "the Dolby Vision enhancement layer"),
    ],
)
def test_filler_and_an_enhancement_layer_are_listed(tmp_path, suffix, codec, unit, label):
    def with_unit(packet):
        longer = av.Packet(bytes(packet) + len(unit).to_bytes(4) + unit)
        for name in ("pts", "dts", "duration", "time_base", "is_keyframe"):
            setattr(longer, name, getattr(packet, name))
        return longer

    remux(write_clip(tmp_path / "plain.mp4", codec, frames=3), source := tmp_path / f"a{suffix}", with_unit)
    assert lost(source) == [f"{label} (video track 0)"]


def test_what_another_codec_cannot_keep_of_mpeg2_is_listed(tmp_path):
    options = {"b": "800k", "maxrate": "800k", "minrate": "800k", "bufsize": "491520", "gop_timecode": "10:00:00:05"}
    assert lost(write_clip(tmp_path / "a.ts", "mpeg2video", options=options), codec="h264") == [
        "timecode in the bitstream (video track 0)",
        "constant bit rate of 0.8 Mb/s (video track 0)",
    ]


def telecine(path, codec):
    """40 frames of film, flagged to be shown for three fields and two in turn."""
    with av.open(write_clip(path.with_suffix(".nut"), codec, frames=1)) as template, av.open(path, "w") as container:
        stream = container.add_stream_from_template(template.streams[0], opaque=True)
        encoder = av.CodecContext.create(codec, "w")
        encoder.width, encoder.height, encoder.pix_fmt = 96, 64, "yuv420p"
        encoder.framerate = Fraction(30000, 1001)
        encoder.options = {"bf": "0", "x264-params": "pic-struct=1:force-cfr=1"}
        frames = [av.VideoFrame.from_ndarray(np.full((96, 96), 5 * n, np.uint8), "yuv420p") for n in range(40)]
        encoder.time_base, fields = 1 / encoder.framerate, 0
        for number, packet in enumerate(packet for frame in [*frames, None] for packet in encoder.encode(frame)):
            data, repeats = bytearray(bytes(packet)), number % 2 == 0
            if codec == "libx264":
                data = data.replace(b"\6\1\1\4", b"\6\1\1" + (b"\x51" if repeats else b"\x32"))
            else:
                for header in re.finditer(rb"\0\0\x01\xb5[\x10-\x1f]", data):
                    data[header.end()] &= ~0x08  # progressive_sequence
                data[re.search(rb"\0\0\x01\xb5[\x80-\x8f]", data).end() + 2] |= 2 * repeats
            flagged = packet_for(stream, bytes(data))
            flagged.time_base, flagged.is_keyframe = Fraction(1001, 60000), packet.is_keyframe
            flagged.pts, flagged.dts, flagged.duration = fields, fields, 2 + repeats
            fields += 2 + repeats
            container.mux(flagged)
    return path


@pytest.mark.parametrize(("codec", "suffix"), [("mpeg2video", ".vob"), ("mpeg2video", ".mkv"), ("libx264", ".ts")])
def test_pulldown_is_listed_and_the_declared_rate_is_true(tmp_path, codec, suffix):
    source, output = telecine(tmp_path / "a.ts", codec), tmp_path / f"b{suffix}"
    assert lost(source, suffix) == ["pulldown flags, now 23.976 frames a second (video track 0)"]
    assert first_track(output)[1] == FILM
    with av.open(output) as container:
        assert container.streams.video[0].guessed_rate == FILM
    if suffix != ".vob":  # Which stores the times of only some frames.
        assert np.diff(times_in(output)) == pytest.approx([1 / FILM] * 39, abs=0.001)


@pytest.mark.slow
def test_real_files(shared, tmp_path):
    expected = {
        "c2pa_video.mp4": ["C2PA content credentials"],
        "gopro_track.mp4": [],
        "mxf_cbr.mxf": [],
        "ts_service.ts": [],
        "telecine.vob": ["pulldown flags, now 23.976 frames a second (video track 1)", "data track 0 (dvd_nav_packet)"],
    }
    for name, entries in expected.items():
        assert copy(shared / "reported" / name, tmp_path / name, preset="ultrafast").not_carried == entries
    assert len(copied_packets(tmp_path / "gopro_track.mp4")[0]) == 11
    assert first_track(tmp_path / "mxf_cbr.mxf") == (RateLimit(50_000_000, 17_825_792, True), 50)
    assert b"Example One" in (tmp_path / "ts_service.ts").read_bytes()
