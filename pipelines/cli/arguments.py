"""Arguments that several commands take."""

import argparse
import os
from typing import TYPE_CHECKING, Any

from flowmark.errors import InputError
from flowmark.extras import require

if TYPE_CHECKING:
    from flowmark.storage.location import Location


def add_setting(parser: argparse.ArgumentParser, name: str, help: str, **options: Any) -> None:
    """An argument that a job can also be given through its environment."""
    variable = f"FLOWMARK_{name.removeprefix('--').replace('-', '_').upper()}"
    parser.add_argument(name, default=os.environ.get(variable) or None, help=f"{help} [{variable}]", **options)


def require_lpips() -> None:
    require("train", "Measuring LPIPS, which --quick leaves out,")


def media_folder(text: str) -> "Location":
    from flowmark.storage.location import Location

    media = Location.parse(text)
    if not media.is_folder():
        raise InputError(f"{media} is not a folder. Give a folder or S3 prefix of videos and stills.")
    return media
