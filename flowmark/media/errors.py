"""Why a file cannot be used, as types that callers can branch on."""

import mmap

from flowmark.errors import FlowMarkError, InputError

_LEAST_SPARE_BYTES, _MOST_SPARE_BYTES = 64 << 20, 2 << 30
_SPARE_BYTES_A_PIXEL = 32


class NotMediaError(InputError):
    """A file is empty, or in no format that can be read."""


class NoVideoTrackError(InputError):
    """A file holds only sound, or lacks the video track that was asked for."""


class TooLargeError(InputError):
    """A picture is beyond the limits on size."""


class UnfitError(InputError):
    """The container or codec cannot hold part of the source."""


class OutOfMemoryError(FlowMarkError, MemoryError):
    """The file may be sound, but this process cannot get the memory to work on it."""


def check_memory(work: str, pixels: int = 0) -> None:
    """Call after FFmpeg fails, before blaming the file: raises OutOfMemoryError if a few frames would not fit.

    The error's own code does not tell. Codecs report a failed allocation as invalid data, and a damaged length field
    as lack of memory.
    """
    spare = min(_LEAST_SPARE_BYTES + _SPARE_BYTES_A_PIXEL * pixels, _MOST_SPARE_BYTES)
    try:
        mmap.mmap(-1, spare, access=mmap.ACCESS_COPY).close()
    except (OSError, MemoryError) as error:
        raise OutOfMemoryError(
            f"not enough memory to {work}; allow more, or use fewer threads with FLOWMARK_CODEC_THREADS=1"
        ) from error
