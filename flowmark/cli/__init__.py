"""The command line: parsing, printing and exit codes. Heavy imports wait until a command needs them."""

import argparse
import io
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from flowmark.cli.commands import add_commands
from flowmark.cli.common import Outcome, Subparsers, add_command
from flowmark.errors import FlowMarkError, InputError

__all__ = ["Outcome", "add_command", "build_parser", "run"]


def build_parser() -> tuple[argparse.ArgumentParser, Subparsers]:
    parser = argparse.ArgumentParser(prog="flowmark", description="Invisible video watermarking.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    add_commands(subparsers)
    return parser, subparsers


def run(
    parser: argparse.ArgumentParser,
    argv: Sequence[str] | None = None,
    resolve_model: Callable[[str], tuple[str, Path]] | None = None,
) -> int:
    """`resolve_model` gives an MLflow URI's exact version and folder, for `args.model_uri` and `args.model`."""
    args = parser.parse_args(argv)
    args.model_uri = None
    if isinstance(sys.stdout, io.TextIOWrapper):  # Files' names need not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    # The matrices are small, and idle BLAS threads would spin on the cores that the codecs need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # As an exception, termination unwinds the stack and so removes unfinished files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if resolve_model and str(getattr(args, "model", "")).startswith(("models:/", "runs:/")):
            args.model_uri, args.model = resolve_model(args.model)
        outcome = args.handler(args)
    except (FlowMarkError, OSError) as error:
        print(f"flowmark: {error}", file=sys.stderr)
        outcome = Outcome({"error": str(error)}, "", 2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print("flowmark: interrupted", file=sys.stderr)
        return 130
    if args.json or outcome.text:
        print(json.dumps(outcome.data) if args.json else outcome.text)
    return outcome.exit_code
