"""`flowmark detect`."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from flowmark.cli.common import Once, Outcome, Subparsers, add_command
from flowmark.cli.options import add_search_options, chosen_search, open_model
from flowmark.errors import InputError

if TYPE_CHECKING:
    from flowmark.detection import Detection
    from flowmark.verification import Verification


def add_commands(subparsers: Subparsers) -> None:
    detect = add_command(subparsers, "detect", _detect, "read a file's ID, and name its original")
    detect.add_argument("--scan-all", action="store_true", help="read the whole file, and list every ID with its times")
    detect.add_argument(
        "--region",
        metavar="X,Y,W,H",
        type=parse_region,
        action=Once,
        help="read only this part of the picture, in pixels",
    )
    against = detect.add_mutually_exclusive_group()
    against.add_argument(
        "--original",
        metavar="FILE",
        action=Once,
        help="read against this, for far fainter marks",
    )
    against.add_argument(
        "--no-original", dest="original", action="store_const", const=False, help="open none that the ledger leads to"
    )
    detect.add_argument("--report", metavar="FILE.html", action=Once, help="also write a page that anyone can read")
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


def parse_region(text: str) -> tuple[int, int, int, int]:
    try:
        x, y, width, height = map(int, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"give X,Y,W,H in pixels, such as 40,110,1100,620, not {text!r}") from None
    return x, y, width, height


@contextmanager
def report_writer(args: argparse.Namespace, search: dict[str, Any]) -> Iterator[Callable[[str], None]]:
    """For `--report`. A name that cannot be written is refused on entry, before the work."""
    from flowmark.storage.atomic import atomic_output, write_errors_named

    if not args.report.lower().endswith((".html", ".htm")):
        raise InputError(f"The report's name must end in .html, unlike {args.report}.")
    inputs = [args.file, *filter(None, [args.original]), *search["ledger"].locations]
    with atomic_output(inputs, args.report, overwrite=True) as draft:

        def write(page: str) -> None:
            with write_errors_named(args.report):
                draft.write_text(page, "utf-8")

        yield write


def _detect(args: argparse.Namespace) -> Outcome:
    from flowmark.detection import detect
    from flowmark.media.inputs import as_file, shown_name
    from flowmark.reports.summaries import describe_detection
    from flowmark.signing import describe_credentials

    with as_file(args.file, sound=False) as path, ExitStack() as report:
        search = chosen_search(args)
        write = args.report and report.enter_context(report_writer(args, search))
        options = {"original": args.original, "scan_all": args.scan_all, "region": args.region}
        result = detect(path, model=open_model(args), **options, **search)
        result = replace(result, damage=result.damage and result.damage.replace(str(path), shown_name(args.file)))
        if write:
            from flowmark.reports.detection_page import detection_page

            write(detection_page(result, path, name=PurePath(shown_name(args.file)).name, expect=args.expect))
    lines = describe_detection(result, args.expect).split("\n")
    if result.region:
        lines.append(f"Read in the region {result.region} (x, y, width, height)")
    against = dict.fromkeys(mark.compared_with.uri for mark in result.marks if mark.compared_with)
    lines += [f"Read against {uri}" for uri in against]
    lines += [*result.notes, *describe_tracing(result, search, args), *map(describe_credentials, result.credentials)]
    return Outcome(asdict(result), lines, 0 if result.found else 1)
