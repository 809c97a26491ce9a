"""`flowmark sample`."""

import argparse
from pathlib import Path

from flowmark.cli.common import Outcome, Subparsers, add_command
from flowmark.errors import InputError


def add_commands(subparsers: Subparsers) -> None:
    sample = add_command(subparsers, "sample", _sample, "write the bundled sample clip")
    sample.add_argument("destination", metavar="DST.mp4")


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
