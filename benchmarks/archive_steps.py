"""The steps that archiving.py runs in processes of their own. Each prints a JSON object."""

import json
import os
import resource
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

if TYPE_CHECKING:
    from flowmark.ledger.rows import Row

_FILES_PER_FOLDER = 1000
_UNDER_WAY_FILES = 50


def loop(source: str, destination: str, processes: str) -> None:
    """What a user would write without `archive`, with the same one codec thread a file."""
    os.environ |= {"FLOWMARK_CODEC_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    Path(destination).mkdir()
    files = list(Path(source).iterdir())
    with ProcessPoolExecutor(int(processes)) as pool:
        list(pool.map(_embed, files, [Path(destination, file.name) for file in files]))


def _embed(source: Path, destination: Path) -> None:
    import cv2

    import flowmark

    cv2.setNumThreads(1)
    flowmark.embed(source, destination)


def _name(number: int) -> str:
    return f"reel {number // _FILES_PER_FOLDER:04}/take {number:07}.bin"


def _rows(count: int, values: Callable[[int], dict[str, Any]]) -> Iterator["Row"]:
    """Rows as wide and as random as real ones."""
    from flowmark.keys import load_key
    from flowmark.ledger.rows import Row

    same = {"key_fingerprint": load_key().fingerprint, "status": "marked", "codec": "h264", "model": "0" * 16}
    for number in range(count):
        random = {name: secrets.token_hex(32) for name in ("source_sha256", "output_sha256")}
        random |= {name: secrets.token_hex(16) for name in ("source_version", "output_version")}
        named = {"source": f"s3://masters/{_name(number)}", "output": _name(number), "id": secrets.token_hex(8)}
        measured = {"frames": number, "psnr": 50 + 1 / (number + 1), "margin": 5.0, "time_ns": time.time_ns()}
        yield Row(**{**same, **random, **named, **measured, **values(number)})


def tree(folder: str, count: str) -> None:
    """Tiny sources in `in`, and in `finished` an archive of them. Planning never opens a file."""
    from flowmark.ledger.folder import Ledger
    from flowmark.storage.listing import state_of
    from flowmark.storage.location import Location

    source, finished = Location.parse(folder) / "in", Location.parse(folder) / "finished"

    def make(number: int) -> dict[str, Any]:
        files = {"source_version": source / _name(number), "output_version": finished / _name(number)}
        for file in files.values():
            Path(file.parent.path).mkdir(parents=True, exist_ok=True)
            Path(file.path).touch()
        versions = {column: state_of(file).version for column, file in files.items()}
        return {"source": files["source_version"].uri, **versions}

    Ledger(finished).append(_rows(int(count), make))


def start(source: str, destination: str) -> dict[str, float]:
    """Time all of a run but its workers. Then begin a real run, and note the memory once some files are done."""
    from flowmark.keys import load_key
    from flowmark.model.runtime import Model
    from flowmark.storage.location import Location
    from pipelines.archive.dispatcher import RunProgress
    from pipelines.archive.pool import Pool
    from pipelines.archive.run import Marking, archive

    files, outputs, marking = Location.parse(source), Location.parse(destination), Marking(load_key(), Model())
    with patch.object(Pool, "run"):
        archive(files, outputs, marking)  # Gives the default ledger the rows that a finished run would have.
        started = time.process_time()
        archive(files, outputs, marking)
        found = {"seconds": time.process_time() - started}

    def watch(progress: RunProgress) -> None:
        if progress.done >= _UNDER_WAY_FILES:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        archive(files, outputs, marking, on_progress=watch)
    return found | {"driver": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6}


if __name__ == "__main__":
    steps: dict[str, Any] = {step.__name__: step for step in (loop, tree, start)}
    print(json.dumps(steps[sys.argv[1]](*sys.argv[2:])))
