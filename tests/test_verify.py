import av
import numpy as np
import pytest

import flowmark
from flowmark.evaluation.protocol import VIDEO
from flowmark.marking.marker import Marker
from flowmark.media.picture import Picture
from flowmark.verification import verify_pictures
from tests.footage import frames_of, write_video

ID, OTHER_ID = "00112233aabbccdd", "ffeeddcc99887766"
pytestmark = pytest.mark.slow


@pytest.fixture
def verify(key, tmp_path):
    return lambda frames, **encoding: flowmark.verify(write_video(tmp_path / "cut.mp4", frames, **encoding), key=key)


def named(result):
    return [(edit.kind, edit.start, edit.end) for edit in result.edits]


def test_a_replaced_region_is_pointed_to_but_not_called_an_edit(marked, source, model, key):
    rgbs, plain = (
        [f.to_ndarray(format="rgb24") for f in frames_of(each, size=(640, 360))] for each in (marked, source)
    )
    for rgb, unmarked in zip(rgbs[24:], plain[24:], strict=True):
        rgb[180:324, 384:576] = unmarked[180:324, 384:576]
    result = verify_pictures(map(Picture.from_rgb, rgbs), model, key)
    (region,) = result.suspect_regions
    assert (region.start, region.end, result.verdict, result.changes) == (24, 48, "undetermined", ())
    assert region.box == pytest.approx((0.6, 0.5, 0.3, 0.4), abs=0.1)
    assert "frames 24 to 47" in result.notes[0] and "proves no edit" in result.notes[0]


def test_with_nothing_to_compare_only_the_order_is_vouched_for(marked, key):
    result = flowmark.verify(marked, key=key)
    assert (result.order, result.id, result.indices) == ("intact", ID, list(range(48)))
    assert (result.verdict, result.footage, result.sound) == ("undetermined", "unchecked", "unchecked")
    assert "nothing to compare" in result.notes[0] and not result.suspect_regions
    assert named(flowmark.verify(marked, original_frames=60, key=key)) == [("trim_end", 48, 48)]


def test_an_unmarked_video_is_unmarked(source, key):
    result = flowmark.verify(source, key=key)
    assert (result.verdict, result.id, result.indices) == ("unmarked", None, [None] * 48)


def test_a_single_dropped_frame_is_found(marked, verify):
    frames = frames_of(marked)
    result = verify(frames[:20] + frames[21:])
    (edit,) = result.edits
    assert (result.verdict, edit.kind, edit.removed) == ("edited", "drop", 1)
    assert abs(edit.start - 20) <= 1
    assert edit.start_seconds == pytest.approx(edit.start / 25)


def test_unmarked_frames_of_the_same_footage_are_foreign(source, marked, verify):
    frames = frames_of(marked)
    result = verify(frames[:20] + frames_of(source)[40:] + frames[20:])
    assert named(result) == [("insert", 20, 28)]
    assert result.indices == [*range(20), *[None] * 8, *range(20, 48)]


def test_the_same_moment_from_another_marked_copy_is_a_splice(marked, marked_again, verify):
    frames = frames_of(marked)
    result = verify(frames[:18] + frames_of(marked_again)[18:30] + frames[30:])
    assert (result.id, named(result), result.edits[0].id) == (ID, [("splice", 18, 30)], OTHER_ID)
    assert result.indices[18:30] == [None] * 12


@pytest.mark.parametrize("name", ["flip", "rotate 10", "crop 0.71", "letterbox"])
def test_a_cut_is_found_after_a_geometric_edit(name, marked, verify):
    frames = next(d for d in VIDEO if d.name == name).apply(frames_of(marked), np.random.default_rng(0))
    even = [f.to_ndarray()[: f.height // 2 * 2, : f.width // 2 * 2] for f in frames[:16] + frames[26:]]
    (edit,) = verify([av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb)) for rgb in even]).edits
    assert (edit.kind, edit.removed) == ("cut", 10)
    assert abs(edit.start - 16) <= 1


def test_a_slow_fade_is_not_taken_for_made_up_frames(source, key, verify):
    first, last = (frame.to_ndarray().astype(float) for frame in frames_of(source)[::47])
    fade = [np.rint(first + (last - first) * n / 23).astype(np.uint8) for n in range(24)]
    frames = [av.VideoFrame.from_ndarray(planes, "yuv420p") for planes in fade]
    marker = Marker(flowmark.Model(), key, ID)
    for frame in frames:
        marker(Picture.from_frame(frame))
    kept = [n for n in range(24) if n % 5 != 3]
    assert verify([frames[n] for n in kept]).indices == kept


def test_black_frames_are_undetermined(marked, verify):
    frames, black = frames_of(marked), av.VideoFrame.from_ndarray(np.zeros((540, 960, 3), np.uint8))
    result = verify(frames[:12] + [black] * 10 + frames[22:])
    (stretch,) = result.undetermined
    assert (result.verdict, stretch.length_confirmed) == ("undetermined", True)
    assert stretch.start in (11, 12) and stretch.end in (22, 23)


@pytest.mark.parametrize("crf", [23, 28, 33])
def test_compression_alone_is_never_an_edit(crf, marked, key, tmp_path):
    copy = write_video(tmp_path / "copy.mp4", frames_of(marked), crf=str(crf))
    assert flowmark.verify(copy, expect=ID, key=key).order in ("intact", "undetermined")
