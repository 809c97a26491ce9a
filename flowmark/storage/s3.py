"""The client for object storage. Each process reaches it with its own AWS variables."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_ERRNO_BY_STATUS = {400: errno.EINVAL, 403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST}


@contextmanager
def s3_client(subject: object, *, overwrite: bool = True) -> Iterator[Any]:
    """boto3's client, with its errors raised as OSError about `subject`."""
    from botocore.exceptions import BotoCoreError, ClientError
    from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError

    try:
        yield client() if overwrite else _creating_client()
    except ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        reason = error.response.get("Error", {}).get("Message") or str(error)
        raise OSError(_ERRNO_BY_STATUS.get(status, errno.ECONNABORTED), reason, str(subject)) from error
    except (BotoCoreError, RetriesExceededError, S3DownloadFailedError) as error:
        raise ConnectionError(f"Cannot reach {subject}: {error}") from error


@cache
def client() -> Any:
    return _new_client()


@cache
def _creating_client() -> Any:
    """Its uploads never replace an object. boto3's managed uploads have no argument for that."""
    creating = _new_client()
    for call in ("PutObject", "CompleteMultipartUpload"):
        creating.meta.events.register(
            f"before-parameter-build.s3.{call}", lambda params, **_: params.update(IfNoneMatch="*")
        )
    return creating


def _new_client() -> Any:
    import boto3
    from botocore.config import Config

    config = Config(connect_timeout=10, retries={"mode": "standard"}, max_pool_connections=32)
    return boto3.Session().client("s3", config=config)
