"""Training one stage with Ray Train, going on from the last checkpoint when a worker is lost."""

import logging
import signal
import textwrap
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import ray
import ray.train
from ray.train.torch import TorchConfig, TorchTrainer

from flowmark.errors import FlowMarkError, TrainingError
from pipelines.cluster import Cluster
from pipelines.corpus.shards import Rows
from pipelines.training.exchange import Exchange, Report
from pipelines.training.feed import sample_stream
from pipelines.training.progress import note
from pipelines.training.rendezvous import OneMachineConfig
from pipelines.training.resources import Resources
from pipelines.training.runs import Attempt, Finished, Run

RESTARTS_WITHOUT_PROGRESS = 2
CHECKPOINTS_KEPT = 3


@dataclass(frozen=True)
class Setup:
    """What the stages of a run share."""

    run: Run
    cluster: Cluster
    resources: Resources
    train_rows: Rows
    validation_rows: Rows


def train_stage(setup: Setup, attempt: Attempt, on_report: Callable[[Report], None]) -> Finished:
    # Ray's own FailureConfig would also retry a diverged run, and would give up on a long one after a fixed count.
    failures = 0

    def watch(report: Report) -> None:
        nonlocal failures
        if report.validation:
            failures = 0
        on_report(report)

    while True:
        try:
            with _reporting(watch) as exchange:
                result = _fit(setup, attempt, exchange)
        except ray.train.TrainingFailedError as error:
            causes = list(getattr(error, "worker_failures", {}).values()) or [error]
            if verdict := next((cause for cause in causes if isinstance(cause, FlowMarkError)), None):
                raise verdict from None
            failures += 1
            if failures > RESTARTS_WITHOUT_PROGRESS:
                message = f"Stage {attempt.stage} failed {failures} times without reaching a checkpoint. {error}"
                raise TrainingError(message) from error
            gist = textwrap.shorten(str(causes[0]).strip().rpartition("\n")[2], 120)
            note(f"stage {attempt.stage}: a worker failed; restarting. {type(causes[0]).__name__}: {gist}")
        else:
            assert result.checkpoint and result.metrics  # A stage ends with a checkpoint.
            checkpoint = f"{attempt.name}/{PurePosixPath(result.checkpoint.path).name}"
            return Finished(attempt.name, attempt.follows, attempt.settings, checkpoint, **result.metrics)


def _fit(setup: Setup, attempt: Attempt, exchange: Any) -> ray.train.Result:
    run, resources = setup.run, setup.resources
    stage = run.recipe.stages[attempt.stage - 1]
    config = OneMachineConfig if setup.cluster.embedded else TorchConfig
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    trainer = TorchTrainer(
        _train_loop,
        train_loop_config={
            "recipe": run.recipe,
            "stage": stage,
            "previous": attempt.previous,
            "validation_rows": setup.validation_rows,
            "exchange": exchange,
        },
        datasets={"train": sample_stream(setup.train_rows, run.recipe, stage, resources, exchange)},
        dataset_config=ray.train.DataConfig(enable_shard_locality=False),  # Locality would hold samples back.
        torch_config=config(backend="nccl" if resources.use_gpu else "gloo"),
        scaling_config=ray.train.ScalingConfig(
            num_workers=resources.workers,
            use_gpu=resources.use_gpu,
            resources_per_worker={"CPU": resources.cpus_per_worker, "GPU": int(resources.use_gpu)},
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
    from pipelines.training.worker import Worker  # Only workers need the networks, which are slow to import.

    Worker(**config).train()


@contextmanager
def _reporting(on_report: Callable[[Report], None]) -> Iterator[Any]:
    """A new exchange, whose reports all reach `on_report` before the block ends."""
    beside_driver = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # Other nodes may be taken away.
    exchange: Any = ray.remote(Exchange).options(num_cpus=0, label_selector=beside_driver).remote()

    def relay() -> None:
        while report := ray.get(exchange.next_report.remote()):
            on_report(report)

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield exchange
    finally:
        exchange.report.remote(None)
        thread.join()
        ray.kill(exchange)
