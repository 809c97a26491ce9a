import numpy as np
import pytest

from flowmark.comparing.comparison import compare
from flowmark.comparing.original import open_original
from flowmark.media.picture import Picture
from flowmark.media.reader import read_pictures
from tests.footage import scene, write_video


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"x264-params": "keyint=12:open-gop=1"}),
        ("a.mkv", "libx265", {"x265-params": "keyint=12:log-level=none", "preset": "ultrafast"}),
        ("a.webm", "libvpx-vp9", {"g": "12", "deadline": "realtime"}),
        ("a.ts", "libx264", {"g": "12"}),
        ("a.mpg", "mpeg2video", {"g": "12", "bf": "2"}),
        ("a.avi", "libx264", {"g": "12"}),
    ],
)
def test_any_frame_is_reached_by_its_number(name, codec, options, tmp_path):
    path = write_video(tmp_path / name, scene(0, 50), codec, **options)
    frames, original = [picture.frame.to_ndarray() for picture in read_pictures(path)], open_original(path)
    assert len(original.seconds) == len(frames) == 50
    for wanted in (37, 0, 12, 11, 23, 49):
        number, picture = next(original.pictures(wanted))
        assert number == wanted
        assert np.array_equal(picture.frame.to_ndarray(), frames[wanted])


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    """6,000 frames, in shots of 100."""
    frames = [frame for shot in range(60) for frame in scene(shot, 100)]
    return write_video(tmp_path_factory.mktemp("master") / "master.mp4", frames, g="50", preset="ultrafast", crf="16")


@pytest.mark.slow
@pytest.mark.parametrize(("index_reads", "most_decoded"), [(True, 150), (False, 1800)])
def test_an_excerpt_does_not_decode_its_master(index_reads, most_decoded, master):
    excerpt = [Picture.from_frame(frame, seconds=n / 25) for n, frame in enumerate(scene(47, 100)[48:78])]
    places, decoded = np.arange(4748, 4778), []
    result = compare(lambda: excerpt, open_original(master, lambda: decoded.append(1)), places if index_reads else None)
    assert result.indices.tolist() == places.tolist()
    assert len(decoded) < most_decoded
