"""Carries a model folder to tasks and actors, which may be on machines that cannot see it."""

import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

import ray

from flowmark.model import folder as layout
from flowmark.model.runtime import Model

_NEEDED = (layout.CONFIG, layout.WEIGHTS, layout.EMBEDDER_GRAPH, layout.DECODER_GRAPH)


@dataclass(frozen=True)
class ModelFiles:
    """A small handle on a copy in Ray's object store. The copy lasts as long as the process that made it."""

    _contents: "ray.ObjectRef[dict[str, bytes]]"

    @classmethod
    def of(cls, folder: Path) -> "ModelFiles":
        layout.read_config(folder)
        return cls(ray.put({name: (folder / name).read_bytes() for name in _NEEDED}))

    def write(self, folder: Path) -> None:
        for name, content in ray.get(self._contents).items():
            (folder / name).write_bytes(content)

    def load(self, device: str = "auto") -> Model:
        """The model, in a temporary folder that is removed with it."""
        scratch = tempfile.TemporaryDirectory(prefix="flowmark-")
        self.write(Path(scratch.name))
        model = Model(scratch.name, device)
        weakref.finalize(model, scratch.cleanup)
        return model
