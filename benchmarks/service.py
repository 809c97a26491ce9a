"""`flowmark serve` on loopback: overhead against the library, latency, and a replica killed under load."""

import argparse
import os
import re
import statistics
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import httpx
import numpy as np
import psutil
from clips import SAMPLE, clip
from speed import FLOWMARK, Clip
from tables import print_header, print_row

import flowmark

ID = "00112233aabbccdd"
Send = Callable[[], httpx.Response]


@dataclass(frozen=True)
class Sample:
    started: float
    seconds: float
    status: int


@contextmanager
def service(key: flowmark.Key, ledger: str) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    """Two replicas, so that one can be killed. They and this process record in `ledger`, and not in the user's own."""
    os.environ["FLOWMARK_LEDGER"] = ledger
    command = [str(FLOWMARK), "serve", "--port", "0", "--min-replicas", "2", "--max-replicas", "2"]
    environment = os.environ | {"FLOWMARK_KEY": key.secret.hex(), "FLOWMARK_TOKEN": ""}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            url = next(found[1] for line in process.stderr if (found := re.match(r"Serving on (\S+),", line)))
            with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
                yield client, psutil.Process(process.pid)
        finally:
            process.terminate()


def post(client: httpx.Client, path: str, file: Path) -> httpx.Response:
    with file.open("rb") as body:
        return client.post(path, content=body)


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    result = work()
    if isinstance(result, httpx.Response):
        result.raise_for_status()
    return time.perf_counter() - started


def overhead(client: httpx.Client, key: flowmark.Key, sources: dict[Clip, Path], folder: Path, seconds: float) -> None:
    print_header("One request at a time, medians", "Input", "Operation", "Runs", "Library, ms", "Service, ms", "Ratio")
    for name, source in sources.items():
        marked = folder / f"{name}.mp4"
        pairs: dict[str, tuple[Callable[[], object], Send]] = {
            "embed": (
                partial(flowmark.embed, source, marked, id=ID, key=key, overwrite=True),
                partial(post, client, f"/v1/embed?id={ID}", source),
            ),
            "detect": (partial(flowmark.detect, marked, key=key), partial(post, client, "/v1/detect", marked)),
            "verify": (partial(flowmark.verify, marked, key=key), partial(post, client, "/v1/verify", marked)),
        }
        for operation, pair in pairs.items():
            runs: list[list[float]] = []
            while sum(map(sum, runs)) < seconds:
                runs.append([timed(work) for work in pair])
            library, served = map(statistics.median, zip(*runs, strict=True))
            size = f"{name}, {source.stat().st_size / 1e6:.1f} MB"
            times = f"{1000 * library:.0f}", f"{1000 * served:.0f}", f"{served / library:.2f}x"
            print_row(size, operation, str(len(runs)), *times)


@contextmanager
def load(send: Send, clients: int, pause_seconds: float = 0) -> Iterator[list[Sample]]:
    """Clients that send one request after another for as long as the block lasts."""
    samples: list[Sample] = []
    stop = threading.Event()

    def keep_sending() -> None:
        while not stop.is_set():
            started = time.perf_counter()
            try:
                status = send().status_code
            except httpx.TransportError:
                status = 0
            samples.append(Sample(started, time.perf_counter() - started, status))
            stop.wait(pause_seconds if status == 200 else 0.5)

    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(keep_sending) for _ in range(clients)]
        try:
            yield samples
        finally:
            stop.set()
    for client in running:
        client.result()


def print_latency(case: str, samples: list[Sample], status: int = 200) -> None:
    times = [1000 * sample.seconds for sample in samples if sample.status == status]
    span = max(sample.started + sample.seconds for sample in samples) - min(sample.started for sample in samples)
    percentiles = [f"{value:.0f}" for value in np.percentile(times, [50, 95, 99])] if times else ["-"] * 3
    statuses = sorted(Counter(sample.status for sample in samples).items())
    print_row(case, f"{len(times) / span:.1f}", *percentiles, ", ".join(f"{n} x {code}" for code, n in statuses))


def replicas(server: psutil.Process) -> list[psutil.Process]:
    children = server.children(recursive=True)
    return [each for each in children if "ServeReplica" in " ".join(each.as_dict(["cmdline"])["cmdline"] or ())]


def latency(client: httpx.Client, server: psutil.Process, small: Path, large: Path, seconds: float) -> None:
    print_header("Under load", "Case", "A second", "p50, ms", "p95, ms", "p99, ms", "Statuses")
    detect = partial(post, client, "/v1/detect", small)
    for clients in (1, 4, 64):
        with load(detect, clients) as samples:
            time.sleep(seconds)
        print_latency(f"detect, {clients} at once", samples)
    print_latency("the refusals among those", samples, 429)

    with (
        load(partial(post, client, "/v1/embed", large), 1),
        load(detect, 1) as samples,
        load(partial(client.get, "/healthz"), 1, pause_seconds=0.1) as checks,
    ):
        time.sleep(seconds)
    print_latency("detect, beside a long embed", samples)
    print_latency("/healthz, beside both", checks)

    with load(detect, 4) as samples:
        time.sleep(seconds / 2)
        replicas(server)[0].kill()
        time.sleep(1.5 * seconds)
    print_latency("detect, 4 at once, 1 of 2 replicas killed", samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=Clip.parse, default="360p:2", metavar="HEIGHTp:SECONDS")
    parser.add_argument("--large", type=Clip.parse, default="1080p:5", metavar="HEIGHTp:SECONDS")
    parser.add_argument("--seconds", type=float, default=10, help="spent on each row")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    sources = {each: clip(SAMPLE, each.height, each.seconds) for each in (args.small, args.large)}
    key = flowmark.Key.generate()
    with tempfile.TemporaryDirectory() as folder, service(key, folder) as (client, server):
        warm = Path(folder, "warm.mp4")
        flowmark.embed(sources[args.small], warm, id=ID, key=key)
        with load(partial(post, client, "/v1/verify", warm), 4):
            time.sleep(args.seconds / 2)
        overhead(client, key, sources, Path(folder), args.seconds)
        latency(client, server, warm, sources[args.large], args.seconds)


if __name__ == "__main__":
    main()
