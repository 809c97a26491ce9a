"""From made-up distances to each frame's place."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flowmark.comparing.ordering import find_order

FRAMES = 40


def ordered(shown, motion, claimed=None, original_frames=FRAMES):
    """Each frame looks like `shown`, and `motion` farther from each frame beyond it."""
    numbers = np.tile(np.arange(original_frames), (len(shown), 1))
    distances = (0.02 + motion * np.abs(numbers - np.array(shown)[:, None])).astype(np.float32)
    claimed = np.full(len(shown), -1) if claimed is None else np.array(claimed)
    times = (np.arange(count) / 25 for count in (len(shown), original_frames))
    return find_order(numbers, distances, claimed, np.zeros(len(shown), bool), *times).indices.tolist()


@given(st.lists(st.tuples(st.integers(0, FRAMES - 6), st.integers(1, 6)), min_size=1, max_size=6))
def test_any_recut_of_moving_footage_is_followed(pieces):
    shown = [start + n for start, length in pieces for n in range(length)]
    assert ordered(shown, 0.1) == shown


@given(st.lists(st.integers(0, 3), min_size=FRAMES, max_size=FRAMES))
def test_pictures_that_a_codec_held_back_stay_in_order(lags):
    assert ordered(np.maximum(np.arange(FRAMES) - lags, 0), 0.004) == list(range(FRAMES))


@given(st.integers(1, FRAMES - 3))
def test_a_drop_in_calm_footage_is_placed_by_faint_leanings(place):
    shown = [n for n in range(FRAMES) if n != place]
    assert ordered(shown, 0.002) == shown


def test_in_a_still_scene_the_index_decides():
    swapped = [*range(10), 11, 10, *range(12, FRAMES)]
    assert ordered(range(FRAMES), 0, swapped) == swapped


def test_an_index_cannot_outweigh_the_pictures():
    swapped = [*range(10), *range(20, 30), *range(10, 20), *range(30, FRAMES)]
    assert ordered(swapped, 0.1, range(FRAMES)) == swapped
