import io
from itertools import pairwise

import av
import numpy as np
import pytest

from flowmark.errors import InputError
from flowmark.media.errors import NotMediaError, NoVideoTrackError, TooLargeError
from flowmark.media.picture import Picture
from flowmark.media.reader import header_frame_count, is_still, read_pictures, sample_pictures, video_tracks
from tests.media.clips import SHORT_GOPS, frames_in, remux, residual, write_clip


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def seconds_of(source):
    return [round(picture.seconds, 3) for picture in read_pictures(source)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.flv", "a.h264"])
def test_time_runs_from_zero_in_every_container(tmp_path, name):
    clip = write_clip(tmp_path / name)
    assert seconds_of(clip) == [round(0.04 * number, 3) for number in range(10)]
    assert (video_tracks(clip), is_still(clip)) == ([0], False)


def test_timestamps_that_are_all_zero_advance(tmp_path):
    data = bytearray(write_clip(tmp_path / "a.ivf", "libvpx-vp9", frames=4).read_bytes())
    position = 32
    while position < len(data):
        data[position + 4 : position + 12] = bytes(8)
        position += 12 + int.from_bytes(data[position : position + 4], "little")
    assert seconds_of(io.BytesIO(data)) == [0, 0.04, 0.08, 0.12]


def test_open_and_unseekable_files(tmp_path):
    data = write_clip(tmp_path / "a.mkv").read_bytes()
    assert len(seconds_of(io.BytesIO(data))) == len(seconds_of(Pipe(data))) == 10


def test_marking_a_picture_leaves_later_ones_alone(tmp_path):
    clip = write_clip(tmp_path / "a.mp4")
    for picture, clean in zip(read_pictures(clip), frames_in(clip), strict=True):
        assert (picture.frame.to_ndarray() == clean.to_ndarray()).all()
        picture.add(residual())


@pytest.mark.parametrize(("degrees", "mirror"), [(90, False), (-90, False), (180, False), (90, True), (0, True)])
def test_display_matrix_is_applied(tmp_path, degrees, mirror):
    clip = write_clip(tmp_path / "a.mp4", frames=1, prepare=lambda _, v: v.set_display_rotation(degrees, mirror))
    shown = next(read_pictures(clip))
    expected = np.rot90(Picture(shown.frame).rgb(), degrees // 90)
    assert (shown.rgb() == (expected[:, ::-1] if mirror else expected)).all()


def test_frames_hidden_by_an_edit_list_are_no_damage(tmp_path):
    def earlier(packet):
        packet.pts, packet.dts = packet.pts - 3 * packet.duration, packet.dts - 3 * packet.duration
        return packet

    clip = remux(write_clip(tmp_path / "a.mp4"), tmp_path / "b.mp4", earlier)
    assert (header_frame_count(clip), len(seconds_of(clip))) == (10, 7)


@pytest.mark.parametrize(
    ("codec", "options"),
    [("libx264", {"x264-params": "open-gop=1:b-adapt=0"}), ("libx265", {}), ("mpeg2video", {"bf": "2"})],
)
def test_a_capture_that_starts_between_keyframes_is_no_damage(tmp_path, codec, options):
    data = write_clip(tmp_path / "a.ts", codec, frames=50, options=SHORT_GOPS | options).read_bytes()
    assert 10 <= len(seconds_of(io.BytesIO(data[len(data) // 188 // 3 * 188 :]))) < 50


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.mp4", "ffconcat version 1.0\nfile a.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_playlists_are_not_followed(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "a.ts")
    playlist = tmp_path / name
    playlist.write_text(text)
    assert len(frames_in(playlist)) == 10
    for source in (playlist, io.BytesIO(text.encode())):
        with pytest.raises(NotMediaError, match="not followed"):
            seconds_of(source)


def test_unreadable_input_names_the_cause(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "notes.mp4").write_text("not a video at all")
    causes = {"absent.mp4": "does not exist", "empty.mp4": "is empty", "notes.mp4": "not a video", ".": "not a regular"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            seconds_of(tmp_path / name)
    with pytest.raises(NoVideoTrackError, match=r"no video track 1; its video tracks are \[0\]"):
        next(read_pictures(write_clip(tmp_path / "a.mp4", audio="aac"), 1))


def test_size_limit(tmp_path):
    with pytest.raises(TooLargeError, match="16386x2; the limits are 16384"):
        seconds_of(write_clip(tmp_path / "a.mkv", "ffv1", size=(16386, 2), frames=1))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_samples_are_spread_over_the_file(tmp_path, name):
    clip = write_clip(tmp_path / name, frames=100, options=SHORT_GOPS | {"x264-params": "open-gop=1"})
    everything = {round(picture.seconds, 2): picture.frame.to_ndarray() for picture in read_pictures(clip)}
    runs = list(sample_pictures(clip, 4, 3))
    assert [run[0].seconds for run in runs] == pytest.approx([0, 1, 2, 3], abs=0.45)
    for run in runs:
        assert [b.seconds - a.seconds for a, b in pairwise(run)] == pytest.approx([0.04, 0.04])
        assert all((picture.frame.to_ndarray() == everything[round(picture.seconds, 2)]).all() for picture in run)


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.h264"])
def test_samples_of_a_short_or_unseekable_file_follow_on(tmp_path, name):
    runs = list(sample_pictures(write_clip(tmp_path / name), 5, 4))
    assert [[round(picture.seconds * 25) for picture in run] for run in runs] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_sound_alone_has_no_video_track(tmp_path):
    with av.open(write_clip(tmp_path / "a.mp4", audio="aac")) as old, av.open(tmp_path / "b.m4a", "w") as new:
        stream = new.add_stream_from_template(old.streams.audio[0])
        packet = next(old.demux(audio=0))
        packet.stream = stream
        new.mux(packet)
    with pytest.raises(NoVideoTrackError, match="has no video track"):
        video_tracks(tmp_path / "b.m4a")
