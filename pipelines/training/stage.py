"""Training one stage with Ray Train, going on from the last checkpoint when a worker is lost."""

import logging
import signal
import textwrap
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import ray
import ray.train
from ray.train.torch import TorchConfig, TorchTrainer

from flowmark.errors import FlowMarkError, TrainingError
from pipelines import telemetry
from pipelines.cluster import Cluster
from pipelines.corpus.shards import ShardReader
from pipelines.ray_internals import one_machine_torch_config
from pipelines.scheduling import PATIENCE_SECONDS, describe_wait, note
from pipelines.training.coordinator import (
    DATA_WORKER,
    EMBEDDER,
    TRAINER,
    Coordinator,
    StepReport,
    announce,
    on_this_node,
)
from pipelines.training.feed import sample_stream
from pipelines.training.resources import Resources
from pipelines.training.runs import Attempt, Finished, Run

RESTART_PAUSES_SECONDS = (3, 60)  # Between tries that reach no checkpoint, for a store or a node to come back.
CHECKPOINTS_KEPT = 3


@dataclass(frozen=True)
class RunContext:
    """What the stages of a run share."""

    run: Run
    cluster: Cluster
    resources: dict[int, Resources]  # By stage.
    train_rows: ShardReader
    validation_rows: ShardReader


def train_stage(context: RunContext, attempt: Attempt, on_report: Callable[[StepReport], None]) -> Finished:
    # Ray's own FailureConfig would also retry a diverged run, and would give up on a long one after a fixed count.
    failures = 0
    resources = context.resources[attempt.stage]
    note(f"stage {attempt.stage}: {resources}")

    def watch(report: StepReport) -> None:
        nonlocal failures
        if report.validation:
            failures = 0
        on_report(report)

    while True:
        try:
            with _coordinating(attempt.stage, resources, watch) as coordinator:
                result = _fit(context, attempt, coordinator)
        except ray.train.TrainingFailedError as error:
            causes = list(getattr(error, "worker_failures", {}).values()) or [error]
            if verdict := next((cause for cause in causes if isinstance(cause, FlowMarkError)), None):
                raise verdict from None
            failures += 1
            if failures > len(RESTART_PAUSES_SECONDS):
                message = f"Stage {attempt.stage} failed {failures} times without reaching a checkpoint. {error}"
                raise TrainingError(message) from error
            gist = textwrap.shorten(str(causes[0]).strip().rpartition("\n")[2], 120)
            pause = RESTART_PAUSES_SECONDS[failures - 1]
            note(f"stage {attempt.stage}: a worker failed; restarting in {pause} s. {type(causes[0]).__name__}: {gist}")
            time.sleep(pause)
        else:
            assert result.checkpoint and result.metrics  # A stage ends with a checkpoint.
            checkpoint = f"{attempt.name}/{PurePosixPath(result.checkpoint.path).name}"
            return Finished(attempt.name, attempt.follows, attempt.settings, checkpoint, **result.metrics)


def _fit(context: RunContext, attempt: Attempt, coordinator: Any) -> ray.train.Result:
    run, resources = context.run, context.resources[attempt.stage]
    stage = run.recipe.stages[attempt.stage - 1]
    backend = "nccl" if resources.device == "cuda" else "gloo"
    logging.getLogger("ray.train").setLevel(logging.CRITICAL if context.cluster.embedded else logging.WARNING)
    trainer = TorchTrainer(
        _train_loop,
        train_loop_config={
            "recipe": run.recipe,
            "stage": stage,
            "resources": resources,
            "previous": attempt.previous,
            "validation_rows": context.validation_rows,
            "coordinator": coordinator,
        },
        datasets={"train": sample_stream(context.train_rows, run.recipe, stage, resources, coordinator)},
        dataset_config=ray.train.DataConfig(enable_shard_locality=False),  # Locality would hold samples back.
        torch_config=one_machine_torch_config(backend) if context.cluster.embedded else TorchConfig(backend=backend),
        scaling_config=ray.train.ScalingConfig(
            num_workers=resources.workers,
            use_gpu=resources.trainer_gpu > 0,
            resources_per_worker={"CPU": resources.cpus_per_worker, "GPU": resources.trainer_gpu},
        ),
        run_config=ray.train.RunConfig(
            name=attempt.name,
            storage_path=run.folder.path,
            storage_filesystem=run.folder.filesystem,
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=CHECKPOINTS_KEPT),
        ),
    )
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        return trainer.fit()
    except SystemExit:  # Ray Train answers Ctrl-C by exiting with success, and leaves its handler in place.
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGINT, on_interrupt)


def _train_loop(config: dict[str, Any]) -> None:
    telemetry.switch_off()
    announce(config["coordinator"], TRAINER)
    from pipelines.training.worker import TrainingLoop  # Only workers need the networks, which are slow to import.

    TrainingLoop(**config).run()


def awaited(resources: Resources, started: Counter[str]) -> str | None:
    """The first kind of process that Ray has not found room for. Each kind is started by the one before."""
    kinds = (
        (TRAINER, resources.workers, f"{resources.cpus_per_worker:g} CPU and {resources.trainer_gpu:g} GPU"),
        (EMBEDDER, resources.workers if resources.embedder_gpu else 0, f"{resources.embedder_gpu:g} GPU"),
        (DATA_WORKER, resources.data_workers, "1 CPU"),
    )
    for role, wanted, each in kinds:
        if started[role] < wanted:
            return f"{wanted - started[role]} of {wanted} {role}(s), with {each} each"
    return None


@contextmanager
def _coordinating(stage: int, resources: Resources, on_report: Callable[[StepReport], None]) -> Iterator[Any]:
    """A new coordinator, whose reports all reach `on_report` before the block ends."""
    # Beside the driver, since other nodes may be taken away.
    coordinator: Any = ray.remote(Coordinator).options(num_cpus=0, label_selector=on_this_node()).remote()
    ended = threading.Event()

    def relay() -> None:
        while report := ray.get(coordinator.next_report.remote()):
            if isinstance(report, str):
                note(f"stage {stage}: {report}")
            else:
                on_report(report)

    def explain_waiting() -> None:
        while not ended.wait(PATIENCE_SECONDS) and (what := awaited(resources, ray.get(coordinator.started.remote()))):
            note(f"stage {stage}: {describe_wait(what)}")

    threads = [threading.Thread(target=target, daemon=True) for target in (relay, explain_waiting)]
    for thread in threads:
        thread.start()
    try:
        yield coordinator
    finally:
        ended.set()
        coordinator.report.remote(None)
        for thread in threads:
            thread.join()
        ray.kill(coordinator)
