"""Time and memory of the `flowmark` commands, beside the same work without a mark.

All work happens in child processes, and this one imports nothing large: on Linux a child's peak memory starts from
its parent's.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tables import print_header, print_row

FLOWMARK = Path(sysconfig.get_path("scripts")) / "flowmark"
SPEED_CLIPS = ("360p:2", "360p:20", "1080p:2", "1080p:20", "2160p:1", "2160p:4")
MEMORY_CLIPS = ("1080p:60", "1080p:600")
_MAXRSS_PER_MEGABYTE = 1e6 if sys.platform == "darwin" else 1e6 / 1024


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    wall_seconds: float
    peak_megabytes: float | None = None
    output: str = ""


@dataclass(frozen=True)
class Clip:
    height: int
    seconds: int

    @classmethod
    def parse(cls, text: str) -> "Clip":
        if not (match := re.fullmatch(r"([1-9]\d*[02468])p:([1-9]\d*)", text)):
            raise argparse.ArgumentTypeError(f"give an even height and whole seconds, as in 1080p:20, not {text}")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.height}p, {self.seconds} s"

    def make(self, source: Path | None) -> str:
        return run_script("clips.py", self.height, self.seconds, *[source] if source else []).output.strip()


def run(*command: object, exit_codes: tuple[int, ...] = (0,)) -> Cost:
    words, started = [str(word) for word in command], time.perf_counter()
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    wall_seconds = time.perf_counter() - started
    if child.returncode not in exit_codes:
        raise SystemExit(f"{' '.join(words)} exited with {child.returncode}. {output}")
    return Cost(usage.ru_utime + usage.ru_stime, wall_seconds, usage.ru_maxrss / _MAXRSS_PER_MEGABYTE, output)


def run_script(name: str, *arguments: object) -> Cost:
    return run(sys.executable, Path(__file__).with_name(name), *arguments)


def run_flowmark(model: Path | None, command: str, *arguments: object) -> tuple[Cost, str]:
    """Also what came of it, since a second, stronger pass or a search for a lost mark explains a slow run."""
    options = ["--json", *(["--model", model] if model else [])]
    cost = run(FLOWMARK, command, *arguments, *options, exit_codes=(0, 1))
    result = json.loads(cost.output or '{"error": "it crashed"}')
    if "error" in result:
        raise SystemExit(f"flowmark {command} failed: {result['error']}")
    if command == "embed":
        return cost, f"{result['frames']:,} frames, strength {result['strength']:g}"
    return cost, result["verdict"] if command == "verify" else "found" if result["found"] else "not found"


def report(clip: Clip | str, work: str, cost: Cost, outcome: str = "", against: tuple[str, Cost] | None = None) -> None:
    ratios = ["", "", ""]
    if against:
        name, base = against
        ratios = [name, f"{cost.cpu_seconds / base.cpu_seconds:.2f}x", f"{cost.wall_seconds / base.wall_seconds:.2f}x"]
    peak = "" if cost.peak_megabytes is None else f"{cost.peak_megabytes:.0f}"
    print_row(str(clip), work, f"{cost.cpu_seconds:.2f}", f"{cost.wall_seconds:.2f}", peak, *ratios, outcome)


def compare_speed(args: argparse.Namespace, output: Path) -> None:
    preset = args.preset or "medium"
    print_header(
        f"Fresh processes, start-up included, on {os.cpu_count()} cores. H.264 at CRF 18, preset {preset}, with audio.",
        *("Clip", "Work", "CPU s", "Wall s", "Peak MB", "Against", "CPU", "Wall", "Result"),
    )
    python = run(sys.executable, "-c", "")
    report("", "empty Python", python)
    report("", "`flowmark --help`", run(FLOWMARK, "--help"), against=("empty Python", python))
    for clip in args.clips or map(Clip.parse, SPEED_CLIPS):
        path = clip.make(args.source)
        transcode = run_script("baselines.py", "transcode", path, output, preset)
        report(clip, "transcode", transcode)
        if args.ffmpeg:
            settings = ("-c:v", "libx264", "-crf", 18, "-preset", preset, "-c:a", "copy")
            ffmpeg = run("ffmpeg", "-v", "error", "-y", "-i", path, *settings, output)
            report(clip, "`ffmpeg`", ffmpeg, against=("transcode", transcode))
        embed = run_flowmark(args.model, "embed", path, output, "--preset", preset, "--overwrite")
        report(clip, "`flowmark embed`", *embed, ("transcode", transcode))
        if args.ffmpeg:
            report(clip, "the same run", *embed, ("`ffmpeg`", ffmpeg))
        report(clip, "`flowmark detect`", *run_flowmark(args.model, "detect", output), ("transcode", transcode))
        decode = run_script("baselines.py", "decode", output)
        report(clip, "decode", decode)
        alone = run_flowmark(args.model, "verify", output, "--no-ledger")
        report(clip, "`flowmark verify --no-ledger`", *alone, ("decode", decode))
        other = run_script("baselines.py", "decode", path)
        both = Cost(decode.cpu_seconds + other.cpu_seconds, decode.wall_seconds + other.wall_seconds)
        compared = run_flowmark(args.model, "verify", output, "--original", path)
        report(clip, "`flowmark verify --original`", *compared, ("decoding both", both))
        if args.api:
            timed = run_script("warm.py", path, output, preset, *[args.model] if args.model else [])
            warm = {name: Cost(*seconds) for name, seconds in json.loads(timed.output).items()}
            for name, cost in warm.items():
                base = {"embed": "transcode", "detect": "transcode", "verify": "decode"}.get(name)
                report(clip, f"warm {name}", cost, against=(f"warm {base}", warm[base]) if base else None)


def compare_memory(args: argparse.Namespace, output: Path) -> None:
    preset = args.preset or "ultrafast"
    print_header(
        f"Peak resident memory, on {os.cpu_count()} cores. H.264 at CRF 18, preset {preset}, with audio.",
        *("Clip", "Work", "Peak MB", "Against the first clip", "CPU s", "Result"),
    )
    first: dict[str, float] = {}
    for clip in args.clips or map(Clip.parse, MEMORY_CLIPS):
        commands = {
            "embed": (clip.make(args.source), output, "--preset", preset, "--overwrite"),
            "detect --scan-all": (output,),
            "verify --no-ledger": (output,),
            "verify --original": (clip.make(args.source), output),
        }
        for work, arguments in commands.items():
            command, *flags = work.split()
            cost, outcome = run_flowmark(args.model, command, *flags, *arguments)
            peak = cost.peak_megabytes
            assert peak is not None
            growth = f"{peak / first.setdefault(work, peak):.2f}x"
            print_row(str(clip), f"`flowmark {work}`", f"{peak:.0f}", growth, f"{cost.cpu_seconds:.1f}", outcome)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time and memory of the flowmark commands.")
    parser.add_argument("source", type=Path, nargs="?", help="the video to make clips from (default: the sample)")
    parser.add_argument("--model", metavar="FOLDER", type=Path, help="default: the shipped one")
    parser.add_argument(
        "--clips",
        metavar="HEIGHTp:SECONDS",
        type=Clip.parse,
        nargs="+",
        help=f"default: {' '.join(SPEED_CLIPS)}; with --memory, {' '.join(MEMORY_CLIPS)}",
    )
    parser.add_argument("--preset", help="x264's (default: medium; with --memory, ultrafast)")
    parser.add_argument("--ffmpeg", action="store_true", help="also time the ffmpeg command with the same settings")
    parser.add_argument("--api", action="store_true", help="also time the Python API in a warm process")
    parser.add_argument("--memory", action="store_true", help="compare peak memory across lengths instead")
    args = parser.parse_args()
    if args.ffmpeg and not shutil.which("ffmpeg"):
        parser.error("--ffmpeg needs the ffmpeg command on PATH")
    os.environ["FLOWMARK_KEY"] = "be" * 32  # Runs repeat, and the user's own key is neither read nor made.
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FLOWMARK_LEDGER"] = scratch
        (compare_memory if args.memory else compare_speed)(args, Path(scratch) / "output.mp4")


if __name__ == "__main__":
    main()
