"""The `flowmark` command: the library's commands, and those that need Ray or MLflow, imported when they run."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from flowmark.cli import build_parser, run
from pipelines.cli import archive, evaluation, promotion, service, studies, training


def full_parser() -> argparse.ArgumentParser:
    parser, commands = build_parser()
    for group in (archive, service, training, evaluation, promotion, studies):
        group.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    with ExitStack() as downloads:

        def resolve_model(uri: str) -> tuple[str, Path]:
            from pipelines.registry import download, pinned

            version, folder = pinned(uri), downloads.enter_context(tempfile.TemporaryDirectory(prefix="flowmark-"))
            return version, download(version, Path(folder))

        return run(full_parser(), sys.argv[1:] if argv is None else list(argv), resolve_model=resolve_model)
