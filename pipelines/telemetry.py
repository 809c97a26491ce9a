"""Keeping libraries from calling home. Their only switches are environment variables."""

import os

SETTINGS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def switch_off() -> None:
    """For this process and its children, unless the user has chosen otherwise. Hugging Face looks only on import."""
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
