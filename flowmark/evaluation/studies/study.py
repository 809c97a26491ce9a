"""What every study is given, and what it gives back."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from flowmark.evaluation import Figures
from flowmark.evaluation.studies import Budget
from flowmark.evaluation.trial import Trial
from flowmark.model.runtime import Model

T = TypeVar("T")


@dataclass(frozen=True)
class Setup:
    trials: Sequence[Trial]
    """The files to measure on."""
    model: Model
    budget: Budget
    seed: int = 0
    corpus: Sequence[bytes] = ()
    """Shard rows to train on, none of them from the trials' files."""
    autoencoder: str | None = None


@dataclass(frozen=True)
class StudyResult:
    rows: list[Figures]
    plot: np.ndarray
    """uint8 RGB."""


def over_files(rows: Iterable[Figures], *case: str) -> list[Figures]:
    """One row for each value of the `case` columns: counts of what was true, and means of the rest."""
    groups: dict[tuple[Any, ...], dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for name, value in row.items():
            groups[tuple(row[each] for each in case)][name].append(value)

    def combined(name: str, values: list[Any]) -> Any:
        return values[0] if name in case else sum(values) if isinstance(values[0], bool) else fmean(values)

    return [{name: combined(name, values) for name, values in group.items()} for group in groups.values()]


def progress(items: Sequence[T], unit: str = "file") -> Iterator[T]:
    return iter(tqdm(items, unit=unit, leave=False, disable=None))
