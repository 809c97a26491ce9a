"""What an object has beside its bytes, and how that passes to its marked copy."""

import mimetypes
import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from flowmark.storage import objects, s3

if TYPE_CHECKING:
    from flowmark.storage.location import Location

# Sync tools keep a file's hash in its metadata, and would call a copy that had the source's hash corrupt.
_CHECKSUM = re.compile(r"md5|sha-?(1|256|512)|crc32|checksum|chksum|s3cmd-attrs")
_NAMES = {
    "cache_control": "cache control",
    "user_metadata": "metadata",
    "tags": "tags",
    "content_disposition": "disposition",
    "content_language": "language",
    "expires": "expiry",
}
_EVERYWHERE = {"content_type", "cache_control", "user_metadata"}


@dataclass(frozen=True)
class Attributes:
    headers: dict[str, Any] = field(default_factory=dict)
    """By OpenDAL's names, and those of `s3.OWN_HEADERS`."""
    not_carried: tuple[str, ...] = ()


def attributes_for(source: "Location", copy: "Location") -> Attributes:
    """The source's content type, cache control, metadata and tags, as far as `copy` can have them."""
    headers, lost = ({}, []) if source.is_local else _read(source, copy)
    kept = set() if copy.is_local else {*_EVERYWHERE, *_NAMES} if copy.scheme == "s3" else _EVERYWHERE
    lost += [name for header, name in _NAMES.items() if header in headers.keys() - kept]
    not_carried = tuple(f"the {'S3 ' * (source.scheme == 's3')}object's {each}" for each in lost)
    if copy.is_local:
        return Attributes({}, not_carried)
    suffix = PurePosixPath(copy.name).suffix.lower()
    if suffix != PurePosixPath(source.name).suffix.lower():
        headers.pop("content_type", None)
    if guessed := mimetypes.guess_type(f"copy{suffix}")[0]:
        headers.setdefault("content_type", guessed)
    return Attributes({name: value for name, value in headers.items() if name in kept}, not_carried)


def _read(source: "Location", copy: "Location") -> tuple[dict[str, Any], list[str]]:
    if source.scheme == "s3":
        headers, lost = s3.headers_of(source)
    else:
        found = objects.stat(source)
        headers = {name: getattr(found, name) for name in ("content_type", "content_disposition", "user_metadata")}
        lost = []
    metadata = dict(headers["user_metadata"] or {})
    for name, value in list(metadata.items()):
        if not copy.is_local and (problem := _metadata_problem(name, value, copy)):
            lost.append(f"metadata {name}, {problem}")
            del metadata[name]
    return {name: value for name, value in (headers | {"user_metadata": metadata}).items() if value}, lost


def _metadata_problem(name: str, value: str, copy: "Location") -> str | None:
    if _CHECKSUM.search(name.lower()):
        return "a checksum of the source"
    if not (name + value).isascii():
        return "which is not ASCII"
    return "a name that Azure does not take" if copy.scheme == "az" and not name.isidentifier() else None
