"""Animated GIF, PNG and WebP, which are videos to the rest of the product."""

import tracemalloc
from itertools import accumulate, pairwise

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence
from PIL.PngImagePlugin import Blend, Disposal

import flowmark
from flowmark.errors import DamagedMediaError, InputError
from flowmark.media import planes
from flowmark.media.reader import header_frame_count, is_still, read_pictures, sample_pictures
from flowmark.media.rewrite import rewrite
from tests.footage import frames_of
from tests.media.clips import copy, mark, residual, scene, times_in
from tests.media.pictures import ICC, XMP, save

SUFFIXES = [".gif", ".png", ".webp"]
DELAYS = [40, 120, 40, 500]


def animate(path, frames=None, **options):
    first, *others = map(Image.fromarray, frames or [scene(number=number) for number in range(len(DELAYS))])
    first.save(path, save_all=True, append_images=others, **({"duration": DELAYS, "lossless": True} | options))
    return path


def played(path):
    """Pillow's frames and delays."""
    with Image.open(path) as image:
        frames = [(np.asarray(each.convert("RGBA")), each.info["duration"]) for each in ImageSequence.Iterator(image)]
    return np.array([samples for samples, _ in frames]), [delay for _, delay in frames]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_frame_has_its_time(tmp_path, suffix):
    source = animate(tmp_path / f"a{suffix}")
    assert (is_still(source), header_frame_count(source)) == (False, 4)
    assert [picture.seconds for picture in read_pictures(source)] == [0, 0.04, 0.16, 0.2]
    assert [[each.seconds for each in run] for run in sample_pictures(source, 2, 1)] == [[0], [0.16]]
    assert is_still(save(tmp_path / f"b{suffix}"))


@pytest.mark.parametrize(
    ("old", "new"), [(old, new) for old in SUFFIXES for new in SUFFIXES if new != ".gif" or old == ".gif"]
)
def test_frames_timing_and_transparency_stay(tmp_path, old, new):
    frames = [np.dstack([scene(number=number), np.full((64, 96), 255, np.uint8)]) for number in range(4)]
    for number, frame in enumerate(frames):
        frame[8:24, 16 * number : 16 * number + 16, 3] = 0  # A hole that moves shows what a frame leaves behind.
    source = animate(tmp_path / f"a{old}", frames, **({"disposal": 2} if old == ".gif" else {}))
    assert copy(source, tmp_path / f"b{new}").not_carried == []
    (before, _), (after, delays) = played(source), played(tmp_path / f"b{new}")
    assert delays == DELAYS
    assert (after[..., 3] == np.array(frames)[..., 3]).all()
    assert (after == before)[after[..., 3] > 0].all()
    assert mark(source, tmp_path / f"c{new}", residual())[1][0] > 0.8


@pytest.mark.parametrize(
    ("old", "loop", "new", "expected"),
    [
        (".gif", None, ".gif", None),
        (".gif", 2, ".gif", 2),
        (".gif", None, ".webp", 1),
        (".gif", 2, ".png", 3),  # GIF counts repeats, and the others count plays.
        (".webp", 0, ".png", 0),
        (".png", 3, ".webp", 3),
    ],
)
def test_loops(tmp_path, old, loop, new, expected):
    copy(animate(tmp_path / f"a{old}", **({} if loop is None else {"loop": loop})), tmp_path / f"b{new}")
    with Image.open(tmp_path / f"b{new}") as image:
        assert image.info.get("loop") == expected


@pytest.mark.parametrize("loop", [0, 1, 3])
def test_avif(tmp_path, loop):
    source = animate(tmp_path / "a.webp", loop=loop)
    for old, new in pairwise(["a.webp", "b.avif", "c.avif", "d.png"]):
        assert copy(tmp_path / old, tmp_path / new).not_carried == []
        frames, delays = played(tmp_path / new)
        assert delays == DELAYS and np.abs(frames - played(source)[0].astype(int)).mean() < 3
    with Image.open(tmp_path / "d.png") as image:
        assert image.info["loop"] == loop
    theirs = animate(
        tmp_path / "e.avif", [np.dstack([scene(), scene()[..., number]]) for number in range(3)], duration=50
    )
    assert [picture.seconds for picture in read_pictures(theirs)] == [0, 0.05, 0.1]
    with pytest.raises(InputError, match=r"its alpha; write it as \.png"):
        copy(theirs, tmp_path / "f.avif")


def test_a_gif_without_delays_keeps_none_and_plays_as_in_a_browser(tmp_path):
    copy(animate(tmp_path / "a.gif", duration=0, comment="draft"), output := tmp_path / "b.gif")
    assert played(output)[1] == [0] * 4
    assert [picture.seconds for picture in read_pictures(output)] == [0, 0.1, 0.2, 0.3]
    with Image.open(output) as image:
        assert image.info["comment"] == b"draft"


def test_equal_frames_are_not_merged_and_metadata_stays(tmp_path):
    source = animate(tmp_path / "a.webp", icc_profile=ICC, xmp=XMP, lossless=False)

    def blacken(picture):
        for samples in planes.components(picture.frame):
            samples[...] = 0

    assert rewrite(source, tmp_path / "b.webp", lambda: blacken).not_carried == []
    with Image.open(tmp_path / "b.webp") as image:
        assert (image.n_frames, image.info["icc_profile"], image.info["xmp"]) == (4, ICC, XMP)


def test_png_patches_are_blended_and_disposed_of(tmp_path):
    red, blue, clear = (np.full((8, 8, 4), colour, np.uint8) for colour in [(255, 0, 0, 128), (0, 0, 255, 128), 0])
    disposal = [Disposal.OP_NONE, Disposal.OP_PREVIOUS, Disposal.OP_BACKGROUND, Disposal.OP_NONE]
    frames = [clear + 9, red, blue, clear, blue]
    source = animate(tmp_path / "a.png", frames, default_image=True, blend=Blend.OP_OVER, disposal=disposal)
    seen = [planes.interleaved(picture.frame)[4, 4].tolist() for picture in read_pictures(source)]
    assert seen == [[255, 0, 0, 128], [85, 0, 170, 192], [255, 0, 0, 128], [0, 0, 255, 128]]
    assert "viewers without animation" in copy(source, tmp_path / "b.png").not_carried[0]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_opaque_animation_becomes_an_ordinary_mp4(tmp_path, suffix):
    source = animate(tmp_path / f"a{suffix}", loop=0)
    result = copy(source, output := tmp_path / "b.mp4")
    assert (result.frames, result.codec, result.not_carried) == ([4], "h264", ["the loop count"])
    assert times_in(output) == [start / 1000 for start in accumulate(DELAYS[:-1], initial=0)]
    with av.open(output) as container:
        assert (container.streams.video[0].format.name, container.duration) == ("yuv420p", 700_000)
    for old, new in zip(read_pictures(source), read_pictures(output), strict=True):
        assert np.abs(np.mean(old.rgb() - new.rgb().astype(float), axis=(0, 1))).max() < 1


def test_transparency_needs_a_container_that_holds_it(tmp_path):
    frames = [np.dstack([scene(number=number), np.full((64, 96), 255 - number, np.uint8)]) for number in range(4)]
    source = animate(tmp_path / "a.png", frames)
    with pytest.raises(InputError, match=r"a\.png cannot be written as \.mp4 .* write it as \.mkv"):
        copy(source, tmp_path / "b.mp4")
    with pytest.raises(InputError, match=r"must end in one of \.png"):
        copy(source, tmp_path / "b.jpg")
    copy(source, tmp_path / "b.webm")
    opacity = [planes.interleaved(each.frame)[..., 3].mean() for each in read_pictures(tmp_path / "b.webm")]
    assert opacity == pytest.approx([255, 254, 253, 252], abs=1)
    copy(source, tmp_path / "b.mkv")
    assert (np.array([planes.interleaved(each.frame) for each in read_pictures(tmp_path / "b.mkv")]) == frames).all()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_truncated_animation_gives_its_whole_frames(tmp_path, suffix):
    source = animate(tmp_path / f"a{suffix}")
    whole = [picture.rgb() for picture in read_pictures(source)]
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 7 // 8])
    with pytest.raises(DamagedMediaError):
        copy(source, tmp_path / f"b{suffix}")
    damage = []
    found = [picture.rgb() for picture in read_pictures(source, damage=damage) if not picture.damaged]
    assert np.array_equal(found, whole[:3]) and len(damage) == 1


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_frames_are_not_held(tmp_path, suffix):
    frames = [np.full((128, 128, 3), number, np.uint8) for number in range(80)]
    source = animate(tmp_path / f"a{suffix}", frames, duration=40)
    copy(animate(tmp_path / f"warm{suffix}"), tmp_path / f"up{suffix}")
    tracemalloc.start()
    try:
        copy(source, tmp_path / f"b{suffix}")
        assert tracemalloc.get_traced_memory()[1] < 20 * frames[0].nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [*SUFFIXES, ".avif"])
def test_embed_detect_and_verify(tmp_path, suffix, sample_clip, key):
    source = animate(
        tmp_path / f"a{suffix}",
        [frame.to_ndarray(format="rgb24") for frame in frames_of(sample_clip, 12, (320, 180))],
        duration=40,
        lossless=False,
    )
    result = flowmark.embed(source, output := tmp_path / f"b{suffix}", key=key)
    assert (result.frames, flowmark.detect(output, key=key).id) == (12, result.id)
    assert flowmark.verify(output, key=key).verdict == "intact"
