"""What only S3 has, and so only Amazon's own library can read and write: an object's tags, language and expiry."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

from flowmark.storage import accounts
from flowmark.storage.objects import AT_ONCE, os_errors

if TYPE_CHECKING:
    from flowmark.storage.location import Location

OWN_HEADERS = {"tags": "Tagging", "content_language": "ContentLanguage", "expires": "Expires"}
_ARGUMENTS = OWN_HEADERS | {
    "cache_control": "CacheControl",
    "content_disposition": "ContentDisposition",
    "content_type": "ContentType",
    "user_metadata": "Metadata",
}


def headers_of(file: "Location") -> tuple[dict[str, Any], list[str]]:
    """And what could not be read."""
    with os_errors(file):
        head = accounts.aws_client().head_object(Bucket=file.bucket, Key=file.key)
    headers = {name: head.get(argument) for name, argument in _ARGUMENTS.items()}
    try:
        with os_errors(file):
            tags = accounts.aws_client().get_object_tagging(Bucket=file.bucket, Key=file.key)["TagSet"]
    except (PermissionError, ConnectionAbortedError) as error:  # Some stores have no tags, and answer 501.
        return headers, [f"tags, if it has any: {error.strerror}"]
    return headers | {"tags": urlencode([(tag["Key"], tag["Value"]) for tag in tags], quote_via=quote)}, []


def is_needed(file: "Location", headers: dict[str, Any]) -> bool:
    """To upload these. A token that boto3 got for a profile may also run out midway, and only it can renew that."""
    if file.scheme != "s3":
        return False
    with os_errors(file):
        return bool(headers.keys() & OWN_HEADERS) or "session_token" in accounts.options_for("s3", file.bucket)


@contextmanager
def uploading(
    file: "Location", headers: dict[str, Any], chunk_bytes: int, overwrite: bool
) -> Iterator[Callable[[bytes], object]]:
    """As `objects.uploading`. boto3 wants to read what it sends, so it gets a thread and a pipe."""
    from boto3.s3.transfer import TransferConfig

    outlet, inlet = map(open, os.pipe(), ("rb", "wb"))
    complete = False

    def read(size: int = -1) -> bytes:
        if len(data := outlet.read(size)) != size and not complete:
            raise InterruptedError("The upload was given up")
        return data

    def send() -> None:
        with outlet, os_errors(file):
            client = accounts.aws_client() if overwrite else _creating_client()
            arguments = {_ARGUMENTS[name]: value for name, value in headers.items()}
            config = TransferConfig(multipart_chunksize=chunk_bytes, max_concurrency=AT_ONCE)
            client.upload_fileobj(SimpleNamespace(read=read), file.bucket, file.key, arguments, Config=config)

    def write(data: bytes) -> None:
        try:
            inlet.write(data)
        except BrokenPipeError:
            sending.result()

    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(send)
        try:
            yield write
            complete = True
        finally:
            with suppress(BrokenPipeError):
                inlet.close()
        sending.result()


@cache
def _creating_client() -> Any:
    """Its uploads never replace an object. boto3's managed uploads have no argument for that."""
    creating = accounts.new_aws_client()
    for call in ("PutObject", "CompleteMultipartUpload"):
        creating.meta.events.register(
            f"before-parameter-build.s3.{call}", lambda params, **_: params.update(IfNoneMatch="*")
        )
    return creating
