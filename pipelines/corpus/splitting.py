"""Which sources train, which validate, and which are cut together."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePosixPath

from flowmark.storage.location import Entry, Location
from pipelines.corpus.sharding import Group, Limits, Part
from pipelines.corpus.shards import SPLITS, TRAIN, VALIDATION

VALIDATION_SHARE = 0.1
GROUP_BYTES = 16 * 2**20


def visible_files(media: Location) -> list[Entry]:
    return [entry for entry in media.files() if "/." not in f"/{entry.name}"]


def _lot(name: str) -> float:
    """A number in [0, 1) that depends on the name alone, so that a source keeps its side as the corpus grows."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:6]) / 2**48


def choose_threshold(names: Collection[str]) -> float:
    """Sources whose lot is below this validate. It leaves the usual share only to keep a side from being empty."""
    lots = sorted(map(_lot, names))
    return min(max(VALIDATION_SHARE, lots[1]), lots[-1]) if len(lots) > 1 else 0.0


def varied(sources: list[Entry]) -> list[Entry]:
    """File types in turn, so that a few videos among many stills are not missed."""
    by_type = defaultdict(list)
    for source in sorted(sources, key=lambda source: _lot(source.name[::-1])):
        by_type[PurePosixPath(source.name).suffix.lower()].append(source)
    return [source for turn in itertools.zip_longest(*by_type.values()) for source in turn if source]


def make_groups(sources: list[Entry], threshold: float, limits: Limits, stored: Mapping[str, Part]) -> list[Group]:
    """Groups that were cut before stay as they are while their sources do. Only the other sources are grouped anew."""
    groups = []
    for split in SPLITS:
        loose = {each.name: each for each in sources if split == (VALIDATION if _lot(each.name) < threshold else TRAIN)}
        for name, part in stored.items():
            members = sorted([*part.sha256, *part.skipped])
            # A group's name covers the size and time of each source.
            group = Group(split, [loose[member] for member in members if member in loose], limits)
            if group.name == name:
                groups.append(group)
                for member in members:
                    del loose[member]
        groups += (Group(split, members, limits) for members in _fill([loose[name] for name in sorted(loose)]))
    return sorted(groups, key=lambda group: group.sources[0].name)


def _fill(sources: list[Entry]) -> Iterator[list[Entry]]:
    members, size = [], 0
    for source in sources:
        members.append(source)
        size += source.size
        if size >= GROUP_BYTES:
            yield members
            members, size = [], 0
    if members:
        yield members
