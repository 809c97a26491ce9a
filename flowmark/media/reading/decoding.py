"""From a container to packets, and from one track's packets to pictures, with damage reported."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import cast

import av
from av.codec import Capabilities
from av.codec.context import Flags
from av.container import InputContainer

from flowmark.errors import DamagedMediaError, InputError
from flowmark.media.errors import check_memory
from flowmark.media.orientation import Orientation
from flowmark.media.picture import Picture
from flowmark.media.planes import addressable
from flowmark.media.reading.damage import check_structure
from flowmark.media.reading.source import Source, format_name
from flowmark.media.reading.timing import Clock, Splices, frame_rate, time_base_of
from flowmark.media.scheduling import codec_threads

# FFmpeg's own VP8 and VP9 decoders drop WebM's alpha.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# Healthy joins of these restart the timestamps and get a packet flagged as corrupt.
_JOINABLE = ("mpegts", "mpeg")
# These show truncation only by running short of the duration in their header.
_DURATION_IN_HEADER = ("mxf", "asf")
_DURATION_SLACK_SECONDS = 1
_FIRST_PACKET_IF_NO_TRACK_LIST = {"mpeg": 0, "flv": 13}
_MOST_FAILURES_IN_A_ROW = 1000
# In these a healthy packet may show no frame, so a lost one is noticed only if frames are decoded one at a time.
_SKIP_FRAMES = ("vp8", "libvpx", "mpeg4", "theora")
_NEVER_BLANK, _BLANK_BYTES = ("h264", "hevc", "libdav1d", "vp8", "vp9"), 16
_THREADS = Capabilities.frame_threads | Capabilities.auto_threads


def open_with_every_track(source: Source) -> InputContainer:
    """Without a list of tracks, one that starts late, as DVD subtitles do, takes reading on, which a pipe cannot."""
    container = source.container()
    name = format_name(container)
    if name not in _FIRST_PACKET_IF_NO_TRACK_LIST or not source.seekable:
        return container
    searched = source.container(probesize=str(2**62), analyzeduration=str(2**62), fflags="+nobuffer-genpts")
    if _known_tracks(searched) == _known_tracks(container):
        searched.close()
        return container
    container.close()
    searched.seek(_FIRST_PACKET_IF_NO_TRACK_LIST[name], unsupported_byte_offset=True)
    return searched


def _known_tracks(container: InputContainer) -> int:
    """Sound that was only glimpsed, in the search for the file's duration, has no sample rate and cannot be copied."""
    glimpsed = [each for each in container.streams.audio if each.codec_context and not each.codec_context.sample_rate]
    return len(container.streams) - len(glimpsed)


def packets(source: Source, container: InputContainer) -> Iterator[av.Packet]:
    """Every track's packets from the current position to the end, where the file's structure is checked."""
    name = format_name(container)
    splices = Splices()
    end_seconds = Fraction(0)
    for packet in _demuxed(source, container):
        if name in _JOINABLE:
            splices.straighten(packet)
        elif packet.is_corrupt:
            source.report_damage(f"a packet of track {packet.stream_index} is incomplete")
            continue
        if name in _DURATION_IN_HEADER:
            end_seconds = max(end_seconds, ((packet.dts or 0) + (packet.duration or 0)) * packet.time_base)
        yield packet
    promised_seconds = (container.duration or 0) / av.time_base
    if name in _DURATION_IN_HEADER and end_seconds < promised_seconds - _DURATION_SLACK_SECONDS:
        source.report_damage(f"it ends after {float(end_seconds):.1f} of {promised_seconds:.1f} seconds")
    check_structure(source, container)


def _demuxed(source: Source, container: InputContainer) -> Iterator[av.Packet]:
    """A demuxer that has failed looks for the next packet when it is asked again, or fails for ever."""
    failures = 0
    while failures < _MOST_FAILURES_IN_A_ROW:
        try:
            for packet in container.demux():
                if packet.size:
                    failures = 0
                    yield packet
                elif (packet.pos, packet.pts, packet.dts) == (None, None, None):
                    break  # PyAV ends with an empty packet for each track, and trips over any track that began late.
            return
        except av.FFmpegError as error:
            check_memory(f"read {source.name}")
            source.report_damage(f"part of it cannot be read ('{error.strerror}')")
            failures += 1


class TrackDecoder:
    """Decodes one video track. Each frame's `pts` is left valid and greater than the one before."""

    def __init__(self, source: Source, stream: av.VideoStream, *, threads: int | None = None) -> None:
        if stream.codec_context is None:
            raise InputError(f"{source.name}: there is no decoder for the codec of video track {stream.index}")
        source.check_size(stream.codec_context.width, stream.codec_context.height)
        self.source = source
        self.stream = stream
        self.frames = 0
        self.clock = Clock(1 / (frame_rate(stream) * time_base_of(stream)))
        self._context = _decoder(stream)
        self._works_ahead = self._context.name not in _SKIP_FRAMES and bool(self._context.codec.capabilities & _THREADS)
        self._context.thread_type = "AUTO" if self._works_ahead else "SLICE"
        self._context.thread_count = threads or codec_threads()
        if source.damage is not None:
            self._context.flags |= Flags.output_corrupt
            if self._context.name == "libdav1d":  # With several frames in flight, it jams at the first error.
                self._context.options = {"max_frame_delay": "1"}
        self._pixels = stream.codec_context.width * stream.codec_context.height
        self._pixel_aspect = float(stream.sample_aspect_ratio or 1)
        self._orientation = Orientation()
        self._first_pts: int | None = None
        self._keyframe: av.Packet | None = None
        self._sought = False
        self._decoder_delay = 0
        self._damaged = False  # Since the last keyframe.
        self._awaited_pts: int | None = None  # Of the latest frame that went into the decoder and has not come out.

    def pictures(self, all_packets: Iterator[av.Packet]) -> Iterator[Picture]:
        try:
            for packet in all_packets:
                if packet.stream_index == self.stream.index:
                    yield from self.decode(packet)
        except DamagedMediaError:
            if not self._damaged:  # The file gave out, and the decoder still holds good frames.
                with suppress(DamagedMediaError):
                    yield from self._decoded(None)
            raise
        yield from self.finish()

    def restart(self) -> None:
        """Forget the past after a seek."""
        self._context.flush_buffers()
        self.clock = Clock(self.clock.step)
        self._keyframe = self._awaited_pts = None
        self._sought = True

    def decode(self, packet: av.Packet) -> Iterator[Picture]:
        if self._context.name in _NEVER_BLANK and not any(memoryview(packet)[:_BLANK_BYTES]):
            self._report_damage()  # A hole, which the parser would hide by taking it for no keyframe, or for padding.
            return
        # Captures and seeks can begin with frames that are predicted from ones we do not have.
        if self._keyframe is None:
            if not packet.is_keyframe:
                return
            self._keyframe = packet
        elif self._sought and packet.pts is not None and packet.pts < (self._keyframe.pts or 0):
            return
        if packet.pts is not None and not packet.is_discard:
            self._awaited_pts = packet.pts if self._awaited_pts is None else max(packet.pts, self._awaited_pts)
        yield from self._decoded(packet)

    def finish(self) -> Iterator[Picture]:
        yield from self._decoded(None)
        if not self.frames:
            self._check_memory()
            raise self.source.damaged(f"video track {self.stream.index} has no frame that can be decoded")
        # PyAV drops an error, and the frames behind it, that follows good frames out of the decoder's threads.
        if self._awaited_pts is not None and self._works_ahead:
            self._report_damage()

    def _decoded(self, packet: av.Packet | None) -> Iterator[Picture]:
        try:
            frames = self._context.decode(packet)
        except av.FFmpegError:
            self._report_damage()
            return
        for frame in frames:
            if packet and self._context.name in _ALPHA_DECODERS.values():  # They flag no frame, and hold none back.
                frame.key_frame = packet.is_keyframe  # type: ignore[misc]
            if frame.is_corrupt:
                self._report_damage()
            elif frame.key_frame:
                self._damaged = False
            # A second field has a packet and a time of its own, but no frame.
            if frame.interlaced_frame or frame.pts in (None, self._awaited_pts):
                self._awaited_pts = None
            yield self._picture(frame)

    def _report_damage(self) -> None:
        self._check_memory()
        if not self._damaged:
            self._damaged = True
            self.source.report_damage(f"video track {self.stream.index} is broken after {self.frames} frames")

    def _check_memory(self) -> None:
        check_memory(f"decode {self.source.name}", self._pixels)

    def _picture(self, frame: av.VideoFrame) -> Picture:
        self.source.check_size(frame.width, frame.height)
        given = frame.best_effort_timestamp
        if self._first_pts is None:
            self._orientation = Orientation.of_frame(frame)
            if given is not None and self._keyframe and format_name(self.stream.container) == "avi":
                # AVI has only decoding times, which are late by the decoder's reordering when the frame comes out.
                self._decoder_delay = given - (self._keyframe.dts or 0)
        frame.pts = pts = self.clock.stamp(None if given is None else given - self._decoder_delay)
        frame.time_base = time_base_of(self.stream)
        if self._first_pts is None:
            self._first_pts = pts
        self.frames += 1
        seconds = float((pts - self._first_pts) * frame.time_base)
        return Picture(addressable(frame), seconds, self._orientation, self._pixel_aspect, self._damaged)


def _decoder(stream: av.VideoStream) -> av.VideoCodecContext:
    native = stream.codec_context
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    if native.name in _ALPHA_DECODERS and tags.get("alpha_mode") == "1":
        context = cast(av.VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[native.name], "r"))
        context.color_primaries, context.color_trc = native.color_primaries, native.color_trc
        return context
    if native.name in ("hevc", "mjpeg", "prores"):  # These skip what they cannot decode, and flag nothing.
        native.options = {"err_detect": "explode"}
    return native
