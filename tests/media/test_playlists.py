import io
import os
import shutil
import socket
import threading

import av
import pytest

import flowmark
from flowmark import InputError
from flowmark.media.inputs import as_file
from tests.footage import frames_of, write_video
from tests.media.clips import SHORT_GOPS, copied_packets, frames_in, write_clip

FRAGMENTED = {"hls_segment_type": "fmp4"}
LAYOUTS = {
    "transport": ("list.m3u8", {}),
    "one transport file": ("list.m3u8", {"hls_flags": "single_file"}),
    "fragments": ("list.m3u8", FRAGMENTED),
    "one file of fragments": ("list.m3u8", FRAGMENTED | {"hls_flags": "single_file"}),
    "separate sound": (
        "%v/list.m3u8",
        FRAGMENTED | {"var_stream_map": "v:0,agroup:sound a:0,agroup:sound", "master_pl_name": "list.m3u8"},
    ),
    "timeline": ("list.mpd", {}),
    "named by time": (
        "list.mpd",
        {"media_seg_name": "$RepresentationID$-$Time$.m4s", "avoid_negative_ts": "make_zero"},
    ),
    "numbers": ("list.mpd", {"use_timeline": "0"}),
    "listed": ("list.mpd", {"use_template": "0", "use_timeline": "0"}),
    "ranges": ("list.mpd", {"single_file": "1"}),
}


def package(source, folder, layout):
    name, options = LAYOUTS[layout]
    muxer = "dash" if name.endswith(".mpd") else "hls"
    options = options | ({"seg_duration": "0.4"} if muxer == "dash" else {"hls_time": "0.6", "hls_list_size": "0"})
    folder.mkdir()
    with av.open(source) as old, av.open(str(folder / name), "w", muxer, container_options=options) as new:
        streams = [new.add_stream_from_template(stream, opaque=True) for stream in old.streams]
        for packet in old.demux():
            if packet.size:
                packet.stream = streams[packet.stream_index]
                new.mux(packet)
    return folder / os.path.basename(name)  # noqa: PTH119


def hls(*lines):
    return "\n".join(["#EXTM3U", *lines, ""])


def dash(inner):
    return (
        '<MPD xmlns="urn:mpeg:dash:schema:mpd:2011"><Period><AdaptationSet mimeType="video/mp4">'
        f'<Representation id="0">{inner}</Representation></AdaptationSet></Period></MPD>'
    )


def pictures(path):
    return [frame.to_ndarray().tobytes() for frame in frames_in(path)]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "clip.mp4", frames=35, options=SHORT_GOPS, audio="aac")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_playlist_gives_every_picture_and_the_sound(layout, clip, tmp_path):
    with as_file(package(clip, tmp_path / "download", layout)) as joined:
        assert pictures(joined) == pictures(clip)
        (sound,), (original,) = copied_packets(joined), copied_packets(clip)
        assert len(sound) == len(original) and sound[-1][0].endswith(original[-1][0])
        lead = sound[-1][1] - frames_in(joined)[0].time
        assert lead == pytest.approx(original[-1][1], abs=0.025)
    assert not joined.exists()


@pytest.mark.slow
def test_a_packaged_copy_is_detected_and_verified(sample_clip, key, model, tmp_path):
    source = write_video(tmp_path / "source.mp4", frames_of(sample_clip, 30, (480, 270)))
    encoding = flowmark.Encoding(preset="veryfast", keyframe_seconds=0.4)
    marked = flowmark.embed(source, tmp_path / "marked.mp4", encoding=encoding, key=key, model=model)
    playlist = package(tmp_path / "marked.mp4", tmp_path / "download", "timeline")
    assert flowmark.detect(playlist, key=key, model=model).id == marked.id
    assert flowmark.verify(playlist, key=key, model=model).verdict == "intact"


@pytest.mark.parametrize(
    ("layout", "segment"), [("transport", "list1.ts"), ("timeline", "*0-00002.m4s"), ("numbers", "*1-00002.m4s")]
)
def test_a_missing_segment_is_named_and_not_taken_for_an_edit(layout, segment, clip, tmp_path):
    playlist = package(clip, tmp_path / "download", layout)
    (missing,) = playlist.parent.glob(segment)
    missing.unlink()
    with pytest.raises(InputError, match=f"{missing.name}, which is not in its folder"), as_file(playlist):
        pass


def test_the_best_rendition_that_was_downloaded_is_read(tmp_path):
    lines = []
    for width in (32, 96, 64):
        lines += [f'#EXT-X-STREAM-INF:CODECS="a,BANDWIDTH=999",BANDWIDTH={width}', f"{width}.m3u8?token=1"]
        (tmp_path / f"{width}.m3u8").write_text(hls(f"a%20{width}.ts"))
    for width in (32, 64):
        write_clip(tmp_path / f"a {width}.ts", size=(width, 32))
    (tmp_path / "all.m3u8").write_text(hls(*lines))
    with as_file(tmp_path / "all.m3u8") as joined:
        assert frames_in(joined)[0].width == 64


PLACES = {
    "segment.m3u8": hls("{}"),
    "header.m3u8": hls('#EXT-X-MAP:URI="{}"', "inside.ts"),
    "variant.m3u8": hls("#EXT-X-STREAM-INF:BANDWIDTH=1", "{}"),
    "sound.m3u8": hls('#EXT-X-MEDIA:TYPE=AUDIO,URI="{}"', "#EXT-X-STREAM-INF:BANDWIDTH=1", "inside.m3u8"),
    "base.mpd": dash("<BaseURL>{}</BaseURL>"),
    "list.mpd": dash('<SegmentList><SegmentURL media="{}"/></SegmentList>'),
    "template.mpd": dash('<SegmentTemplate media="{}" duration="1"/>'),
}


@pytest.mark.parametrize("place", PLACES)
def test_nothing_outside_the_folder_is_followed(place, tmp_path):
    outside, folder = write_clip(tmp_path / "outside.ts"), tmp_path / "download"
    folder.mkdir()
    shutil.copy(outside, folder / "inside.ts")
    (folder / "inside.m3u8").write_text(hls("inside.ts"))
    (folder / "link.ts").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        host = f"127.0.0.1:{server.getsockname()[1]}"
        local = ["../outside.ts", "%2e%2e%2foutside.ts", "link.ts", "up/outside.ts", outside, f"file:{outside}"]
        for address in [*local, "concat:inside.ts|../outside.ts", f"http://{host}/a.ts", f"//{host}/a.ts"]:
            (folder / place).write_text(PLACES[place].format(address))
            with pytest.raises(InputError, match="outside its folder"), as_file(folder / place):
                pass
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_segment_that_is_itself_a_playlist_is_not_followed(key, tmp_path):
    write_clip(tmp_path / "outside.ts")
    (folder := tmp_path / "download").mkdir()
    (folder / "a.ts").write_text(hls("#EXT-X-TARGETDURATION:1", "#EXTINF:1,", str(tmp_path / "outside.ts")))
    (folder / "list.m3u8").write_text(hls("a.ts"))
    with pytest.raises(InputError, match=r"list\.m3u8 is not a video"):
        flowmark.verify(folder / "list.m3u8", key=key)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.m3u8", hls('#EXT-X-KEY:METHOD=AES-128,URI="key"', "a.ts"), "encrypted"),
        ("a.m3u8", hls('#EXT-X-MAP:URI="a.ts"', "a.ts", "#EXT-X-DISCONTINUITY", "a.ts"), "separately encoded"),
        ("a.m3u8", hls("#EXT-X-BYTERANGE:9@5", "a.ts"), "shorter than it should be"),
        ("a.m3u8", hls("#EXT-X-BYTERANGE:many", "a.ts"), "no valid playlist"),
        ("a.m3u8", hls("fifo.ts"), "not in its folder"),
        ("a.m3u8", hls(), "no segments"),
        ("a.m3u8", "a.ts", "#EXTM3U"),
        ("a.mpd", "<MPD", "no valid playlist"),
        ("a.mpd", "<MPD/>", "no video"),
        ("a.mpd", '<!DOCTYPE a [<!ENTITY e SYSTEM "a.ts">]>' + dash("<BaseURL>&e;</BaseURL>"), "no valid playlist"),
        ("a.mpd", dash('<SegmentTemplate media="a.ts" duration="1"/>'), "repeats its segments"),
    ],
)
def test_a_playlist_that_cannot_be_used_says_why(name, text, cause, tmp_path):
    (tmp_path / "a.ts").write_bytes(b"ten bytes.")
    os.mkfifo(tmp_path / "fifo.ts")
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{cause}"), as_file(tmp_path / name):
        pass


def test_a_pipe_is_read_under_any_of_its_names(clip, tmp_path, monkeypatch):
    data = clip.read_bytes()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    os.mkfifo(fifo := tmp_path / "fifo")
    threading.Thread(target=fifo.write_bytes, args=[data], daemon=True).start()
    for name in ("-", io.BytesIO(data), fifo):
        with as_file(name) as path:
            assert path.read_bytes() == data
