"""Encoding one video track into the output, with the source's timestamps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import av
from av.codec.context import Flags
from av.container import OutputContainer
from av.packet import PacketSideData, packet_sidedata_type_from_literal

from flowmark.errors import FlowMarkError, InputError
from flowmark.media.orientation import display_matrix
from flowmark.media.picture import Picture
from flowmark.media.reading.timing import shown_duration, time_base_of
from flowmark.media.scheduling import open_encoder
from flowmark.media.writing import mpeg2
from flowmark.media.writing.playback import Playback
from flowmark.media.writing.track_encoding import TrackEncoding

_UNKNOWN_LEVEL = -99
_MAX_REORDERING = 64
_PULLDOWN_JITTER = 0.25  # In frames. It is a fifth in 2:3 pulldown.
_HEVC_TAGS = ("hvc1", "hev1", "dvh1", "dvhe")
_DOLBY_RPU_START = b"\0\0\0\1\x7c\x01"  # An HEVC start code and the header of NAL unit type 62.


@dataclass(frozen=True)
class FrameFacts:
    """All that the container needs of a source's frame, beside its packet."""

    pts: int
    duration: int
    is_keyframe: bool
    side_data: tuple[str, ...]
    dolby_vision: bytes

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "FrameFacts":
        rpu, kinds = frame.side_data.get("DOVI_RPU_BUFFER"), tuple(kind.name for kind in frame.side_data)
        return cls(frame.pts or 0, frame.duration, frame.key_frame, kinds, b"" if rpu is None else bytes(rpu))


@dataclass(frozen=True)
class _Pending:
    pts: int
    duration: int
    dolby_vision: bytes
    gop_timecode: int | None


class TrackWriter:
    """The encoder sees frame numbers, since several refuse a container's clock; packets get the real times back."""

    def __init__(
        self, output: OutputContainer, encoding: TrackEncoding, watch: Callable[[Picture], None] | None = None
    ) -> None:
        """`watch` is shown each picture as it decodes from the new packets."""
        self.encoding = encoding
        self.side_data: set[str] = set()  # The kinds that any of the source's frames had.
        self._output, self._watch = output, watch
        track, frame = encoding.track, encoding.track.first.frame
        rate = track.rate
        self._time_base = time_base_of(track.stream)
        self._step = max(1, round(1 / (rate * self._time_base)))
        self._pending: dict[int, _Pending] = {}
        self._taken: list[av.Packet] = []  # Held back, since the track's last packet is timed differently.
        self._frames = self._packets = 0
        self._gop_timecodes = iter(
            track.headers.gop_timecodes if encoding.keeps_gops and track.headers.is_whole else ()
        )
        self._first_pts = frame.pts or 0
        self._seconds = 0.0  # Of the latest frame, since the first.
        self._last_dts: int | None = None
        self._lead = 0  # How long before the first frame is shown decoding starts.
        self._shape = (frame.width, frame.height, frame.format.name)
        self._headers_changed = self._announce_headers = False

        same_codec = encoding.encoder.codec == track.codec
        self.keeps_dolby_vision = same_codec and track.codec == "hevc"
        strands_dolby_vision = "DOVI_METADATA" in frame.side_data and not self.keeps_dolby_vision
        if (
            same_codec
            and encoding.pixel_format(frame) == track.stream.codec_context.pix_fmt
            and not strands_dolby_vision
        ):
            # Only a stream made from a template inherits the container's HDR, cropping, stereo and 360-degree data.
            self.stream = output.add_stream_from_template(track.stream, opaque=True)
            self._context = self._new_encoder(frame)
            self._describe_encoder()
        else:
            self.stream = cast(av.VideoStream, output.add_stream(encoding.encoder.name, rate))
            self._context = self.stream.codec_context
            encoding.configure(self._context, frame, global_header=False)
            open_encoder(self._context)
        self._playback = self._new_playback()
        self.stream.set_display_matrix(display_matrix(frame))
        self.stream.time_base = self._time_base
        if "uneven timing" not in encoding.kind.holds:
            self.stream.time_base = 1 / rate
        if encoding.encoder.codec == "hevc" and encoding.kind.demuxer == "mov":
            tag = track.stream.codec_context.codec_tag
            self.stream.codec_context.codec_tag = tag if tag in _HEVC_TAGS else "hvc1"  # Apple's players need hvc1.

    def write(self, frame: av.VideoFrame) -> None:
        shape = (frame.width, frame.height, frame.format.name)
        if shape != self._shape:
            self._restart(frame)
            self._shape = shape
        number = self._frames
        self.expect(FrameFacts.of(frame))
        previous, self._seconds = self._seconds, float(((frame.pts or 0) - self._first_pts) * self._time_base)
        frame.pts, frame.duration, frame.time_base = number, 1, self._context.time_base
        frame.pict_type = self.encoding.frame_type(frame, self._seconds, previous)
        self._output.mux(self._timed(self._encoded(frame)))

    def expect(self, frame: FrameFacts) -> None:
        """Note the next frame in display order."""
        self.side_data.update(frame.side_data)
        dolby_vision = _DOLBY_RPU_START + frame.dolby_vision if frame.dolby_vision and self.keeps_dolby_vision else b""
        gop_timecode = next(self._gop_timecodes, None) if frame.is_keyframe else None
        pts, duration = frame.pts, frame.duration if frame.duration > 1 else self._step
        if self.encoding.track.film_rate:
            pts, duration = self._on_film_beat(pts), self._step
        duration = shown_duration(self.encoding.track.stream, pts, duration)
        self._pending[self._frames] = _Pending(pts, duration, dolby_vision, gop_timecode)
        self._frames += 1

    def take(self, packet: av.Packet) -> None:
        """In place of `write`: an expected frame's packet, from another encoder that has the same `headers`."""
        self._output.mux(self._timed(self._taken))
        self._taken = [packet]

    @property
    def headers(self) -> bytes:
        return self._context.extradata or b""

    def finish(self) -> None:
        last_packets = self._timed(self._taken or self._encoded(None))
        if last_packets and self.encoding.kind.demuxer == "mov" and not self.encoding.kind.streamed:
            self._span_whole_track(last_packets[-1])
        self._output.mux(last_packets)
        if self._packets != self._frames:
            raise FlowMarkError(f"{self.encoding.encoder.name} returned {self._packets} of {self._frames} frames")

    def _encoded(self, frame: av.VideoFrame | None) -> list[av.Packet]:
        packets = self._context.encode(frame)
        if self._playback:
            self._playback.play(packets if frame else [*packets, None])
        return packets

    def _new_playback(self) -> Playback | None:
        return Playback(self._context, self.encoding.track.first.orientation, self._watch) if self._watch else None

    def _on_film_beat(self, pts: int) -> int:
        """Pulldown shows frames for two fields and three in turn. Without its flags they must come evenly."""
        step = 1 / (self.encoding.track.rate * self._time_base)
        beats = (pts - self._first_pts) / step
        return self._first_pts + round(round(beats) * step) if abs(beats - round(beats)) < _PULLDOWN_JITTER else pts

    def _new_encoder(self, frame: av.VideoFrame) -> av.VideoCodecContext:
        context = cast(av.VideoCodecContext, av.CodecContext.create(self.encoding.encoder.name, "w"))
        global_header = bool(self.stream.codec_context.flags & Flags.global_header)
        self.encoding.configure(context, frame, global_header=global_header)
        open_encoder(context)
        return context

    def _describe_encoder(self) -> None:
        stated, encoder = self.stream.codec_context, self._context
        self.encoding.describe(stated, self.encoding.track.first.frame)
        stated.extradata = encoder.extradata
        stated.codec_tag = encoder.codec_tag
        stated.reorder_depth = encoder.reorder_depth
        stated.bit_rate = encoder.bit_rate or 0
        stated.level = _UNKNOWN_LEVEL
        if encoder.profile:
            stated.profile = encoder.profile

    def _restart(self, frame: av.VideoFrame) -> None:
        """Encoders work at one size and format, so a change gets a new one."""
        encoder = self.encoding.encoder
        if "size changes" not in encoder.carries or self.encoding.pixel_format(frame) is None:
            raise InputError(
                f"the video changes to {frame.width}x{frame.height} {frame.format.name} at frame {self._frames}, "
                f"which {encoder.name} cannot follow; choose the codec h264, hevc or vp9"
            )
        self._output.mux(self._timed(self._encoded(None)))
        self._context = self._new_encoder(frame)
        self._playback = self._new_playback()
        self._headers_changed = self._announce_headers = encoder.codec in ("h264", "hevc")

    def _timed(self, encoded: list[av.Packet]) -> list[av.Packet]:
        timed = []
        for packet in encoded:
            number = packet.pts or 0
            decoding_number = number if packet.dts is None else packet.dts
            if not 0 <= number - decoding_number <= _MAX_REORDERING:  # x265 leaves it unset in the shortest clips.
                decoding_number = self._packets - self._context.reorder_depth
            pending = self._pending[number]
            dts = self._decoding_time(decoding_number)
            if not self._packets:
                self._lead = pending.pts - dts
            if pending.gop_timecode is not None:
                mpeg2.set_gop_timecode(packet, pending.gop_timecode)
            packet = self._with_units(packet, pending.dolby_vision)
            packet.pts, packet.dts, packet.duration = pending.pts, dts, pending.duration
            packet.time_base, packet.stream = self._time_base, self.stream
            timed.append(packet)
            self._pending.pop(number - 2 * _MAX_REORDERING, None)
            self._packets += 1
        return timed

    def _span_whole_track(self, last: av.Packet) -> None:
        """MP4 measures a track in decoding times, which trail by a varying amount when the frame rate varies."""
        final = self._pending[self._frames - 1]
        last.dts = dts = max(last.dts or 0, (last.pts or 0) - self._lead)
        last.duration = max(1, final.pts + final.duration - self._lead - dts)

    def _decoding_time(self, number: int) -> int:
        if number in self._pending:
            dts = self._pending[number].pts
        else:  # Reordering makes decoding start before the first frame is shown.
            earliest = min(self._pending)
            dts = self._pending[earliest].pts - (earliest - number) * self._step
        self._last_dts = dts if self._last_dts is None else max(dts, self._last_dts + 1)
        return self._last_dts

    def _with_units(self, packet: av.Packet, trailing: bytes) -> av.Packet:
        """Adds the NAL units that the encoder does not write: changed parameter sets, and Dolby Vision."""
        headers = self.headers if self._headers_changed and packet.is_keyframe else b""
        if not headers and not trailing:
            return packet
        data = headers + bytes(packet) + trailing
        extended = av.Packet(len(data))
        extended.update(data)
        extended.is_keyframe = packet.is_keyframe
        if self._announce_headers and self.encoding.kind.demuxer == "mov":
            kind = packet_sidedata_type_from_literal("new_extradata")
            announcement = PacketSideData(kind, len(headers))  # type: ignore[call-arg]
            announcement.update(headers)
            extended.set_sidedata(announcement)
        self._announce_headers = False
        return extended
