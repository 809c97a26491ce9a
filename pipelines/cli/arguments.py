"""Arguments that several commands take."""

from typing import TYPE_CHECKING

from flowmark.errors import InputError

if TYPE_CHECKING:
    from flowmark.storage.location import Location


def media_folder(text: str) -> "Location":
    from flowmark.storage.location import Location

    media = Location.parse(text)
    if not media.is_folder():
        raise InputError(f"{media} is not a folder. Give a folder or S3 prefix of videos and stills.")
    return media
