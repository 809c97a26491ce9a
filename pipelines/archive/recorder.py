"""Keeping a run's record in MLflow from a process of its own, so that the work never waits for MLflow.

It also outlives a killed driver, whose run it then marks as killed.
"""

import fcntl
import json
import logging
import os
import subprocess
import sys
from contextlib import suppress
from threading import Thread
from typing import Any

from flowmark.storage.location import data_folder

_ENDING_SECONDS = 60
# By default MLflow's client tries a server that is down for minutes.
_IMPATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "15"}


class Recorder:
    def __init__(self, name: str, params: dict[str, str], key: str | None = None) -> None:
        """With a `key`, the run that had it before goes on."""
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=_IMPATIENCE | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
        assert self._process.stdin
        self._messages = self._process.stdin
        self.send(name=name, params=params, key=key)
        os.set_blocking(self._messages.fileno(), False)  # What a stuck recorder has no room for is dropped.

    def send(self, **message: Any) -> None:
        with suppress(BrokenPipeError):
            self._messages.write(json.dumps(message).encode() + b"\n")

    def finish(self) -> str | None:
        """The run's ID, once all is recorded. The ledger has what matters, so trouble only warns."""
        self.send(status="FINISHED")
        try:
            answer = json.loads(self._process.communicate(timeout=_ENDING_SECONDS)[0])
        except (subprocess.TimeoutExpired, ValueError):
            answer = {"error": "It did not answer."}
        if "error" in answer:
            logging.getLogger(__name__).warning("The run was not recorded in MLflow. %s", answer["error"])
        return answer.get("run_id")

    def abandon(self, status: str) -> None:
        """Nobody waits for the record of a run that went wrong."""
        self.send(status=status)
        Thread(target=self._process.communicate, daemon=True).start()


def _record() -> str:
    from pipelines.tracking import Experiment

    experiment = Experiment() if os.environ.get("MLFLOW_TRACKING_URI") else _one_at_a_time(Experiment)
    messages = map(json.loads, sys.stdin)
    run_id, status = experiment.start_run(**next(messages)), "KILLED"
    experiment.client.update_run(run_id, "RUNNING")
    for message in messages:
        if status := message.get("status"):
            break
        with suppress(Exception):  # A long run goes on through an outage of MLflow.
            experiment.log_metrics(run_id, **message)
    experiment.client.set_terminated(run_id, status or "KILLED")
    return run_id


def _one_at_a_time(open_database: Any) -> Any:
    """Two first runs would both create the default database's tables."""
    data_folder().mkdir(parents=True, exist_ok=True)
    with (data_folder() / "mlflow.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return open_database()


if __name__ == "__main__":
    try:
        outcome = {"run_id": _record()}
    except Exception as error:
        outcome = {"error": str(error)}
    print(json.dumps(outcome), flush=True)
    os._exit(0)  # Unloading MLflow takes half a second.
