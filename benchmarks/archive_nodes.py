"""For archiving.py: marks a folder on several Ray nodes on this machine, whole and with one node killed."""

import hashlib
import json
import logging
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import psutil

from flowmark.keys import load_key
from flowmark.ledger.folder import Ledger
from flowmark.model.runtime import Model
from flowmark.storage.location import Location
from pipelines.archive.dispatcher import RunProgress
from pipelines.archive.run import Marking, archive
from pipelines.private_ray import LEAN_SETTINGS, private_home

_WORKER_NODES = 3


def measure(name: str, source: Path, destination: Path, watch: Callable[[RunProgress], None] | None) -> dict[str, Any]:
    started = time.perf_counter()
    summary = archive(
        Location.parse(source), Location.parse(destination), Marking(load_key(), Model()), on_progress=watch
    )
    seconds = time.perf_counter() - started
    rows = {history[-1].output: history[-1] for history in Ledger(Location.parse(destination)).histories()}
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in destination.glob("*.mp4")}
    return {
        "Run": name,
        "Seconds": round(seconds),
        "Done": summary.marked + summary.skipped,
        "Failed": summary.failed,
        "Outputs that match their row": sum(rows[output].output_sha256 == found for output, found in hashes.items()),
        "Different IDs": len({row.id for row in rows.values()}),
    }


def killing(node: Any) -> Callable[[RunProgress], None]:
    """Kills all of the node's processes at once, a third of the way through."""
    family = [psutil.Process(each.process.pid) for kind in node.all_processes.values() for each in kind]

    def watch(progress: RunProgress) -> None:
        if family and progress.done >= progress.files / 3:
            for process in family + [child for each in family for child in each.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            family.clear()

    return watch


def main(source: Path, scratch: Path) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory(prefix="fm", ignore_cleanup_errors=True) as home:
        os.environ |= LEAN_SETTINGS | private_home(Path(home))
        os.environ |= {"RAY_TMPDIR": home, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
        try:
            nodes = [cluster.add_node(num_cpus=1) for _ in range(_WORKER_NODES)]
            ray.init(cluster.address, logging_level=logging.ERROR, log_to_driver=False)
            return [
                measure("All nodes live", source, scratch / "whole", None),
                measure("One node is killed", source, scratch / "struck", killing(nodes[-1])),
            ]
        finally:
            ray.shutdown()
            cluster.shutdown()


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        results = main(*map(Path, sys.argv[1:]))
    print(json.dumps(results))
