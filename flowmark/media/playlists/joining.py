"""From a playlist's segments to one file, without re-encoding."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Stream

from flowmark.errors import InputError
from flowmark.media.containers.kinds import CONTAINERS
from flowmark.media.playlists import dash, hls
from flowmark.media.playlists.folder import Folder, Piece
from flowmark.media.reading.decoding import packets
from flowmark.media.reading.source import Source, file_url
from flowmark.storage.files import errors_naming

PLAYLIST_READERS = {".m3u8": hls.renditions, ".mpd": dash.renditions}
_MOST_REPEATS = 10
_CHUNK_BYTES = 1 << 20
_Span = tuple[Path, int, int]  # A file, a start and a length.


def join_playlist(playlist: Path, scratch: Path, *, sound: bool) -> Path:
    """A file in `scratch` with the best video that was downloaded whole and, if wanted, all such sound."""
    folder = Folder(playlist.parent)
    try:
        found = PLAYLIST_READERS[playlist.suffix.lower()](playlist, folder)
        chosen = [next(_downloaded(found.videos, folder))]
        chosen += _downloaded(found.sounds, folder) if sound and found.sounds else []
    except InputError as error:
        raise InputError(f"cannot read {playlist}: {error}") from error
    except (ValueError, LookupError) as error:
        raise InputError(f"cannot read {playlist}: it is no valid playlist ({error})") from error
    files = [_concatenated(spans, scratch / f"rendition{number}") for number, spans in enumerate(chosen)]
    with ExitStack() as names:
        for file in files:
            names.enter_context(errors_naming(f"a rendition of {playlist}", instead_of=file))
        joined = scratch / f"{playlist.name[-60:]} (joined)"  # Reports show this name.
        return files[0].rename(joined) if len(files) == 1 else _interleaved(files, joined, playlist)


def _downloaded(renditions: list[Iterable[Piece]], folder: Folder) -> Iterator[list[_Span]]:
    """Downloaders fetch one rendition of several. If none is whole, the fault of the first is raised."""
    faults = []
    for pieces in renditions:
        try:
            yield _located(pieces, folder)
        except InputError as error:
            faults.append(error)
    if len(faults) == len(renditions):
        raise faults[0] if faults else InputError("it lists no video")


def _located(pieces: Iterable[Piece], folder: Folder) -> list[_Span]:
    spans, seen, allowed_bytes = [], set[Path](), 0
    for piece in pieces:
        size = (path := folder.file(piece.address)).stat().st_size
        length = size - piece.start if piece.length is None else piece.length
        if not 0 <= piece.start < piece.start + length <= size:
            raise InputError(f"{piece.address} is shorter than it should be")
        allowed_bytes += (0 if path in seen else _MOST_REPEATS * size) - length
        if allowed_bytes < 0:  # A few lines could fill the disk.
            raise InputError(f"it repeats its segments more than {_MOST_REPEATS} times")
        seen.add(path)
        spans.append((path, piece.start, length))
    if not spans:
        raise InputError("it lists no segments")
    return spans


def _concatenated(spans: list[_Span], path: Path) -> Path:
    with path.open("wb") as joined:
        for segment, start, length in spans:
            with segment.open("rb") as file:
                file.seek(start)
                for done in range(0, length, _CHUNK_BYTES):
                    joined.write(file.read(min(_CHUNK_BYTES, length - done)))
    return path


def _interleaved(files: list[Path], path: Path, playlist: Path) -> Path:
    def moved(source: Source, container: InputContainer, streams: dict[int, Stream]) -> Iterator[av.Packet]:
        for packet in packets(source, container):
            if packet.stream_index in streams:
                packet.stream = streams[packet.stream_index]
                yield packet

    kind, tracks = CONTAINERS[".mkv"], []
    try:
        with ExitStack() as stack:
            output = stack.enter_context(av.open(file_url(path), "w", kind.muxer, container_options=kind.options))
            for source in map(Source.of, files):
                container = stack.enter_context(source.container())
                wanted = [*container.streams.video, *container.streams.audio]
                streams: dict[int, Stream] = {
                    each.index: output.add_stream_from_template(each, opaque=True) for each in wanted
                }
                tracks.append(moved(source, container, streams))
            for packet in heapq.merge(*tracks, key=lambda packet: (packet.dts or 0) * packet.time_base):
                output.mux(packet)
    except av.FFmpegError as error:
        raise InputError(f"cannot join the video and sound of {playlist}: {error.strerror}") from error
    return path
