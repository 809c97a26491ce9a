"""What a copy was made with, so that a rerun can tell whether it asks for something else."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from flowmark.ledger import Row
from flowmark.media.writing.encoders import Encoding


@dataclass(frozen=True)
class CopySettings:
    model: str
    options: dict[str, Any]
    """Only those that were given, so that a release with a new option finds no difference."""

    @classmethod
    def of(cls, model: str, strength: float, encoding: Encoding, signer: str | None = None) -> "CopySettings":
        options = {"strength": float(strength), **asdict(encoding), "signer": signer}
        return cls(model, {name: value for name, value in options.items() if value is not None and value is not False})

    @property
    def stored(self) -> str:
        return json.dumps(self.options, sort_keys=True)

    def difference(self, row: Row) -> str | None:
        """What the row's copy has in place of these, as far as the row tells. Older rows name only their model."""
        wanted = {"model": self.model, **self.options}
        had = {"model": row.model or self.model, **(json.loads(row.settings) if row.settings else self.options)}
        differing = sorted(name for name in wanted | had if wanted.get(name) != had.get(name))
        return (
            "; ".join(f"{name} {_shown(had.get(name))}, not {_shown(wanted.get(name))}" for name in differing) or None
        )

    def are_those_of(self, row: Row) -> bool:
        return bool(row.settings) and not self.difference(row)


def _shown(value: object) -> str:
    return (
        "unset"
        if value is None
        else "set"
        if value is True
        else f"{value:g}"
        if isinstance(value, float)
        else str(value)
    )
