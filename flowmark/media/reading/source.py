"""Opening an input so that it is the only thing read, and the limits on its size."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

import av
from av.container import Container, InputContainer
from av.stream import Disposition

from flowmark.errors import DamagedMediaError, InputError
from flowmark.media.containers import matroska
from flowmark.media.errors import NotMediaError, NoVideoTrackError, TooLargeError, check_memory
from flowmark.media.openable import Openable

MAX_SIDE = 16384
MAX_PIXELS = 160_000_000
HEAD_BYTES = 64

# Playlists, concat lists and image sequences are absent on purpose: they name other files and URLs.
_SELF_CONTAINED = (
    "mov,matroska,avi,mpegts,mpeg,mxf,flv,asf,ogg,ivf,nut,rm,wtv,dv,gxf,gif,yuv4mpegpipe,"
    "h264,hevc,vvc,av1,obu,m4v,mpegvideo,vc1,dnxhd,h263,mjpeg,jpeg_pipe"
)
_MOST_CAUSES = 20
_NOT_FOOTAGE = Disposition.attached_pic | Disposition.timed_thumbnails


@dataclass(frozen=True)
class Source:
    """A file, open or not, with its first bytes."""

    origin: Openable | BinaryIO
    name: str
    head: bytes
    seekable: bool
    damage: list[str] | None = None  # Given a list, readers go on past damage and note it here.

    @classmethod
    def of(cls, origin: Openable | str | BinaryIO, damage: list[str] | None = None) -> "Source":
        if isinstance(origin, Path | str):
            path = Path(origin)
            try:
                if not path.is_file():
                    raise InputError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
                with path.open("rb") as file:
                    source = cls(path, str(path), file.read(HEAD_BYTES), True, damage)
            except OSError as error:
                raise InputError(f"cannot read {path}: {error.strerror}") from error
        elif isinstance(origin, Openable):
            with origin.open("rb") as file:
                source = cls(origin, str(origin), file.read(HEAD_BYTES), True, damage)
        elif origin.seekable():
            origin.seek(0)
            source = cls(origin, "the input", origin.read(HEAD_BYTES), True, damage)
        else:
            head = origin.read(HEAD_BYTES)
            source = cls(cast(BinaryIO, _Rejoined(head, origin)), "the input", head, False, damage)
        if not source.head:
            raise NotMediaError(f"{source.name} is empty")
        return source

    @contextmanager
    def file(self) -> Iterator[BinaryIO]:
        """The bytes from the start. A file that the caller opened stays open."""
        if isinstance(self.origin, Openable):
            with self.origin.open("rb") as file:
                yield file
        else:
            if self.seekable:
                self.origin.seek(0)
            yield self.origin

    def container(self, **more_options: str) -> InputContainer:
        if isinstance(self.origin, Path):
            return self._open(file_url(self.origin), "file", more_options)
        if isinstance(self.origin, Openable):
            return self._open(self.origin.open("rb"), "none", more_options)
        with self.file() as file:
            return self._open(file, "none", more_options)

    def _open(self, target: str | BinaryIO, protocols: str, more_options: dict[str, str]) -> InputContainer:
        options = {
            "format_whitelist": _SELF_CONTAINED,
            "protocol_whitelist": protocols,
            "enable_drefs": "0",  # The one way in which a format on the list can name another file.
            "fflags": "-genpts",
            **more_options,
        }
        try:
            return av.open(target, "r", container_options=options, metadata_errors="surrogateescape")
        except av.FFmpegError as error:
            check_memory(f"open {self.name}")
            if self.head[4:8] == b"ftyp" or self.head.startswith(matroska.SIGNATURE):
                raise self.damaged("its header or index is missing or unreadable") from error
            raise NotMediaError(
                f"{self.name} is not a video or still in a supported format "
                "(playlists and other files that point to media elsewhere are not followed)"
            ) from error

    def footage(self, container: InputContainer) -> list[av.VideoStream]:
        """The real video tracks, without cover art and chapter thumbnails. There is at least one."""
        streams = [stream for stream in container.streams.video if not stream.disposition & _NOT_FOOTAGE]
        if not streams:
            raise NoVideoTrackError(f"{self.name} has no video track")
        return streams

    def fault_so_far(self, container: InputContainer) -> str | None:
        """What is known to be wrong with the structure of a source that cannot be looked over."""
        return None

    def check_size(self, width: int, height: int) -> None:
        if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
            raise self.too_large(f"{width}x{height}")

    def too_large(self, size: str) -> TooLargeError:
        return TooLargeError(
            f"{self.name} is {size}; the limits are {MAX_SIDE} pixels a side and {MAX_PIXELS // 10**6} megapixels"
        )

    def damaged(self, cause: str) -> DamagedMediaError:
        return DamagedMediaError(f"{self.name} is truncated or damaged: {cause}")

    def report_damage(self, cause: str) -> None:
        """Raise DamagedMediaError, or note it if the caller reads on. A bad capture has thousands, so few are kept."""
        error = self.damaged(cause)
        if self.damage is None:
            raise error
        if len(self.damage) < _MOST_CAUSES and str(error) not in self.damage:
            self.damage.append(str(error))


def file_url(path: Path) -> str:
    """The path as FFmpeg must be given it, or it would take `concat:a|b` for a protocol."""
    return f"file:{path.absolute()}"


def format_name(container: Container) -> str:
    return container.format.name.split(",")[0]


class _Rejoined:
    """An unseekable file whose first bytes were read already."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = head, rest

    def read(self, size: int = -1) -> bytes:
        taken = self._head if size < 0 else self._head[:size]
        self._head = self._head[len(taken) :]
        return taken + self._rest.read(size if size < 0 else size - len(taken))
