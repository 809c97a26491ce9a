"""Planning a rerun of a very large archive, and looking one ID up in its ledger.

The ledger and the worklist are real. The listings are made up, so no file is needed and storage's delay is left out.
One source in a hundred is new. Ten million rows take about 20 CPU minutes, and 6 GB of TMPDIR.
"""

import argparse
import hashlib
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

from tables import print_header, print_row

from flowmark.keys import Key
from flowmark.ledger import Ledger, Row, open_ledgers
from flowmark.media.rewrite import Encoding
from flowmark.storage.listing import State
from flowmark.storage.location import Location
from pipelines.archive.dispatcher import Dispatcher
from pipelines.archive.plan import plan
from pipelines.archive.settings import CopySettings
from pipelines.archive.worklist import Worklist

KEY, SETTINGS = Key(bytes(range(32))), CopySettings.of("0" * 16, 1.0, Encoding())
ROWS_A_FILE = 170_000
"""What a run's tidying leaves. Each file has outputs from all over the archive."""


def name_of(number: int) -> str:
    return f"reel {number // 1000:05}/take {number:08}.mp4"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def version_of(name: str) -> str:
    return f"100000000-{digest(name[-28:])[:32]}"


def write_ledger(folder: Location, rows: int) -> str:
    def row(number: int) -> Row:
        name = name_of(number)
        return Row(
            source=(folder / "in" / name).uri,
            source_version=version_of(name),
            source_sha256=digest(f"source {name}"),
            output=name,
            output_version=version_of(name),
            output_sha256=digest(f"output {name}"),
            id=digest(f"id {name}")[:16],
            labels={"recipient": f"reviewer{number % 5000}@example.com"},
            frames=number % 9000,
            psnr=45 + number % 997 / 100,
            model=SETTINGS.model,
            settings=SETTINGS.stored,
            key_fingerprint=fingerprint,
            status="marked",
            time_ns=time.time_ns(),
        )

    files, fingerprint = -(-rows // ROWS_A_FILE), KEY.fingerprint
    for first in range(files):
        Ledger(folder / "out").append(map(row, range(first, rows, files)))
    return f"{sum(file.size for file in Ledger(folder / 'out').location.files()) / 1e6:,.0f} MB in {files} files"


def plan_rerun(folder: Location, rows: int) -> str:
    def listing(*_: object) -> Iterator[tuple[str, State]]:
        return ((name, State(10**8, version_of(name))) for name in map(name_of, range(rows + rows // 100)))

    def outputs(files: Iterable[Location]) -> Iterator[State]:
        return (State(10**8, version_of(file.uri)) for file in files)

    with (
        patch("pipelines.archive.worklist.walk", listing),
        patch("pipelines.archive.plan.states_of", outputs),
        Worklist.temporary() as worklist,
    ):
        ledger = Ledger(folder / "out")
        worklist.fill(folder / "in")
        ledger.check_key(KEY)
        plan(worklist, folder / "out", ledger, KEY, SETTINGS, redo=False)
        worklist.commit()
        Dispatcher(worklist.path).take(0)
        assert worklist.counts() == {"skipped": rows, None: rows // 100}
        return f"A worklist of {worklist.path.stat().st_size / 1e6:,.0f} MB"


def look_up(folder: Location, rows: int) -> str:
    name = name_of(rows * 2 // 3)
    ((row,),) = open_ledgers(folder / "out").originals([digest(f"id {name}")[:16]], KEY).values()
    assert row.source == (folder / "in" / name).uri
    return ""


def measured(step: Callable[[Location, int], str], folder: Location, rows: int) -> tuple[str, ...]:
    started = time.process_time()
    note = step(folder, rows)
    seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return f"{seconds:,.1f}", f"{seconds / rows * 1e6:.1f}", f"{peak:,.0f}", note


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    count = parser.parse_args().rows
    print_header(f"An archive of {count:,} files", "", "CPU seconds", "Microseconds a row", "Peak MB", "")
    steps = {"Writing the ledger": write_ledger, "Planning a rerun": plan_rerun, "From an ID to its row": look_up}
    with tempfile.TemporaryDirectory(prefix="flowmark-") as scratch:
        for title, chosen in steps.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print_row(title, *process.submit(measured, chosen, Location.parse(Path(scratch)), count).result())
