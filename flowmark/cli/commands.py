"""The library's commands. Each imports what it needs when it runs, so that `--help` is instant."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowmark.cli.common import Once, Outcome, Subparsers, add_command
from flowmark.errors import InputError

if TYPE_CHECKING:
    from flowmark.detection import Detection
    from flowmark.media.rewrite import Encoding
    from flowmark.model.runtime import Model
    from flowmark.verification import Verification


def add_commands(subparsers: Subparsers) -> None:
    embed = add_command(subparsers, "embed", _embed, "write a marked copy of a video or still")
    embed.add_argument("source", metavar="SRC", help="a file or an s3:// address")
    embed.add_argument("destination", metavar="DST", help="likewise; its extension chooses the container")
    embed.add_argument(
        "--id", metavar="HEX", action=Once, help="16 hex digits, or 28 to fill the whole word (default: random)"
    )
    add_marking_options(embed)
    embed.add_argument("--overwrite", action="store_true", help="replace DST if it exists")
    add_label_option(embed)
    add_ledger_options(embed)
    add_key_option(embed)
    add_model_options(embed)

    detect = add_command(subparsers, "detect", _detect, "read a file's ID, and name its original")
    detect.add_argument("--scan-all", action="store_true", help="read the whole file, and list every ID with its times")
    detect.add_argument(
        "--region", metavar="X,Y,W,H", type=_region, action=Once, help="read only this part of the picture, in pixels"
    )
    add_search_options(detect)

    sample = add_command(subparsers, "sample", _sample, "write the bundled sample clip")
    sample.add_argument("destination", metavar="DST.mp4")


def add_marking_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--strength", metavar="X", type=float, default=1.0, help="scales the mark (default: 1)")
    quality = command.add_mutually_exclusive_group()
    quality.add_argument("--crf", metavar="N", type=float, help="default: visually transparent, 18 for H.264")
    quality.add_argument("--lossless", action="store_true")
    command.add_argument("--codec", help="a codec or a hardware encoder, such as h264_nvenc (default: the source's)")
    command.add_argument("--preset", help="encoder speed, by x264's names (default: medium)")


def add_search_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help="a file or an s3:// address")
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


def _region(text: str) -> tuple[int, int, int, int]:
    try:
        x, y, width, height = map(int, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"give X,Y,W,H in pixels, such as 40,110,1100,620, not {text!r}") from None
    return x, y, width, height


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

    return Encoding(args.codec, args.crf, args.preset, args.lossless)


def chosen_search(args: argparse.Namespace) -> dict[str, Any]:
    """Arguments for `detect` and `verify`. Key files are read here and only once, since they may be pipes."""
    from flowmark.keys import resolve_keys
    from flowmark.ledger import open_ledgers

    keys = args.key_file and resolve_keys(args.key_file)
    return {"expect": args.expect, "key": keys, "ledger": open_ledgers(args.ledger)}


def describe_tracing(result: "Detection | Verification", search: dict[str, Any], args: argparse.Namespace) -> list[str]:
    from flowmark.keys import resolve_keys
    from flowmark.ledger.tracing import describe_original

    lines = [describe_original(row) for row in result.originals]
    if result.id and not result.original and args.ledger:
        lines.append(f"ID {result.id} is not in the ledger.")
    if not result.id:
        untried = search["ledger"].fingerprints() - {key.fingerprint for key in resolve_keys(search["key"])}
        if untried:
            lines.append(f"The ledger also has marks of keys that were not tried: {', '.join(sorted(untried))}.")
    return lines


def _embed(args: argparse.Namespace) -> Outcome:
    from tqdm import tqdm

    from flowmark.embedding import embed
    from flowmark.media.reader import header_frame_count
    from flowmark.storage.location import Location

    encoding, source = chosen_encoding(args), Location.parse(args.source)
    total = header_frame_count(Path(source.path)) if source.is_local and source.is_file() else None
    with tqdm(total=total, unit="frame", disable=None, leave=False, delay=1) as progress:
        result = embed(
            args.source,
            args.destination,
            id=args.id,
            strength=args.strength,
            encoding=encoding,
            overwrite=args.overwrite,
            labels=args.labels,
            ledger=args.ledger,
            key=args.key_file,
            model=open_model(args),
            model_uri=args.model_uri,
            on_frame=progress.update,
        )
    frames = f"{result.frames} frame{'s' * (result.frames != 1)}"
    lines = [f"Marked {args.destination} with ID {result.id} ({frames}, PSNR {result.psnr:.1f} dB)"]
    if result.strength != args.strength:
        lines.append(f"The strength was raised to {result.strength:g} so that the mark reads back.")
    if result.previous_id:
        lines.append(f"The source already carried ID {result.previous_id} under this key.")
    lines += [f"Not carried over: {what}" for what in result.not_carried]
    return Outcome(asdict(result), lines)


def _detect(args: argparse.Namespace) -> Outcome:
    from flowmark.detection import detect
    from flowmark.reports.summaries import describe_detection

    search = chosen_search(args)
    result = detect(args.file, scan_all=args.scan_all, region=args.region, model=open_model(args), **search)
    lines = describe_detection(result, args.expect).split("\n")
    if result.region:
        lines.append(f"Read in the region {result.region} (x, y, width, height)")
    lines += describe_tracing(result, search, args)
    return Outcome(asdict(result), lines, 0 if result.found else 1)


def _sample(args: argparse.Namespace) -> Outcome:
    from flowmark.storage.atomic import atomic_output
    from flowmark.storage.listing import state_of
    from flowmark.storage.location import Location

    clip, copy = (
        (Path(__file__).parents[1] / "sample" / "big_buck_bunny.mp4").read_bytes(),
        Location.parse(args.destination),
    )
    size = state_of(copy).size
    if size and (size != len(clip) or copy.read_bytes() != clip):
        raise InputError(f"{args.destination} already exists; choose another name.")
    if not size:
        with atomic_output((), args.destination, overwrite=False) as draft:
            draft.write_bytes(clip)
    credit = "Big Buck Bunny, (c) 2008 Blender Foundation, CC BY 3.0"
    return Outcome({"path": args.destination, "credit": credit}, [f"Wrote {args.destination} ({credit})"])
