"""`flowmark archive` and `scan`."""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from flowmark.cli.common import Once, Outcome, Subparsers, add_command
from flowmark.cli.detect import parse_region
from flowmark.cli.options import (
    add_key_option,
    add_label_option,
    add_ledger_options,
    add_marking_options,
    add_model_options,
    add_signing_options,
    chosen_encoding,
    chosen_signer,
    open_model,
)
from pipelines.cli.arguments import add_setting

if TYPE_CHECKING:
    from flowmark.model.runtime import Model
    from pipelines.archive.dispatcher import RunProgress
    from pipelines.archive.monitoring import Monitor
    from pipelines.archive.pool import Pool
    from pipelines.archive.run import Summary
    from pipelines.archive.scan import Finding

_TERMINAL_ROWS = 20
_LOG_SECONDS = 10


def add_commands(commands: Subparsers) -> None:
    archive = add_command(commands, "archive", _archive, "mark many files, and keep a ledger; rerun it to resume")
    scan = add_command(commands, "scan", _scan, "read the IDs of many suspect files; rerun it to resume")
    for command in (archive, scan):
        command.add_argument(
            "source", metavar="SRC", help="a folder, a prefix in object storage, or a CSV or Parquet manifest"
        )
    archive.add_argument("destination", metavar="DST", help="folder or prefix for the copies and the ledger")
    add_marking_options(archive)
    add_signing_options(archive)
    archive.add_argument("--overwrite", action="store_true", help="replace files in DST that this archive did not make")
    archive.add_argument("--redo", action="store_true", help="mark again the copies made with other settings")
    archive.add_argument(
        "--part-seconds", metavar="N", type=float, help="cut long files into parts of about N s; 0: never (default: 60)"
    )
    archive.add_argument("--ledger", metavar="URI", action=Once, help="a central ledger, in place of one in DST")
    add_label_option(archive)
    scan.add_argument("--scan-all", action="store_true", help="read each file whole, to find every ID in it")
    scan.add_argument(
        "--region", metavar="X,Y,W,H", type=parse_region, action=Once, help="read only this part, in pixels"
    )
    against = scan.add_mutually_exclusive_group()
    against.add_argument("--original", metavar="FILE", action=Once, help="read against this, for far fainter marks")
    against.add_argument(
        "--no-original", dest="original", action="store_const", const=False, help="open none that the ledger leads to"
    )
    scan.add_argument("--pages", metavar="FOLDER", action=Once, help="write a page of evidence for each marked file")
    scan.add_argument("--report", metavar="FILE.csv", help="also write a table of every file")
    scan.add_argument("--redo", action="store_true", help="start again, although an interrupted scan has read some")
    add_setting(
        scan, "--state", "where an unfinished scan is kept (default: ~/.local/share/flowmark/scans)", metavar="URI"
    )
    add_ledger_options(scan, several=True)
    for command in (archive, scan):
        _add_pool_options(command)
        add_key_option(command, several=command is scan)
        add_model_options(command)
        _add_monitoring_options(command)


def _add_monitoring_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--no-mlflow", action="store_true", help="record no MLflow run [FLOWMARK_NO_MLFLOW=1]")
    add_setting(command, "--metrics-port", "serve Prometheus metrics while it runs", metavar="N", type=int)
    add_setting(command, "--metrics-host", "the address for that (default: 127.0.0.1)", metavar="HOST")
    add_setting(
        command, "--metrics-file", "keep them in a file, which outlasts the run", metavar="FILE.prom", type=Path
    )


def _add_pool_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--workers", metavar="N", type=int, help="files at a time (default: to fill the cluster)")
    command.add_argument("--threads", metavar="N", type=int, help="CPUs for each file (default: 1)")
    command.add_argument(
        "--stall", metavar="SECONDS", type=float, default=600, help="fail a file stuck for so long (default: 600)"
    )
    command.add_argument(
        "--patience", metavar="SECONDS", type=float, default=120, help="wait so long for a store (default: 120)"
    )


def _pool(args: argparse.Namespace) -> "Pool":
    from pipelines.archive.pool import Pool

    return Pool(args.workers, args.threads, args.device, args.stall, args.patience)


@contextmanager
def _watched(
    args: argparse.Namespace, action: str, params: dict[str, object]
) -> Iterator[tuple["Monitor", Callable[["RunProgress"], None]]]:
    """The run's monitor, and what to tell of its progress."""
    from pipelines.archive.monitoring import Monitor, Monitoring

    def follow(progress: "RunProgress") -> None:
        monitor.update(progress)
        show(progress)

    where = Monitoring(
        Monitoring().mlflow and not args.no_mlflow,
        args.metrics_host or Monitoring.host,
        args.metrics_port,
        args.metrics_file,
    )
    params |= {"workers": args.workers, "threads": args.threads, "device": args.device}
    with Monitor.running(args.command, params, where) as monitor, _progress_bar(action) as show:
        yield monitor, follow


def _model(args: argparse.Namespace) -> "Model":
    """Checked here, on the CPU: the GPUs are the workers'."""
    return open_model(argparse.Namespace(model=args.model, device="cpu"))


def _archive(args: argparse.Namespace) -> Outcome:
    from flowmark.storage.location import Location
    from pipelines.archive.run import Marking, archive
    from pipelines.keys import existing_key

    source, destination, pool = Location.parse(args.source), Location.parse(args.destination), _pool(args)
    marking = Marking(
        existing_key(args.key_file),
        _model(args),
        args.model_uri,
        args.strength,
        chosen_encoding(args),
        args.overwrite,
        args.labels,
        None if args.ledger is None else Location.parse(args.ledger),
        args.redo,
        args.part_seconds,
        chosen_signer(args),
    )
    params = {"source": source, "destination": destination, "ledger": marking.ledger, **marking.params}
    with _watched(args, "Marking", params) as (monitor, follow):
        summary = archive(source, destination, marking, pool, follow)
        monitor.count(vars(summary))
    data = asdict(summary) | {"mlflow_run_id": monitor.mlflow_run_id}
    return Outcome(data, _describe(summary), 1 if summary.failed else 0)


def _describe(summary: "Summary") -> list[str]:
    lines = [f"Marked {summary.marked:,}, skipped {summary.skipped:,} finished earlier, failed {summary.failed:,}."]
    other = [f"Skipped {count:,} made with other settings: {how}." for how, count in summary.other_settings.items()]
    lines += [*_some(other, rest="--json"), "--redo marks those again."] if other else []
    lines += _some([f"Failed: {source}: {why}" for source, why in summary.failures.items()], summary.failed)
    lines += _some([f"Not a video or still, so not copied: {each}" for each in summary.ignored_files], summary.ignored)
    lines += _some([f"Not carried over from {source}: {what}" for source, what in summary.not_carried.items()])
    return [*lines, f"Ledger: {summary.ledger}"]


def _some(lines: list[str], total: int | None = None, rest: str = "the ledger") -> list[str]:
    more = f"{total - _TERMINAL_ROWS:,} more" if total else "more"
    return lines if len(lines) <= _TERMINAL_ROWS else [*lines[:_TERMINAL_ROWS], f"...and {more}: see {rest}."]


def _scan(args: argparse.Namespace) -> Outcome:
    from flowmark.keys import resolve_keys
    from flowmark.reading.samples import Region
    from flowmark.storage.location import Location
    from pipelines.archive.scan import Question, scan

    source, pool, keys = Location.parse(args.source), _pool(args), resolve_keys(args.key_file)
    report, state, pages = (
        None if name is None else Location.parse(name) for name in (args.report, args.state, args.pages)
    )
    original = args.original if args.original in (None, False) else Location.parse(args.original)
    model, question = _model(args), Question(args.scan_all, original, args.region and Region.of(args.region), pages)
    named = {"source": source, "model": model.fingerprint, "model_uri": args.model_uri}
    fingerprints = {"key_fingerprint": ",".join(key.fingerprint for key in keys)}
    with _watched(args, "Scanning", named | fingerprints | vars(question)) as (monitor, follow):
        scanned = scan(
            source,
            keys,
            model,
            args.ledger,
            pool,
            follow,
            question=question,
            report=report,
            state=state,
            redo=args.redo,
        )
        findings = scanned.findings
        statuses = Counter({finding.file: finding.status for finding in findings}.values())
        counts = {status: statuses[status] for status in ("found", "unmarked", "undetermined", "failed", "ignored")}
        monitor.count(counts)
    found = [_describe_found(finding, len(keys) > 1) for finding in findings if finding.id]
    failed = [f"Failed: {f.file}: {f.error}" for f in findings if f.status == "failed"]
    doubted = [f"Undetermined: {f.file}: {f.notes}" for f in findings if f.status == "undetermined"]
    lines = [", ".join(f"{count:,} {status}" for status, count in counts.items() if count or status != "undetermined")]
    lines += [f"{scanned.resumed:,} had been read by an interrupted scan."] if scanned.resumed else []
    lines += [line for each in (found, doubted, failed) for line in _some(each, len(each), "--json or --report")]
    data = {**counts, "resumed": scanned.resumed, "mlflow_run_id": monitor.mlflow_run_id}
    return Outcome({**data, "files": [asdict(finding) for finding in findings]}, lines, 1 if failed else 0)


def _describe_found(finding: "Finding", several_keys: bool) -> str:
    parts = [
        f"{finding.file}: ID {finding.id}",
        several_keys and f"key {finding.key_fingerprint}",
        finding.original and f"a copy of {finding.original}",
        *(f"{name}={value}" for name, value in finding.labels.items()),
        finding.compared_with and "read against its original",
        finding.credentials and f"signed as {finding.credentials}",
        finding.error and f"but {finding.error}",
    ]
    return ", ".join(part for part in parts if part)


@contextmanager
def _progress_bar(action: str) -> Iterator[Callable[["RunProgress"], None]]:
    """Time left goes by bytes, since files differ so much in length."""
    from tqdm import tqdm

    bar = None

    def show(progress: "RunProgress") -> None:
        nonlocal bar
        if bar is None:
            layout = action + " {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}"
            pause = 0 if sys.stderr.isatty() else _LOG_SECONDS
            bar = tqdm(total=progress.bytes or 1, bar_format=layout, smoothing=0, mininterval=pause, miniters=0)
        speed = f", {progress.frames / max(bar.format_dict['elapsed'], 1):,.0f} frames/s" * bool(progress.frames)
        bar.set_postfix_str(f"{progress.done:,}/{progress.files:,} files, {progress.failed:,} failed{speed}", False)
        bar.update(progress.bytes_done - bar.n)

    try:
        yield show
    finally:
        if bar is not None:
            bar.close()
