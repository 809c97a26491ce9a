"""Writing a copy of a video or still in which only the pictures have changed."""

from collections.abc import Callable
from pathlib import Path

from flowmark.errors import InputError
from flowmark.media.containers.kinds import CONTAINERS
from flowmark.media.reader import is_still
from flowmark.media.reading.source import Source
from flowmark.media.stills.reading import picture_format
from flowmark.media.stills.writing import output_suffixes, rewrite_picture_file
from flowmark.media.writing.encoders import Encoding
from flowmark.media.writing.transcode import PictureChange, Rewritten, rewrite_video
from flowmark.storage.atomic import atomic_output

__all__ = ["Encoding", "PictureChange", "Rewritten", "rewrite"]

_DEFAULT_ENCODING = Encoding()


def rewrite(
    source: Path,
    destination: Path,
    make_marker: Callable[[], PictureChange],
    encoding: Encoding = _DEFAULT_ENCODING,
    *,
    overwrite: bool = False,
) -> Rewritten:
    """Copy `source` to `destination`, whose extension chooses the container, passing each picture to a marker.

    `make_marker` is called once for each real video track, and it and the markers run on the caller's thread.
    After any exception nothing is left behind.
    """
    opened = Source.of(source)
    is_picture_file = picture_format(opened) is not None
    suffix = destination.suffix.lower()
    allowed = output_suffixes(opened) if is_picture_file else CONTAINERS
    if suffix not in allowed:
        raise InputError(
            f"cannot write {'a still' if is_still(source) else 'a video'} as {destination.name}; "
            f"the name must end in one of {', '.join(allowed)}"
        )
    with atomic_output(source, destination, overwrite=overwrite) as temporary:
        if is_picture_file:
            return rewrite_picture_file(opened, temporary, destination, make_marker, encoding)
        return rewrite_video(opened, temporary, destination, CONTAINERS[suffix], make_marker, encoding)
