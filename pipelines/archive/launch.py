"""Starting workers, if any file needs one. Ray is not even imported otherwise."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from pipelines.archive.pool import Pool, Progress
from pipelines.archive.worker import Work
from pipelines.archive.worklist import Worklist
from pipelines.cluster import connect, connected


def launch(
    worklist: Worklist, work: Work, model_folder: Path, pool: Pool, on_progress: Callable[[Progress], None] | None
) -> None:
    """Give every waiting file a result, on the Ray that this process is part of, or else as `connect` chooses."""
    if not worklist.waiting_totals()[0]:
        return
    on_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    with nullcontext(connected()) if on_ray else connect() as cluster:
        from pipelines.archive.actors import run_actors

        run_actors(cluster, worklist, work, model_folder, pool, on_progress or (lambda progress: None))
