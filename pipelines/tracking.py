"""FlowMark's runs in MLflow."""

import hashlib
import os
import re
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from flowmark.errors import FlowMarkError
from pipelines import registry

EXPERIMENT = "flowmark"
_KEY_TAG = "flowmark.key"  # Lets a later job find the MLflow run again.
_CODE = Path(__file__).parents[1]


@cache
def code_tags() -> dict[str, str]:
    """Which code is running. The hash tells apart what the commit cannot, such as uncommitted changes."""
    sources = sorted(path for package in ("flowmark", "pipelines") for path in (_CODE / package).rglob("*.py"))
    sha256 = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    tags = {"flowmark.version": version("flowmark-video"), "flowmark.code_sha256": sha256}
    return tags | ({"mlflow.source.git.commit": commit} if (commit := _commit()) else {})


def _commit() -> str | None:
    if stated := os.environ.get("FLOWMARK_COMMIT"):
        return stated
    if (_CODE / ".git").exists() and shutil.which("git"):
        return subprocess.run(["git", "rev-parse", "HEAD"], cwd=_CODE, capture_output=True, text=True).stdout.strip()
    # A job's uploaded folder takes the place of the image's code, and has no .git.
    return os.environ.get("FLOWMARK_IMAGE_COMMIT") if Path(sysconfig.get_path("purelib")) == _CODE else None


class Experiment:
    def __init__(self) -> None:
        try:
            self.client = registry.open_client()
            self._id = self._find_or_create()
        except MlflowException as error:
            raise FlowMarkError(f"Cannot use MLflow; check MLFLOW_TRACKING_URI. {error.message}") from error

    def find_run(self, key: str) -> Run | None:
        return next(iter(self.client.search_runs([self._id], f"tags.`{_KEY_TAG}` = '{key}'", max_results=1)), None)

    def start_run(
        self, name: str, params: dict[str, Any], key: str | None = None, tags: dict[str, str] | None = None
    ) -> str:
        """The ID of a new run, or of the one that was started with this `key` before, which keeps its code's tags."""
        run = self.find_run(key) if key else None
        run = run or self.client.create_run(
            self._id, tags=code_tags() | ({_KEY_TAG: key} if key else {}), run_name=name
        )
        self.client.log_batch(
            run.info.run_id,
            params=[Param(each, str(value)) for each, value in params.items()],
            tags=[RunTag(each, value) for each, value in (tags or {}).items()],
        )
        return run.info.run_id

    @contextmanager
    def running(self, run_id: str) -> Iterator[None]:
        self.client.update_run(run_id, "RUNNING")
        status = "FAILED"
        try:
            yield
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            self.client.set_terminated(run_id, status)

    def log_metrics(self, run_id: str, values: dict[str, float], step: int = 0) -> None:
        now = int(time.time() * 1000)
        metrics = [Metric(re.sub(r"[^\w./ -]", "_", name), value, now, step) for name, value in values.items()]
        self.client.log_batch(run_id, metrics)

    def _find_or_create(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", EXPERIMENT)
        if experiment := self.client.get_experiment_by_name(name):
            return experiment.experiment_id
        # Without a server, MLflow would put artifacts in the working directory, which a Ray job loses.
        scheme, _, database = registry.tracking_uri().partition(":///")
        artifacts = str(Path(database).resolve().with_name("mlartifacts")) if scheme == "sqlite" else None
        return self.client.create_experiment(name, artifacts)
