"""`flowmark corpus`: a folder or bucket of media becomes Parquet shards, on Ray Data."""

import itertools
import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import ray.data
from tqdm import tqdm

from flowmark.errors import InputError
from flowmark.storage.location import Entry, Location
from flowmark.training.clips import FORMAT_VERSION
from pipelines.cluster import Cluster
from pipelines.corpus.sharding import PARTS, Group, Part, digest, shard_group
from pipelines.corpus.shards import SPLITS, VALIDATION, Manifest
from pipelines.corpus.splitting import choose_threshold, make_groups, varied


@dataclass(frozen=True)
class Excerpt:
    """How little of a folder to take, for a quick trial."""

    sources: int
    clips_per_source: int


def build_corpus(media: Location, corpus: Location, cluster: Cluster, excerpt: Excerpt | None = None) -> Manifest:
    """Shard `media` into `corpus`. A rerun cuts only the groups of files that are unfinished or have changed."""
    sources = _list_sources(media, corpus)
    if excerpt:
        sources = varied(sources)[: excerpt.sources]
    clips_per_source = excerpt.clips_per_source if excerpt else None

    def shard(threshold: float) -> dict[str, Part]:
        return _shard(list(make_groups(sources, threshold, clips_per_source)), media, corpus, cluster)

    threshold = choose_threshold([source.name for source in sources])
    parts = shard(threshold)
    readable = {name: sha256 for part in parts.values() for name, sha256 in part.sha256.items()}
    skipped = dict(sorted(pair for part in parts.values() for pair in part.skipped.items()))
    if not readable:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in itertools.islice(skipped.items(), 10))
        raise InputError(f"No file in {media} is a readable video or still.{reasons}")
    if len(readable) > 1 and len({part.split for part in parts.values() if part.sha256}) == 1:
        parts = shard(choose_threshold(readable))  # One side had only unreadable files.

    by_split = {split: [part for part in parts.values() if part.split == split] for split in SPLITS}
    manifest = Manifest(
        fingerprint=digest([FORMAT_VERSION, clips_per_source, readable]),
        counts={split: _count(each) for split, each in by_split.items()},
        shards={split: dict(pair for part in each for pair in part.shards.items()) for split, each in by_split.items()},
        validation_sources=sorted(name for part in by_split[VALIDATION] for name in part.sha256),
        skipped=skipped,
    )
    manifest.write(corpus)
    _delete_other_parts(corpus, keep=parts)
    return manifest


def _list_sources(media: Location, corpus: Location) -> list[Entry]:
    if media == corpus:
        raise InputError(f"The shards need a folder of their own, not the media's ({media}).")
    return [
        entry
        for entry in media.files()
        if "/." not in f"/{entry.name}" and not (media / entry.name).uri.startswith(f"{corpus}/")
    ]


def _shard(groups: list[Group], media: Location, corpus: Location, cluster: Cluster) -> dict[str, Part]:
    stored = {entry.name for entry in corpus.files()}
    names = [group.name for group in groups]
    parts = {name: _read_part(corpus, name) for name in names if f"{PARTS}/{name}.json" in stored}
    parts = {name: part for name, part in parts.items() if stored.issuperset(part.shards)}
    pending = [group for name, group in zip(names, groups, strict=True) if name not in parts]

    def work(row: dict[str, Any]) -> dict[str, Any]:
        group = Group.from_json(row["group"])
        shard_group(group, media, corpus)
        return {"name": group.name, "files": len(group.sources)}

    if pending:
        tasks = ray.data.from_items([{"group": each.to_json()} for each in pending], override_num_blocks=len(pending))
        pool = ray.data.TaskPoolStrategy(size=min(cluster.cores, len(pending)) if cluster.embedded else None)
        # Ray 2.61 has no other way to stop retrying a file that crashes the decoder.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            done = tasks.map(work, compute=pool, max_retries=2)
        with tqdm(total=sum(len(group.sources) for group in pending), desc="Sharding", unit="file") as progress:
            for row in done.iter_rows():
                parts[row["name"]] = _read_part(corpus, row["name"])
                progress.update(row["files"])
    return {name: parts[name] for name in names}


def _read_part(corpus: Location, name: str) -> Part:
    return Part(**(corpus / PARTS / f"{name}.json").read_json())


def _count(parts: list[Part]) -> dict[str, int]:
    return {
        "sources": sum(len(part.sha256) for part in parts),
        "clips": sum(part.clips for part in parts),
        "stills": sum(part.stills for part in parts),
    }


def _delete_other_parts(corpus: Location, keep: Collection[str]) -> None:
    """Remove the shards of sources that have since changed or gone, and no file that this module did not write."""
    for entry in (corpus / PARTS).files():
        name = entry.name.removesuffix(".json")
        if name in keep or not re.fullmatch("[0-9a-f]{16}", name):
            continue
        for shard in _read_part(corpus, name).shards:
            if (corpus / shard).is_file():
                (corpus / shard).delete()
        (corpus / PARTS / entry.name).delete()
