"""`flowmark verify`."""

import argparse
from contextlib import ExitStack
from dataclasses import asdict, replace

from flowmark.cli.common import Once, Outcome, Subparsers, add_command
from flowmark.cli.detect import describe_tracing, report_writer
from flowmark.cli.options import add_search_options, chosen_search, open_model


def add_commands(subparsers: Subparsers) -> None:
    command = add_command(subparsers, "verify", _verify, "compare a copy with its original, and list what changed")
    command.add_argument("--original", metavar="FILE", action=Once, help="default: the one that the ledger has")
    command.add_argument("--frames", metavar="N", type=int, help="the original's frame count, if there is no original")
    command.add_argument("--report", metavar="FILE.html", action=Once, help="also write a page that anyone can read")
    add_search_options(command)


def _verify(args: argparse.Namespace) -> Outcome:
    from flowmark.media.inputs import as_file, shown_name
    from flowmark.reports.summaries import describe_verification
    from flowmark.verification import verify

    with as_file(args.file) as path, ExitStack() as report:
        search = chosen_search(args)
        write = args.report and report.enter_context(report_writer(args, search))
        result = verify(path, original=args.original, original_frames=args.frames, model=open_model(args), **search)
        result = replace(result, damage=result.damage and result.damage.replace(str(path), shown_name(args.file)))
        if write:
            from flowmark.reports.page import report_page

            write(report_page(result, path))
    lines = [*describe_verification(result), *describe_tracing(result, search, args)]
    return Outcome(asdict(result), lines, 0 if result.verdict == "intact" else 1)
