"""The `flowmark` command: the library's commands, and those that need Ray or MLflow, imported when they run."""

import argparse
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from flowmark.cli import Outcome, build_parser, run
from flowmark.extras import require
from pipelines import telemetry
from pipelines.cli import archive, evaluation, promotion, service, studies, training

_EXTRAS = {
    "cluster": ("archive", "scan", "serve", "corpus", "evaluate", "promote"),
    "train": ("train", "study"),
}


def full_parser() -> argparse.ArgumentParser:
    parser, commands = build_parser()
    for group in (archive, service, training, evaluation, promotion, studies):
        group.add_commands(commands)
    for extra, names in _EXTRAS.items():
        for command in (commands.choices[name] for name in names):
            command.set_defaults(handler=partial(_with_extra, extra, command.get_default("handler")))
    return parser


def _with_extra(extra: str, handler: Callable[[argparse.Namespace], Outcome], args: argparse.Namespace) -> Outcome:
    require(extra, f"`flowmark {args.command}`")
    return handler(args)


def main(argv: Sequence[str] | None = None) -> int:
    telemetry.switch_off()
    with ExitStack() as downloads:

        def resolve_model(uri: str) -> tuple[str, Path]:
            require("cluster", "A model in MLflow")
            from flowmark.storage.scratch import scratch_folder
            from pipelines.registry import download, pinned

            version = pinned(uri)
            return version, download(version, downloads.enter_context(scratch_folder()))

        return run(full_parser(), sys.argv[1:] if argv is None else list(argv), resolve_model=resolve_model)
