"""MLflow's whereabouts, and FlowMark's models in its registry."""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.utils.models import get_model_name_and_version

from flowmark.errors import InputError
from flowmark.storage.location import data_folder
from flowmark.storage.scratch import scratch_folder
from pipelines import telemetry

MODEL_NAME = "flowmark"
SHIPPED_NAME = "shipped"
ARTIFACT = "model"


def tracking_uri() -> str:
    """MLFLOW_TRACKING_URI, or else a database that is the same whatever the working directory."""
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{data_folder() / 'mlflow.db'}"


def open_client() -> mlflow.MlflowClient:
    telemetry.switch_off()
    logging.getLogger("mlflow").setLevel(logging.WARNING)
    mlflow.set_tracking_uri(tracking_uri())  # Downloads look there, not at the client.
    return mlflow.MlflowClient()


def check_name(name: str) -> None:
    """Names go into URIs and into MLflow's queries."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f"--model-name is {name!r}; it may have letters, digits and, after the first, '.' and '-'.")


def register(
    client: mlflow.MlflowClient, run_id: str, folder: Path, tags: dict[str, str], name: str = MODEL_NAME
) -> str:
    """Make a model folder a version, unless the run has one already, and return its URI. No alias moves."""
    from pipelines import pyfunc  # Slow to import, and only needed here.

    if versions := client.search_model_versions(f"name = '{name}' and run_id = '{run_id}'"):
        return f"models:/{name}/{versions[0].version}"
    with scratch_folder() as scratch:
        described = shutil.copytree(folder, scratch / ARTIFACT, copy_function=shutil.copyfile)
        described.chmod(0o700)  # An installed model's folder may be read-only.
        pyfunc.describe(described, run_id)
        client.log_artifacts(run_id, str(described), ARTIFACT)
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    source = f"{client.get_run(run_id).info.artifact_uri}/{ARTIFACT}"
    return f"models:/{name}/{client.create_model_version(name, source, run_id, tags).version}"


def pinned(uri: str) -> str:
    """The version that a URI such as `models:/flowmark@champion` names now. Other URIs and folders stay as they are."""
    if not uri.startswith("models:/"):
        return uri
    with _fetching(uri):
        return "models:/" + "/".join(map(str, get_model_name_and_version(open_client(), uri)))


def download(uri: str, folder: Path) -> Path:
    """Copy the model at a `models:/` or `runs:/` URI under `folder`, and return where it lies."""
    with _fetching(uri):
        open_client()
        return Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(folder)))


@contextmanager
def _fetching(uri: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        raise InputError(f"Cannot get the model {uri} from MLflow: {error.message}") from error
