import csv
import os
import random
import subprocess
import sys
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from opendal import Operator
from pyarrow.fs import FileSelector

from flowmark.errors import InputError
from flowmark.ledger import Ledger, Row
from flowmark.storage import objects
from flowmark.storage.accounts import aws_client as client
from flowmark.storage.accounts import options_for
from flowmark.storage.atomic import atomic_output
from flowmark.storage.attributes import Attributes, attributes_for
from flowmark.storage.listing import MISSING, state_of, states_of, walk
from flowmark.storage.location import Location
from flowmark.storage.scratch import scratch_folder
from flowmark.text import printable, write_csv
from tests.pipelines.processes import free_port
from tests.pipelines.servers import forget_clients


def test_files_are_written_listed_fetched_and_deleted(anywhere):
    names = ["a.json", "día 1/ 50% #2+&?.json"]
    assert not anywhere.is_folder()
    assert anywhere.files() == []
    for name in names:
        (anywhere / name).write_json([name])

    assert [entry.name for entry in anywhere.files()] == names
    assert (anywhere / names[1]).read_json() == [names[1]]
    with anywhere.fetched() as folder, (anywhere / names[1]).fetched() as file:
        assert (folder / names[1]).read_bytes() == file.read_bytes() != b""
    (anywhere / names[0]).delete()
    assert not (anywhere / names[0]).is_file()


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(anywhere):
    (anywhere / "a.json").write_json("old")
    with pytest.raises(KeyboardInterrupt), (anywhere / "a.json").staged() as draft:
        draft.write_text("new")
        raise KeyboardInterrupt
    assert (anywhere / "a.json").read_json() == "old"
    assert len(anywhere.files()) == 1


@pytest.mark.parametrize("text", ["ftp://bucket/videos", "s3://", "az:///"])
def test_other_schemes_are_refused(text):
    with pytest.raises(InputError, match="a local path, or BUCKET/PREFIX after s3://"):
        Location.parse(text)


def test_named_files_are_looked_up_by_the_page(anywhere, monkeypatch, tmp_path):
    monkeypatch.setattr("flowmark.storage.listing._PAGE", 8)
    (tmp_path / "x").write_text("x")
    for number in range(24):
        (anywhere / f"é {number:02}").upload(tmp_path / "x")
    wanted = [anywhere / name for name in sorted(["a", "ö", *(f"é {n:02}" for n in range(24) if n % 5), "é 04x"])]
    expected, requests = [state_of(each) for each in wanted], []
    pages = objects.pages
    monkeypatch.setattr(objects, "pages", lambda *given, **named: requests.append(1) or pages(*given, **named))
    assert list(states_of(wanted)) == expected
    assert len(requests) <= 6
    assert expected.count(MISSING) == 3
    assert {state for _, state in walk(anywhere)} >= set(expected) - {MISSING}


def test_listings_give_the_times_that_stored_shards_hold(place):
    (place / "a").write_json(1)
    (listed,) = place.filesystem.get_file_info(FileSelector(place.path))
    assert [(each.size, each.modified_ns) for each in place.files()] == [(listed.size, listed.mtime_ns)]


@pytest.mark.parametrize("size", [1, 9 << 20])
def test_only_one_of_two_writers_creates_a_file(anywhere, size, tmp_path):
    for letter in "ab":
        (tmp_path / letter).write_text(letter * size)
    (anywhere / "x").upload(tmp_path / "a", overwrite=False)
    with pytest.raises(FileExistsError):
        (anywhere / "x").upload(tmp_path / "b", overwrite=False)
    assert (anywhere / "x").read_bytes()[:1] == b"a"


def test_a_file_is_streamed_in_and_read_by_ranges(anywhere, monkeypatch):
    file, chance = anywhere / "new/a.bin", random.Random(0)
    content = chance.randbytes(18 << 20)
    with file.writing(most_bytes=len(content)) as output:
        for start in range(0, len(content), 700_000):
            output.write(content[start : start + 700_000])
        assert not file.is_file()
    sizes, read = [], objects.read
    monkeypatch.setattr(objects, "read", lambda file, **named: sizes.append(named["size"]) or read(file, **named))
    with file.open() as opened:
        for start in (chance.randrange(len(content)) for _ in range(5)):
            assert (opened.seek(start), opened.read(999)) == (start, content[start : start + 999])
        assert sum(sizes) < 2 << 20
        assert (opened.seek(-3, os.SEEK_END), opened.read(), opened.read()) == (len(content) - 3, content[-3:], b"")
        opened.seek(0)
        assert b"".join(iter(lambda: opened.read(32768), b"")) == content
        assert len(sizes) < 15
    (anywhere / "new").delete_folder()
    assert not anywhere.files()


def test_a_reader_never_mixes_two_versions(anywhere):
    (anywhere / "a").write_json("old")
    with (anywhere / "a").open() as opened:
        (anywhere / "a").write_json("new")
        try:
            assert b"old" in opened.read()
        except OSError as error:
            assert "It changed while" in error.strerror


@pytest.mark.parametrize("size", [1, 9 << 20])
@pytest.mark.parametrize("headers", [{}, {"tags": "a=b"}])
def test_a_stream_that_breaks_off_or_comes_second_leaves_nothing(anywhere, size, headers):
    options = {"attributes": Attributes(headers if anywhere.scheme == "s3" else {}), "most_bytes": size}
    with pytest.raises(KeyError), (anywhere / "a").writing(**options) as output:
        output.write(bytes(size))
        raise KeyError
    assert not anywhere.files()
    with pytest.raises(FileExistsError), (anywhere / "a").writing(overwrite=False, **options) as output:
        output.write(bytes(size))
        (anywhere / "a").write_json("first")
    assert (anywhere / "a").read_json() == "first"


def test_a_ledger_is_kept_in_any_store(anywhere, monkeypatch):
    monkeypatch.setattr("flowmark.ledger.folder._SMALL_BYTES", 0)
    ledger = Ledger(anywhere)
    for name in "ab":
        ledger.append([Row(source=name, output=name, id=name * 16, status="marked", time_ns=1)])
    ledger.merge()
    assert {name: row.output_uri for name, row in ledger.latest("ab").items()} == {n: f"{anywhere}/{n}" for n in "ab"}
    assert len(ledger.location.files()) == 1


@pytest.mark.cluster
def test_a_name_that_would_be_tidied_never_reaches_another_object(bucket):
    (bucket / "a").write_json("a")
    client().put_object(Bucket="videos", Key=f"{bucket.key}/a ", Body=b"other")
    assert dict(walk(bucket))["a "].problem == objects.UNREACHABLE
    for name in ("a ", "/a", "./a", "x/../a"):
        assert [each.problem for each in states_of([bucket / name])] == [objects.UNREACHABLE]
        for use in (Location.read_bytes, Location.delete, lambda file: file.write_json(1)):
            with pytest.raises(OSError, match="cannot be used"):
                use(bucket / name)
    assert (bucket / "a").read_json() == "a"


@pytest.mark.cluster
def test_a_profile_can_hold_all_of_s3s_settings(bucket, monkeypatch, request, tmp_path):
    names = ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    lines = [f"{name.lower().replace('aws_endpoint', 'endpoint')} = {os.environ[name]}" for name in names]
    (tmp_path / "config").write_text("\n".join(["[profile ours]", *lines]))
    for name in names:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "ours")
    forget_clients()
    request.addfinalizer(forget_clients)
    assert options_for("s3", "videos")["endpoint"].startswith("http://127.0.0.1:")
    (bucket / "a").write_json(1)
    assert [each.name for each in bucket.files()] == ["a"]


def test_a_bucket_in_another_region_is_found_by_amazons_answer():
    class Moved(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(301)
            self.send_header("x-amz-bucket-region", "eu-west-2")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Moved) as server:
        threading.Thread(target=server.handle_request).start()
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "skip_signature": "true"}
        assert objects.bucket_region(Operator("s3", bucket="videos", region="us-east-1", **options)) == "eu-west-2"


def test_a_store_that_is_away_is_named_without_its_token(monkeypatch):
    stated = f"BlobEndpoint=http://127.0.0.1:{free_port()}/a;SharedAccessSignature=sv=1&sig=secret"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", stated)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    for use in (Location.read_bytes, Location.files):
        with pytest.raises(ConnectionError, match=r"Cannot reach az://videos/a: .*refused") as raised:
            use(Location("az://videos/a"))
        assert "secret" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.cluster
def test_what_another_kind_of_store_cannot_keep_is_listed(bucket, azure, tmp_path):
    source, copy = bucket / "a.mp4", Location(f"az://videos/{tmp_path.name}/a.mp4")
    client().put_object(Bucket="videos", Key=source.key, Metadata={"title": "One", "shot-by": "A"}, Tagging="a=b")
    with copy.writing(attributes := attributes_for(source, copy)) as output:
        output.write(b"marked")
    assert attributes.not_carried == (
        "the S3 object's metadata shot-by, a name that Azure does not take",
        "the S3 object's tags",
    )
    assert attributes_for(copy, source).headers["user_metadata"] == {"title": "One"}


@pytest.mark.cluster
def test_an_objects_attributes_pass_to_its_copy_or_are_listed(bucket, tmp_path):
    source, copy, other = (bucket / name for name in ("a.mp4", "b.mp4", "b.png"))
    headers = {"ContentType": "video/x-ours", "CacheControl": "max-age=60", "ContentLanguage": "cy"}
    metadata = {"title": "One", "md5chksum": "abc"}
    client().put_object(Bucket="videos", Key=source.key, Metadata=metadata, Tagging="deal=a%20b%2Bc", **headers)
    (tmp_path / "x").touch()
    attributes = attributes_for(source, copy)
    copy.upload(tmp_path / "x", attributes)
    head = client().head_object(Bucket="videos", Key=copy.key)
    assert headers.items() <= head.items() and head["Metadata"] == {"title": "One"}
    assert client().get_object_tagging(Bucket="videos", Key=copy.key)["TagSet"] == [{"Key": "deal", "Value": "a b+c"}]
    assert attributes.not_carried == ("the S3 object's metadata md5chksum, a checksum of the source",)
    assert attributes_for(source, other).headers["content_type"] == "image/png"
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
