from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowmark.errors import InputError
from flowmark.format.frame_index import INDEX_PERIOD, IndexCode
from flowmark.format.payload import WORD_BITS, Code, KnownIds, false_alarm, parse_id, signs
from flowmark.keys import Key
from flowmark.reading.identify import Identifier
from flowmark.reading.search import Search

KEY = Key(bytes(range(32)))
CODE = Code(KEY)
ids = st.binary(min_size=8, max_size=8).map(bytes.hex)
seeds = st.integers(0, 2**32)


def prove(soft, known=()):
    return Identifier(Search.of(KEY, known=known)).test(soft[None])


@pytest.mark.parametrize(
    "typed",
    ["00AB12cd34EF5678", "0x00ab12cd34ef5678", "0X00AB12CD34EF5678", "00ab-12cd-34ef-5678", " 00ab 12cd 34ef 5678\n"],
)
def test_ids_are_read_as_people_type_them(typed):
    assert parse_id(typed) == "00ab12cd34ef5678"


@pytest.mark.parametrize(("typed", "cause"), [("abc", "3 hex digits"), ("", "0 hex"), ("o123456789abcdef", "not hex")])
def test_a_bad_id_is_refused_with_its_cause(typed, cause):
    with pytest.raises(InputError, match=cause):
        parse_id(typed)


@given(ids, seeds)
def test_an_id_is_recovered_through_noise(video_id, seed):
    soft = 2.2 * signs(CODE.word(video_id)) + np.random.default_rng(seed).normal(size=WORD_BITS)
    assert prove(soft).id == video_id


@given(ids, seeds, st.floats(0, 2))
def test_a_faint_word_gives_its_own_id_or_none(video_id, seed, margin):
    soft = margin * signs(CODE.word(video_id)) + np.random.default_rng(seed).normal(size=WORD_BITS)
    proof = prove(soft)
    assert proof is None or proof.id == video_id


@given(ids, ids, seeds)
def test_an_even_mix_of_two_words_gives_no_third_id(first, second, seed):
    noise = np.random.default_rng(seed).normal(size=WORD_BITS)
    proof = prove(9 * (signs(CODE.word(first)) + signs(CODE.word(second))) + noise)
    assert proof is None or proof.id in (first, second)


@pytest.mark.parametrize("digits", [16, 28])
def test_an_id_one_bit_away_is_not_confirmed(digits):
    present, expected = f"{2:0{digits}x}", f"{3:0{digits}x}"
    identifier = Identifier(Search.of(KEY, expected))
    assert identifier.test_posed(signs(CODE.word(present))[None], 1) is None
    assert identifier.test_posed(signs(CODE.word(expected))[None], 1).id == expected


def test_a_known_id_needs_less_evidence_than_a_blind_one():
    many = [f"{n:016x}" for n in range(1000)] + ["f" * 28]
    soft = 1.1 * signs(CODE.word(many[77])) + np.random.default_rng(1).normal(size=WORD_BITS)
    assert prove(soft) is None
    assert prove(soft, many).id == many[77]


def test_false_alarm_equals_counting_every_word():
    soft = np.zeros(WORD_BITS)
    soft[:30] = 1  # Enough bits of weight 1 to set the unit; the other 82 cost nothing either way.
    word = np.ones(WORD_BITS, np.uint8)
    word[:2] = 0
    assert false_alarm(soft, word) == pytest.approx((1 + 30 + 435) / 2**30)


@pytest.mark.parametrize("form", ["{}", "0x{}", "{}\n", "# flowmark key, format 1\n{}", "{}z", "{:.40}"])
def test_a_key_given_as_an_id_is_not_echoed(form):
    with pytest.raises(InputError, match="in case it is a key") as refusal:
        parse_id(form.format(KEY.secret.hex()))
    assert KEY.secret.hex()[:8] not in str(refusal.value)


def test_no_evidence_proves_nothing():
    assert false_alarm(np.zeros(WORD_BITS), CODE.word("0" * 16)) == 1
    assert prove(np.zeros(WORD_BITS)) is None


def test_repeated_tests_share_one_budget():
    identifier, soft = Identifier(Search.of(KEY)), signs(CODE.word("1" * 16))
    soft[0] *= 1.01
    bounds = [identifier.test(soft[None]).false_alarm for _ in range(3)]
    assert bounds == pytest.approx([2.0**-48 * n * (n + 1) / 0.3 for n in (1, 2, 3)])


def test_every_key_tried_counts_against_the_bound():
    keys, soft = [KEY, Key(bytes(32))], signs(CODE.word("1" * 16))
    one, two = (Identifier(Search.of(keys[:n])).test(np.stack([soft] * n)) for n in (1, 2))
    assert (two.id, two.key, two.false_alarm) == (one.id, 0, pytest.approx(2 * one.false_alarm))


@given(seeds)
def test_a_long_list_gives_up_its_best_fit(seed):
    rng = np.random.default_rng(seed)
    many = [rng.bytes(8).hex() for _ in range(2000)]
    soft = 0.9 * signs(CODE.word(many[seed % 2000])) + rng.normal(size=WORD_BITS)
    assert KnownIds(CODE, many).best_fit(soft) == many[seed % 2000]


def test_the_first_sixteen_chips_are_a_permutation_of_the_index():
    chips = IndexCode(KEY).chips(np.arange(INDEX_PERIOD))
    assert len(np.unique(np.packbits(chips[:, :16] > 0, axis=1), axis=0)) == INDEX_PERIOD
    assert (chips[1:] != chips[:-1]).mean() == pytest.approx(0.5, abs=0.01)


def test_keys_and_words_give_unrelated_codes():
    other = Key(bytes(32))
    words = [Code(key).word(video_id) for key, video_id in product((KEY, other), ("0" * 16, "0" * 15 + "1"))]
    assert all(35 < (a != b).sum() < 77 for n, a in enumerate(words) for b in words[:n])
    assert 40 < (IndexCode(KEY).cover(words[0]) != IndexCode(KEY).cover(words[1])).sum() < 88
