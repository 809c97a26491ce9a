"""Batches from single samples, using each several times: a real codec costs more than a step of a small model."""

from collections.abc import Iterator, Sequence

import numpy as np

from flowmark.training.recipe import Stage
from flowmark.training.samples import PER_FRAME, Sample

_POOL_BATCHES = 48


def stack(samples: Sequence[Sample]) -> Sample:
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def replay(samples: Iterator[Sample], stage: Stage, rng: np.random.Generator) -> Iterator[Sample]:
    """Endless batches in which each sample appears `stage.reuse` times on average, mostly far apart."""
    capacity = stage.batch_size * (_POOL_BATCHES if stage.reuse > 1 else 1)
    pool: list[Sample] = []
    owed = float(stage.batch_size)
    while True:
        while owed >= 1:
            pool.append(next(samples))
            owed -= 1
        del pool[:-capacity]
        chosen = rng.choice(len(pool), stage.batch_size, replace=False)
        yield stack([_some_frames(pool[position], stage.frames, rng) for position in chosen])
        owed += stage.batch_size / stage.reuse


def _some_frames(sample: Sample, count: int, rng: np.random.Generator) -> Sample:
    kept = np.sort(rng.permutation(len(sample["frames"]))[:count])
    return {name: values[kept] if name in PER_FRAME else values for name, values in sample.items()}
