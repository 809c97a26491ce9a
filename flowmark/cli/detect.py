"""`flowmark detect`."""

import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from flowmark.cli.common import Once, Outcome, Subparsers, add_command
from flowmark.cli.options import add_search_options, chosen_search, open_model

if TYPE_CHECKING:
    from flowmark.detection import Detection
    from flowmark.verification import Verification


def add_commands(subparsers: Subparsers) -> None:
    detect = add_command(subparsers, "detect", _detect, "read a file's ID, and name its original")
    detect.add_argument("--scan-all", action="store_true", help="read the whole file, and list every ID with its times")
    detect.add_argument(
        "--region", metavar="X,Y,W,H", type=_region, action=Once, help="read only this part of the picture, in pixels"
    )
    add_search_options(detect)


def describe_tracing(result: "Detection | Verification", search: dict[str, Any], args: argparse.Namespace) -> list[str]:
    from flowmark.keys import resolve_keys
    from flowmark.ledger.tracing import describe_original

    lines = [describe_original(row) for row in result.originals]
    if result.id and not result.original and args.ledger:
        lines.append(f"ID {result.id} is not in the ledger.")
    if not result.id:
        untried = search["ledger"].fingerprints() - {key.fingerprint for key in resolve_keys(search["key"])}
        if untried:
            lines.append(f"The ledger also has marks of keys that were not tried: {', '.join(sorted(untried))}.")
    return lines


def _region(text: str) -> tuple[int, int, int, int]:
    try:
        x, y, width, height = map(int, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"give X,Y,W,H in pixels, such as 40,110,1100,620, not {text!r}") from None
    return x, y, width, height


def _detect(args: argparse.Namespace) -> Outcome:
    from flowmark.detection import detect
    from flowmark.reports.summaries import describe_detection

    search = chosen_search(args)
    result = detect(args.file, scan_all=args.scan_all, region=args.region, model=open_model(args), **search)
    lines = describe_detection(result, args.expect).split("\n")
    if result.region:
        lines.append(f"Read in the region {result.region} (x, y, width, height)")
    lines += describe_tracing(result, search, args)
    return Outcome(asdict(result), lines, 0 if result.found else 1)
