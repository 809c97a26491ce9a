from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowmark.errors import InputError
from flowmark.ledger.folder import FOLDER, Ledger
from flowmark.ledger.parquet import FORMAT_FIELD
from flowmark.ledger.rows import Row, settle
from flowmark.ledger.tracing import original_frames
from flowmark.storage.listing import MISSING, state_of, states_of, walk
from flowmark.storage.location import Location
from flowmark.storage.s3 import client as _client

GOLDEN = Path(__file__).parents[1] / "golden/ledger-1.parquet"


def row(number, status="marked", time_ns=1, **values):
    copy = {} if status == "failed" else {"id": f"{number:016x}", "output_sha256": f"{number:064x}"}
    return Row(**{"source": "/in/a.mp4", "output": "a.mp4", "status": status, "time_ns": time_ns, **copy, **values})


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path, monkeypatch):
    if request.param == "local":
        return Location.parse(tmp_path / "out")
    for name, value in (request.getfixturevalue("minio") or pytest.skip("needs `minio` on PATH")).items():
        monkeypatch.setenv(name, value)
    return Location.parse(f"s3://videos/{tmp_path.name}")


def test_format_1_still_reads(key):
    ledger = Ledger.open(GOLDEN)
    assert list(ledger.known_ids(key).ids) == ["00112233aabbccdd"]
    (found,) = ledger.originals(["00112233aabbccdd", "0" * 16])["00112233aabbccdd"]
    assert (found.source, found.output, found.frames) == ("s3://masters/día 1/a.mp4", "día 1/a.mp4", 48)
    assert ledger.latest(["b.mp4"])["b.mp4"].error == "s3://masters/b.mp4 is empty"


def test_what_is_not_a_ledger_of_this_format_is_refused(key, tmp_path):
    path, table = tmp_path / "other.parquet", pq.read_table(GOLDEN)
    with pytest.raises(InputError, match="There is no ledger"):
        Ledger.open(tmp_path)
    for metadata, message in (({FORMAT_FIELD: "3"}, "format 3; this release reads up to 2"), (None, "not part of")):
        pq.write_table(table.replace_schema_metadata(metadata), path)
        with pytest.raises(InputError, match=message):
            Ledger.open(path).known_ids(key)
    path.write_bytes(GOLDEN.read_bytes()[:-9])
    with pytest.raises(InputError, match="is damaged"):
        Ledger.open(path).known_ids(key)


def test_a_history_keeps_every_copy_and_only_standing_failures():
    first, second, third = row(1, time_ns=3), row(2, time_ns=5), row(3, "pending", 6)
    rows = [row(0, "failed", 1), row(1, "pending", 2), first, row(2, "pending", 4), second, third, row(0, "failed", 7)]
    assert settle(rows) == [replace(first, status="replaced"), second, third, rows[-1]]


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["pending", "marked", "failed"]), st.booleans())))
def test_merging_some_rows_early_or_twice_loses_nothing(draws):
    rows = [row(number, status, time_ns) for time_ns, (number, status, _) in enumerate(draws)]
    early = settle(each for each, draw in zip(rows, draws, strict=True) if draw[2])
    late = [each for each, draw in zip(rows, draws, strict=True) if not draw[2]]

    def kept(history):
        return [(each.id, each.time_ns) for each in history]

    assert kept(settle(early + late + early)) == kept(settle(rows))


def test_writers_mergers_and_readers_need_no_lock(place, key):
    ledger = Ledger(place)

    def work(numbers):
        for done, number in enumerate(numbers, 1):
            ledger.append([row(number, output=f"{number}.mp4")])
            assert {f"{each:016x}" for each in numbers[:done]} <= set(ledger.known_ids(key).ids)
            ledger.merge(small_only=number % 2)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, [range(start, start + 4) for start in (0, 4, 8)]))
    ledger.merge()
    ((name, _),) = walk(ledger.location)
    for path in (place, place / FOLDER, place / FOLDER / name):
        assert [len(history) for history in Ledger.open(path.uri).histories()] == [1] * 12


def test_rows_are_found_in_any_row_group_of_a_large_ledger(tmp_path, monkeypatch):
    monkeypatch.setattr("flowmark.ledger.folder._SMALL_BYTES", 10_000)
    ledger = Ledger(Location.parse(tmp_path))
    ledger.append(row(number, output=f"{number:05}.mp4") for number in range(9000))
    for number in (9000, 9001):
        ledger.append([row(number, time_ns=number, output="04096.mp4")])
    ledger.merge(small_only=True)
    assert len(list(walk(ledger.location))) == 2
    ledger.merge()
    found = ledger.originals([f"{number:016x}" for number in (0, 4095, 4096, 8999)]).values()
    assert [(each.output[:5], each.status) for (each,) in found] == [
        *[("00000", "marked"), ("04095", "marked")],
        *[("04096", "replaced"), ("08999", "marked")],
    ]


def test_versions_that_share_an_id_give_a_length_only_if_they_agree():
    assert original_frames([row(1, frames=9), row(1, frames=9)]) == 9
    assert original_frames([row(1, frames=9), row(1, frames=8)]) is None


def test_named_files_are_looked_up_by_the_page(place, monkeypatch, tmp_path):
    monkeypatch.setattr("flowmark.storage.listing._PAGE", 8)
    (tmp_path / "x").write_text("x")
    for number in range(24):
        (place / f"é {number:02}").upload(tmp_path / "x")
    wanted = [place / name for name in sorted(["a", "ö", *(f"é {n:02}" for n in range(24) if n % 5), "é 04x"])]
    expected, requests = [state_of(each) for each in wanted], []
    if not place.is_local:
        _client().meta.events.register("before-send.s3", count := lambda **_: requests.append(1))
    assert list(states_of(wanted)) == expected
    if not place.is_local:
        _client().meta.events.unregister("before-send.s3", count)
        assert 0 < len(requests) <= 6
    assert expected.count(MISSING) == 3
    assert {state for _, state in walk(place)} >= set(expected) - {MISSING}
