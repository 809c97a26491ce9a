"""Marking in parts, without a cluster: on a disk and in object storage."""

import hashlib
import io
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowmark
from flowmark import masters
from flowmark.errors import FlowMarkError
from flowmark.masters import Master, PartedCopy, PartMarker
from flowmark.media.parts import large_files
from flowmark.media.parts.large_files import HashedFile, PagedFile, SharedFile
from flowmark.media.parts.part_file import BrokenPartError
from flowmark.media.rewrite import Encoding
from flowmark.signing import Signer
from flowmark.storage import objects
from flowmark.storage.files import sha256_of
from flowmark.storage.location import Location
from tests.certificates import validated
from tests.ledger.conftest import aws, bucket  # noqa: F401
from tests.masters import FRAMES, PART_SECONDS, PARTS, write_master
from tests.media.clips import times_in

ID, OTHER_ID = "00112233aabbccdd", "ffeeddcc99887766"
FINE = Encoding(crf=8, preset="ultrafast")


def marker_for(source, model, key, encoding=FINE, **callbacks):
    survey = Master.at(Location.parse(source)).survey(".mp4", encoding, PART_SECONDS, lambda: None)
    return PartMarker(survey, model, key, **callbacks)


def mark_all(marker, copies, scratch):
    for part in reversed(marker.survey.cutting.parts):
        marker.mark(part, copies, scratch)


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    return write_master(tmp_path_factory.mktemp("master") / "a.mp4")


@pytest.fixture(scope="module")
def kept(master, model, key, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    marker, copy = marker_for(master, model, key), PartedCopy(ID, 1.0, Location.parse(folder))
    mark_all(marker, [copy], folder)
    return marker, copy


@pytest.mark.slow
def test_a_joined_copy_has_one_id_and_an_unbroken_index(kept, master, key, tmp_path):
    marker, copy = kept
    result = marker.join(copy, Location.parse(tmp_path / "parted.mp4"))
    whole = flowmark.embed(master, tmp_path / "whole.mp4", id=ID, encoding=FINE, key=key, ledger=False)

    assert len(marker.survey.cutting.parts) == PARTS
    assert (marker.survey.sha256, result.sha256) == (sha256_of(master), sha256_of(tmp_path / "parted.mp4"))
    assert replace(result.embedded, psnr=0, margin=0) == replace(whole, psnr=0, margin=0)
    assert result.embedded.psnr == pytest.approx(whole.psnr, abs=1)
    assert times_in(tmp_path / "parted.mp4") == times_in(tmp_path / "whole.mp4")
    read = flowmark.verify(tmp_path / "parted.mp4", key=key, ledger=False)
    assert (read.id, read.indices, read.order) == (ID, list(range(FRAMES)), "intact")


def test_a_part_is_kept_for_the_same_marking_and_for_no_other(kept, master, model, key, tmp_path):
    marker, copy = kept
    part, frames = marker.survey.cutting.parts[1], []
    again = marker_for(master, model, key, on_frame=lambda: frames.append(1))
    mark_all(again, [copy], tmp_path)
    assert not frames

    places = [
        marker.place(copy, part),
        marker.place(replace(copy, id=OTHER_ID), part),
        marker.place(replace(copy, strength=1.6), part),
        marker.place(copy, replace(part, frames=part.frames + 6)),
        replace(marker, key=flowmark.Key(bytes(range(1, 33)))).place(copy, part),
        replace(marker, survey=replace(marker.survey, sha256="0" * 64)).place(copy, part),
        marker_for(master, model, key, replace(FINE, keyframe_seconds=0.24)).place(copy, part),
    ]
    assert len(set(places)) == len(places)


def test_a_damaged_part_is_deleted_and_never_joined(kept, tmp_path):
    marker, original = kept
    copy = replace(original, folder=Location.parse(shutil.copytree(original.folder.path, tmp_path / "parts")))
    damaged = Path(marker.place(copy, marker.survey.cutting.parts[1]).path)
    damaged.write_bytes(damaged.read_bytes()[:-9])
    with pytest.raises(BrokenPartError, match=damaged.name):
        marker.join(copy, Location.parse(tmp_path / "parted.mp4"))
    assert len(copy.folder.files()) == PARTS - 1


def test_no_part_is_kept_of_a_master_that_changed(master, model, key, tmp_path):
    marker = marker_for(shutil.copy(master, tmp_path / "a.mp4"), model, key)
    copy = PartedCopy(ID, 1.0, Location.parse(tmp_path / "parts"))
    os.utime(tmp_path / "a.mp4", (1, 1))
    with pytest.raises(FlowMarkError, match="changed while it was being marked"):
        mark_all(marker, [copy], tmp_path)
    assert not copy.folder.files()


@pytest.mark.parametrize("reads", [2, 5, 9])
def test_a_store_that_goes_away_is_never_taken_for_damage(reads, kept, monkeypatch, tmp_path):
    marker, copy = kept
    left, read_at = iter(range(reads)), SharedFile.read_at

    def failing(*arguments):
        if next(left, None) is None:
            raise ConnectionError("away")
        return read_at(*arguments)

    monkeypatch.setattr(SharedFile, "read_at", failing)
    with pytest.raises(ConnectionError):
        mark_all(marker, [replace(copy, folder=Location.parse(tmp_path))], tmp_path)
    left = iter(range(3 * reads))
    with pytest.raises(ConnectionError):
        marker.join(copy, Location.parse(tmp_path / "parted.mp4"))


@pytest.mark.cluster
def test_in_object_storage_no_step_needs_a_disk_and_copies_share_their_reading(
    bucket,  # noqa: F811
    master,
    model,
    key,
    certificates,
    monkeypatch,
    tmp_path,
):
    source, fetched, read = bucket / "a.mp4", [], objects.read
    source.upload(master)
    size = master.stat().st_size
    copies = [PartedCopy(each, 1.0, bucket / each) for each in (ID, OTHER_ID)]

    def counted(file, **options):
        data = read(file, **options)
        fetched.append(len(data) * (file == source))
        return data

    monkeypatch.setattr(objects, "read", counted)
    monkeypatch.setattr(large_files, "PAGE_BYTES", size // 16)
    monkeypatch.setattr(masters, "_ENCODED_PIXELS_A_THREAD", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "no disk"))

    marker = marker_for(source, model, key)
    fetched.clear()
    marker.mark(marker.survey.cutting.parts[1], copies, tmp_path)
    assert sum(fetched) <= size
    mark_all(marker, copies, tmp_path)
    result = marker.join(copies[1], bucket / "draft", Signer.load(certificates.chain, certificates.key))
    result.publish(bucket / "out.mp4", None, overwrite=False)

    data = (bucket / "out.mp4").read_bytes()
    assert (result.embedded.id, result.sha256) == (OTHER_ID, hashlib.sha256(data).hexdigest())
    assert len(result.draft.files()) > 12 and data.index(b"moov") < data.index(b"mdat")
    assert validated(data, certificates)["validation_state"] == "Trusted"


@given(st.lists(st.tuples(st.integers(0, 300), st.binary(min_size=1, max_size=90), st.booleans()), max_size=12))
def test_pages_hold_what_a_file_would(steps):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(large_files, "PAGE_BYTES", 16)
        patch.setattr(os, "fsync", lambda _: None)
        plain = io.BytesIO()
        with PagedFile(Location(folder), lambda: None) as paged:
            for position, data, writes in steps:
                files = (plain, paged.open())
                answers = [
                    (file.seek(position), file.write(data) if writes else file.read(len(data))) for file in files
                ]
                assert answers[0] == answers[1]
            paged.store()
        with PagedFile(Location(folder), lambda: None, paged.size) as later:
            assert later.open().read() == plain.getvalue()


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 90)), max_size=8))
def test_the_hash_is_the_files_in_whatever_order_it_is_read(reads):
    data = bytes(range(256))
    hashed = HashedFile(SharedFile("data", io.BytesIO(data), lambda: None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large_files, "_LONGEST_SKIP_BYTES", 40)
        for position, length in reads:
            (file := hashed.open()).seek(position)
            assert file.read(length) == data[position : position + length]
    assert hashed.sha256() == hashlib.sha256(data).hexdigest()
