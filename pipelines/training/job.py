"""What a user asks of `flowmark train`, checked before any cluster is started."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from flowmark.errors import InputError
from flowmark.model.folder import RECIPE, SHIPPED
from flowmark.storage.location import Location
from flowmark.training.recipe import Recipe
from pipelines import registry
from pipelines.training.resources import ResourceRequest

_CHECKPOINT_STATE = "checkpoint.json"


@dataclass(frozen=True)
class FirstWeights:
    """What `--init` named."""

    origin: str  # `shipped`, an exact version in the registry, or a folder.
    folder: Location

    @classmethod
    def find(cls, text: str, scratch: Path) -> "FirstWeights":
        if text == registry.SHIPPED_NAME:
            return cls(text, Location.parse(SHIPPED))
        if text.startswith(("models:/", "runs:/")):
            version = registry.pinned(text)
            return cls(version, Location.parse(registry.download(version, scratch)))
        folder = Location.parse(text)
        if not folder.is_folder():
            raise InputError(
                f"--init is {folder}, which is not a folder. Give the folder of a checkpoint or a model, "
                f"a models:/ URI, or {registry.SHIPPED_NAME}."
            )
        return cls(folder.uri, folder)

    @property
    def is_on_driver_only(self) -> bool:
        return self.origin != self.folder.uri

    def recipe(self) -> Recipe:
        """The one that these weights were trained with."""
        if (self.folder / RECIPE).is_file():
            return Recipe.from_dict((self.folder / RECIPE).read_json())
        if (self.folder / _CHECKPOINT_STATE).is_file():
            return Recipe.from_dict((self.folder / _CHECKPOINT_STATE).read_json()["recipe"])
        raise InputError(f"{self.origin} has no {RECIPE}, from which `finetune` takes its settings. Give --recipe.")


@dataclass(frozen=True)
class TrainingJob:
    corpus: Location
    recipe: Recipe
    storage: Location
    name: str
    model_name: str
    stages: tuple[int, ...] = (1, 2, 3)
    init: FirstWeights | None = None  # For the first of `stages`.
    request: ResourceRequest = field(default_factory=ResourceRequest)
    clips_per_source: int | None = None

    def __post_init__(self) -> None:
        if self.stages[-1] > len(self.recipe.stages):
            raise InputError("Stage 4 trains against an autoencoder: name one with --autoencoder.")
        if not self.corpus.is_folder():
            raise InputError(f"The corpus {self.corpus} is not a folder. Give shards, or a folder of media.")
        if not re.fullmatch(r"\w[\w.-]*", self.name):
            raise InputError(f"--run is {self.name!r}; it may have letters, digits and, after the first, '.' and '-'.")
        registry.check_name(self.model_name)
