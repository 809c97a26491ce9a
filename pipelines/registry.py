"""MLflow's whereabouts, and FlowMark's models in its registry."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.utils.models import get_model_name_and_version

from flowmark.errors import InputError
from flowmark.storage.location import data_folder
from pipelines import telemetry

MODEL_NAME = "flowmark"
ARTIFACT = "model"


def tracking_uri() -> str:
    """MLFLOW_TRACKING_URI, or else a database that is the same whatever the working directory."""
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{data_folder() / 'mlflow.db'}"


def open_client() -> mlflow.MlflowClient:
    telemetry.switch_off()
    logging.getLogger("mlflow").setLevel(logging.WARNING)
    mlflow.set_tracking_uri(tracking_uri())  # Downloads look there, not at the client.
    return mlflow.MlflowClient()


def register(client: mlflow.MlflowClient, run_id: str, folder: Path, tags: dict[str, str]) -> str:
    """Make a model folder a version, unless the run has one already, and return its URI. No alias moves."""
    versions = client.search_model_versions(f"name = '{MODEL_NAME}' and run_id = '{run_id}'")
    if versions:
        return f"models:/{MODEL_NAME}/{versions[0].version}"
    client.log_artifacts(run_id, str(folder), ARTIFACT)
    try:
        client.create_registered_model(MODEL_NAME)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    source = f"{client.get_run(run_id).info.artifact_uri}/{ARTIFACT}"
    return f"models:/{MODEL_NAME}/{client.create_model_version(MODEL_NAME, source, run_id, tags).version}"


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
