"""What must be known of a video track before it is encoded anew. Container headers are unreliable about all of it."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import islice

import av
from av.container import InputContainer

from flowmark.media.errors import UnfitError
from flowmark.media.picture import Picture
from flowmark.media.reading.decoding import TrackDecoder, packets
from flowmark.media.reading.source import Source, format_name
from flowmark.media.reading.timing import frame_rate, time_base_of
from flowmark.media.writing.mpeg2 import Headers, read_headers

# Film in fields, film in whole frames, and doubled frames, as shares of the display's rate.
_CADENCES = (Fraction(4, 5), Fraction(2, 5), Fraction(1, 2))
_PAL_RATE, _RATE_TOLERANCE = Fraction(25), 0.02
_OPENING_PACKETS, _OPENING_PACKETS_OF_A_PIPE = 250, 10
CONSTANT_RATE = "constant bit rate"
# Types of NAL unit that no encoder of ours writes. Filler is there only to hold a rate.
_NOTABLE_UNITS = {
    "h264": {12: CONSTANT_RATE},
    "hevc": {38: CONSTANT_RATE, 63: "the Dolby Vision enhancement layer"},
}


@dataclass(frozen=True)
class SourceTrack:
    stream: av.VideoStream
    first: Picture
    headers: Headers = field(default_factory=Headers)
    film_rate: Fraction | None = None  # Of the coded frames, if pulldown keeps one cadence throughout.
    notable_units: frozenset[str] = frozenset()
    keep_codec: bool = True
    is_live: bool = False  # It goes from pipe to pipe, so delay matters.

    @property
    def rate(self) -> Fraction:
        return self.film_rate or frame_rate(self.stream)

    @property
    def codec(self) -> str:
        return self.stream.codec_context.codec.canonical_name

    @property
    def pixel_aspect(self) -> Fraction:
        return self.stream.sample_aspect_ratio or Fraction(1)

    @property
    def chose_keyframes(self) -> bool:
        """Whether its keyframes were placed for seeking and splicing, as those of a mastering codec are not."""
        codec = self.stream.codec_context.codec
        return codec.lossy and not codec.intra_only


def source_tracks(source: Source, container: InputContainer) -> list[SourceTrack]:
    return [_examined(source, stream) for stream in source.footage(container)]


def _examined(source: Source, stream: av.VideoStream) -> SourceTrack:
    with source.container() as container:
        if stream.index >= len(container.streams):  # Readers would not find it either.
            raise UnfitError(f"{source.name}: video track {stream.index} starts too late in the file to be marked")
        same_stream = next(each for each in container.streams.video if each.index == stream.index)
        first = next(TrackDecoder(source, same_stream, threads=1).pictures(packets(source, container)))
    codec, display_rate = stream.codec_context.name, stream.codec_context.framerate or frame_rate(stream)
    if codec not in ("mpeg1video", "mpeg2video", *_NOTABLE_UNITS):
        return SourceTrack(stream, first)
    with source.container() as container:
        own: Iterator[av.Packet] = (
            packet for packet in packets(source, container) if packet.stream_index == stream.index
        )
        own = islice(own, None if source.seekable else _OPENING_PACKETS_OF_A_PIPE)
        units, durations = set[str](), Counter[int]()
        if codec in _NOTABLE_UNITS:
            for packet in islice(own, _OPENING_PACKETS):
                units.update(filter(None, map(_NOTABLE_UNITS[codec].get, _unit_types(packet, stream))))
                durations.update([packet.duration] if packet.duration else [])
            flags_pulldown = (codec, format_name(container)) == ("h264", "mpegts")
            headers = Headers(pulldown_rate=_pulldown_rate(durations, time_base_of(stream)) if flags_pulldown else None)
        else:
            headers = read_headers(own, display_rate)
            headers = replace(headers, is_whole=source.seekable)
    mean, rates = headers.pulldown_rate or 0, (*(display_rate * share for share in _CADENCES), _PAL_RATE)
    film_rate = next((rate for rate in rates if abs(mean / rate - 1) < _RATE_TOLERANCE), None)
    return SourceTrack(stream, first, headers, film_rate, frozenset(units))


def _unit_types(packet: av.Packet, stream: av.VideoStream) -> Iterator[int]:
    """NAL units follow start codes or, where the container has a configuration record, their lengths."""
    data, record = memoryview(packet), stream.codec_context.extradata or b""
    is_hevc = stream.codec_context.name == "hevc"
    if record[:1] == b"\1":
        length_bytes, position, starts = 1 + int.from_bytes(record[21:22] if is_hevc else record[4:5]) % 4, 0, []
        while (start := position + length_bytes) < len(data):
            starts.append(start)
            position = start + int.from_bytes(data[position:start])
    else:
        starts = [found.end() for found in re.finditer(rb"\0\0\x01", data[:-1])]
    return (data[start] >> 1 & 63 if is_hevc else data[start] & 31 for start in starts)


def _pulldown_rate(durations: Counter[int], time_base: Fraction) -> Fraction | None:
    """A transport stream stores no durations: the parser takes them from the flags, as two fields or three."""
    if len(durations) != 2 or round(2 * max(durations) / min(durations), 1) != 3:
        return None
    return durations.total() / (sum(durations.elements()) * time_base)
