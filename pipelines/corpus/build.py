"""`flowmark corpus`: a folder or bucket of media becomes Parquet shards, on Ray Data."""

import itertools
import re
from functools import partial

from tqdm import tqdm

from flowmark.errors import InputError
from flowmark.storage.location import Entry, Location
from flowmark.training.clips import FORMAT_VERSION
from pipelines.cluster import Cluster
from pipelines.corpus.sharding import PARTS, Group, Limits, Part, digest, shard_group
from pipelines.corpus.shards import SPLITS, VALIDATION, CorpusManifest
from pipelines.corpus.splitting import choose_threshold, make_groups, varied, visible_files
from pipelines.scheduling import run_tasks

_PART_FILE = re.compile(rf"{PARTS}/([0-9a-f]{{16}})\.json")


def build_corpus(media: Location, corpus: Location, cluster: Cluster, limits: Limits) -> CorpusManifest:
    """Shard `media` into `corpus`. A rerun cuts only new files, and the groups that are unfinished or have changed."""
    sources = _list_sources(media, corpus)
    if limits.sources:
        sources = varied(sources)[: limits.sources]
    present = {entry.name for entry in corpus.files()}
    stored = {match[1]: _read_part(corpus, match[1]) for match in map(_PART_FILE.fullmatch, sorted(present)) if match}
    whole = {name: part for name, part in stored.items() if present.issuperset(part.shards)}

    def shard(threshold: float) -> dict[str, Part]:
        groups = make_groups(sources, threshold, limits, whole)
        pending = [group for group in groups if group.name not in whole]
        with tqdm(
            total=sum(len(group.sources) for group in pending), desc="Sharding", unit="file", disable=not pending
        ) as progress:
            for name, part in run_tasks(partial(_shard, media=media, corpus=corpus), pending, cluster):
                stored[name] = whole[name] = part
                progress.update(len(part.sha256) + len(part.skipped))
        return {group.name: whole[group.name] for group in groups}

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
    manifest = CorpusManifest(
        fingerprint=digest([FORMAT_VERSION, limits.clip_rule, readable]),
        counts={split: _count(each) for split, each in by_split.items()},
        shards={split: dict(pair for part in each for pair in part.shards.items()) for split, each in by_split.items()},
        validation_sources=sorted(name for part in by_split[VALIDATION] for name in part.sha256),
        skipped=skipped,
    )
    manifest.write(corpus)
    for name in stored.keys() - parts.keys():  # Of sources that have since changed or gone.
        for file in (*stored[name].shards, f"{PARTS}/{name}.json"):
            (corpus / file).delete()
    return manifest


def _list_sources(media: Location, corpus: Location) -> list[Entry]:
    if media == corpus:
        raise InputError(f"The shards need a folder of their own, not the media's ({media}).")
    return [entry for entry in visible_files(media) if not (media / entry.name).uri.startswith(f"{corpus}/")]


def _shard(group: Group, media: Location, corpus: Location) -> tuple[str, Part]:
    return group.name, shard_group(group, media, corpus)


def _read_part(corpus: Location, name: str) -> Part:
    return Part(**(corpus / PARTS / f"{name}.json").read_json())


def _count(parts: list[Part]) -> dict[str, int]:
    return {
        "sources": sum(len(part.sha256) for part in parts),
        "clips": sum(part.clips for part in parts),
        "stills": sum(part.stills for part in parts),
    }
