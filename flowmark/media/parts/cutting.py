"""Where a video can be cut into parts, found from its packets alone."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import dropwhile, pairwise
from typing import cast

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags

from flowmark.errors import FlowMarkError
from flowmark.media.containers.kinds import CONTAINERS
from flowmark.media.picture import Picture
from flowmark.media.reading.decoding import TrackDecoder, packets
from flowmark.media.reading.source import Source, format_name
from flowmark.media.reading.timing import time_base_of
from flowmark.media.scheduling import open_encoder
from flowmark.media.stills.reading import picture_format
from flowmark.media.writing.encoders import Encoding
from flowmark.media.writing.plan import make_plan
from flowmark.media.writing.source_track import SourceTrack, source_tracks
from flowmark.media.writing.track_encoding import TrackEncoding, choose_encoding

_SEEKS_EXACTLY = ("mov", "matroska", "mpegts", "mxf", "avi")
# Runs of these can follow one another. MPEG-1, 2 and 4 carry a buffer's level or a clock across keyframes.
_JOINABLE = frozenset(
    {"libx264", "libx264rgb", "libx265", "libvpx-vp9", "libvpx", "libsvtav1", "prores_ks", "dnxhd", "cfhd", "dvvideo"}
    | {"mjpeg", "ffv1", "huffyuv", "ffvhuff", "utvideo", "magicyuv", "png", "qtrle", "v210", "rawvideo"}
)
LOOK_AHEAD = ("libx264", "libx264rgb", "libx265")
"""These weigh a frame by those that follow, even beyond a keyframe."""
_X265_NOTE = b"\0\0\1\x4e\x01"  # The start of an SEI unit. It names the machine's CPU and threads.
_PACKET = np.dtype([("pts", "i8"), ("dts", "i8"), ("position", "i8"), ("keyframe", "?"), ("hidden", "?")])


class IndivisibleError(FlowMarkError):
    """The file must be rewritten in a single pass."""


@dataclass(frozen=True)
class Keyframe:
    pts: int
    dts: int
    position: int


@dataclass(frozen=True)
class Part:
    first_frame: int
    frames: int
    start: int
    """The first frame's timestamp."""
    end: int | None
    """That of the next part's, if there is one."""
    entry: Keyframe | None
    """Where decoding begins, unless at the file's start."""
    times_checksum: int


@dataclass(frozen=True)
class Cutting:
    """All that a worker needs to know of a file to encode any one part of it."""

    suffix: str
    settings: Encoding
    encoder: str
    headers_digest: str
    pixels: int
    parts: tuple[Part, ...]

    @property
    def frames(self) -> int:
        return sum(part.frames for part in self.parts)


def expected_parts(source: Source, suffix: str, settings: Encoding, part_seconds: float) -> int:
    """From the header alone. It is 1 for a file that is short, or that plainly cannot be cut."""
    if picture_format(source) or suffix not in CONTAINERS or settings.bitrate:  # A rate's buffer has no seams.
        return 1
    with source.container() as container:
        count = round((container.duration or 0) / av.time_base / part_seconds)
        stream, *others = source.footage(container)
        if count < 2 or others or format_name(container) not in _SEEKS_EXACTLY:
            return 1
        track = SourceTrack(stream, first_picture(TrackDecoder(source, stream, threads=1), container))
        return count if choose_encoding(track, CONTAINERS[suffix], settings).encoder.name in _JOINABLE else 1


def cut(source: Source, suffix: str, settings: Encoding, part_seconds: float) -> Cutting:
    """Parts as near to equal as the keyframes allow. This reads the whole file, and refuses what `rewrite` would."""
    if expected_parts(source, suffix, settings, part_seconds) < 2:
        raise IndivisibleError("it is short, or its tracks, container or codec do not allow parts")
    with source.container() as container:
        (track,) = source_tracks(source, container)
        (encoding,) = make_plan(source, container, [track], CONTAINERS[suffix], settings).encodings.values()
        headers = headers_digest(new_encoder(encoding).extradata)
        own = (packet for packet in packets(source, container) if packet.stream_index == track.stream.index)
        table = np.fromiter(map(_entry, dropwhile(lambda packet: not packet.is_keyframe, own)), _PACKET)
        frame = track.first.frame
        parts = _parts(table, frame.pts or 0, time_base_of(track.stream), settings, part_seconds)
        if format_name(container) == "matroska" and not _has_cues(source, track.stream.index, parts[-1].entry):
            raise IndivisibleError("it has no index, so each part would be read from the start")
    return Cutting(suffix, settings, encoding.encoder.name, headers, frame.width * frame.height, parts)


def _entry(packet: av.Packet) -> tuple[int, int, int, bool, bool]:
    if packet.pts is None:
        raise IndivisibleError("some of its frames have no timestamp")
    dts = packet.pts if packet.dts is None else packet.dts
    return packet.pts, dts, packet.pos or 0, packet.is_keyframe, packet.is_discard


def _parts(
    table: np.ndarray, first_pts: int, time_base: Fraction, settings: Encoding, part_seconds: float
) -> tuple[Part, ...]:
    shown = np.sort(table[~table["hidden"] & (table["pts"] >= first_pts)], order="pts")
    times, entries = shown["pts"], np.flatnonzero(shown["keyframe"])
    if not len(times) or not np.diff(times).all():
        raise IndivisibleError("its timestamps repeat")
    seconds = [float(ticks * time_base) for ticks in (times - times[0]).tolist()]
    keyframes = entries[entries > 0].tolist()
    if settings.keyframe_seconds:  # A cut makes a keyframe, so it must lie where the copy has one anyway.
        later = range(keyframes[0] if keyframes else len(times), len(times))
        keyframes = [number for number in later if settings.starts_interval(seconds[number], seconds[number - 1])]
    # H.264 wants neighbouring keyframes to differ in a number, which x264 alternates: from 1 in a later part.
    allowed = [number for before, number in pairwise([0, *keyframes]) if number - before > 1 or number % 2]
    wanted = np.linspace(0, seconds[-1], min(round(seconds[-1] / part_seconds), len(times)) + 1)[1:-1]
    if not len(wanted) or not allowed:
        raise IndivisibleError("it has too few keyframes")
    nearest = np.interp(wanted, [seconds[number] for number in allowed], range(len(allowed))).round()
    cuts = [allowed[int(place)] for place in np.unique(nearest)]
    return tuple(
        Part(
            first_frame=first,
            frames=after - first,
            start=int(times[first]),
            end=int(times[after]) if after < len(times) else None,
            entry=Keyframe(*shown[entries[entries <= first][-1]].tolist()[:3]) if first else None,
            times_checksum=times_checksum(times[first:after]),
        )
        for first, after in pairwise([0, *cuts, len(times)])
    )


def _has_cues(source: Source, track: int, last: Keyframe | None) -> bool:
    with source.container() as container:
        stream = container.streams[track]
        with suppress(av.FFmpegError):
            container.seek(stream.start_time or 0, stream=stream)  # The demuxer reads them at the first seek.
        return not last or (len(stream.index_entries) > 0 and stream.index_entries[-1].timestamp >= last.pts)


def times_checksum(times: Iterable[int]) -> int:
    return zlib.crc32(np.fromiter(times, "<i8").tobytes())


def checked_packets(source: Source, container: InputContainer) -> Iterator[av.Packet]:
    """Of a file that `cut` has checked. Reaching the end of a seekable one would have it all read again."""
    return packets(replace(source, seekable=False), container)


def first_picture(decoder: TrackDecoder, container: InputContainer) -> Picture:
    return next(decoder.pictures(checked_packets(decoder.source, container)))


def new_encoder(encoding: TrackEncoding) -> av.VideoCodecContext:
    """Set up as in a single pass: for the file's first frame, and for its container."""
    encoder = cast(av.VideoCodecContext, av.CodecContext.create(encoding.encoder.name, "w"))
    global_header = Flags.global_header in Flags(av.ContainerFormat(encoding.kind.muxer, "w").flags)
    encoding.configure(encoder, encoding.track.first.frame, global_header=global_header)
    if encoding.encoder.name in LOOK_AHEAD:  # No frame may refer across the keyframes at a part's ends.
        encoder.options["forced-idr"] = "1"
    if encoding.encoder.name == "libx265":
        encoder.options["x265-params"] += ":open-gop=0"
    open_encoder(encoder)
    return encoder


def headers_digest(headers: bytes | None) -> str:
    """A container holds one set of headers for a track, so every part must have been encoded under the same."""
    headers = headers or b""
    return hashlib.sha256(headers.partition(_X265_NOTE)[0] if b"x265" in headers else headers).hexdigest()
