"""`flowmark embed`."""

import argparse
import sys
from pathlib import Path

from flowmark.cli.common import Once, Outcome, Subparsers, add_command, tell
from flowmark.cli.options import (
    add_key_option,
    add_label_option,
    add_ledger_options,
    add_marking_options,
    add_model_options,
    add_signing_options,
    chosen_encoding,
    chosen_signer,
    open_model,
)
from flowmark.errors import InputError


def add_commands(subparsers: Subparsers) -> None:
    embed = add_command(subparsers, "embed", _embed, "write a marked copy of a video or still")
    embed.add_argument("source", metavar="SRC", help="a file, an object's address, or - for standard input")
    embed.add_argument(
        "destination", metavar="DST", help="likewise, or - for standard output; its extension chooses the container"
    )
    embed.add_argument(
        "--container",
        choices=("mkv", "webm", "ts", "mp4"),
        help="for standard output (default: the source's, else mkv)",
    )
    embed.add_argument(
        "--id", metavar="HEX", action=Once, help="16 hex digits, or 28 to fill the whole word (default: random)"
    )
    add_marking_options(embed)
    embed.add_argument("--overwrite", action="store_true", help="replace DST if it exists")
    add_signing_options(embed)
    add_label_option(embed)
    add_ledger_options(embed)
    add_key_option(embed)
    add_model_options(embed)


def _embed(args: argparse.Namespace) -> Outcome:
    from tqdm import tqdm

    from flowmark.embedding import embed
    from flowmark.format.payload import new_id, parse_id
    from flowmark.media.reader import header_frame_count
    from flowmark.storage.location import Location

    encoding, source, video_id = chosen_encoding(args), Location.parse(args.source), args.id
    if args.destination == "-":
        if sys.stdout.isatty():
            raise InputError("A video stream would be written to the terminal. Pipe it to a program, or to a file.")
        video_id = new_id() if video_id is None else parse_id(video_id)
        if not args.json:  # A stream may never end.
            tell(f"Marking the stream with ID {video_id}")
    is_local_file = args.source != "-" and source.is_local and source.is_file()
    total = header_frame_count(Path(source.path)) if is_local_file else None
    with tqdm(total=total, unit="frame", disable=None, leave=False, delay=1) as progress:
        result = embed(
            args.source,
            args.destination,
            container=args.container,
            id=video_id,
            strength=args.strength,
            encoding=encoding,
            overwrite=args.overwrite,
            labels=args.labels,
            ledger=args.ledger,
            key=args.key_file,
            model=open_model(args),
            model_uri=args.model_uri,
            signer=chosen_signer(args),
            on_frame=progress.update,
        )
    frames = f"{result.frames} frame{'s' * (result.frames != 1)}"
    output = "the stream" if args.destination == "-" else args.destination
    lines = [f"Marked {output} with ID {result.id} ({frames}, PSNR {result.psnr:.1f} dB)"]
    if result.strength != args.strength:
        lines.append(f"The strength was raised to {result.strength:g} so that the mark reads back.")
    if result.previous_id:
        lines.append(f"The source already carried ID {result.previous_id} under this key.")
    if result.manifest:
        lines.append("Signed with Content Credentials.")
    lines += [f"Not carried over: {what}" for what in result.not_carried]
    return Outcome(result.as_json(), lines)
