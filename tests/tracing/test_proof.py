"""The proof alone, on made-up readings."""

import numpy as np
import pytest

from flowmark.format.payload import FALSE_ALARM_LIMIT, WORD_BITS, Code, signs
from flowmark.format.trace import RENEWAL_FRAMES, TRACE_SIGNS, cover, packed_signs, unpacked
from flowmark.tracing.proof import LAYER, TILE, Suspects, claims, prove

IDS = [f"{n:016x}" for n in range(200)]
SAMPLES, STEP = 64, 4
FIELDS = [("number", int), ("passage", int), ("is_fresh", bool), ("opens_shot", bool), ("waves", "f4", TRACE_SIGNS)]


def noise(seed, samples=SAMPLES):
    rng, records = np.random.default_rng(seed), np.zeros(samples, [*FIELDS, ("bits", "f4", (1, WORD_BITS))])
    records["number"], records["is_fresh"] = STEP * np.arange(samples), True
    records["waves"], records["bits"] = (rng.standard_normal(records[name].shape) for name in ("waves", "bits"))
    return records


def add_layer(records, key, video_id, amplitude, period=None):
    own = unpacked(packed_signs(key, Code(key).packed_words([video_id])))[0]
    for record in records:
        record["waves"] += (
            amplitude * own * cover(key, int(record["number"]) // RENEWAL_FRAMES if period is None else period)
        )


def named(records, key, share=1.0, **options):
    return {each.id: each for each in prove(records, 0, Suspects(key, [IDS], **options), share, SAMPLES * STEP)}


def test_evidence_adds_up_across_renewals(key):
    add_layer(records := noise(0), key, IDS[7], 0.045)
    assert not named(records[:16], key)
    assert list(named(records, key)) == [IDS[7]]


def test_a_faint_recipient_is_named_under_a_loud_one(key):
    add_layer(records := noise(1), key, IDS[1], 2.0)
    add_layer(records, key, IDS[2], 0.1)
    assert set(named(records, key)) == {IDS[1], IDS[2]}


def test_a_short_splice_is_named_and_only_its_frames_are_claimed(key):
    records = noise(2)
    for part, video_id in ((records[:40], IDS[1]), (records[40:44], IDS[2]), (records[44:56], IDS[1])):
        add_layer(part, key, video_id, 0.4)
    found = named(records, key)
    claimed = {name: np.flatnonzero(claims(each, list(found.values()))).tolist() for name, each in found.items()}
    assert claimed == {IDS[1]: [*range(40), *range(44, 56)], IDS[2]: [40, 41, 42, 43]}


def test_a_slide_is_read_although_it_does_not_show_its_period(key):
    add_layer(records := noise(3, 1), key, IDS[5], 0.5, period=3)
    assert list(named(records, key)) == [IDS[5]]


@pytest.mark.parametrize(("layered", "sources"), [(set(IDS), {IDS[1]: LAYER}), ((), {IDS[1]: LAYER, IDS[2]: TILE})])
def test_the_tile_names_only_those_who_may_have_no_layer(layered, sources, key):
    add_layer(records := noise(4), key, IDS[1], 0.3)
    records["bits"] += 3 * signs(Code(key).word(IDS[2]))
    assert {name: each.source for name, each in named(records, key, layered=layered).items()} == sources


@pytest.mark.slow
def test_absent_ids_are_named_no_more_often_than_the_bound_says(key):
    """Beside a real recipient, in noise that is loud in a few waves and the same in every frame."""
    limit, trials, wrong = 0.5, 120, 0
    for seed in range(trials):
        records = noise(seed, 8)
        records["waves"] += np.random.default_rng(seed).standard_t(3, TRACE_SIGNS)
        add_layer(records, key, IDS[0], 1.5)
        found = named(records, key, limit / FALSE_ALARM_LIMIT)
        assert IDS[0] in found
        wrong += any(name in IDS[1:] for name in found)
    assert 0 < wrong < limit * trials / 2
