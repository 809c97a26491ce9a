"""A model folder as MLflow's own tools see it. Stored versions name this module, so it keeps its name.

Nothing is pickled, and the key is found when rows come, as `embed` and `detect` find it.
"""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from mlflow import pyfunc
from mlflow.models import Model as MlflowModel
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema

import flowmark
from flowmark.errors import FlowMarkError
from flowmark.model.runtime import Model

SIGNATURE = ModelSignature(
    Schema([ColSpec("string", "file"), *(ColSpec("string", name, required=False) for name in ("output", "id"))]),
    Schema([ColSpec("boolean", "found"), *(ColSpec("string", name, required=False) for name in ("id", "error"))]),
)


def describe(folder: Path, run_id: str) -> None:
    """Add the files that make a model folder an MLflow model."""
    requirement = f"flowmark-video[cluster]>={version('flowmark-video')}"
    (folder / "requirements.txt").write_text(f"{requirement}\n")
    environment = {
        "python": platform.python_version(),
        "build_dependencies": [],
        "dependencies": ["-r requirements.txt"],
    }
    (folder / "python_env.yaml").write_text(yaml.safe_dump(environment))
    model = MlflowModel(run_id=run_id, signature=SIGNATURE)
    pyfunc.add_to_model(model, __name__, python_env="python_env.yaml")
    model.save(folder / "MLmodel")


class FileModel:
    """A row with an `output` is marked, with `id` or a new one. Any other is read, with `id` as the one to expect."""

    def __init__(self, folder: str) -> None:
        self._model = Model(folder)

    def get_raw_model(self) -> Model:
        return self._model

    def predict(self, rows: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        given = (
            {name: value for name, value in row.items() if pd.notna(value) and value} for row in rows.to_dict("records")
        )
        answers = [self._answer(row.get("file", ""), row.get("output"), row.get("id")) for row in given]
        return pd.DataFrame(answers, rows.index, ["found", "id", "error"], object).astype({"found": bool})

    def _answer(self, file: str, output: str | None, id: str | None) -> tuple[bool, str | None, str | None]:
        try:
            if output:
                return True, flowmark.embed(file, output, id=id, model=self._model).id, None
            detection = flowmark.detect(file, expect=id, model=self._model)
        except (FlowMarkError, OSError) as error:  # One bad file must not cost the other rows their answers.
            return False, None, str(error)
        return detection.found, detection.id, None


def _load_pyfunc(folder: str) -> FileModel:
    return FileModel(folder)
