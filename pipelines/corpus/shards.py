"""A sharded corpus in storage: its manifest, and reading any row of it. Needs no Ray."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import islice

import numpy as np
import pyarrow.parquet as pq

from flowmark.errors import InputError
from flowmark.storage.location import Location
from flowmark.training.clips import FORMAT_VERSION

MANIFEST = "manifest.json"
TRAIN, VALIDATION = SPLITS = ("train", "validation")
SKIPPED_SHOWN = 20
RETRY_PAUSES_SECONDS = (0.5, 2, 8, 20)
_REMEDY = "Make the shards again with `flowmark corpus`."


@dataclass(frozen=True)
class CorpusManifest:
    fingerprint: str
    counts: dict[str, dict[str, int]]  # By split: sources, clips and stills.
    shards: dict[str, dict[str, int]]  # By split: the rows in each file.
    validation_sources: list[str]
    skipped: dict[str, str]  # The reason for each file.

    @classmethod
    def read(cls, corpus: Location) -> "CorpusManifest":
        fields = (corpus / MANIFEST).read_json()
        version = fields.pop("shard_format", None)
        if version != FORMAT_VERSION:
            raise InputError(
                f"{corpus} has shard format {version}; this release reads format {FORMAT_VERSION}. "
                "Upgrade FlowMark, or make the shards again with `flowmark corpus`."
            )
        return cls(**fields)

    def check_files(self, corpus: Location) -> None:
        present = {entry.name for entry in corpus.files()}
        missing = [name for shards in self.shards.values() for name in shards if name not in present]
        if missing:
            raise InputError(f"{corpus} lacks {len(missing)} shard(s), such as {missing[0]}. {_REMEDY}")

    def describe_skipped(self) -> list[str]:
        lines = [f"Skipped {name}: {reason}" for name, reason in islice(self.skipped.items(), SKIPPED_SHOWN)]
        unseen = len(self.skipped) - len(lines)
        return [*lines, f"Skipped {unseen} more; {MANIFEST} lists them all."] if unseen else lines

    def write(self, corpus: Location) -> None:
        (corpus / MANIFEST).write_json({"shard_format": FORMAT_VERSION, **asdict(self)})


def is_sharded(corpus: Location) -> bool:
    """Whether this is the output of `flowmark corpus`, and not media that has a manifest of its own."""
    try:
        fields = (corpus / MANIFEST).read_json()
    except (FileNotFoundError, InputError):
        return False
    return isinstance(fields, dict) and "shard_format" in fields


class ShardReader:
    """The compressed rows of one split, by number. Each is its own Parquet row group, so any order is cheap."""

    def __init__(self, corpus: Location, shards: dict[str, int]) -> None:
        self._files = [corpus / name for name in shards]
        self._starts = np.cumsum([0, *shards.values()])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, numbers: Iterable[int]) -> Iterator[bytes]:
        for number in numbers:
            shard = int(np.searchsorted(self._starts, number, side="right")) - 1
            yield _read_row(self._files[shard], number - self._starts[shard])

    def spread(self, count: int) -> Iterator[bytes]:
        """The same `count` rows each time, evenly spaced over the split."""
        return self.read(np.arange(count) * len(self) // count)


def _read_row(shard: Location, number: int) -> bytes:
    """Training reads millions of rows, so some reads will fail for no lasting reason."""

    def read() -> bytes:
        return _open(shard).read_row_group(number, ["data"], use_threads=False)["data"][0].as_py()

    for pause in RETRY_PAUSES_SECONDS:
        try:
            return read()
        except OSError:
            _open.cache_clear()
            time.sleep(pause)
    return read()


@lru_cache(maxsize=64)
def _open(shard: Location) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(shard.path if shard.is_local else shard.open())
    except ValueError as error:
        raise InputError(f"The shard {shard} is damaged ({error}). Delete it. {_REMEDY}") from error
