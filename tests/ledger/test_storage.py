import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest
from pyarrow.fs import FileSelector

from flowmark.errors import InputError
from flowmark.storage.atomic import atomic_output
from flowmark.storage.attributes import attributes_for
from flowmark.storage.listing import MISSING, state_of, states_of, walk
from flowmark.storage.location import Location
from flowmark.storage.s3 import client
from flowmark.storage.scratch import scratch_folder
from flowmark.text import printable, write_csv


def test_files_are_written_listed_fetched_and_deleted(place):
    names = ["a.json", "día 1/50% #2?.json"]
    assert not place.is_folder()
    assert place.files() == []
    for name in names:
        (place / name).write_json([name])

    assert [entry.name for entry in place.files()] == names
    assert (place / names[1]).read_json() == [names[1]]
    with place.fetched() as folder, (place / names[1]).fetched() as file:
        assert (folder / names[1]).read_bytes() == file.read_bytes() != b""
    (place / names[0]).delete()
    assert not (place / names[0]).is_file()


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(place):
    (place / "a.json").write_json("old")
    with pytest.raises(KeyboardInterrupt), (place / "a.json").staged() as draft:
        draft.write_text("new")
        raise KeyboardInterrupt
    assert (place / "a.json").read_json() == "old"
    assert len(place.files()) == 1


@pytest.mark.parametrize("text", ["gs://bucket/videos", "s3://"])
def test_other_schemes_are_refused(text):
    with pytest.raises(InputError, match="a local path or s3://BUCKET/PREFIX"):
        Location.parse(text)


def test_named_files_are_looked_up_by_the_page(place, monkeypatch, tmp_path):
    monkeypatch.setattr("flowmark.storage.listing._PAGE", 8)
    (tmp_path / "x").write_text("x")
    for number in range(24):
        (place / f"é {number:02}").upload(tmp_path / "x")
    wanted = [place / name for name in sorted(["a", "ö", *(f"é {n:02}" for n in range(24) if n % 5), "é 04x"])]
    expected, requests = [state_of(each) for each in wanted], []
    if not place.is_local:
        client().meta.events.register("before-send.s3", count := lambda **_: requests.append(1))
    assert list(states_of(wanted)) == expected
    if not place.is_local:
        client().meta.events.unregister("before-send.s3", count)
        assert 0 < len(requests) <= 6
    assert expected.count(MISSING) == 3
    assert {state for _, state in walk(place)} >= set(expected) - {MISSING}


def test_listings_give_the_times_that_stored_shards_hold(place):
    (place / "a").write_json(1)
    (listed,) = place.filesystem.get_file_info(FileSelector(place.path))
    assert [(each.size, each.modified_ns) for each in place.files()] == [(listed.size, listed.mtime_ns)]


@pytest.mark.parametrize("size", [1, 9 << 20])
def test_only_one_of_two_writers_creates_a_file(place, size, tmp_path):
    for letter in "ab":
        (tmp_path / letter).write_text(letter * size)
    (place / "x").upload(tmp_path / "a", overwrite=False)
    with pytest.raises(FileExistsError):
        (place / "x").upload(tmp_path / "b", overwrite=False)
    assert (place / "x").read_bytes()[:1] == b"a"


@pytest.mark.cluster
def test_an_objects_attributes_pass_to_its_copy_or_are_listed(bucket, tmp_path):
    source, copy, other = (bucket / name for name in ("a.mp4", "b.mp4", "b.png"))
    headers = {"ContentType": "video/x-ours", "CacheControl": "max-age=60"}
    metadata = {"title": "One", "md5chksum": "abc"}
    client().put_object(Bucket="videos", Key=source.key, Metadata=metadata, Tagging="deal=a%20b%2Bc", **headers)
    (tmp_path / "x").touch()
    attributes = attributes_for(source, copy)
    copy.upload(tmp_path / "x", attributes)
    head = client().head_object(Bucket="videos", Key=copy.key)
    assert headers.items() <= head.items() and head["Metadata"] == {"title": "One"}
    assert client().get_object_tagging(Bucket="videos", Key=copy.key)["TagSet"] == [{"Key": "deal", "Value": "a b+c"}]
    assert attributes.not_carried == ("the S3 object's metadata md5chksum, a checksum of the source",)
    assert attributes_for(source, other).arguments["ContentType"] == "image/png"
    assert "the S3 object's tags" in attributes_for(source, Location.parse(tmp_path / "b.mp4")).not_carried


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize(("kept", "cause"), [("master", "the source itself"), ("key", "holds a key")])
def test_what_must_be_kept_is_known_under_any_name(link, kept, cause, tmp_path):
    (tmp_path / "master").write_text("frames")
    (tmp_path / "key").write_text("ab" * 32)
    link(tmp_path / "out.mp4", tmp_path / kept)
    with (
        pytest.raises(InputError, match=cause),
        atomic_output(tmp_path / "master", tmp_path / "out.mp4", overwrite=True),
    ):
        pytest.fail("work began")


def test_nothing_is_written_into_a_ledger_under_any_name(tmp_path):
    for name in ("flowmark-ledger", "renamed"):
        (tmp_path / name).mkdir()
        (tmp_path / f"to {len(name)}").symlink_to(name)
        output = atomic_output(tmp_path / "renamed", tmp_path / f"to {len(name)}/a.csv", overwrite=True)
        with pytest.raises(InputError, match="is inside"), output:
            pytest.fail("work began")


def test_the_next_run_removes_what_a_killed_one_left_but_not_what_a_live_one_holds(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code = (
        "import os; from flowmark.storage.atomic import *; from flowmark.storage.scratch import *\n"
        "with scratch_folder(), atomic_output((), os.environ['TMPDIR'] + '/a', overwrite=False): os._exit(9)"
    )
    with scratch_folder() as scratch, atomic_output((), tmp_path / "live", overwrite=False) as draft:
        assert subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)}).returncode == 9
        assert len(list(tmp_path.iterdir())) == 4 and not any(walk(Location.parse(tmp_path)))
        with scratch_folder(), atomic_output((), tmp_path / "b", overwrite=False):
            pass
        assert set(tmp_path.iterdir()) == {scratch, draft.parent, tmp_path / "b"}


def test_no_cell_is_a_formula(tmp_path):
    formulas = ["=1", "+1", "-1", "@a", "\t=1", "\r=1", " \n =1", "\uff1d1"]
    write_csv(tmp_path / "a.csv", ["=name"], [[cell] for cell in [*formulas, -1.5, "a=b", "caf\udce9"]])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for (cell,) in csv.reader(file)]
    assert cells == ["'=name", *(f"'{each}" for each in formulas), "-1.5", "a=b", r"caf\udce9"]


def test_a_terminal_is_sent_no_command():
    assert printable("é 日本\x1b[2J\x9b\n\u202e\udce9") == r"é 日本\x1b[2J\x9b\n\u202e\udce9"
