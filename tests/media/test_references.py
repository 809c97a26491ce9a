"""No input makes the decoder open another file or a URL."""

import io
import os
import socket
import threading
from contextlib import contextmanager, suppress

import av
import pytest

from flowmark.errors import InputError
from flowmark.media.reader import read_pictures
from tests.media.clips import mark, residual, write_clip

LISTS = {
    "list.ffconcat": "ffconcat version 1.0\nfile {target}\n",
    "list.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n",
    "master.m3u8": "#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\n{target}\n",
    "list.mpd": (
        '<MPD xmlns="urn:mpeg:dash:schema:mpd:2011" profiles="urn:mpeg:dash:profile:isoff-on-demand:2011" '
        'type="static"><Period><AdaptationSet mimeType="video/mp4"><Representation id="1" bandwidth="1">'
        "<BaseURL>{target}</BaseURL></Representation></AdaptationSet></Period></MPD>"
    ),
    "picture.svg": '<svg xmlns="http://www.w3.org/2000/svg"><image href="{target}"/></svg>',
}


@contextmanager
def watched(path):
    """A named pipe, and a list that gains an item when anything opens it."""
    os.mkfifo(path)
    visits, done = [], threading.Event()

    def watch():
        while not done.wait(0.002):
            with suppress(OSError):  # Opening for writing fails until there is a reader.
                writer = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
                visits.append(path)
                os.close(writer)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield visits
    finally:
        done.set()
        thread.join()


def assert_refused(path):
    for source in (path, io.BytesIO(path.read_bytes())):
        with pytest.raises(InputError, match="not followed"):
            list(read_pictures(source))
    with pytest.raises(InputError, match="not followed"):
        mark(path, path.with_name("marked.mov"), residual())


def box(kind, content):
    return (8 + len(content)).to_bytes(4) + kind + content


def with_reference(data, target, track):
    """A QuickTime movie, with its index at the end, in which one track's media is said to lie in `target`."""
    name = f"/{target}".encode()
    name += bytes(len(name) % 2)
    alias = bytes(10 + 28 + 12 + 64 + 16) + b"\0\1\0\1" + bytes(16) + b"\0\2" + len(name).to_bytes(2) + name
    entry = box(b"alis", bytes(4) + alias + b"\xff\xff\0\0")
    own = box(b"url ", b"\0\0\0\1")
    place = data.index(b"moov")
    for _ in range(track + 1):
        place = data.index(own, place + 1)
    changed = bytearray(data[:place] + entry + data[place + len(own) :])
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        start = data.rindex(parent, 0, place) - 4
        changed[start : start + 4] = (int.from_bytes(data[start : start + 4]) + len(entry) - len(own)).to_bytes(4)
    return bytes(changed)


@pytest.mark.parametrize("name", LISTS)
@pytest.mark.parametrize("disguise", [None, "upload", "clip.mp4"])
def test_lists_open_nothing(tmp_path, name, disguise):
    path = tmp_path / (disguise or name)
    with watched(tmp_path / "a.ts") as visits, socket.create_server(("127.0.0.1", 0)) as listener:
        for target in ("a.ts", f"file://{tmp_path}/a.ts", f"http://127.0.0.1:{listener.getsockname()[1]}/a.ts"):
            path.write_text(LISTS[name].format(target=target))
            assert_refused(path)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert not visits


@pytest.mark.parametrize("name", ["list.ffconcat", "list.m3u8"])
def test_ffmpeg_alone_would_follow_the_lists(tmp_path, name):
    (tmp_path / name).write_text(LISTS[name].format(target="a.ts"))
    with watched(tmp_path / "a.ts") as visits, suppress(av.FFmpegError):
        av.open(tmp_path / name).close()
    assert visits


def test_a_name_is_no_pattern(tmp_path):
    (tmp_path / "frame%d.png").write_text("not a picture")
    with watched(tmp_path / "frame1.png") as visits:
        assert_refused(tmp_path / "frame%d.png")
    assert not visits


@pytest.mark.parametrize("track", [0, 1])
def test_a_reference_movie_is_refused_whole(tmp_path, track):
    movie = tmp_path / "reference.mov"
    movie.write_bytes(with_reference(write_clip(tmp_path / "a.mov", audio="aac").read_bytes(), "other.mov", track))
    with watched(tmp_path / "other.mov") as visits:
        with pytest.raises(InputError, match="not followed"):
            mark(movie, tmp_path / "marked.mov", residual())
        if track == 0:
            assert_refused(movie)
        assert not visits
        with suppress(av.FFmpegError):
            av.open(movie, container_options={"enable_drefs": "1"}).close()
    assert visits
