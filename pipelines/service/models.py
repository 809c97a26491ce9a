"""The model that is served, and following an MLflow alias as it moves."""

import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from flowmark.model.folder import SHIPPED
from flowmark.model.runtime import Model
from pipelines.service.errors import log

_MLFLOW_SCHEMES = ("models:/", "runs:/")


@dataclass(frozen=True)
class ServedModel:
    uri: str | None
    """The exact version, if it came from MLflow."""
    folder: Path
    fingerprint: str

    @property
    def name(self) -> str:
        return self.uri or self.fingerprint


def is_registered(reference: str | None) -> bool:
    return reference is not None and reference.startswith(_MLFLOW_SCHEMES)


class Models:
    """Fetches each version once. None is removed, since a request may still be using it."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._versions: dict[str, ServedModel] = {}

    def fetch(self, reference: str | None) -> ServedModel:
        """What a folder or URI names now, once it has been seen to load."""
        if not reference or not is_registered(reference):
            return _loaded(None, Path(reference).resolve() if reference else SHIPPED)
        from pipelines import registry

        uri = registry.pinned(reference)
        if uri not in self._versions:
            with tempfile.TemporaryDirectory(dir=self._scratch) as download:
                folder = registry.download(uri, Path(download, "model"))
                fingerprint = _loaded(uri, folder).fingerprint
                kept = folder.rename(self._scratch / f"model-{len(self._versions)}")
            self._versions[uri] = ServedModel(uri, kept, fingerprint)
        return self._versions[uri]


def _loaded(uri: str | None, folder: Path) -> ServedModel:
    return ServedModel(uri, folder, Model(folder, "cpu").fingerprint)


class Champion:
    """`current` changes in one step, and each request keeps the model that it started with."""

    def __init__(self, reference: str | None, poll_seconds: float, scratch: Path) -> None:
        self._reference, self._poll_seconds = reference, poll_seconds
        self._models, self._closed = Models(scratch), threading.Event()
        self.current = self._models.fetch(reference)
        if is_registered(reference):
            threading.Thread(target=self._follow, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _follow(self) -> None:
        last_fault = None
        while not self._closed.wait(self._poll_seconds):
            try:
                self.current, last_fault = self._models.fetch(self._reference), None
            except Exception as error:  # Whatever is wrong with MLflow or the new model, the old one still works.
                if type(error) is not last_fault:
                    log.warning("Still serving %s: %s", self.current.name, error)
                last_fault = type(error)
