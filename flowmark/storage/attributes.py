"""What an S3 object has beside its bytes, and how that passes to its marked copy."""

import mimetypes
import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

from flowmark.storage.s3 import s3_client

if TYPE_CHECKING:
    from flowmark.storage.location import Location

_HEADERS = ("CacheControl", "ContentDisposition", "ContentLanguage", "ContentType", "Expires")
# Sync tools keep a file's hash in its metadata, and would call a copy that had the source's hash corrupt.
_CHECKSUM = re.compile(r"md5|sha-?(1|256|512)|crc32|checksum|chksum|s3cmd-attrs")


@dataclass(frozen=True)
class Attributes:
    arguments: dict[str, Any] = field(default_factory=dict)
    """For boto3's uploads."""
    not_carried: tuple[str, ...] = ()


def attributes_for(source: "Location", copy: "Location") -> Attributes:
    """The source's content type, cache control, metadata and tags, as far as `copy` can have them."""
    arguments, lost = ({}, []) if source.is_local else _read(source)
    if copy.is_local:
        names = {"CacheControl": "cache control", "Metadata": "metadata", "Tagging": "tags"}
        lost = [f"the S3 object's {name}" for argument, name in names.items() if argument in arguments]
        return Attributes({}, tuple(lost))
    suffix = PurePosixPath(copy.name).suffix.lower()
    if suffix != PurePosixPath(source.name).suffix.lower():
        arguments.pop("ContentType", None)
    if guessed := mimetypes.guess_type(f"copy{suffix}")[0]:
        arguments.setdefault("ContentType", guessed)
    return Attributes(arguments, tuple(lost))


def _read(source: "Location") -> tuple[dict[str, Any], list[str]]:
    with s3_client(source) as client:
        head = client.head_object(Bucket=source.bucket, Key=source.key)
    arguments = {name: head[name] for name in _HEADERS if head.get(name)}
    metadata, lost = {}, []
    for name, value in head["Metadata"].items():
        if _CHECKSUM.search(name.lower()):
            lost.append(f"the S3 object's metadata {name}, a checksum of the source")
        elif not (name + value).isascii():
            lost.append(f"the S3 object's metadata {name}, which is not ASCII")
        else:
            metadata[name] = value
    try:
        with s3_client(source) as client:
            tags = client.get_object_tagging(Bucket=source.bucket, Key=source.key)["TagSet"]
    except (PermissionError, ConnectionAbortedError) as error:  # Some stores have no tags, and answer 501.
        tags = []
        lost.append(f"the S3 object's tags, if it has any: {error.strerror}")
    extras = {"Metadata": metadata, "Tagging": urlencode([(tag["Key"], tag["Value"]) for tag in tags], quote_via=quote)}
    return arguments | {name: value for name, value in extras.items() if value}, lost
