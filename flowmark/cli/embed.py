"""`flowmark embed`."""

import argparse
from pathlib import Path

from flowmark.cli.common import Once, Outcome, Subparsers, add_command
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


def add_commands(subparsers: Subparsers) -> None:
    embed = add_command(subparsers, "embed", _embed, "write a marked copy of a video or still")
    embed.add_argument("source", metavar="SRC", help="a file or an s3:// address")
    embed.add_argument("destination", metavar="DST", help="likewise; its extension chooses the container")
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
            signer=chosen_signer(args),
            on_frame=progress.update,
        )
    frames = f"{result.frames} frame{'s' * (result.frames != 1)}"
    lines = [f"Marked {args.destination} with ID {result.id} ({frames}, PSNR {result.psnr:.1f} dB)"]
    if result.strength != args.strength:
        lines.append(f"The strength was raised to {result.strength:g} so that the mark reads back.")
    if result.previous_id:
        lines.append(f"The source already carried ID {result.previous_id} under this key.")
    if result.manifest:
        lines.append("Signed with Content Credentials.")
    lines += [f"Not carried over: {what}" for what in result.not_carried]
    return Outcome(result.as_json(), lines)
