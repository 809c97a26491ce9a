"""Options that several commands share, and what they choose. Imports wait, so that `--help` is instant."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowmark.cli.common import Once
from flowmark.errors import InputError
from flowmark.text import parse_bitrate

if TYPE_CHECKING:
    from flowmark.media.rewrite import Encoding
    from flowmark.model.runtime import Model
    from flowmark.signing import Signer


def add_marking_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--strength", metavar="X", type=float, default=1.0, help="scales the mark (default: 1)")
    quality = command.add_mutually_exclusive_group()
    quality.add_argument("--crf", metavar="N", type=float, help="default: visually transparent, 18 for H.264")
    quality.add_argument("--lossless", action="store_true")
    quality.add_argument("--bitrate", metavar="RATE", type=_bitrate, help="of the video, such as 5M or 800k")
    command.add_argument("--codec", help="a codec or a hardware encoder, such as h264_nvenc (default: the source's)")
    command.add_argument("--preset", help="encoder speed, by x264's names (default: medium)")
    command.add_argument(
        "--keyframe-seconds",
        metavar="N",
        type=float,
        help="a keyframe every N seconds (default: where the source has them)",
    )


def add_signing_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--sign",
        metavar="CHAIN.pem",
        type=Path,
        action=Once,
        help="add Content Credentials (C2PA), under these certificates",
    )
    command.add_argument("--sign-key", metavar="KEY.pem", type=Path, action=Once, help="the first one's private key")
    command.add_argument(
        "--timestamp-url",
        metavar="URL",
        action=Once,
        help="have this RFC 3161 server date the signature (default: none)",
    )


def add_search_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "file", metavar="FILE", help="a file, an object's address, a local .m3u8 or .mpd, or - for a pipe"
    )
    command.add_argument(
        "--expect", metavar="HEX", action="append", help="confirm this ID, on more damaged copies too; repeatable"
    )
    add_ledger_options(command, several=True)
    add_key_option(command, several=True)
    add_model_options(command)


def add_key_option(command: argparse.ArgumentParser, *, several: bool = False) -> None:
    help = "repeat it to try several; " * several + "default: FLOWMARK_KEY, or the config folder"
    command.add_argument("--key-file", metavar="FILE", type=Path, action="append" if several else Once, help=help)


def add_ledger_options(command: argparse.ArgumentParser, *, several: bool = False) -> None:
    purpose = "where to look for originals; repeat it for several" if several else "where to record the marking"
    help = f"{purpose} (default: FLOWMARK_LEDGER, or the one in the data folder)"
    choice = command.add_mutually_exclusive_group()
    choice.add_argument("--ledger", metavar="URI", action="append" if several else Once, help=help)
    choice.add_argument("--no-ledger", dest="ledger", action="store_const", const=False, help="do without a ledger")


def add_label_option(command: argparse.ArgumentParser, help: str = "keep this with the record; repeatable") -> None:
    command.add_argument("--label", metavar="NAME=VALUE", dest="labels", action=_Label, default={}, help=help)


def _bitrate(text: str) -> int:
    try:
        return parse_bitrate(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(error) from None


class _Label(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, text: Any, *_: Any) -> None:  # type: ignore[override]
        name, equals, value = text.partition("=")
        if not (name := name.strip()) or not equals:
            raise argparse.ArgumentError(self, f"give NAME=VALUE, such as recipient=Ann, not {text!r}")
        if args.labels.get(name, value) != value:
            raise argparse.ArgumentError(self, f"{name!r} is given two values")
        args.labels = args.labels | {name: value}


def add_model_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--model", metavar="FOLDER|URI", action=Once, help="a model folder or MLflow URI (default: the shipped one)"
    )
    command.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")


def open_model(args: argparse.Namespace) -> "Model":
    import cv2

    from flowmark.model.runtime import Model

    # The pictures are small, and the other cores belong to the codecs.
    cv2.setNumThreads(1)
    return Model(args.model, args.device)


def chosen_encoding(args: argparse.Namespace) -> "Encoding":
    from flowmark.media.rewrite import Encoding

    return Encoding(args.codec, args.crf, args.preset, args.lossless, args.bitrate, args.keyframe_seconds)


def chosen_signer(args: argparse.Namespace) -> "Signer | None":
    if args.sign and args.sign_key:
        from flowmark.signing import Signer

        return Signer.load(args.sign, args.sign_key, args.timestamp_url)
    if args.sign or args.sign_key or args.timestamp_url is not None:
        raise InputError("Signing needs both --sign CHAIN.pem and --sign-key KEY.pem.")
    return None


def chosen_search(args: argparse.Namespace) -> dict[str, Any]:
    """Arguments for `detect` and `verify`. Key files are read here and only once, since they may be pipes."""
    from flowmark.keys import resolve_keys
    from flowmark.ledger import open_ledgers

    keys = args.key_file and resolve_keys(args.key_file)
    return {"expect": args.expect, "key": keys, "ledger": open_ledgers(args.ledger)}
