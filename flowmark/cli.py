"""The command line's frame: parsing, printing and exit codes. Heavy imports wait until a command needs them."""

import argparse
import json
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowmark.errors import FlowMarkError, InputError

Subparsers = Any


@dataclass(frozen=True)
class Outcome:
    data: dict[str, Any]
    text: str
    exit_code: int = 0


def build_parser() -> tuple[argparse.ArgumentParser, Subparsers]:
    parser = argparse.ArgumentParser(prog="flowmark", description="Invisible video watermarking.")
    return parser, parser.add_subparsers(dest="command", required=True, metavar="COMMAND")


def add_command(
    subparsers: Subparsers, name: str, handler: Callable[[argparse.Namespace], Outcome], help: str
) -> argparse.ArgumentParser:
    command = subparsers.add_parser(name, help=help, description=help)
    command.add_argument("--json", action="store_true", help="print one JSON object")
    command.set_defaults(handler=handler)
    return command


def run(
    parser: argparse.ArgumentParser,
    argv: Sequence[str] | None = None,
    resolve_model: Callable[[str], Path] | None = None,
) -> int:
    args = parser.parse_args(argv)
    # As an exception, termination unwinds the stack and so removes unfinished files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if resolve_model and str(getattr(args, "model", "")).startswith(("models:/", "runs:/")):
            args.model = resolve_model(args.model)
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
