"""From a container to packets, and from one track's packets to pictures, with damage reported."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import cast

import av
from av.container import InputContainer

from flowmark.errors import InputError
from flowmark.media.orientation import Orientation
from flowmark.media.picture import Picture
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


def packets(source: Source, container: InputContainer) -> Iterator[av.Packet]:
    """Every track's packets from the current position to the end, where the file's structure is checked."""
    name = format_name(container)
    splices = Splices()
    end_seconds = Fraction(0)
    try:
        for packet in container.demux():
            if not packet.size:
                continue
            if name in _JOINABLE:
                splices.straighten(packet)
            elif packet.is_corrupt:
                raise source.damaged(f"a packet of track {packet.stream_index} is incomplete")
            if name in _DURATION_IN_HEADER:
                end_seconds = max(end_seconds, ((packet.dts or 0) + (packet.duration or 0)) * packet.time_base)
            yield packet
    except av.FFmpegError as error:
        raise source.damaged(f"reading stopped with '{error.strerror}'") from error
    promised_seconds = (container.duration or 0) / av.time_base
    if name in _DURATION_IN_HEADER and end_seconds < promised_seconds - _DURATION_SLACK_SECONDS:
        raise source.damaged(f"it ends after {float(end_seconds):.1f} of {promised_seconds:.1f} seconds")
    check_structure(source, container)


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
        self._context.thread_type = "AUTO"
        self._context.thread_count = threads or codec_threads()
        self._pixel_aspect = float(stream.sample_aspect_ratio or 1)
        self._orientation = Orientation()
        self._first_pts: int | None = None
        self._keyframe: av.Packet | None = None
        self._sought = False
        self._decoder_delay = 0

    def pictures(self, all_packets: Iterator[av.Packet]) -> Iterator[Picture]:
        try:
            for packet in all_packets:
                if packet.stream_index == self.stream.index:
                    yield from self.decode(packet)
        except InputError:
            yield from self._drain_before_error()
            raise
        yield from self.finish()

    def restart(self) -> None:
        """Forget the past after a seek."""
        self._context.flush_buffers()
        self.clock = Clock(self.clock.step)
        self._keyframe = None
        self._sought = True

    def decode(self, packet: av.Packet) -> Iterator[Picture]:
        # Captures and seeks can begin with frames that are predicted from ones we do not have.
        if self._keyframe is None:
            if not packet.is_keyframe:
                return
            self._keyframe = packet
        elif self._sought and packet.pts is not None and packet.pts < (self._keyframe.pts or 0):
            return
        yield from self._decoded(packet)

    def finish(self) -> Iterator[Picture]:
        yield from self._decoded(None)
        if not self.frames:
            raise self.source.damaged(f"video track {self.stream.index} has no frame that can be decoded")

    def _drain_before_error(self) -> Iterator[Picture]:
        """The good frames that the decoder still holds when the file gives out."""
        if self._keyframe is not None:
            with suppress(InputError):
                yield from self._decoded(None)

    def _decoded(self, packet: av.Packet | None) -> Iterator[Picture]:
        try:
            frames = self._context.decode(packet)
        except av.FFmpegError as error:
            raise self._undecodable() from error
        for frame in frames:
            if frame.is_corrupt:
                raise self._undecodable()
            yield self._picture(frame)

    def _undecodable(self) -> InputError:
        self._keyframe = None
        return self.source.damaged(f"video track {self.stream.index} cannot be decoded after {self.frames} frames")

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
        return Picture.from_frame(
            frame, seconds=seconds, orientation=self._orientation, pixel_aspect=self._pixel_aspect
        )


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
