"""`flowmark serve`."""

import argparse
from dataclasses import fields
from typing import Any

from flowmark.cli.common import Outcome, Subparsers, add_command
from pipelines.service.settings import Settings


def add_commands(commands: Subparsers) -> None:
    parser = add_command(commands, "serve", _serve, "embed, detect, verify and run batches over HTTP")
    parser.add_argument("--host", default="127.0.0.1", help="all but loopback need FLOWMARK_TOKEN (default: 127.0.0.1)")
    parser.add_argument("--port", metavar="N", type=int, default=8000, help="default: 8000")

    def setting(option: str, help: str, metavar: str = "N", **options: Any) -> None:
        name = option.removeprefix("--").replace("-", "_")
        default = getattr(Settings, name)
        # Under its own name, `model` would be downloaded at once, and an alias could not be followed.
        help += f" (default: {default})" if default else ""
        parser.add_argument(option, dest=f"serve_{name}", metavar=metavar, help=help, **options)

    setting(
        "--key-file",
        "repeatable: the first marks, and all read (default: FLOWMARK_KEY, or the config folder)",
        "FILE",
        action="append",
    )
    setting("--sign", "add Content Credentials (C2PA) to every copy, under these certificates", "CHAIN.pem")
    setting("--sign-key", "the first one's private key", "KEY.pem")
    setting("--timestamp-url", "have this RFC 3161 server date each signature", "URL")
    setting("--model", "a model folder or MLflow URI; an alias is followed (default: the shipped one)", "FOLDER|URI")
    setting("--model-poll-seconds", "how often to look whether the alias has moved", type=float)
    setting(
        "--ledger",
        "repeatable: the first records, and all are consulted (default: FLOWMARK_LEDGER, or this machine's)",
        "URI",
        action="append",
    )
    parser.add_argument(
        "--no-ledger", dest="serve_no_ledger", action="store_true", help="record no upload, and trace nothing"
    )
    setting("--allow", "a folder or prefix that batches may read and write; repeatable", "PREFIX", action="append")
    setting("--allow-read", "one that they, detect and verify may only read; repeatable", "PREFIX", action="append")
    setting("--max-upload-mb", "larger uploads get 413", type=float)
    setting("--time-limit-seconds", "for the work on one upload", type=float)
    setting("--stall-seconds", "fail a file that is stuck for so long", type=float)
    setting("--workers", "CPUs of each replica", type=int)
    setting("--queue", "requests that may wait in a lane before the next gets 429", type=int)
    setting("--gpus", "GPUs of each replica; may be a fraction", type=float)
    setting("--min-replicas", "replicas when idle", type=int)
    setting("--max-replicas", "replicas under load (default: as many as the cores hold)", type=int)
    setting(
        "--batch-workers", "files of a batch marked at once (default: half the cores, or what replicas leave)", type=int
    )


def _serve(args: argparse.Namespace) -> Outcome:
    from pipelines.service.launch import serve_until_stopped

    given = {field.name: getattr(args, f"serve_{field.name}") for field in fields(Settings)}
    settings = Settings(**{name: value for name, value in given.items() if value is not None})
    return Outcome({"url": serve_until_stopped(settings, args.host, args.port)}, "")
