import pytest
from PIL import Image

from flowmark.media.containers.naming import own_suffix
from tests.media.clips import scene, write_clip


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".3gp", ".mkv", ".webm", ".ts", ".m2ts", ".avi", ".flv", ".h264"])
def test_a_video_is_known_by_its_content(tmp_path, suffix):
    clip = write_clip(tmp_path / f"a{suffix}", "libvpx" if suffix == ".webm" else "libx264", frames=3)
    assert own_suffix(clip.rename(tmp_path / "upload")) == (None if suffix == ".h264" else suffix)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".bmp"])
def test_a_still_is_known_by_its_content(tmp_path, suffix):
    Image.fromarray(scene()).save(still := tmp_path / f"a{suffix}")
    assert own_suffix(still.rename(tmp_path / "upload")) == (None if suffix == ".bmp" else suffix)
