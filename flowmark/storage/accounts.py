"""Where each kind of store is and who we are to it, from its vendor's usual variables and files.

Each process finds its own. What is not set here, such as a machine's role, OpenDAL looks up itself.
"""

import errno
import os
from functools import cache
from pathlib import Path
from typing import Any

SERVICES = {"s3": "s3", "gs": "gcs", "az": "azblob"}
"""OpenDAL's name for each scheme."""


def options_for(scheme: str, bucket: str) -> dict[str, str]:
    if scheme == "s3":
        options = {"bucket": bucket, **_aws()}
    elif scheme == "gs":
        options = {"bucket": bucket, **_google()}
    else:
        options = {"container": bucket, **_azure()}
    return {name: value for name, value in options.items() if value}


def attempts() -> int:
    text = _variable("AWS_MAX_ATTEMPTS")
    return max(1, int(text)) if text.isdecimal() else 3


@cache
def _aws_session() -> Any:
    import botocore.session

    return botocore.session.get_session()


@cache
def aws_client() -> Any:
    """For what only S3 has. It takes 0.3 s to start."""
    return new_aws_client()


def new_aws_client() -> Any:
    import boto3
    from botocore.config import Config

    return boto3.Session().client("s3", config=Config(connect_timeout=10, retries={"mode": "standard"}))


def _aws() -> dict[str, str]:
    if _variable("AWS_CA_BUNDLE"):
        os.environ.setdefault("SSL_CERT_FILE", _variable("AWS_CA_BUNDLE"))
    if not Path(os.path.expanduser(_variable("AWS_CONFIG_FILE") or "~/.aws/config")).is_file():  # noqa: PTH111
        return {
            "endpoint": _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
            "region": _variable("AWS_DEFAULT_REGION", "AWS_REGION") or "us-east-1",
        }
    # Only Amazon's own library knows all that this file can say: chains of roles, single sign-on, endpoints.
    client, credentials = aws_client(), _aws_session().get_credentials()
    if bundle := _aws_session().get_config_variable("ca_bundle"):
        os.environ.setdefault("SSL_CERT_FILE", bundle)
    options = {
        "endpoint": client.meta.endpoint_url,
        "region": client.meta.region_name.replace("aws-global", "us-east-1"),
    }
    if (client.meta.config.s3 or {}).get("addressing_style") == "virtual":
        options["enable_virtual_host_style"] = "true"
    if credentials is None:
        return options
    key, secret, token, *_ = credentials.get_frozen_credentials()
    return options | {"access_key_id": key, "secret_access_key": secret, "session_token": token}


def _google() -> dict[str, str]:
    if emulator := _variable("STORAGE_EMULATOR_HOST"):
        return {"endpoint": emulator if "://" in emulator else f"http://{emulator}", "skip_signature": "true"}
    return {}


def _azure() -> dict[str, str]:
    stated = dict(each.partition("=")[::2] for each in _variable("AZURE_STORAGE_CONNECTION_STRING").split(";"))
    account = stated.get("AccountName") or _variable("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
    if not (account or stated.get("BlobEndpoint")):
        raise PermissionError(errno.EACCES, "az:// needs AZURE_STORAGE_ACCOUNT_NAME or AZURE_STORAGE_CONNECTION_STRING")
    usual = f"https://{account}.blob.{stated.get('EndpointSuffix', 'core.windows.net')}"
    return {
        "account_name": account,
        "endpoint": stated.get("BlobEndpoint") or usual,
        "account_key": stated.get("AccountKey") or _variable("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"),
        "sas_token": (stated.get("SharedAccessSignature") or _variable("AZURE_STORAGE_SAS_TOKEN")).lstrip("?"),
    }


def _variable(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")
