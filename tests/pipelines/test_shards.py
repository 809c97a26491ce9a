"""Cutting, splitting, storing and reading shards: everything of `flowmark corpus` that needs no Ray."""

import io
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowmark.errors import InputError
from flowmark.media.reader import read_pictures
from flowmark.storage.location import Entry, Location
from flowmark.training.clips import SCHEMA, cut
from pipelines.corpus import sharding, shards
from pipelines.corpus.sharding import Group, Limits, Part, shard_group
from pipelines.corpus.shards import CorpusManifest, ShardReader, is_sharded
from pipelines.corpus.splitting import choose_threshold, make_groups, varied
from tests.footage import scene, write_video

GOLDEN = Path(__file__).parents[1] / "golden/shards"


def shown(source):
    return np.stack([picture.rgb() for picture in read_pictures(source)]).astype(float)


def validation_names(names):
    groups = make_groups([Entry(name, 1, 0) for name in names], choose_threshold(names), Limits(), {})
    return {source.name for group in groups if group.split == "validation" for source in group.sources}


@pytest.mark.parametrize(
    ("frames", "expected"),
    [(1, [(0, 1)]), (12, [(0, 12)]), (16, [(0, 16)]), (25, [(0, 16)]), (36, [(0, 16), (10, 16), (20, 16)])],
)
def test_clips_are_16_frames_every_10(tmp_path, frames, expected):
    clips = list(cut(write_video(tmp_path / "video.mp4", scene(0, frames))))
    assert [(clip.first_frame, clip.frames) for clip in clips] == expected


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((96, 64), {}),
        ((96, 64), {"rotation": 90}),
        ((96, 64), {"pixel_format": "yuvj420p"}),
        ((96, 64), {"pixel_format": "yuv422p10le"}),
        ((95, 63), {"pixel_format": "yuv444p"}),
    ],
)
def test_a_clip_looks_like_its_source_as_displayed(tmp_path, size, options):
    video = write_video(tmp_path / "video.mp4", scene(1, 26, *size), **options)
    source, clip = shown(video)[10:], shown(io.BytesIO(list(cut(video))[1].data))
    assert clip.shape == source.shape
    assert abs((clip - source).mean()) < 0.3
    assert (clip - source).std() < 3


@pytest.mark.parametrize(
    ("limits", "starts"),
    [
        (Limits(clips_per_source=1), [30]),
        (Limits(clips_per_source=3), [10, 30, 50]),
        (Limits(clips_per_source=9), [0, 10, 20, 30, 40, 50, 60]),
        (Limits(clips_per_source=2, from_start=True), [0, 10]),
    ],
)
def test_a_cap_spreads_the_clips_over_the_source(tmp_path, limits, starts):
    video = write_video(tmp_path / "video.mp4", scene(0, 76))
    assert [clip.first_frame for clip in limits.clips(video)] == starts


def test_a_still_keeps_its_bytes(media):
    assert [clip.data for clip in cut(media / "d.jpg")] == [(media / "d.jpg").read_bytes()]


def test_unreadable_files_leave_a_reason_and_no_rows(media, tmp_path, monkeypatch):
    monkeypatch.setattr(sharding, "SHARD_BYTES", 20_000)
    source, corpus = Location.parse(media), Location.parse(tmp_path)
    files = [entry for entry in source.files() if entry.name != ".DS_Store"]
    part = shard_group(Group("train", files, Limits()), source, corpus)

    assert part.skipped["empty.mp4"] == "empty.mp4 is empty"
    assert "truncated or damaged" in part.skipped["truncated.mp4"]
    assert "not a video or still" in part.skipped["credits.csv"]
    assert (part.clips, part.stills) == (6, 2)
    assert len(part.shards) > 1
    table = pq.read_table([tmp_path / name for name in part.shards])
    assert set(table["source"].to_pylist()) == set(part.sha256) == {entry.name for entry in files} - set(part.skipped)
    order = [7, 0, 3, 3, 4, 1, 6, 2, 5]
    assert list(ShardReader(corpus, part.shards).read(order)) == table["data"].take(order).to_pylist()


@given(st.sets(st.text(min_size=1), min_size=1, max_size=8))
def test_neither_side_is_empty_given_two_sources(names):
    validation = validation_names(names)
    assert validation < names
    assert bool(validation) == (len(names) > 1)


def test_a_tenth_validates_and_keeps_its_side_as_the_corpus_grows():
    names = [f"{number}.jpg" for number in range(2000)]
    assert 160 < len(validation_names(names)) < 240
    assert validation_names(names[:500]) == validation_names(names) & set(names[:500])


def test_a_rerun_cuts_only_new_files_and_the_groups_of_changed_ones():
    def regrouped(sources):
        groups = make_groups(sources, 0.1, Limits(), stored)
        assert sorted(source.name for group in groups for source in group.sources) == sorted(s.name for s in sources)
        return {source for group in groups if group.name not in stored for source in group.sources}

    sources = [Entry(f"{number}.jpg", 100_000, 0) for number in range(20_200)]
    added, before = sources[::101], [source for number, source in enumerate(sources) if number % 101]
    first = make_groups(before, 0.1, Limits(), {})
    stored = {group.name: Part(group.split, sha256={each.name: "" for each in group.sources}) for group in first}
    assert regrouped(before) == set()
    assert regrouped(sources) == set(added)
    gone, *neighbours = first[3].sources
    others = [source for source in before if source != gone]
    assert regrouped(others) == set(neighbours)
    assert regrouped([*others, changed := Entry(gone.name, gone.size, 1)]) == {changed, *neighbours}


def test_groups_keep_the_names_that_stored_shards_have():
    sources = [Entry("a.mp4", 10, 1_700_000_000_000_000_000), Entry("b.jpg", 20, 5)]
    limits = [Limits(), Limits(12, 2, from_start=True), Limits(clips_per_source=2)]
    whole, first_two, spread_two = (Group("train", sources, each).name for each in limits)
    assert (whole, first_two) == ("3f11a43a28f15978", "9eb1c7839face54c")
    assert spread_two != first_two


def test_a_failed_read_of_a_row_is_tried_again(tmp_path, monkeypatch):
    corpus = Location.parse(tmp_path / "shards")
    rows = ShardReader(corpus, CorpusManifest.read(Location.parse(GOLDEN)).shards["train"])
    pauses = []
    monkeypatch.setattr(shards.time, "sleep", pauses.append)
    with pytest.raises(FileNotFoundError):
        next(rows.spread(1))
    assert tuple(pauses) == shards.RETRY_PAUSES_SECONDS
    monkeypatch.setattr(shards.time, "sleep", lambda _: shutil.copytree(GOLDEN, corpus.path))
    assert len(shown(io.BytesIO(next(rows.spread(1))))) == 16


def test_an_excerpt_finds_the_one_video_among_stills():
    sources = [Entry(f"{number}.jpg", 1, 0) for number in range(100)] + [Entry("only.mp4", 1, 0)]
    assert "only.mp4" in [source.name for source in varied(sources)[:2]]


def test_golden_shards_are_still_read():
    corpus = Location.parse(GOLDEN)
    manifest = CorpusManifest.read(corpus)
    assert manifest.validation_sources == ["still.png"]
    assert all(pq.read_schema(GOLDEN / name).equals(SCHEMA, check_metadata=True) for name in manifest.shards["train"])
    (clip,) = ShardReader(corpus, manifest.shards["train"]).spread(1)
    (still,) = ShardReader(corpus, manifest.shards["validation"]).spread(1)
    # Frame n of the clip is flat grey at level 40 + 10 n.
    assert shown(io.BytesIO(clip)).mean(axis=(1, 2, 3)) == pytest.approx(range(40, 200, 10), abs=1.5)
    assert shown(io.BytesIO(still))[0, 0, 0].tolist() == [200, 100, 50]


def test_other_formats_and_missing_shards_are_named(tmp_path):
    corpus = Location.parse(shutil.copytree(GOLDEN, tmp_path / "shards"))
    manifest = CorpusManifest.read(corpus)
    (name,) = manifest.shards["train"]
    (corpus / name).write_json("not Parquet")
    with pytest.raises(InputError, match=f"{name} is damaged"):
        list(ShardReader(corpus, {name: 1}).read([0]))
    (corpus / name).delete()
    with pytest.raises(InputError, match=f"lacks 1 shard.*{name}"):
        manifest.check_files(corpus)
    (corpus / "manifest.json").write_json({"shard_format": 2})
    with pytest.raises(InputError, match="shard format 2; this release reads format 1"):
        CorpusManifest.read(corpus)


@pytest.mark.parametrize("content", ['{"files": []}', '["shard_format"]', "not JSON"])
def test_media_with_a_manifest_of_its_own_is_not_taken_for_shards(tmp_path, content):
    (tmp_path / "manifest.json").write_text(content)
    assert not is_sharded(Location.parse(tmp_path))
