"""One long file through `flowmark archive`: in a single pass, and in parts on one worker and on two.

Each worker keeps to one thread, and a run to as many cores as it has workers. It needs two idle cores.
"""

import argparse
import json
import os
import secrets
import tempfile
from pathlib import Path

from speed import FLOWMARK, Clip, run
from tables import print_header, print_row

RUNS = (("A single pass", 1, 0), ("Parts, one worker", 1, None), ("Parts, two workers", 2, None))

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clip", type=Clip.parse, default="180p:600")
    parser.add_argument("--part-seconds", type=float, default=60)
    args = parser.parse_args()
    os.environ["FLOWMARK_KEY"] = secrets.token_hex(32)
    os.environ.pop("RAY_ADDRESS", None)
    cores, measured = sorted(os.sched_getaffinity(0)), []
    columns = ("Wall s", "CPU s", "MB", "Speed over the row above", "CPU over a single pass", "Bytes over it")
    print_header(f"One file of {args.clip}, in parts of {args.part_seconds:g} s", "", *columns)
    with tempfile.TemporaryDirectory(prefix="flowmark-") as temporary:
        scratch = Path(temporary)
        os.environ["XDG_DATA_HOME"], os.environ["FLOWMARK_LEDGER"] = temporary, str(scratch / "ledger")
        (scratch / "in").mkdir()
        (scratch / "in/long.mp4").symlink_to(args.clip.make(None))
        (scratch / "list.csv").write_text("source,id\nin/long.mp4,0x00112233aabbccdd\n")
        for name, workers, part_seconds in RUNS:
            os.sched_setaffinity(0, cores[:workers])
            seconds = args.part_seconds if part_seconds is None else part_seconds
            options = (f"--workers={workers}", "--threads=1", f"--part-seconds={seconds}", "--no-mlflow", "--json")
            cost = run(FLOWMARK, "archive", scratch / "list.csv", scratch / name, *options)
            assert json.loads(cost.output)["marked"] == 1
            measured.append((cost.wall_seconds, cost.cpu_seconds, (scratch / name / "in/long.mp4").stat().st_size))
            (wall, cpu, size), (_, first_cpu, first_size) = measured[-1], measured[0]
            ratios = (
                f"{measured[-2:][0][0] / wall:.2f}x",
                f"{cpu / first_cpu - 1:+.1%}",
                f"{size / first_size - 1:+.1%}",
            )
            print_row(name, f"{wall:.1f}", f"{cpu:.1f}", f"{size / 1e6:.2f}", *ratios)
