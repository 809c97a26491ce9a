from dataclasses import replace
from fractions import Fraction
from itertools import islice

import numpy as np
import pytest

from flowmark.evaluation import FAMILIES
from flowmark.evaluation.copies import ROUTES, Copy, Release
from flowmark.evaluation.protocol import STILLS, VIDEO
from flowmark.evaluation.scoring import is_traced, score_route
from flowmark.evaluation.trial import Trial
from flowmark.reading.scan import Segment
from tests.footage import frames_of, write_video

BY_NAME = {route.name: route for route in ROUTES}
SIZES = {"blurred surround": (720, 1280), "screen recording": (1600, 900), "screenshot": (854, 480)}
SIZES |= dict.fromkeys(("slow zoom", "inset", "filmed screen"), (1280, 720))
SIZES |= dict.fromkeys(("360p crf 32", "whole at 360p crf 38"), (640, 360)) | {"regraded 360p crf 30": (638, 360)}


@pytest.fixture(scope="module")
def release(sample_clip, model, tmp_path_factory):
    path = write_video(tmp_path_factory.mktemp("release") / "clip.mp4", frames_of(sample_clip, 3, (480, 270)))
    return Release(Trial(path), model)


def test_every_family_can_be_chosen():
    assert {each.family for each in (*VIDEO, *STILLS, *ROUTES)} | {"quality", "temporal"} == set(FAMILIES)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in BY_NAME if name != "one second in a minute"])
def test_a_copy_has_its_routes_size_and_leaves_the_output_as_it_was(name, release):
    before = next(release.output.frames()).to_ndarray()
    frame = next(BY_NAME[name].make(release).pictures()).frame
    assert (frame.width, frame.height) == SIZES.get(name, (480, 270))
    assert np.array_equal(next(release.output.frames()).to_ndarray(), before)
    assert (release.rate, len(set(release.ids))) == (Fraction(25), 1000)


@pytest.mark.slow
def test_an_excerpt_lies_where_its_copy_says(release):
    copy = BY_NAME["one second in a minute"].make(release)
    own = next(release.output.pictures()).grid(16)
    around = islice(copy.pictures(), copy.span.start - 1, copy.span.stop + 1)
    assert [np.abs(each.grid(16) - own).mean() < 2 for each in around] == [False, True, True, True, False]


@pytest.mark.slow
def test_a_copy_counts_for_its_recipient_and_is_a_wrong_id_for_another(release):
    route = replace(BY_NAME["inset"], make=lambda each: Copy(each.output.pictures))
    row = {"copy": "inset", "family": "reframed", "blind": True, "with_original": True, "wrong_id": False}
    assert score_route(route, release) == row
    other = replace(route, make=lambda each: Copy(each.whole_output_for(each.ids[7]).pictures))
    assert score_route(other, release) == row | {"blind": False, "with_original": False, "wrong_id": True}


def test_all_recipients_must_be_named_and_an_excerpt_placed(release):
    first, second, third = release.ids[:3]
    assert not is_traced(Copy(list, recipients=3), release, ({first, second}, ()))
    assert is_traced(Copy(list, recipients=3), release, ({first, second, third}, ()))
    excerpt = Copy(list, span=range(100, 125))
    placed = [[], *([Segment(first, start, 125, 0, 0, 0)] for start in (112, 113, 87))]
    assert [is_traced(excerpt, release, ({first}, each)) for each in placed] == [False, True, False, False]
