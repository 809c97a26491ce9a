"""What a user asks of `flowmark train`, checked before any cluster is started."""

import re
from dataclasses import dataclass, field

from flowmark.errors import InputError
from flowmark.storage.location import Location
from flowmark.training.recipe import Recipe
from pipelines.training.resources import Request


@dataclass(frozen=True)
class TrainingJob:
    corpus: Location
    recipe: Recipe
    storage: Location
    name: str
    stages: tuple[int, ...] = (1, 2, 3)
    init: Location | None = None  # Weights for the first of `stages`.
    request: Request = field(default_factory=Request)

    def __post_init__(self) -> None:
        if self.stages[-1] > len(self.recipe.stages):
            raise InputError("Stage 4 trains against an autoencoder: name one with --autoencoder.")
        if not self.corpus.is_folder():
            raise InputError(f"The corpus {self.corpus} is not a folder. Give shards, or a folder of media.")
        if self.init and not self.init.is_folder():
            raise InputError(f"--init is {self.init}, which is not a folder. Give the folder of a checkpoint.")
        if not re.fullmatch(r"\w[\w.-]*", self.name):
            raise InputError(f"--run is {self.name!r}; it may have letters, digits and, after the first, '.' and '-'.")
