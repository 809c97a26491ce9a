"""The Ray Data stream that feeds the trainers: random rows, decoded and in stage 3 marked and transcoded."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import ray
import ray.data
from ray.data._internal.execution import backpressure_policy as backpressure

from flowmark.training.recipe import Recipe, Stage
from flowmark.training.replay import stack
from flowmark.training.samples import Sample, make_sample
from pipelines.corpus.shards import Rows
from pipelines.training.resources import Resources

# The stream is a fixed number of long tasks, which together hold many times the samples that a stage can use.
# Ending it and starting again would restart the actors, and deadlock trainers that reach the end at different steps.
TASKS = 256
SUPPLY_OVER_DEMAND = 64
DECODED_SAMPLES_PER_BLOCK = 16
PAUSE_SECONDS = 0.1


class Feeder:
    """One data worker. Rows are drawn at random while still compressed, so shuffling needs no buffer."""

    def __init__(self, rows: Rows, recipe: Recipe, stage: Stage, exchange: Any, blocks_per_task: int) -> None:
        self._rows, self._exchange, self._blocks_per_task = rows, exchange, blocks_per_task
        self._seed = (recipe.seed, stage.number)
        self._samples_per_block = _samples_per_block(stage)
        self._make: Callable[..., Sample] = partial(make_sample, recipe=recipe, stage=stage)
        if stage.uses_codecs:
            from flowmark.training.transcoding import Transcoder  # Imports torch.

            self._transcoder = Transcoder(recipe, stage.number)
            self._snapshot_step = -1
            self._make = self._transcode

    def __call__(self, task: dict[str, np.ndarray]) -> Iterator[Sample]:
        number = int(task["item"][0])
        first_step = ray.get(self._exchange.claim.remote(number))
        if first_step is None:
            return  # Ray is retrying a lost worker's task, and would discard every block up to where that one died.
        rng = np.random.default_rng([*self._seed, first_step, number])  # A resumed stage gets new samples.
        for _ in range(self._blocks_per_task):
            drawn = self._rows.read(rng.integers(len(self._rows), size=self._samples_per_block))
            samples = [self._make(data, rng=rng) for data in drawn]
            yield {name: column[np.newaxis] for name, column in stack(samples).items()}

    def _transcode(self, data: bytes, rng: np.random.Generator) -> Sample:
        self._snapshot_step, snapshot = ray.get(self._exchange.snapshot_after.remote(self._snapshot_step))
        if snapshot is not None:
            self._transcoder.load_snapshot(snapshot)
        return self._transcoder(data, rng)


class ShortQueue(backpressure.DownstreamCapacityBackpressurePolicy):
    """Keeps data workers a few blocks ahead of the trainers.

    Ray Data would first fill half the object store, with stage 3 samples that are stale by the time they are read.
    """

    OBJECT_STORE_BUDGET_UTIL_THRESHOLD = -1.0

    def max_task_output_bytes_to_read(self, op: Any) -> int | None:
        limit = super().max_task_output_bytes_to_read(op)
        if limit == 0:
            time.sleep(PAUSE_SECONDS)  # While every data worker is held back, Ray's scheduler would spin on a core.
        return limit


def sample_stream(rows: Rows, recipe: Recipe, stage: Stage, resources: Resources, exchange: Any) -> ray.data.Dataset:
    tasks = max(TASKS, 8 * resources.data_workers)
    supply = SUPPLY_OVER_DEMAND * stage.steps * stage.batch_size * resources.workers
    blocks_per_task = max(64, math.ceil(supply / _samples_per_block(stage) / tasks))
    dataset = ray.data.from_items(list(range(tasks)), override_num_blocks=tasks)
    dataset.context.target_max_block_size = 1  # Send on each yield of a Feeder, which is one row, as it comes.
    dataset.context.downstream_capacity_backpressure_ratio = 1.0
    policies = [*backpressure.ENABLED_BACKPRESSURE_POLICIES, ShortQueue]
    dataset.context.set_config(backpressure.ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, policies)
    return dataset.map_batches(
        Feeder,
        fn_constructor_args=(rows, recipe, stage, exchange, blocks_per_task),
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(size=resources.data_workers, max_tasks_in_flight_per_actor=1),
        num_cpus=1,
    )


class Intake:
    """A trainer's end of the stream. It drops stale samples and measures how long the trainer waits."""

    def __init__(self, shard: ray.data.DataIterator, stage: Stage, current_step: Callable[[], int]) -> None:
        self._shard, self._stage, self._current_step = shard, stage, current_step
        self._waited_seconds = 0.0
        self._ages: list[int] = []

    def __iter__(self) -> Iterator[Sample]:
        blocks_per_step = math.ceil(self._stage.batch_size / self._stage.reuse / _samples_per_block(self._stage))
        asked = time.perf_counter()
        for block in self._shard.iter_batches(batch_size=1, prefetch_batches=blocks_per_step):
            for index in range(_samples_per_block(self._stage)):
                sample = {name: np.asarray(column[0][index]) for name, column in block.items()}
                if self._is_fresh(sample):
                    self._waited_seconds += time.perf_counter() - asked
                    yield sample
                    asked = time.perf_counter()
        raise RuntimeError("The stream of samples ran out: nearly all were stale, or data workers kept dying.")

    def take_metrics(self, elapsed_seconds: float) -> dict[str, float]:
        """The figures since the last call."""
        metrics = {"data/wait_seconds": self._waited_seconds, "data/wait_share": self._waited_seconds / elapsed_seconds}
        if self._ages:
            ages = np.array(self._ages)
            metrics["data/staleness_steps"] = float(ages.mean())
            metrics["data/stale_share"] = float((ages > self._stage.max_staleness).mean())
        self._waited_seconds, self._ages = 0.0, []
        return metrics

    def _is_fresh(self, sample: Sample) -> bool:
        if not self._stage.uses_codecs:
            return True
        self._ages.append(self._current_step() - sample["snapshot_step"].item())
        return self._ages[-1] <= self._stage.max_staleness


def _samples_per_block(stage: Stage) -> int:
    """Many, to spread Ray's cost per block; but a transcoded sample ages while it waits for others."""
    return 1 if stage.uses_codecs else DECODED_SAMPLES_PER_BLOCK
