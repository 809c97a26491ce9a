import pytest

from flowmark.errors import InputError
from flowmark.media.reader import read_pictures
from tests.media.clips import mark, residual, write_clip


@pytest.mark.parametrize(("codec", "stated"), [("libx264", b" threads=1 "), ("libx265", b"numa-pools=1 ")])
def test_encoders_keep_to_the_threads_given(tmp_path, monkeypatch, codec, stated):
    monkeypatch.setenv("FLOWMARK_CODEC_THREADS", "1")
    mark(write_clip(tmp_path / "a.mp4", size=(320, 240), frames=3), tmp_path / "b.mp4", residual(), codec=codec)
    assert stated in (tmp_path / "b.mp4").read_bytes()


def test_a_bad_thread_count_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWMARK_CODEC_THREADS", "many")
    with pytest.raises(InputError, match="FLOWMARK_CODEC_THREADS must be a number"):
        next(read_pictures(write_clip(tmp_path / "a.mp4")))
