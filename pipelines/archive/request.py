"""A file to mark, and the name of its marked copy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from flowmark.errors import InputError
from flowmark.format.payload import parse_id
from flowmark.ledger.folder import FOLDER
from flowmark.ledger.rows import check_labels, storable
from flowmark.storage.location import Location

# Formats that can be read but not written, and what their copies are written as. The source's own extension stays in
# the name, so that a.ogv and a.rm do not meet.
_ADDED_SUFFIXES = {
    **dict.fromkeys((".ogv", ".ogg", ".ogm", ".rm", ".rmvb", ".wtv", ".dv", ".gxf", ".nut", ".y4m"), ".mkv"),
    **dict.fromkeys((".h263", ".h264", ".264", ".h265", ".265", ".hevc", ".vvc", ".obu", ".m1v", ".m2v"), ".mkv"),
    **dict.fromkeys((".vc1", ".dnxhd", ".mjpeg", ".mjpg"), ".mkv"),
    ".bmp": ".png",
}
FORMERLY_ADDED_SUFFIXES = {".gif": ".mkv", ".avif": ".png"}
"""An archive made before these formats could be written keeps its names."""


@dataclass(frozen=True)
class Request:
    source: Location
    output: str
    """Relative to the destination."""
    id: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    mirrored: bool = False
    """The output is the source's `mirrored_name`, and not one that the user chose."""

    def __post_init__(self) -> None:
        if problem := name_problem(self.output):
            raise InputError(f"The output's name {self.output!r} {problem}.")
        if self.id is not None:
            object.__setattr__(self, "id", parse_id(self.id))
        object.__setattr__(self, "labels", check_labels(self.labels))


def mirrored_name(name: str) -> str:
    return name + _ADDED_SUFFIXES.get(suffix_of(name), "")


def suffix_of(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def name_problem(name: str) -> str | None:
    """Why `name` cannot be an output's."""
    if {"", ".", ".."} & set(name.split("/")):
        return "must stay inside the destination: no leading `/`, and no empty, `.` or `..` part"
    if "\0" in name or storable(name) != name:
        return "is not valid UTF-8 text"
    if names_a_ledger(name):
        return f"must not lead into a ledger: no part of it may be `{FOLDER}`"
    return None


def names_a_ledger(name: str) -> bool:
    """Some file systems ignore case, and a name's trailing dots and spaces."""
    return FOLDER in (part.rstrip(". ") for part in name.casefold().split("/"))
