"""What a rewrite is given and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass

from flowmark.media.picture import Picture

PictureChange = Callable[[Picture], None]
"""Changes each picture of one track in place, in display order."""


@dataclass(frozen=True)
class Rewritten:
    frames: list[int]  # For each video track.
    codec: str  # Of the first video track, or the still's format.
    not_carried: list[str]
