"""Encoding one part of a video, for several copies from one decoding."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import BinaryIO

import av
from av.container import InputContainer
from av.video.frame import PictureType

from flowmark.errors import DamagedMediaError
from flowmark.media import planes
from flowmark.media.containers.kinds import CONTAINERS
from flowmark.media.errors import check_memory
from flowmark.media.parts.cutting import (
    LOOK_AHEAD,
    Cutting,
    IndivisibleError,
    Keyframe,
    Part,
    checked_packets,
    headers_digest,
    new_encoder,
    times_checksum,
)
from flowmark.media.parts.part_file import Seam, write_record
from flowmark.media.picture import Picture
from flowmark.media.reading.decoding import TrackDecoder
from flowmark.media.reading.source import Source
from flowmark.media.writing.encoders import ENCODERS
from flowmark.media.writing.source_track import SourceTrack
from flowmark.media.writing.track_encoding import TrackEncoding
from flowmark.media.writing.track_writer import FrameFacts
from flowmark.media.writing.transcode import PictureChange

_X264_LEAD_IN = (PictureType.I, *[PictureType.P] * 7)


def encode_part(source: Source, cutting: Cutting, part: Part, copies: Sequence[tuple[PictureChange, BinaryIO]]) -> None:
    """Pass the part's pictures through each change, and write them to its file, all but the last record."""
    with source.container() as container:
        (stream,) = source.footage(container)
        decoder = TrackDecoder(source, stream)
        pictures = decoder.pictures(checked_packets(source, container))
        first = next(pictures)  # Even for a later part: it settles the encoder's colours, and the picture's rotation.
        track = SourceTrack(stream, first)
        encoding = TrackEncoding(track, ENCODERS[cutting.encoder], cutting.settings, CONTAINERS[cutting.suffix])
        try:
            pictures = _pictures_from(part.entry, decoder, container) if part.entry else chain([first], pictures)
            encoders = [_PartEncoder(encoding, cutting, part, *copy) for copy in copies]
            _encode(part, pictures, encoding, encoders)
        except (DamagedMediaError, av.FFmpegError) as error:
            check_memory(f"mark {source.name}", cutting.pixels)
            # Only a single pass can tell damage from a keyframe that is none.
            raise IndivisibleError(f"the part from frame {part.first_frame} cannot be marked on its own") from error


def _pictures_from(entry: Keyframe, decoder: TrackDecoder, container: InputContainer) -> Iterator[Picture]:
    container.seek(min(entry.dts, entry.pts), stream=decoder.stream)
    decoder.restart()
    all_packets = checked_packets(decoder.source, container)
    for packet in all_packets:
        if packet.stream_index == decoder.stream.index and (packet.pos or 0) >= entry.position:
            if (packet.pos or 0) > entry.position:
                break
            if packet.pts == entry.pts:
                return decoder.pictures(chain([packet], all_packets))
    raise IndivisibleError("seeking does not find its keyframes")


def _encode(
    part: Part, pictures: Iterator[Picture], encoding: TrackEncoding, encoders: Sequence["_PartEncoder"]
) -> None:
    """In an open GOP, the part's last frames are decoded after the next part's keyframe, and from it."""
    shape, times, previous_seconds = _shape(encoding.track.first.frame), list[int](), 0.0
    for picture in pictures:
        frame, pts = picture.frame, picture.frame.pts or 0
        if _shape(frame) != shape:
            raise IndivisibleError("its size or pixel format changes")
        if pts < part.start:
            continue
        frame.pict_type = encoding.frame_type(frame, picture.seconds, previous_seconds)
        if pts == part.end or (pts == part.start and part.first_frame):
            frame.pict_type, seam = PictureType.I, Seam(_checksum(frame))
            for encoder in encoders:
                write_record(encoder.file, seam)
        previous_seconds = picture.seconds
        if part.end is None or pts < part.end:
            times.append(pts)
            _encode_for_each(picture, encoders)
            continue
        if not (waiting := [encoder for encoder in encoders if encoder.wants_to_see_on]):
            break
        for encoder in waiting:
            encoder.show(frame)
    if (len(times), times_checksum(times)) != (part.frames, part.times_checksum):
        raise IndivisibleError("its packets do not each give one frame, at their own time")
    for encoder in encoders:
        encoder.finish()


def _checksum(frame: av.VideoFrame) -> int:
    return zlib.crc32(b"".join(samples.tobytes() for samples in planes.components(frame)))


def _shape(frame: av.VideoFrame) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


def _encode_for_each(picture: Picture, encoders: Sequence["_PartEncoder"]) -> None:
    frame, facts = picture.frame, FrameFacts.of(picture.frame)
    first, *others = encoders
    unchanged = [samples.copy() for samples in planes.components(frame)] if others else []
    first.encode(picture, facts)
    for encoder in others:
        frame.make_writable()  # The last encoder may still hold these planes.
        for samples, original in zip(planes.components(frame), unchanged, strict=True):
            samples[...] = original
        encoder.encode(replace(picture), facts)


class _PartEncoder:
    """Its packets are numbered by the frames of the whole file.

    x264 and x265 would encode a part's last frames about 3 dB worse than in a single pass, and x264 its first keyframe
    too. So they are shown the frames that follow, and x264 a few repeats of the first before it. Those lie beyond
    keyframes, so their packets can be dropped.
    """

    def __init__(
        self, encoding: TrackEncoding, cutting: Cutting, part: Part, change: PictureChange, file: BinaryIO
    ) -> None:
        self._change, self.file, self._first_frame = change, file, part.first_frame
        self._looks_ahead = cutting.encoder in LOOK_AHEAD
        self._lead_in = _X264_LEAD_IN if cutting.encoder.startswith("libx264") and part.first_frame else ()
        self._shown = self._frames = self._packets = 0
        self._context = new_encoder(encoding)
        if headers_digest(self._context.extradata) != cutting.headers_digest:
            raise IndivisibleError("the workers' encoders differ")

    @property
    def wants_to_see_on(self) -> bool:
        return self._looks_ahead and self._packets < self._frames

    def encode(self, picture: Picture, facts: FrameFacts) -> None:
        self._change(picture)
        write_record(self.file, facts)
        frame = picture.frame
        frame_types = (*self._lead_in, frame.pict_type) if not self._frames else (frame.pict_type,)
        self._frames += 1
        for frame_type in frame_types:
            frame.pict_type = frame_type
            self.show(frame)

    def show(self, frame: av.VideoFrame) -> None:
        frame.pts, frame.duration, frame.time_base = self._shown, 1, self._context.time_base
        self._shown += 1
        self._keep(self._context.encode(frame))

    def finish(self) -> None:
        if self._packets < self._frames or not self._looks_ahead:
            self._keep(self._context.encode(None))

    def _keep(self, encoded: list[av.Packet]) -> None:
        shift = self._first_frame - len(self._lead_in)
        for packet in encoded:
            packet.pts = number = (packet.pts or 0) + shift
            packet.dts = None if packet.dts is None else packet.dts + shift
            if 0 <= number - self._first_frame < self._frames:
                write_record(self.file, packet)
                self._packets += 1
