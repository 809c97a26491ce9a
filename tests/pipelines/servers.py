"""Real MinIO, MLflow and Ray servers, on loopback."""

import hmac
import os
import secrets
import subprocess
import tempfile
from base64 import b64encode
from contextlib import contextmanager
from dataclasses import dataclass

import httpx

from flowmark.storage import accounts, location, s3
from flowmark.storage.location import Location
from pipelines.private_ray import LEAN_SETTINGS, private_home
from tests.pipelines.commands import CHECKOUT
from tests.pipelines.processes import free_port, serving, started, user_environment, wait_until_healthy

HEAD_CPUS = 4


def forget_clients():
    """They are bound to the server that they first met, and other tests run their own."""
    for cached in (accounts.aws_client, accounts._aws_session, s3._creating_client, location._filesystem):
        cached.cache_clear()


@contextmanager
def minio_server(folder, port):
    """Gives the AWS variables of a server with the bucket `videos`. Started again, it still has its files."""
    (folder / "data/videos").mkdir(parents=True, exist_ok=True)
    user, password = "flowmark", "only-for-tests"
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "HOME": str(folder)}
    settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    command = ["minio", "server", folder / "data", "--address", f"127.0.0.1:{port}", "--quiet"]
    endpoint = f"http://127.0.0.1:{port}"
    with serving(command, f"{endpoint}/minio/health/cluster", os.environ | settings):
        yield {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": password,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": str(folder / "no config"),
            "AWS_EC2_METADATA_DISABLED": "true",
        }


@contextmanager
def azurite_server(folder, port):
    """Gives the variables of Microsoft's emulator, with the container `videos`."""
    key, endpoint = b"only-for-tests", f"http://127.0.0.1:{port}/flowmark"
    command = ["azurite-blob", "--blobHost=127.0.0.1", f"--blobPort={port}", "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    account = {"AZURITE_ACCOUNTS": f"flowmark:{b64encode(key).decode()}"}
    # Only a signed request can make a container, and OpenDAL has none for that.
    version = "2021-08-06"
    signed = "PUT" + "\n" * 12 + f"x-ms-version:{version}\n/flowmark/flowmark/videos\nrestype:container"
    signature = b64encode(hmac.digest(key, signed.encode(), "sha256")).decode()
    headers = {"x-ms-version": version, "Authorization": f"SharedKey flowmark:{signature}"}
    with started(command, os.environ | account, cwd=folder) as process:
        with httpx.Client(transport=httpx.HTTPTransport(retries=8), trust_env=False) as client:
            client.put(f"{endpoint}/videos?restype=container", headers=headers).raise_for_status()
        assert process.poll() is None
        stated = f"AccountName=flowmark;AccountKey={b64encode(key).decode()};BlobEndpoint={endpoint};"
        yield {"AZURE_STORAGE_CONNECTION_STRING": stated}


@contextmanager
def mlflow_server(folder, port, environment):
    """Gives the process at once, so that something else can start beside it."""
    command = ["mlflow", "server", f"--port={port}", "--workers=1", "--uvicorn-opts=--log-level warning"]
    command += [f"--backend-store-uri=sqlite:///{folder}/mlflow.db", f"--artifacts-destination={folder}/artifacts"]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
    lean = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with started(command, environment | quiet | lean, cwd=folder) as process:
        yield process


@dataclass(frozen=True)
class Head:
    """A Ray head whose processes have `variables`, which name its MLflow server, S3 store and key."""

    address: str
    variables: dict[str, str]
    environment: dict[str, str]
    """All that a client process needs."""
    store: Location
    """On S3 where MinIO is installed."""

    def run(self, *command, **variables):
        environment = self.environment | variables
        if command[0] == "ray":
            del environment["RAY_ADDRESS"]
        return subprocess.run(command, env=environment, cwd=CHECKOUT, capture_output=True, text=True, timeout=600)


@contextmanager
def ray_head(folder, aws, key_hex):
    port, dashboard_port, mlflow_port = free_port(), free_port(), free_port()
    address, dashboard, tracking = (
        f"127.0.0.1:{port}",
        *(f"http://127.0.0.1:{p}" for p in (dashboard_port, mlflow_port)),
    )
    start = ["ray", "start", "--head", "--block", f"--num-cpus={HEAD_CPUS}", "--disable-usage-stats"]
    start += [f"--port={port}", f"--dashboard-port={dashboard_port}", f"--dashboard-agent-listen-port={free_port()}"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short_path:
        variables = LEAN_SETTINGS | private_home(folder) | (aws or {})
        variables |= {
            "RAY_TMPDIR": short_path,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_API_SERVER_ADDRESS": dashboard,
            "MLFLOW_TRACKING_URI": tracking,
            "FLOWMARK_KEY": key_hex,
            "FLOWMARK_NO_MLFLOW": "1",
        }
        environment = user_environment(folder) | variables
        with (
            mlflow_server(folder, mlflow_port, environment) as mlflow,
            serving(start, f"{dashboard}/api/gcs_healthz", environment, cwd=CHECKOUT),
        ):
            wait_until_healthy(mlflow, f"{tracking}/health")
            store = Location.parse("s3://videos/head" if aws else folder / "store")
            client = {"RAY_ADDRESS": address}
            yield Head(address, variables | client, environment | client, store)
