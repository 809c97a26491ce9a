"""A rewrite never harms a file, and leaves a whole result or nothing."""

import os
import resource
import signal
import threading
from pathlib import Path

import pytest

from flowmark.errors import DamagedMediaError, FlowMarkError, InputError
from flowmark.media.rewrite import rewrite
from tests.media.clips import copy, frames_in, write_clip


def unmarked():
    return lambda picture: None


@pytest.fixture
def source(tmp_path):
    return write_clip(tmp_path / "a.mkv", frames=30)


@pytest.mark.parametrize("link", [None, Path.symlink_to, Path.hardlink_to])
def test_never_over_the_source(source, link):
    destination = source.with_name("link.mkv") if link else source
    if link:
        link(destination, source)
    with pytest.raises(InputError, match="the source itself"):
        rewrite(source, destination, unmarked, overwrite=True)


def test_over_an_existing_file_only_when_asked(source, tmp_path):
    destination = tmp_path / "b.mkv"
    destination.write_text("precious")
    destination.chmod(0o640)
    with pytest.raises(InputError, match="already exists"):
        rewrite(source, destination, unmarked)
    assert destination.read_text() == "precious"
    rewrite(source, destination, unmarked, overwrite=True)
    assert (len(frames_in(destination)), destination.stat().st_mode & 0o777) == (30, 0o640)


def test_a_file_that_appears_meanwhile_is_kept(source, tmp_path):
    destination = tmp_path / "b.mkv"
    with pytest.raises(InputError, match="already exists"):
        rewrite(source, destination, lambda: lambda _: destination.write_text("precious"))
    assert destination.read_text() == "precious"


def test_an_interrupt_leaves_no_file_and_no_thread(source, tmp_path):
    def interrupt(picture):
        if picture.seconds > 0.8:
            os.kill(os.getpid(), signal.SIGINT)

    # A test run that was started in the background ignores the signal.
    threads, handler = set(threading.enumerate()), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            rewrite(source, tmp_path / "b.mp4", lambda: interrupt)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert list(tmp_path.iterdir()) == [source]
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_a_full_disk_leaves_no_file(source, tmp_path, suffix):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        with pytest.raises(FlowMarkError, match=rf"could not write .*b\{suffix}: File too large"):
            copy(source, tmp_path / f"b{suffix}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [source]


def test_truncated_input_is_refused_before_any_work(source, tmp_path):
    source.write_bytes(source.read_bytes()[:-300])
    with pytest.raises(DamagedMediaError, match="ends after"):
        rewrite(source, tmp_path / "b.mkv", lambda: pytest.fail("work began"))
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("name", ["concat:a|b", "pipe:1", "frame%03d", "vidéo 日本語", "caf\udce9", "-", "n" * 240])
def test_names_are_only_names(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "a.mp4", frames=2).rename(f"{name}.mp4")
    assert copy(Path(f"{name}.mp4"), Path(f"{name}.MKV")).frames == [2]
    assert {path.name for path in tmp_path.iterdir()} == {f"{name}.mp4", f"{name}.MKV"}
    assert Path(f"{name}.MKV").stat().st_mode == Path(f"{name}.mp4").stat().st_mode


def test_bad_destinations(source, tmp_path):
    (tmp_path / "folder.mp4").mkdir()
    causes = {"b.png": r"must end in one of \.mp4", "absent/b.mp4": "does not exist", "folder.mp4": "not a regular"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            rewrite(source, tmp_path / name, unmarked, overwrite=True)
