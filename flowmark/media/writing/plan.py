"""Deciding, before any work, what becomes of each stream and tag of a video file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.stream import Disposition, Stream

from flowmark.media.containers.boxes import Movie
from flowmark.media.containers.kinds import CONTAINERS, STREAMS, ContainerKind
from flowmark.media.errors import UnfitError
from flowmark.media.orientation import Orientation
from flowmark.media.reading.decoding import packets
from flowmark.media.reading.source import Source, format_name
from flowmark.media.reading.timing import time_base_of
from flowmark.media.writing.encoders import Encoding
from flowmark.media.writing.source_track import SourceTrack
from flowmark.media.writing.track_encoding import TrackEncoding, choose_encoding

_FRAME_TOLERANCE = 0.25
_MP4_PCM_LAYOUTS = ("mono", "stereo", "3.0", "4.0", "quad", "5.0", "5.0(side)", "5.1", "5.1(side)", "7.1")
# These describe the old file's bytes, not its content.
_TAGS_OF_THE_FILE = re.compile(r"major_brand|minor_version|compatible_brands|encoder|duration|vendor_id|\w+_umid")
_TAGS_OF_THE_BITSTREAM = re.compile(r"(bps|number_of_bytes|_statistics_\w+)(-\w+)?|alpha_mode")


class Handling(Enum):
    ENCODE = auto()
    COPY = auto()  # Packet by packet.
    OPAQUE = auto()  # As nameless data, to which the source's own description is grafted.
    ATTACH = auto()  # Cover art, as a Matroska attachment.
    IMPLIED = auto()  # Comes back from the chapters, the timecode tag or the grafted tags.


@dataclass
class Plan:
    kind: ContainerKind
    movie: Movie | None  # The boxes to graft, if both files are of the MP4 family.
    encodings: dict[int, TrackEncoding] = field(default_factory=dict)
    handling: dict[int, Handling] = field(default_factory=dict)  # No container can be given a stream that is absent.


def make_plan(
    source: Source, container: InputContainer, tracks: list[SourceTrack], kind: ContainerKind, settings: Encoding
) -> Plan:
    """Raises UnfitError, naming a container that works, if this one would lose something."""
    own = [CONTAINERS[suffix] for suffix in [Path(source.name).suffix.lower()] if suffix in CONTAINERS]
    alternatives = [*own, *(CONTAINERS[suffix] for suffix in (".mkv", ".mov", ".mp4", ".ts"))]
    if kind.streamed:
        alternatives = list(STREAMS.values())
    try:
        return _plan(source, container, tracks, kind, settings, alternatives)
    except UnfitError as error:
        problem = f"{source.name} cannot be written as {kind.suffix} without losing {error}"
    for alternative in alternatives:
        try:
            _plan(source, container, tracks, alternative, settings, alternatives)
        except UnfitError:
            continue
        raise UnfitError(f"{problem}; write it as {alternative.suffix} instead")
    raise UnfitError(
        f"{problem}; " + ("choose another codec, or none" if settings.codec else "no container holds it all")
    )


def _plan(
    source: Source,
    container: InputContainer,
    tracks: list[SourceTrack],
    kind: ContainerKind,
    settings: Encoding,
    alternatives: list[ContainerKind],
) -> Plan:
    movie = None
    if format_name(container) == "mov":
        with source.file() as file:
            movie = Movie.read(file)
    plan = Plan(kind, movie if _takes_grafts(kind) else None)
    if container.chapters() and "chapters" not in kind.holds:
        raise UnfitError("its chapters")
    footage = {track.stream.index for track in tracks}
    for stream in container.streams:
        if stream.index in footage:
            plan.handling[stream.index] = Handling.ENCODE
        elif handling := _handling(stream, movie, kind):
            plan.handling[stream.index] = handling
        elif any(_handling(stream, movie, alternative) for alternative in alternatives):
            raise UnfitError(f"its {stream_name(stream)}")
    for track in tracks:
        if track.first.orientation != Orientation() and "rotation" not in kind.holds:
            raise UnfitError("its rotation")
        if "uneven timing" not in kind.holds and not source.seekable:
            raise UnfitError("its timing, should that turn out to be uneven")
        if "uneven timing" not in kind.holds and _is_uneven(source, track, kind):
            raise UnfitError("its variable frame rate")
        plan.encodings[track.stream.index] = choose_encoding(track, kind, settings)
    return plan


def _takes_grafts(kind: ContainerKind) -> bool:
    return kind.demuxer == "mov" and not kind.streamed


def _is_uneven(source: Source, track: SourceTrack, kind: ContainerKind) -> bool:
    """Whether a constant rate would move any frame noticeably. Headers do not tell."""
    stream = track.stream
    if format_name(stream.container) == kind.demuxer:
        return False
    with source.container() as container:
        own = (packet for packet in packets(source, container) if packet.stream_index == stream.index)
        times = np.sort([packet.pts for packet in own if packet.pts is not None])
    positions = (times - times[:1]) * float(time_base_of(stream) * track.rate)
    return bool((np.abs(positions - np.arange(len(times))) > _FRAME_TOLERANCE).any())


def _handling(stream: Stream, movie: Movie | None, kind: ContainerKind) -> Handling | None:
    grafts = movie is not None and _takes_grafts(kind)
    if stream.disposition & Disposition.timed_thumbnails:
        return None
    if stream.disposition & Disposition.attached_pic:
        if grafts:
            return Handling.IMPLIED
        if "cover art" not in kind.holds:
            return None
        if "attachments" in kind.holds:
            return Handling.ATTACH
    elif stream.type == "attachment":
        return Handling.COPY if "attachments" in kind.holds else None
    elif stream.type == "data" and movie:
        if stream.id in movie.chapter_tracks() or "timecode" in stream.metadata:
            return Handling.IMPLIED
        return Handling.OPAQUE if grafts else None
    elif stream.type == "data" and kind.demuxer != format_name(stream.container):
        return None

    def add_stream(trial: OutputContainer) -> None:
        if kind.muxer == "mxf":  # It refuses any file that does not begin with video.
            trial.add_stream("mpeg2video", 25)
        add_copy(trial, stream)

    return Handling.COPY if kind.accepts(codec_name(stream), add_stream) else None


def add_copy(output: OutputContainer, original: Stream) -> Stream:
    stream = output.add_stream_from_template(original, opaque=True)
    if isinstance(stream, av.AudioStream) and output.format.name == "mp4" and codec_name(stream).startswith("pcm"):
        # PCM in MP4 must name its speakers, which the muxer finds out only when it closes the file.
        layout = stream.codec_context.layout
        if layout.name not in _MP4_PCM_LAYOUTS:
            if layout.nb_channels > 2:
                raise ValueError(f"no speaker positions for {layout.name}")
            stream.codec_context.layout = av.AudioLayout(_MP4_PCM_LAYOUTS[layout.nb_channels - 1])
    return stream


def copied_tags(tags: Mapping[str, str], *, encoded_anew: bool = False) -> dict[str, str]:
    stale = (_TAGS_OF_THE_FILE, _TAGS_OF_THE_BITSTREAM) if encoded_anew else (_TAGS_OF_THE_FILE,)
    return {key: value for key, value in tags.items() if not any(each.fullmatch(key.lower()) for each in stale)}


def codec_name(stream: Stream) -> str:
    if stream.codec_context is not None:
        return stream.codec_context.codec.canonical_name
    return getattr(stream, "name", None) or stream.metadata.get("handler_name", "unknown codec")


def stream_name(stream: Stream) -> str:
    if stream.disposition & Disposition.timed_thumbnails:
        return "chapter thumbnails"
    if stream.disposition & Disposition.attached_pic:
        return "cover art"
    what = "attachment" if stream.type == "attachment" else f"{stream.type} track {stream.index}"
    return f"{what} ({codec_name(stream)})"
