"""The loop that each Ray Train worker runs for one stage."""

import hashlib
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import ray
import ray.train
import ray.train.torch
import torch
from torch import distributed, nn

from flowmark.errors import TrainingError
from flowmark.storage.location import Location
from flowmark.training.recipe import Recipe, Stage
from flowmark.training.replay import replay, stack
from flowmark.training.samples import Sample, make_sample
from flowmark.training.trainer import Trainer
from pipelines.corpus.shards import ShardReader
from pipelines.training.coordinator import Snapshot, StepReport
from pipelines.training.feed import SampleReader, start_embedder
from pipelines.training.resources import Resources
from pipelines.training.runs import MODEL

VALIDATION_BATCHES = 8


class TrainingLoop:
    def __init__(
        self,
        recipe: Recipe,
        stage: Stage,
        resources: Resources,
        previous: Location | None,
        validation_rows: ShardReader,
        coordinator: Any,
    ) -> None:
        self._recipe, self._stage, self._validation_rows = recipe, stage, validation_rows
        self._coordinator = coordinator
        self._rank, self._workers = distributed.get_rank(), distributed.get_world_size()
        self._modules: list[nn.Module] = []
        self._on_gpu = resources.device == "cuda"
        device = ray.train.torch.get_device() if self._on_gpu else torch.device("cpu")
        if self._on_gpu:
            torch.cuda.set_device(device)
        if resources.embedder_gpu:
            start_embedder(recipe, resources, coordinator)
        with previous.fetched() if previous else nullcontext() as weights:
            self._trainer = Trainer(recipe, stage.number, device, weights, self._wrap, self._rank)
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as folder:
                self._trainer.restore(Path(folder))

    def run(self) -> None:
        trainer, stage = self._trainer, self._stage
        self._publish()
        self._tell(self._coordinator.begin, trainer.steps_done)
        self._tell(self._coordinator.report, StepReport(trainer.steps_done))
        reader = SampleReader(ray.train.get_dataset_shard("train"), stage, lambda: trainer.steps_done)
        rng = np.random.default_rng([self._recipe.seed, stage.number, trainer.steps_done, self._rank])
        batches = replay(iter(reader), stage, rng)

        window: list[dict[str, float]] = []
        window_start = time.perf_counter()
        while trainer.steps_done < stage.steps:
            window.append(trainer.step(next(batches)) | (gpu_metrics() if self._on_gpu else {}))
            if stage.uses_codecs and self._is_due(stage.snapshot_every):
                self._publish()
            if self._is_due(stage.log_every):
                self._log(window, reader, time.perf_counter() - window_start)
                window, window_start = [], time.perf_counter()
            if self._is_due(stage.checkpoint_every):
                self._checkpoint()

    def _wrap(self, module: nn.Module) -> nn.Module:
        self._modules.append(module)
        if self._workers == 1:
            return module
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)

    def _is_due(self, every: int) -> bool:
        return self._trainer.steps_done % every == 0 or self._trainer.steps_done == self._stage.steps

    def _tell(self, method: Any, *arguments: Any) -> None:
        if self._rank == 0:
            ray.get(method.remote(*arguments))

    def _gather(self, value: Any) -> list[Any]:
        values = [None] * self._workers
        distributed.all_gather_object(values, value)
        return values

    def _publish(self) -> None:
        if self._rank == 0 and self._stage.uses_codecs:
            self._tell(self._coordinator.publish, Snapshot(self._trainer.steps_done, ray.put(self._trainer.snapshot())))

    def _log(self, window: list[dict[str, float]], reader: SampleReader, seconds: float) -> None:
        speed = len(window) / seconds
        metrics = _mean(self._gather(_mean(window) | reader.take_metrics(seconds)))
        metrics["speed/steps_per_second"] = speed
        metrics["speed/samples_per_second"] = speed * self._stage.batch_size * self._workers
        self._tell(self._coordinator.report, StepReport(self._trainer.steps_done, metrics))

    def _checkpoint(self) -> None:
        step = self._trainer.steps_done
        weights = self._gather(self._weights_sha256())
        if len(set(weights)) > 1:
            raise TrainingError(f"The trainers' weights differ at step {step}, so no checkpoint was saved.")
        if self._rank != 0:
            ray.train.report({})
            return
        with tempfile.TemporaryDirectory(prefix="flowmark-") as folder:
            self._trainer.save(Path(folder))
            if step == self._stage.steps:
                self._trainer.export(Path(folder) / MODEL)
            validation = self._trainer.validate(self._validation_batches())
            pictures = self._trainer.pictures(next(self._validation_batches()))
            summary = {"validation": validation, "weights_sha256": weights}
            ray.train.report(summary, ray.train.Checkpoint.from_directory(folder), f"step-{step:07d}")
        ray.train.get_all_reported_checkpoints()  # Waits until a restart would find this one.
        self._tell(self._coordinator.report, StepReport(step, validation=validation, pictures=pictures))

    def _weights_sha256(self) -> str:
        sha256 = hashlib.sha256()
        for parameter in (each for module in self._modules for each in module.parameters()):
            sha256.update(parameter.detach().cpu().numpy().tobytes())
        return sha256.hexdigest()

    def _validation_batches(self) -> Iterator[Sample]:
        """The same batches at every checkpoint. A stage of a few steps gets a few."""
        recipe, stage = self._recipe, self._stage
        count = min(VALIDATION_BATCHES, 1 + stage.steps // 25)
        rng = np.random.default_rng(recipe.seed)
        rows = self._validation_rows.spread(count * stage.batch_size)
        for _ in range(count):
            yield stack([make_sample(next(rows), recipe, stage, rng) for _ in range(stage.batch_size)])


def gpu_metrics() -> dict[str, float]:
    """Of this trainer's GPU. Only the peak leaves out the embedder that shares it."""
    return {
        "gpu/busy_share": torch.cuda.utilization() / 100,
        "gpu/memory_gib": torch.cuda.device_memory_used() / 2**30,
        "gpu/trainer_peak_gib": torch.cuda.max_memory_allocated() / 2**30,
    }


def _mean(records: list[dict[str, float]]) -> dict[str, float]:
    """Each figure's mean over the records that have it: costly losses are not computed at every step."""
    values = defaultdict(list)
    for record in records:
        for name, value in record.items():
            values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}
