"""`flowmark archive` beside a bare loop, as its source grows, and while a node dies.

Measured work happens in child processes, and this one imports nothing large: on Linux a child's peak memory starts from
its parent's.
"""

import argparse
import json
import os
import secrets
import tempfile
from pathlib import Path

from speed import FLOWMARK, Clip, run, run_script
from tables import print_header, print_row


def copies(clip: Clip, count: int, folder: Path) -> Path:
    folder.mkdir()
    content = Path(clip.make(None)).read_bytes()
    for number in range(count):
        (folder / f"{number:03}.mp4").write_bytes(content)
    return folder


def step(name: str, *arguments: object) -> dict[str, float]:
    return json.loads(run_script("archive_steps.py", name, *arguments).output)


def start(args: argparse.Namespace, scratch: Path) -> None:
    source = copies(clip := Clip(360, 2), 1, scratch / "in")
    print_header(f"What starting costs: one file of {clip}", "Command", "Seconds", "CPU seconds")
    commands = {
        "`embed`": ["embed", source / "000.mp4", scratch / "out.mp4"],
        "`archive --no-mlflow`": ["archive", source, scratch / "a", "--no-mlflow"],
        "`archive`, creating MLflow's database": ["archive", source, scratch / "b"],
        "`archive`": ["archive", source, scratch / "c"],
    }
    for name, arguments in commands.items():
        cost = run(FLOWMARK, *arguments)
        print_row(name, f"{cost.wall_seconds:.1f}", f"{cost.cpu_seconds:.1f}")
    cost = run("env", "RAY_ADDRESS=local", FLOWMARK, "archive", source, scratch / "d", "--no-mlflow")
    print_row("`archive --no-mlflow` on a private Ray", f"{cost.wall_seconds:.1f}", "")  # Ray's processes are not ours.


def throughput(args: argparse.Namespace, scratch: Path) -> None:
    cores, seconds, frames = len(os.sched_getaffinity(0)), [], []
    for files in (args.files, 1):
        source = copies(args.clip, files * cores, scratch / f"in-{files}")
        bare = run_script("archive_steps.py", "loop", source, scratch / f"bare-{files}", cores)
        archive = run(FLOWMARK, "archive", source, scratch / f"out-{files}", "--json")
        seconds.append((bare.wall_seconds, archive.wall_seconds))
        frames.append(json.loads(archive.output)["frames"])
    caption = f"Frames a second on {cores} cores: {args.files * cores} files of {args.clip}"
    print_header(caption, "", "Seconds", "Bare loop, a process a core", "`flowmark archive`", "Ratio")
    for name, count, (looped, archived) in (
        ("Whole command, with its start and end", frames[0], seconds[0]),
        ("Less a run of one file a core", frames[0] - frames[1], [a - b for a, b in zip(*seconds, strict=True)]),
    ):
        print_row(
            name, f"{archived:.0f}", f"{count / looped:.1f}", f"{count / archived:.1f}", f"{looped / archived:.0%}"
        )


def planning(args: argparse.Namespace, scratch: Path) -> None:
    columns = ("Objects", "Run", "Driver's CPU seconds", "Per 10,000", "Driver's peak MB")
    print_header("Planning on a local folder, and memory once the workers are under way", *columns)
    for count in args.objects:
        folder = scratch / str(count)
        run_script("archive_steps.py", "tree", folder, count)
        for name, destination in (("First", "new"), ("Rerun, all finished", "finished")):
            found = step("start", folder / "in", folder / destination)
            seconds = (f"{found['seconds']:.2f}", f"{found['seconds'] / count * 1e4:.2f}")
            print_row(f"{count:,}", name, *seconds, f"{found['driver']:.0f}")


def nodes(args: argparse.Namespace, scratch: Path) -> None:
    source = copies(Clip(360, 2), args.node_files, scratch / "in")
    found = json.loads(run_script("archive_nodes.py", source, scratch).output)
    print_header(f"A head and three worker nodes on this machine: {args.node_files} files of {Clip(360, 2)}", *found[0])
    for row in found:
        print_row(*map(str, row.values()))


PARTS = {part.__name__: part for part in (start, throughput, planning, nodes)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--clip", type=Clip.parse, default="720p:10", help="for throughput")
    parser.add_argument("--files", type=int, default=5, help="for throughput, a core; 2 or more")
    parser.add_argument("--objects", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--node-files", type=int, default=18)
    arguments = parser.parse_args()
    os.environ["FLOWMARK_KEY"] = secrets.token_hex(32)
    for variable in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
        os.environ.pop(variable, None)
    for chosen in arguments.parts:
        with tempfile.TemporaryDirectory(prefix="flowmark-") as temporary:
            os.environ |= {"FLOWMARK_LEDGER": f"{temporary}/default ledger", "XDG_DATA_HOME": temporary}
            PARTS[chosen](arguments, Path(temporary))
