"""Delay and memory of `flowmark embed - -`. Delay needs a machine that marks the clip faster than it plays."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import av
import numpy as np
from clips import FRAMES_PER_SECOND, SAMPLE, clip
from tables import print_header, print_row

from flowmark.media.containers.kinds import STREAMS

FLOWMARK = [sys.executable, "-c", "from pipelines.cli import main; raise SystemExit(main())"]
_SETTLED_SECONDS = 5


def marker(preset: str, folder: Path) -> subprocess.Popen[bytes]:
    command = [*FLOWMARK, "embed", "-", "-", "--preset", preset, "--ledger", str(folder), "--json"]
    environment = os.environ | {"FLOWMARK_KEY": "5a" * 32}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, env=environment)


def feed(source: Path, suffix: str, child: subprocess.Popen[bytes], *, live: bool) -> tuple[list[float], list[float]]:
    """When each frame was due to be sent, and the child's peak megabytes by then."""
    assert child.stdin
    kind, started, due, megabytes = STREAMS[suffix], time.monotonic(), list[float](), []
    with (
        child.stdin,
        av.open(source) as old,
        av.open(child.stdin, "w", kind.muxer, container_options=kind.options) as new,
    ):
        streams = [new.add_stream_from_template(stream) for stream in old.streams]
        for packet in old.demux():
            if packet.size and packet.stream.type == "video":
                due.append(started + len(due) / FRAMES_PER_SECOND)
                time.sleep(max(0, due[-1] - time.monotonic()) if live else 0)
                status = Path(f"/proc/{child.pid}/status").read_text()
                megabytes.append(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6)
            if packet.size:
                packet.stream = streams[packet.stream_index]
                new.mux(packet)
    return due, megabytes


def receive(pipe: IO[bytes], path: Path) -> np.ndarray:
    """When each frame of the output had arrived whole."""
    sizes, times = [], []
    with path.open("wb") as file:
        while data := pipe.read(1 << 20):
            file.write(data)
            sizes.append(file.tell())
            times.append(time.monotonic())
    with av.open(path) as container:
        ends = [(packet.pos or 0) + packet.size for packet in container.demux(video=0) if packet.size]
    return np.array(times)[np.searchsorted(sizes, ends)]


def run(source: Path, suffix: str, preset: str, *, live: bool) -> tuple[np.ndarray, list[float]]:
    """Each frame's delay, and the peak megabytes when it was sent."""
    with (
        tempfile.TemporaryDirectory() as folder,
        marker(preset, Path(folder)) as child,
        ThreadPoolExecutor() as threads,
    ):
        assert child.stdout and child.stderr
        arrived = threads.submit(receive, child.stdout, Path(folder) / "marked")
        due, megabytes = feed(source, suffix, child, live=live)
        if child.wait():
            raise SystemExit(child.stderr.read().decode())
        return arrived.result() - due, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--height", type=int, default=720)
    parser.add_argument("--preset", default="veryfast")
    parser.add_argument("--containers", nargs="+", default=["mkv", "ts", "mp4"])
    parser.add_argument("--memory", metavar="SECONDS", type=int, help="measure memory over so long a stream instead")
    args = parser.parse_args()
    caption = f"{args.height}p at {FRAMES_PER_SECOND} frames a second with sound, preset {args.preset}"
    if args.memory:
        print_header(caption, "Container", f"Peak MB after {args.memory // 4} s", f"After {args.memory} s")
    else:
        print_header(caption, "Container", "First frame, s", f"After {_SETTLED_SECONDS} s: median", "Worst")
    for container in args.containers:
        source = clip(SAMPLE, args.height, args.memory or 20)
        delays, megabytes = run(source, f".{container}", args.preset, live=not args.memory)
        settled = delays[_SETTLED_SECONDS * FRAMES_PER_SECOND :]
        if args.memory:
            print_row(container, f"{megabytes[len(megabytes) // 4]:.0f}", f"{megabytes[-1]:.0f}")
        else:
            print_row(container, *(f"{each:.2f}" for each in (delays[0], np.median(settled), settled.max())))


if __name__ == "__main__":
    main()
