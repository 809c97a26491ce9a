"""What a large ledger adds to whole `embed` and `detect` commands, imports included.

The ledger gets one file of `--rows`, as an archive leaves it, and then `--embeds` rows, each by the calls that `embed`
makes once its copy is encoded.
"""

import argparse
import os
import resource
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from clips import SAMPLE, clip
from tables import print_header, print_row

from flowmark.keys import Key
from flowmark.ledger import Ledger, Row
from flowmark.storage.listing import walk

KEY = Key(bytes(range(32)))


def made_up_row(number: int, folder: str) -> Row:
    return Row(
        source=f"s3://masters/{number // 1000}/{number}.mp4",
        source_sha256=secrets.token_hex(32),
        output=f"{folder}/{number:07}.mp4",
        output_sha256=secrets.token_hex(32),
        id=secrets.token_hex(8),
        labels={"recipient": f"reviewer{number % 5000}@example.com"},
        frames=number % 9000,
        psnr=45 + number % 997 / 100,
        key_fingerprint=KEY.fingerprint,
        status="marked",
        time_ns=time.time_ns(),
    )


def fill(ledger: Ledger, rows: int, embeds: int) -> None:
    ledger.append(made_up_row(number, "s3://marked") for number in range(rows))
    seconds = []
    for number in range(embeds):
        started = time.process_time()
        ledger.check_writable()
        with ledger.recording(made_up_row(number, "/deliveries")):
            pass
        ledger.tidy()
        seconds.append(time.process_time() - started)
    print_header(f"CPU seconds to record each of {embeds:,} markings and tidy up", "Median", "99 in 100", "Slowest")
    print_row(*(f"{each:.3f}" for each in (median(seconds), sorted(seconds)[embeds * 99 // 100], max(seconds))))


def cost(*arguments: object) -> tuple[float, float]:
    """Wall and CPU seconds."""
    command = [sys.executable, "-c", "from pipelines.cli import main; raise SystemExit(main())", *map(str, arguments)]
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(command, env=os.environ | {"FLOWMARK_KEY": KEY.secret.hex()}, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.stderr or done.returncode > 1:
        raise SystemExit(done.stderr)
    return time.perf_counter() - started, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(ledger: Ledger, scratch: Path, repeats: int) -> None:
    source, marked = clip(SAMPLE, 360, 1), scratch / "marked.mp4"
    os.environ["FLOWMARK_LEDGER"] = ledger.location.uri
    commands = {
        "`embed`": ["embed", source, marked, "--overwrite", "--preset", "ultrafast"],
        "`detect`, a marked copy": ["detect", marked],
        "`detect`, no mark, so every ID is tried": ["detect", source],
    }
    sizes = [state.size for _, state in walk(ledger.location)]
    caption = f"Seconds with a ledger of {sum(sizes) / 1e6:.0f} MB in {len(sizes)} files, median of {repeats} pairs"
    print_header(caption, "", "Without: wall", "CPU", "Added: wall", "CPU")
    for name, command in commands.items():
        pairs = [(*cost(*command, "--no-ledger"), *cost(*command)) for _ in range(repeats)]
        figures = [(wall, cpu, wall_with - wall, cpu_with - cpu) for wall, cpu, wall_with, cpu_with in pairs]
        print_row(name, *(f"{median(column):.2f}" for column in zip(*figures, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--embeds", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--ledger", metavar="URI", help="where to keep the made-up ledger; if it exists, it is reused")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        ledger = Ledger.at(args.ledger or scratch)
        if not ledger.exists():
            fill(ledger, args.rows, args.embeds)
        compare(ledger, Path(scratch), args.repeats)


if __name__ == "__main__":
    main()
