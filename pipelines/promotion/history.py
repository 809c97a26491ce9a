"""The `champion` alias and every move of it, kept as tags on the registered model."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from flowmark.errors import FlowMarkError
from pipelines.registry import MODEL_NAME

ALIAS = "champion"
ROLLED_BACK = "rolled back"
FORMAT_VERSION = 1
_TAG = "flowmark.move."  # Then the time, so that no move overwrites another.


@dataclass(frozen=True)
class Move:
    verdict: str
    previous: int | None
    champion: int


@dataclass(frozen=True)
class History:
    champion: int | None
    moves: Sequence[Move]

    @classmethod
    def read(cls, client: MlflowClient, model_name: str = MODEL_NAME) -> "History":
        try:
            model = client.get_registered_model(model_name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return cls(None, [])
        moves = [_parse(name, text) for name, text in sorted(model.tags.items()) if name.startswith(_TAG)]
        return cls(int(model.aliases[ALIAS]) if ALIAS in model.aliases else None, moves)

    def predecessors(self) -> list[int]:
        """Where one rollback after another would lead. Versions that were rolled back are not among them."""
        line: list[int] = []

        def arrive(version: int | None) -> None:
            # This also accounts for moves made in MLflow itself: one to an earlier champion counts as a rollback.
            if version is not None and version not in line:
                line.append(version)
            while version is not None and line[-1] != version:
                line.pop()

        for move in self.moves:
            arrive(move.previous)
            if move.verdict == ROLLED_BACK:
                del line[-1:]
                arrive(move.champion)
            else:
                line.append(move.champion)
        arrive(self.champion)
        return line[-2::-1]


def move_alias(client: MlflowClient, model_name: str, move: Move) -> None:
    """MLflow has no compare-and-set, so the alias is checked one request before it is set."""
    if (current := History.read(client, model_name).champion) != move.previous:
        raise FlowMarkError(
            f"@{ALIAS} moved from {_named(move.previous)} to {_named(current)} meanwhile, and stays there. "
            "Run the command again to decide against that."
        )
    client.set_registered_model_alias(model_name, ALIAS, str(move.champion))
    name = _TAG + datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")
    client.set_registered_model_tag(model_name, name, json.dumps({"format": FORMAT_VERSION, **asdict(move)}))


def _named(version: int | None) -> str:
    return "no version" if version is None else f"version {version}"


def _parse(name: str, text: str) -> Move:
    stored = json.loads(text)
    if (found := stored.pop("format")) != FORMAT_VERSION:
        raise FlowMarkError(f"The model's tag {name} has format {found}; this release reads {FORMAT_VERSION}.")
    return Move(**stored)
