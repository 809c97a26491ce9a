"""What every command has in common."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

Subparsers = Any


@dataclass(frozen=True)
class Outcome:
    data: dict[str, Any]
    """Printed with --json."""
    text: str | Sequence[str]
    """Give separate lines if they hold names or labels, so that a line break in one of those can be told apart."""
    exit_code: int = 0


class Once(argparse.Action):
    """argparse would keep the last of several without a word."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, *_: Any) -> None:  # type: ignore[override]
        if getattr(args, self.dest) not in (self.default, value):
            raise argparse.ArgumentError(self, "this command takes only one")
        setattr(args, self.dest, value)


def stop_on_signals() -> None:
    """Make SIGTERM and SIGHUP act like Ctrl-C, whose exception unwinds the stack and so removes unfinished files."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def tell(line: str) -> None:
    """Print on stderr, if there is one. After a hang-up there is no terminal."""
    if sys.stderr:
        with suppress(OSError):
            print(line, file=sys.stderr)


def add_command(
    subparsers: Subparsers, name: str, handler: Callable[[argparse.Namespace], Outcome], help: str
) -> argparse.ArgumentParser:
    command = subparsers.add_parser(name, help=help, description=help)
    command.add_argument("--json", action="store_true", help="print one JSON object")
    command.set_defaults(handler=handler)
    return command
