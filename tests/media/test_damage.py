"""Damage stops a plain reader and a rewrite, and is read past when the caller collects it."""

import io
import subprocess
import sys

import av
import numpy as np
import pytest

from flowmark.errors import DamagedMediaError
from flowmark.media.reader import read_pictures, sample_grids, sample_pictures
from tests.media.clips import SHORT_GOPS, copy, write_clip

FRAMES, GOP = 50, 10
KINDS = [
    ("a.mp4", "libx264"),
    ("a.mp4", "libx265"),
    ("a.mp4", "libsvtav1"),
    ("a.mkv", "libx264"),
    ("a.webm", "libvpx-vp9"),
    ("a.webm", "libvpx"),
    ("a.ts", "libx264"),
    ("a.ts", "libx265"),
    ("a.ts", "mpeg2video"),
    ("a.avi", "mpeg4"),
    ("a.flv", "libx264"),
    ("a.mov", "prores_ks"),
]


@pytest.fixture(scope="module", params=KINDS, ids="-".join)
def clip(request, tmp_path_factory):
    name, codec = request.param
    options = SHORT_GOPS | ({"b": "2M"} if "vpx" in codec else {})  # Large enough for a cluster to each GOP.
    pixel_format = "yuv422p10le" if codec == "prores_ks" else "yuv420p"
    return write_clip(tmp_path_factory.mktemp("clip") / name, codec, pixel_format, (160, 96), FRAMES, options=options)


def packet_spans(path):
    with av.open(path) as container:
        return [(packet.pos, packet.size) for packet in container.demux() if packet.size]


def read_on(source):
    damage = []
    return list(read_pictures(source, damage=damage)), damage


def test_a_sound_file_has_no_damage(clip):
    pictures, damage = read_on(clip)
    assert (len(pictures), damage, any(picture.damaged for picture in pictures)) == (FRAMES, [], False)


@pytest.mark.parametrize("threads", ["1", "4"])
@pytest.mark.parametrize("frame", [1, 20, 23, 47])
def test_a_hole_costs_little_and_is_reported(clip, tmp_path, monkeypatch, frame, threads):
    monkeypatch.setenv("FLOWMARK_CODEC_THREADS", threads)
    data, (start, size) = bytearray(clip.read_bytes()), packet_spans(clip)[frame]
    size = max(size, 188) if clip.suffix == ".ts" else size
    data[start : start + size] = bytes(size)
    (holed := tmp_path / clip.name).write_bytes(data)

    pictures, damage = read_on(holed)
    assert "is truncated or damaged" in damage[0]
    assert len(pictures) >= FRAMES - 2 * GOP
    if frame < 30:
        *_, last = read_pictures(clip)
        assert (pictures[-1].seconds, pictures[-1].damaged) == (pytest.approx(last.seconds), False)
        assert (pictures[-1].grid() == last.grid()).all()
    with pytest.raises(DamagedMediaError):
        copy(holed, tmp_path / f"b{clip.suffix}", preset="ultrafast")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.mpg", "a.mxf"])
def test_a_glitch_in_the_first_frame_spoils_only_its_gop(tmp_path, name):
    codec = "mpeg2video" if name in ("a.mpg", "a.mxf") else "libx264"
    path = write_clip(tmp_path / name, codec, size=(320, 192), frames=30, options=SHORT_GOPS | {"crf": "10"})
    data, (start, size) = bytearray(path.read_bytes()), packet_spans(path)[0]
    at = start + size // 2 // 188 * 188 + 60
    data[at : at + 64] = b"\xff\0\0\0" * 16
    path.write_bytes(data)
    pictures, damage = read_on(path)
    assert [picture.damaged for picture in pictures] == [True] * 10 + [False] * 20
    assert damage == [f"{path} is truncated or damaged: video track 0 is broken after 0 frames"]

    sampled = []
    assert [len(run) for run in sample_pictures(path, 3, 2, damage=sampled)] == [2, 2, 2]
    assert sampled == damage
    with pytest.raises(DamagedMediaError):
        sample_grids(path, 3)


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video"])
def test_one_lost_transport_packet(tmp_path, codec):
    path = write_clip(tmp_path / "a.ts", codec, size=(320, 192), frames=30, options=SHORT_GOPS | {"crf": "10"})
    data, at = path.read_bytes(), packet_spans(path)[10][0] + 3 * 188
    path.write_bytes(data[:at] + data[at + 188 :])
    pictures, damage = read_on(path)
    assert len(pictures) >= 29
    assert f"{path} is truncated or damaged: transport packets are missing before byte {at:,}" in damage


@pytest.mark.parametrize(
    ("name", "codec", "muxer_options"),
    [
        ("a.mp4", "libx264", {"movflags": "faststart"}),
        ("a.mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mkv", "libx264", {}),
        ("a.webm", "libvpx", {"live": "1"}),
        ("a.avi", "mpeg4", {}),
        ("a.ts", "libx264", {}),
        ("a.flv", "libx264", {}),
        ("a.ivf", "libvpx", {}),
    ],
)
def test_truncation_is_reported_after_the_good_frames(tmp_path, name, codec, muxer_options):
    path = write_clip(
        tmp_path / name, codec, size=(320, 240), frames=40, options=SHORT_GOPS, muxer_options=muxer_options
    )
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 7 // 10 | 1])
    good = []
    with pytest.raises(DamagedMediaError, match="truncated or damaged"):
        good.extend(read_pictures(path))
    pictures, damage = read_on(path)
    assert 10 < len(good) <= len(pictures) < 40
    assert damage
    assert len(sample_grids(path, 4, damage=[])) >= 2


def test_a_file_with_no_picture_is_refused_all_the_same(tmp_path):
    path = write_clip(tmp_path / "a.mp4")
    data = bytearray(path.read_bytes())
    with pytest.raises(DamagedMediaError, match="index is missing"):
        read_on(io.BytesIO(data[:1000]))
    for start, size in packet_spans(path):
        data[start : start + size] = bytes(size)
    with pytest.raises(DamagedMediaError, match="no frame that can be decoded"):
        read_on(io.BytesIO(data))


def test_scattered_damage_is_read_to_the_end(clip):
    data, spans = np.frombuffer(clip.read_bytes(), np.uint8).copy(), packet_spans(clip)
    rng = np.random.default_rng(0)
    data[rng.integers(spans[1][0], spans[29][0], 12)] = rng.integers(0, 256, 12)
    pictures, _ = read_on(io.BytesIO(data.tobytes()))
    *_, last = read_pictures(clip)
    assert (pictures[-1].grid() == last.grid()).all()


@pytest.mark.parametrize(("name", "frames"), [("one_lost_packet.ts", 96), ("first_frame_glitch.mp4", 240)])
def test_real_captures(shared, name, frames):
    pictures, damage = read_on(shared / "reported" / name)
    assert (len(pictures), bool(damage)) == (frames, True)


STARVED = """
import resource, sys
from pathlib import Path
from flowmark.media.errors import OutOfMemoryError
from flowmark.media.reader import read_pictures
from flowmark.media.rewrite import rewrite

path, used = Path(sys.argv[1]), int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
for spare, work in [
    (20, lambda: list(read_pictures(path))),
    (20, lambda: list(read_pictures(path, damage=[]))),
    (150, lambda: rewrite(path, path.with_name("b.mp4"), lambda: lambda picture: None)),
]:
    resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20), resource.RLIM_INFINITY))
    try:
        work()
    except OutOfMemoryError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_lack_of_memory_is_not_called_damage(tmp_path):
    path = write_clip(tmp_path / "a.mp4", size=(3840, 2160), frames=2, options={"preset": "ultrafast"})
    child = subprocess.run([sys.executable, "-c", STARVED, path], capture_output=True, text=True, check=True)
    assert [line.startswith("not enough memory to ") for line in child.stdout.splitlines()] == [True] * 3
    assert list(tmp_path.iterdir()) == [path]
