"""Carries a model folder to tasks and actors, which may be on machines that cannot see it."""

import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import ray

from flowmark.model import folder as layout
from flowmark.model.runtime import Model
from flowmark.storage.scratch import scratch_folder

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
        cleanup = ExitStack()
        folder = cleanup.enter_context(scratch_folder())
        self.write(folder)
        model = Model(folder, device)
        weakref.finalize(model, cleanup.close)
        return model
