"""What every command has in common."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Subparsers = Any


@dataclass(frozen=True)
class Outcome:
    data: dict[str, Any]
    """Printed with --json."""
    text: str
    exit_code: int = 0


def add_command(
    subparsers: Subparsers, name: str, handler: Callable[[argparse.Namespace], Outcome], help: str
) -> argparse.ArgumentParser:
    command = subparsers.add_parser(name, help=help, description=help)
    command.add_argument("--json", action="store_true", help="print one JSON object")
    command.set_defaults(handler=handler)
    return command
