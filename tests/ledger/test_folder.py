from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowmark.errors import DamagedLedgerError, InputError
from flowmark.keys import Key
from flowmark.ledger import Ledger, Row, default_location, ledger_for_writing, open_ledgers
from flowmark.ledger.folder import FOLDER
from flowmark.ledger.parquet import FORMAT_FIELD, FORMAT_VERSION, SCHEMA
from flowmark.ledger.rows import settle
from flowmark.ledger.tracing import original_frames
from flowmark.storage.listing import walk
from flowmark.storage.location import Location

GOLDEN = Path(__file__).parents[1] / "golden/ledger-1.parquet"


def row(number, status="marked", time_ns=1, **values):
    copy = {} if status == "failed" else {"id": f"{number:016x}", "output_sha256": f"{number:064x}"}
    return Row(**{"source": "/in/a.mp4", "output": "a.mp4", "status": status, "time_ns": time_ns, **copy, **values})


def known(source, key):
    return list(open_ledgers(source).known_ids(key).ids)


def test_format_1_opens_whole(key):
    assert known(GOLDEN, key) == ["00112233aabbccdd"]
    rows = list(open_ledgers(GOLDEN).rows())
    stored = pq.read_table(GOLDEN).to_pylist()
    assert [{name: vars(each)[name] for name in stored[0]} for each in rows] == stored
    assert [(each.output, each.format, each.labels) for each in rows] == [("b.mp4", None, {}), ("día 1/a.mp4", 1, {})]


def test_a_format_1_ledger_takes_new_rows_and_keeps_its_own(key, tmp_path):
    ledger = Ledger(Location.parse(tmp_path))
    (ledger.location / "ledger-1.parquet").upload(GOLDEN)
    before = list(ledger.histories())
    ledger.append([row(1, output="new.mp4", labels={"recipient": "Ann"})])
    assert [each.output for each in open_ledgers(tmp_path).rows(labels={"recipient": "Ann"})] == ["new.mp4"]
    ledger.merge()
    assert list(ledger.histories())[:2] == before


@pytest.mark.parametrize(("version", "asked"), [(2, None), (3, '{"crf": 20}')])
def test_later_formats_open_whole(version, asked, key):
    golden = GOLDEN.with_name(f"ledger-{version}.parquet")
    assert (pq.read_schema(golden) == SCHEMA) == (version == FORMAT_VERSION)
    (found,) = open_ledgers(golden).originals(["00112233aabbccdd"], key)["00112233aabbccdd"]
    assert (found.source, found.output_uri) == ("s3://masters/día 1/a.mp4", "s3://marked/press/a.mp4")
    assert (found.labels, found.format, found.frames) == ({"recipient": "Zoë", "note": 'a "b"\n'}, 1, 48)
    assert found.settings == asked


def test_a_streams_last_row_takes_the_place_of_its_first():
    first, last = row(1, "pending", output_sha256=None), row(1, time_ns=2)
    assert settle([first, last]) == [last]
    assert settle([first]) == [first]


def test_what_is_not_a_ledger_of_this_format_is_refused(key, tmp_path):
    path, table = tmp_path / "other.parquet", pq.read_table(GOLDEN)
    with pytest.raises(InputError, match="There is no ledger"):
        open_ledgers(tmp_path)
    for metadata, message in (({FORMAT_FIELD: "4"}, "format 4; this release reads up to 3"), (None, "not part of")):
        pq.write_table(table.replace_schema_metadata(metadata), path)
        with pytest.raises(InputError, match=message):
            known(path, key)
    whole = GOLDEN.read_bytes()
    for damaged in (whole[:-9], b"", whole[:4] + bytes(1500) + whole[1504:]):
        path.write_bytes(damaged)
        with pytest.raises(DamagedLedgerError, match=r"other\.parquet is damaged"):
            list(open_ledgers(path).rows())


def test_damage_to_the_default_ledger_is_a_warning_and_loses_no_other_row(key, caplog):
    ledger = ledger_for_writing(None)
    (ledger.location / "journal-0.parquet").write_json("cut short")
    for number in range(20):
        ledger.append([row(number, output=f"/out/{number}.mp4")])
        ledger.tidy()
    assert len(known(None, key)) == 20 and open_ledgers().originals([f"{7:016x}"])
    assert "journal-0.parquet is damaged" in caplog.text
    assert (ledger.location / "journal-0.parquet").is_file() and len(ledger.location.files()) < 10


def test_other_tables_are_not_taken_for_a_ledger_but_a_renamed_one_is(tmp_path):
    (tmp_path / "ledger-2026.parquet").write_text("accounts")
    ledger_for_writing(tmp_path).append([row(1)])
    renamed = (tmp_path / FOLDER).rename(tmp_path / "backup")
    assert ledger_for_writing(renamed).location.path == str(renamed)


def test_destinations_and_keys_share_a_central_ledger(place, key):
    other, central = Key(bytes(32)), ledger_for_writing(place).location
    first, second = (Ledger(Location(name), at=central) for name in ("s3://marked/a", "s3://marked/ab"))
    first.append([row(1, key_fingerprint=key.fingerprint)])
    second.append([row(1, source="/in/b.mp4", key_fingerprint=other.fingerprint)])
    second.append([row(2, output="b.mp4", key_fingerprint=other.fingerprint)])
    assert [[each.output_uri for each in history] for history in first.histories()] == [["s3://marked/a/a.mp4"]]
    assert second.latest(["a.mp4"])["a.mp4"].source == "/in/b.mp4"
    first.check_key(key)
    with pytest.raises(InputError, match=other.fingerprint):
        second.check_key(key)

    ledgers, video_id = open_ledgers(place), f"{1:016x}"
    assert (known(ledgers, key), len(known(ledgers, other))) == ([video_id], 2)
    assert [each.source for each in ledgers.originals([video_id], other)[video_id]] == ["/in/b.mp4"]
    ledgers.check_keys([Key(b"1" * 32), other])
    with pytest.raises(InputError, match="were made with the key"):
        ledgers.check_keys([Key(b"1" * 32)])


def test_outputs_move_with_their_ledger_and_a_copy_in_two_ledgers_is_listed_once(tmp_path):
    destination = Location.parse(tmp_path / "out")
    for ledger in (Ledger(destination), Ledger(destination, at=default_location())):
        ledger.append([row(1)])
    assert len(list(open_ledgers([destination, default_location()]).rows())) == 1
    (tmp_path / "out").rename(tmp_path / "moved")
    (found,) = open_ledgers(tmp_path / "moved").rows()
    assert (found.output, found.output_uri) == ("a.mp4", f"{tmp_path}/moved/a.mp4")


def test_a_copy_sent_again_keeps_both_recipients_but_added_labels_make_no_second_row():
    labels = [{"to": "Ann"}, {"to": "Ann", "deal": "7"}, {"to": "Bob"}]
    history = settle(row(1, time_ns=number, labels=each) for number, each in enumerate(labels))
    assert [each.labels for each in history] == labels[1:]


@settings(max_examples=10)
@given(st.text(min_size=1), st.dictionaries(st.text(min_size=1), st.text(), max_size=3))
def test_any_name_and_label_comes_back(tmp_path_factory, name, labels):
    ledger = Ledger(Location.parse(tmp_path_factory.mktemp("ledger")))
    ledger.append([stored := row(1, source=name, output=f"x{name}", labels=labels, psnr=float("inf"))])
    assert list(open_ledgers(ledger).rows(labels=labels)) == [stored]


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


def test_writers_mergers_and_readers_need_no_lock(place, key, monkeypatch):
    monkeypatch.setattr("flowmark.ledger.folder._FILES_PER_TIER", 1)
    ledger = Ledger(place)

    def work(numbers):
        for done, number in enumerate(numbers, 1):
            with ledger.recording(row(number, output=f"{number}.mp4")):
                pass
            assert {f"{each:016x}" for each in numbers[:done]} <= set(known(ledger, key))
            ledger.tidy() if number % 2 else ledger.merge()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, [range(start, start + 4) for start in (0, 4, 8)]))
    ledger.merge()
    ((name, _),) = walk(ledger.location)
    for path in (place, place / FOLDER, place / FOLDER / name):
        assert [len(history) for history in Ledger.open(path.uri).histories()] == [1] * 12


def test_rows_are_found_in_any_row_group_of_a_large_ledger(tmp_path, monkeypatch):
    monkeypatch.setattr("flowmark.ledger.parquet._ROW_GROUP", 64)
    monkeypatch.setattr("flowmark.ledger.folder._SMALL_BYTES", 10_000)
    ledger = Ledger(Location.parse(tmp_path))
    ledger.append(row(number, output=f"{number // 100}/{number:03}.mp4") for number in range(300))
    ledger.append([row(300, time_ns=2, output="0/064.mp4")])
    for _ in ("apart", "merged"):
        found = open_ledgers(ledger).originals([f"{number:016x}" for number in (0, 63, 64, 299)]).values()
        assert [each.status for (each,) in found] == ["marked", "marked", "replaced", "marked"]
        assert len(list(Ledger(Location.parse(tmp_path / "1"), at=ledger.location).histories())) == 100
        ledger.merge()


def test_versions_that_share_an_id_give_a_length_only_if_they_agree():
    assert original_frames([row(1, frames=9), row(1, frames=9)]) == 9
    assert original_frames([row(1, frames=9), row(1, frames=8)]) is None
