"""A file to mark, and the name of its marked copy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from flowmark.errors import InputError
from flowmark.format.payload import parse_id
from flowmark.storage.location import Location

# Formats that can be read but not written, and what their copies are written as. The source's own extension stays in
# the name, so that a.ogv and a.rm do not meet.
_ADDED_SUFFIXES = {
    **dict.fromkeys((".ogv", ".ogg", ".ogm", ".rm", ".rmvb", ".wtv", ".dv", ".gxf", ".gif", ".nut", ".y4m"), ".mkv"),
    **dict.fromkeys((".h263", ".h264", ".264", ".h265", ".265", ".hevc", ".vvc", ".obu", ".m1v", ".m2v"), ".mkv"),
    **dict.fromkeys((".vc1", ".dnxhd", ".mjpeg", ".mjpg"), ".mkv"),
    **dict.fromkeys((".bmp", ".avif"), ".png"),
}


@dataclass(frozen=True)
class Request:
    source: Location
    output: str
    """Relative to the destination."""
    id: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if problem := name_problem(self.output):
            raise InputError(f"The output's name {self.output!r} {problem}.")
        if self.id is not None:
            object.__setattr__(self, "id", parse_id(self.id))


def mirrored_name(name: str) -> str:
    return name + _ADDED_SUFFIXES.get(suffix_of(name), "")


def suffix_of(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def name_problem(name: str) -> str | None:
    """Why `name` cannot be an output's."""
    if {"", ".", ".."} & set(name.split("/")):
        return "must stay inside the destination: no leading `/`, and no empty, `.` or `..` part"
    if "\0" in name or printable(name) != name:
        return "is not valid UTF-8 text"
    return None


def printable(text: str) -> str:
    """A local name may hold bytes that are not UTF-8, which neither Parquet nor S3 can."""
    return text.encode(errors="backslashreplace").decode()
