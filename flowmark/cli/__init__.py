"""The command line: parsing, printing and exit codes. Heavy imports wait until a command needs them."""

import argparse
import errno
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from flowmark.cli import detect, embed, ledger, sample, verify
from flowmark.cli.common import Outcome, Subparsers, add_command, stop_on_signals, tell
from flowmark.errors import FlowMarkError, InputError
from flowmark.keys import KEY_VARIABLE, hide_keys, looks_like_key
from flowmark.media.errors import check_memory
from flowmark.storage.scratch import remove_abandoned_scratch
from flowmark.text import printable

__all__ = ["Outcome", "add_command", "build_parser", "run"]

ModelResolver = Callable[[str], tuple[str, Path]]
_PIXELS_OF_4K = 3840 * 2160


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(hide_keys(message)))

    def print_help(self, file: object = None) -> None:
        if not _print(self.format_help().splitlines()):
            self.exit(1)


def build_parser() -> tuple[argparse.ArgumentParser, Subparsers]:
    parser = _Parser(prog="flowmark", description="Invisible video watermarking.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for group in (embed, detect, verify, ledger, sample):
        group.add_commands(subparsers)
    return parser, subparsers


def run(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None = None, resolve_model: ModelResolver | None = None
) -> int:
    """`resolve_model` gives an MLflow URI's exact version and folder, for `args.model_uri` and `args.model`."""
    if sys.stdout is None:
        _complain("stdout is closed, so nothing was done. To discard the answer, send it to /dev/null.")
        return 1
    if isinstance(sys.stdout, io.TextIOWrapper):  # Files' names need not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    argv = sys.argv[1:] if argv is None else argv
    args = parser.parse_args(argv)
    # The matrices are small, and idle BLAS threads would spin on the cores that the codecs need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    stop_on_signals()
    try:
        outcome = _outcome(args, argv, resolve_model)
        lines = outcome.text.split("\n") if outcome.text and isinstance(outcome.text, str) else outcome.text
        lines = [json.dumps(outcome.data)] if args.json else lines
        if args.command == "embed" and args.destination == "-":  # Stdout is the stream.
            for line in lines:
                tell(printable(line))
            return outcome.exit_code
        return outcome.exit_code if _print(lines) else 1
    except KeyboardInterrupt:
        _complain("interrupted")
        return 130


def _outcome(args: argparse.Namespace, argv: Sequence[str], resolve_model: ModelResolver | None) -> Outcome:
    try:
        _refuse_keys(args)
        remove_abandoned_scratch()
        args.model_uri = None
        if resolve_model and str(getattr(args, "model", "")).startswith(("models:/", "runs:/")):
            args.model_uri, args.model = resolve_model(args.model)
        return args.handler(args)
    except Exception as error:
        if isinstance(error, FlowMarkError) or (isinstance(error, OSError) and not _is_lack_of_memory(error)):
            message = str(error)
        elif _is_lack_of_memory(error):
            message = "not enough memory; allow more, or use fewer threads with FLOWMARK_CODEC_THREADS=1"
        else:
            raise
        if any(hide_keys(typed) != typed and not os.path.lexists(typed) for typed in argv):
            message = hide_keys(message)
        _complain(message)
        return Outcome({"error": message}, "", 2 if isinstance(error, InputError) else 1)


def _refuse_keys(args: argparse.Namespace) -> None:
    """Used as a name, a key would end up in a listing, a log or MLflow."""
    for name, given in vars(args).items():
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, str | Path) and looks_like_key(str(value)) and not os.path.lexists(value):
                raise InputError(
                    f"What was given for {name.replace('_', '-')} looks like a key. Put the key in {KEY_VARIABLE}, or "
                    "in a file whose name you give to --key-file."
                )


def _is_lack_of_memory(error: Exception) -> bool:
    """Each library has its own way to fail when it cannot allocate, start a thread or be loaded."""
    try:
        check_memory("go on", _PIXELS_OF_4K)
    except MemoryError:
        return not isinstance(error, OSError) or error.errno in (None, errno.ENOMEM, errno.EAGAIN)
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


def _print(lines: Sequence[str]) -> bool:
    """Whether stdout took them."""
    try:
        for line in lines:
            print(printable(line))
        sys.stdout.flush()
    except OSError as error:
        began = printable("".join(lines[:1])[:300])  # It may hold the ID of a copy that was made.
        _complain(f"could not write to stdout: {error.strerror}. The answer began: {began}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python would try again as it exits.
        return False
    return True


def _complain(message: str) -> None:
    tell("flowmark: " + "\n  ".join(map(printable, message.split("\n"))))
