"""The Ray Data stream that feeds the trainers: random rows, decoded and in stage 3 marked and transcoded."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import ray
import ray.data

from flowmark.training.recipe import Recipe, Stage
from flowmark.training.replay import stack
from flowmark.training.samples import Sample, make_sample
from pipelines.corpus.shards import ShardReader
from pipelines.ray_internals import keep_queue_short
from pipelines.training.coordinator import DATA_WORKER, EMBEDDER, announce, on_this_node
from pipelines.training.resources import Resources

# The stream is a fixed number of long tasks, which together hold many times the samples that a stage can use.
# Ending it and starting again would restart the actors, and deadlock trainers that reach the end at different steps.
TASKS = 256
SUPPLY_OVER_DEMAND = 64
DECODED_SAMPLES_PER_BLOCK = 16


class LatestEmbedder:
    """Marks with the newest snapshot: inside a data worker, or as an actor on a share of a trainer's GPU."""

    def __init__(self, recipe: Recipe, device: str, coordinator: Any) -> None:
        from flowmark.training.transcoding import SnapshotEmbedder  # Stages without codecs are spared torch.

        self._embedder, self._coordinator = SnapshotEmbedder(recipe, device), coordinator

    def announce(self) -> None:
        announce(self._coordinator, EMBEDDER)

    def mark(self, sample: Sample) -> Sample:
        snapshot = ray.get(self._coordinator.snapshot.remote())
        if snapshot.step != self._embedder.step:
            self._embedder.load(ray.get(snapshot.weights))
        return self._embedder.mark(sample)


def start_embedder(recipe: Recipe, resources: Resources, coordinator: Any) -> None:
    """Called by a trainer, to fill the rest of its GPU. It ends with the trainer.

    Started before the trainers, several would be packed onto one GPU, and leave a trainer without.
    It reserves no CPU, since data workers may have taken the node's last.
    """
    actor = ray.remote(LatestEmbedder).options(
        num_cpus=0,
        num_gpus=resources.embedder_gpu,
        label_selector=on_this_node(),
        scheduling_strategy="DEFAULT",  # Outside the trainers' placement group.
        max_restarts=-1,
        max_task_retries=2,
    )
    embedder: Any = actor.remote(recipe, resources.device, coordinator)
    embedder.announce.remote()
    ray.get(coordinator.add_embedder.remote(embedder))


class DataWorker:
    """Rows are drawn at random while still compressed, so shuffling needs no buffer."""

    def __init__(self, rows: ShardReader, recipe: Recipe, stage: Stage, coordinator: Any, blocks_per_task: int) -> None:
        announce(coordinator, DATA_WORKER)
        self._rows, self._recipe, self._stage = rows, recipe, stage
        self._coordinator, self._blocks_per_task = coordinator, blocks_per_task

    def __call__(self, task: dict[str, np.ndarray]) -> Iterator[Sample]:
        recipe, stage, number = self._recipe, self._stage, int(task["item"][0])
        first_step = ray.get(self._coordinator.claim.remote(number))
        if first_step is None:
            return  # Ray is retrying a lost worker's task, and would discard every block up to where that one died.
        rng = np.random.default_rng([recipe.seed, stage.number, first_step, number])  # So a resumed stage differs.
        drawn = self._rows.read(int(rng.integers(len(self._rows))) for _ in itertools.count())
        plain = (make_sample(data, recipe, stage, rng) for data in drawn)
        samples = self._transcoded(drawn, rng) if stage.uses_codecs else plain
        for _ in range(self._blocks_per_task):
            block = stack(list(itertools.islice(samples, _samples_per_block(stage))))
            yield {name: column[np.newaxis] for name, column in block.items()}

    def _transcoded(self, drawn: Iterator[bytes], rng: np.random.Generator) -> Iterator[Sample]:
        from flowmark.training.transcoding import decode, transcode

        clips = (decode(data, self._recipe, rng) for data in drawn)
        if embedders := ray.get(self._coordinator.embedders.remote()):
            sent = (
                (clip, sample, embedders[rng.integers(len(embedders))].mark.remote(sample)) for clip, sample in clips
            )
            # In pairs, so that a GPU marks the next clip while this one is in the codec.
            marked = ((clip, sample | ray.get(mark)) for (clip, sample, mark), _ in itertools.pairwise(sent))
        else:
            own = LatestEmbedder(self._recipe, "cpu", self._coordinator)
            marked = ((clip, sample | own.mark(sample)) for clip, sample in clips)
        return (transcode(clip, sample, self._stage, rng) for clip, sample in marked)


def sample_stream(
    rows: ShardReader, recipe: Recipe, stage: Stage, resources: Resources, coordinator: Any
) -> ray.data.Dataset:
    tasks = max(TASKS, 8 * resources.data_workers)
    supply = SUPPLY_OVER_DEMAND * stage.steps * stage.batch_size * resources.workers
    blocks_per_task = max(64, math.ceil(supply / _samples_per_block(stage) / tasks))
    dataset = ray.data.from_items(list(range(tasks)), override_num_blocks=tasks)
    dataset.context.target_max_block_size = 1  # Send on each yield of a DataWorker, which is one row, as it comes.
    keep_queue_short(dataset)
    return dataset.map_batches(
        DataWorker,
        fn_constructor_args=(rows, recipe, stage, coordinator, blocks_per_task),
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(size=resources.data_workers, max_tasks_in_flight_per_actor=1),
        num_cpus=1,
    )


class SampleReader:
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
