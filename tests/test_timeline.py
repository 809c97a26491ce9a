"""From chips to edits, on made-up chips: a frame's own code at a chosen strength, plus noise."""

import json
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowmark.format.frame_index import IndexCode
from flowmark.format.payload import Code
from flowmark.keys import Key
from flowmark.timeline.anchors import find_anchors
from flowmark.timeline.chips import FrameNotes
from flowmark.timeline.verdict import judge

KEY = Key(bytes(range(32)))
CODE, WORD = IndexCode(KEY), Code(KEY).word("0123456789abcdef")
FOREIGN = -1


def judged(shown, strength=9.0, seed=0, original_frames=None, novel=(), echoed=None, copies_show=True):
    """`shown` is the index that each frame shows; `strength` is in standard deviations, for all frames or for each."""
    shown = np.array(shown)
    rng = np.random.default_rng(seed)
    amplitude = np.where(shown == FOREIGN, 0, strength)[:, None] / np.sqrt(128)
    chips = (amplitude * CODE.chips(shown) * CODE.cover(WORD) + rng.normal(size=(len(shown), 128))).astype("f4")
    if echoed is not None:
        chips += (echoed >= 0)[:, None] * np.float32(0.7) * CODE.chips(echoed) * CODE.cover(WORD)
    novelty = 2.0 * np.diff(shown == FOREIGN, prepend=False)
    novelty[list(novel)] = 2.0
    is_copy = (np.diff(shown, prepend=-9) == 0) & (shown != FOREIGN) & copies_show
    if np.isscalar(strength):
        chips[is_copy] = chips[np.flatnonzero(is_copy) - 1]
    notes = FrameNotes(chips, novelty, is_copy, np.zeros(len(shown), bool), np.arange(len(shown))[:, None])
    return judge(find_anchors(CODE, WORD, notes), notes, (), original_frames)


def named(timeline):
    return [(edit.kind, edit.start, edit.end) for edit in timeline.edits]


def span(start, end, step=1):
    return list(range(start, end, step))


@pytest.mark.parametrize(
    ("shown", "edits"),
    [
        (span(0, 30) + span(31, 60), [("drop", 30, 30)]),
        (span(0, 30) + span(50, 80), [("cut", 30, 30)]),
        (span(0, 57) + span(58, 60), [("drop", 57, 57)]),
        ([*span(0, 58), 59], [("drop", 58, 58)]),
        ([*span(0, 30), 31, *span(50, 80)], [("cut", 30, 31)]),
        (span(12, 60), [("trim_start", 0, 0)]),
        (span(0, 20) + [FOREIGN] * 8 + span(20, 50), [("insert", 20, 28)]),
        ([FOREIGN] * 8 + span(0, 50), [("insert", 0, 8)]),
        (span(0, 21) + span(20, 50), [("duplicate", 21, 22)]),
        (span(0, 30) + span(20, 50), [("duplicate", 30, 40)]),
        ([*span(0, 10), 40, *span(11, 40), 10, *span(41, 60)], [("swap", 10, 11), ("swap", 40, 41)]),
        ([*span(0, 10), 11, 10, *span(12, 40)], [("swap", 10, 12)]),
        (span(0, 20) + span(60, 70) + span(20, 60) + span(70, 90), [("reorder", 20, 30)]),
        (span(0, 20) + span(39, 19, -1) + span(40, 60), [("reverse", 20, 40)]),
        (span(59, -1, -1), [("reverse", 0, 60)]),
        (span(0, 120, 2), [("speed", 1, 59)]),
        ([round(n * 0.8) for n in range(75)], [("speed", 3, 74)]),
    ],
)
def test_each_edit_is_named_and_placed(shown, edits):
    timeline = judged(shown, strength=12)
    assert timeline.verdict == "edited"
    assert named(timeline) == edits
    assert json.loads(json.dumps(asdict(timeline)))["indices"] == timeline.indices
    assert timeline.indices == [None if index == FOREIGN else index for index in shown]


def test_a_trimmed_end_shows_only_given_the_frame_count():
    assert judged(span(0, 50)).verdict == "intact"
    assert judged(span(0, 50), original_frames=50).verdict == "intact"
    (edit,) = judged(span(0, 50), original_frames=64).edits
    assert (edit.kind, edit.start, edit.removed) == ("trim_end", 50, 14)


def test_a_cut_is_found_though_no_single_frame_can_be_read():
    (edit,) = judged(span(0, 60) + span(700, 760), strength=3).edits
    assert (edit.kind, edit.removed) == ("cut", 640)
    assert abs(edit.start - 60) <= 2


def test_a_frame_that_shows_its_neighbours_index_better_than_its_own_is_no_duplicate():
    shown = np.array([*range(0, 30, 2), 31, 32, *range(34, 60, 2)])
    echoed = np.where(shown == 31, 32, -1)
    timeline = judged(shown, np.where(shown == 31, 5, 14), echoed=echoed)
    assert timeline.indices == shown.tolist()
    assert not any(edit.added for edit in timeline.edits)


@pytest.mark.parametrize("readable", [slice(48, 56), slice(30, 38), slice(0, 8), slice(0, 96)])
@pytest.mark.parametrize("original_frames", [None, 80])
def test_a_change_of_rate_is_never_taken_for_other_footage(readable, original_frames):
    """A screen filmed at 30 frames a second, on which the index shows only now and then."""
    strength = np.zeros(96)
    strength[readable] = 9
    timeline = judged([n * 25 // 30 for n in range(96)], strength, original_frames=original_frames, copies_show=False)
    assert [edit.kind for edit in timeline.edits] in ([], ["speed"], ["interpolation"])
    assert timeline.verdict == ("edited" if strength.all() else "undetermined")


def test_an_erased_stretch_is_undetermined_and_gets_no_index():
    strength = np.full(100, 9.0)
    strength[40:60] = 0
    timeline = judged(span(0, 100), strength)
    (stretch,) = timeline.undetermined
    assert (timeline.verdict, stretch.start, stretch.end, stretch.length_confirmed) == ("undetermined", 40, 60, True)
    assert timeline.indices[38:62] == [38, 39, *[None] * 20, 60, 61]
    assert timeline.granularity in (24, 48)


def test_a_last_frame_that_echoes_the_next_one_is_no_drop():
    """The end was trimmed, and the codec had built this frame from one that is gone."""
    frames = np.arange(40)
    assert not judged(frames, np.where(frames == 39, 6, 12), echoed=np.where(frames == 39, 40, -1)).edits


def test_a_frame_overwritten_by_other_footage_gets_no_index():
    timeline = judged([*span(0, 30), FOREIGN, *span(31, 60)])
    assert timeline.verdict == "undetermined"
    assert timeline.indices[29:32] == [29, None, 31]


def test_indices_count_on_past_the_wrap():
    shown = span(65_400, 65_530) + span(65_545, 65_600)
    timeline = judged(shown, strength=14)
    assert [(e.kind, e.start, e.removed) for e in timeline.edits] == [("trim_start", 0, 65_400), ("cut", 130, 15)]
    assert timeline.indices == shown


@pytest.mark.slow
@given(st.integers(0, 10**6), st.floats(0, 14), st.sampled_from([2, 4, 8, 32]), st.floats(0, 1))
def test_codec_echoes_and_erasures_never_make_an_edit(seed, strength, group, echo_share):
    rng = np.random.default_rng(seed)
    frames = np.arange(97)
    references = (frames // group + rng.integers(2, size=97) * (frames % group > 0)) * group
    shown = np.where(rng.random(97) < echo_share, references, frames)
    strengths = strength * np.where(shown == frames, 1, rng.random(97))
    assert judged(shown, strengths, seed).verdict != "edited"


@pytest.mark.slow
@given(st.integers(0, 10**6))
def test_noise_alone_is_undetermined(seed):
    timeline = judged(span(0, 64), 0, seed)
    assert timeline.verdict == "undetermined"
    assert timeline.granularity is None


@pytest.mark.slow
@given(st.integers(0, 10**6), st.sampled_from([0.1, 0.3, 0.5]))
def test_scattered_drops_are_all_counted(seed, share):
    rng = np.random.default_rng(seed)
    shown = np.delete(np.arange(60), rng.choice(np.arange(1, 59), round(share * 60), replace=False))
    timeline = judged(shown, 14, seed)
    assert timeline.indices == shown.tolist()
    assert sum(edit.removed for edit in timeline.edits) == 60 - len(shown)


@pytest.mark.slow
@given(st.integers(0, 10**6), st.integers(1, 12), st.integers(0, 30))
def test_footage_put_in_place_of_a_cut_gets_no_index(seed, added, more_removed):
    shown = [*span(0, 10), *span(12, 30), *[FOREIGN] * added, *span(30 + added + more_removed, 110)]
    assert judged(shown, 12, seed).indices == [None if index == FOREIGN else index for index in shown]
