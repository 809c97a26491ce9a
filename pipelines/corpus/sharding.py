"""Cutting one group of sources into Parquet shards: the unit of work of `flowmark corpus`. Needs no Ray."""

import hashlib
import itertools
import json
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import av
import pyarrow as pa
import pyarrow.parquet as pq

from flowmark.errors import InputError
from flowmark.storage.files import sha256_of
from flowmark.storage.location import Entry, Location
from flowmark.training.clips import FORMAT_VERSION, SCHEMA, Clip, cut

SHARD_BYTES = 256 * 2**20
PARTS = "parts"


def digest(value: Any) -> str:
    """A short, stable name for any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Limits:
    """How much of a folder to take."""

    sources: int | None = None
    clips_per_source: int | None = None
    from_start: bool = False  # Quick, where spreading the clips over a source means decoding all of it.

    def __post_init__(self) -> None:
        if self.clips_per_source is not None and self.clips_per_source < 1:
            raise InputError(f"--clips-per-source is {self.clips_per_source}; it must be 1 or more.")

    @property
    def clip_rule(self) -> int | str | None:
        """The choice of clips, as it enters the names of groups and the corpus's fingerprint."""
        return (
            self.clips_per_source if self.from_start or not self.clips_per_source else f"{self.clips_per_source} spread"
        )

    def clips(self, path: Path) -> Iterator[Clip]:
        return (
            itertools.islice(cut(path), self.clips_per_source) if self.from_start else cut(path, self.clips_per_source)
        )


@dataclass(frozen=True)
class Group:
    """Sources of one split that are cut together."""

    split: str
    sources: list[Entry]
    limits: Limits

    @cached_property
    def name(self) -> str:
        sources = [{"name": each.name, "size": each.size, "modified_ns": each.modified_ns} for each in self.sources]
        return digest(
            [FORMAT_VERSION, {"split": self.split, "sources": sources, "clips_per_source": self.limits.clip_rule}]
        )


@dataclass
class Part:
    """What came of a group. It is stored once the shards are, so that a rerun skips the group."""

    split: str
    shards: dict[str, int] = field(default_factory=dict)
    sha256: dict[str, str] = field(default_factory=dict)  # Of each readable source.
    skipped: dict[str, str] = field(default_factory=dict)
    clips: int = 0
    stills: int = 0


def shard_group(group: Group, media: Location, corpus: Location) -> Part:
    part = Part(group.split)
    rows = (row for source in group.sources for row in _rows(source.name, media, group.limits, part))
    for first in rows:
        name = f"{group.split}/{group.name}-{len(part.shards)}.parquet"
        with (corpus / name).staged() as draft:
            with pq.ParquetWriter(
                draft, SCHEMA, compression="none", use_dictionary=False, write_statistics=False
            ) as out:
                size = 0
                for row in itertools.chain([first], rows):
                    out.write_batch(row)
                    size += row.nbytes
                    if size >= SHARD_BYTES:
                        break
            part.shards[name] = pq.read_metadata(draft).num_rows
    (corpus / PARTS / f"{group.name}.json").write_json(asdict(part))
    return part


def _rows(name: str, media: Location, limits: Limits, part: Part) -> Iterator[pa.RecordBatch]:
    """One batch per clip. They wait on disk until the source has been read, so that a damaged one leaves none."""
    with tempfile.TemporaryFile() as spool, (media / name).fetched() as path:
        try:
            with pa.ipc.new_stream(spool, SCHEMA) as writer:
                for clip in limits.clips(path):
                    writer.write_batch(clip.to_row(name))
        except (InputError, av.FFmpegError) as error:
            part.skipped[name] = str(error).replace(str(path), name)
            return
        part.sha256[name] = sha256_of(path)
        spool.seek(0)
        for row in pa.ipc.open_stream(spool):
            if row["frames"][0].as_py() == 1:
                part.stills += 1
            else:
                part.clips += 1
            yield row
