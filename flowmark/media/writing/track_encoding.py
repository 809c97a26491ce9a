"""Choosing and opening an encoder that loses nothing of a video track."""

import struct
from dataclasses import dataclass, replace

import av
from av.codec.context import Flags
from av.container import OutputContainer
from av.video.frame import PictureType
from av.video.reformatter import ColorRange

from flowmark.media.containers.kinds import ContainerKind
from flowmark.media.errors import UnfitError, check_memory
from flowmark.media.planes import SampleLayout, is_full_range, layout_of
from flowmark.media.scheduling import codec_threads, open_encoder
from flowmark.media.writing.encoders import ENCODERS, Encoder, Encoding, encoders_for
from flowmark.media.writing.source_track import SourceTrack

_THREAD_POOL_PARAMS = {"libx265": "pools", "libsvtav1": "lp"}  # Their pools ignore FFmpeg's thread count.
_PROGRESSIVE, _TOP_FIELD_FIRST, _BOTTOM_FIELD_FIRST = 1, 2, (3, 5)
_UNSPECIFIED, _IDENTITY_MATRIX = 2, 0
_MOST_MPEG_B_FRAMES = 3
_ENCODER_FRAMES = 8  # An encoder needs at least this many times a decoder's memory.
_PRORES_BITS = 10  # All that the encoder takes, though ProRes 4444 decodes to 12.


@dataclass(frozen=True)
class TrackEncoding:
    """How one track is encoded."""

    track: SourceTrack
    encoder: Encoder
    settings: Encoding
    kind: ContainerKind

    @property
    def keeps_gops(self) -> bool:
        """MPEG-2 keeps each frame's type, so that the source's GOP timecodes fit the new GOPs as they are."""
        return self._stays_mpeg2 and not self.settings.keyframe_seconds

    @property
    def _stays_mpeg2(self) -> bool:
        return self.encoder.name == self.track.codec == "mpeg2video"

    def frame_type(self, frame: av.VideoFrame, seconds: float, previous_seconds: float) -> int:
        """What to ask of the encoder for a frame of the source. Times count from the track's first frame."""
        if self.settings.keyframe_seconds:
            return PictureType.I if self.settings.starts_interval(seconds, previous_seconds) else PictureType.NONE
        if self.keeps_gops:
            return frame.pict_type
        return PictureType.I if frame.key_frame and self.track.chose_keyframes else PictureType.NONE

    def pixel_format(self, frame: av.VideoFrame) -> str | None:
        """The smallest of the encoder's formats that holds the frame's samples."""
        held = layout_of(frame.format.name)
        if self.encoder.name == "prores_ks" and self.track.codec == "prores":
            held = replace(held, bits=_PRORES_BITS)
        stored = self.track.stream.codec_context.pix_fmt or frame.format.name
        offered = av.Codec(self.encoder.name, "w").video_formats
        names = [stored, frame.format.name] if offered is None else [each.name for each in offered]
        fitting = [name for name in names if _holds(name, held, frame)]
        return min(
            fitting,
            key=lambda name: (layout_of(name) != held, name != stored, av.VideoFormat(name).bits_per_pixel),
            default=None,
        )

    def describe(self, context: av.VideoCodecContext, frame: av.VideoFrame) -> None:
        """State the size, shape, colours and field order of `frame`, to an encoder or to the container."""
        context.width, context.height = frame.width, frame.height
        context.pix_fmt = self.pixel_format(frame)
        context.framerate = self.track.rate
        if self.track.stream.sample_aspect_ratio:
            context.sample_aspect_ratio = self.track.stream.sample_aspect_ratio
        context.color_primaries, context.color_trc = frame.color_primaries, frame.color_trc
        context.color_range = ColorRange.JPEG if is_full_range(frame) else frame.color_range
        if layout_of(frame.format.name).family == "rgb":
            context.colorspace = _IDENTITY_MATRIX
        else:
            context.colorspace = frame.colorspace or _UNSPECIFIED
        order = self.track.stream.codec_context.field_order
        context.field_order = _TOP_FIELD_FIRST if frame.interlaced_frame and order <= _PROGRESSIVE else order

    def configure(self, context: av.VideoCodecContext, frame: av.VideoFrame, *, global_header: bool) -> None:
        """Set up an encoder for frames like `frame`. Its timestamps are frame numbers."""
        self.describe(context, frame)
        context.time_base = 1 / self.track.rate
        context.bit_rate = 0
        context.thread_type = "AUTO"
        if global_header:
            context.flags |= Flags.global_header
        params = _hdr_params(frame, self.encoder.name)
        if threads := codec_threads(live=self.track.is_live):
            context.thread_count = threads
            if self.encoder.name in _THREAD_POOL_PARAMS:
                params[_THREAD_POOL_PARAMS[self.encoder.name]] = str(threads)
        if context.field_order > _PROGRESSIVE and "interlacing" in self.encoder.carries:
            context.flags |= Flags.interlaced_dct | Flags.interlaced_me
            if context.field_order in _BOTTOM_FIELD_FIRST:
                params["bff"] = "1"  # x264 would learn it from the frames only after its first.
        given_keyframes = self.track.chose_keyframes or bool(self.settings.keyframe_seconds)
        options = self.settings.options(self.encoder, params, given_keyframes=given_keyframes, live=self.track.is_live)
        options |= self._profile(layout_of(context.pix_fmt or ""), context.field_order > _PROGRESSIVE)
        if self.keeps_gops:
            options["bf"] = str(_MOST_MPEG_B_FRAMES)
        if self._stays_mpeg2 and (limit := self.track.headers.rate_limit) and not self.settings.bitrate:
            options |= limit.encoder_options(frame.width * frame.height * self.track.rate)
        if self.kind.muxer == "avi":  # It has no presentation times to undo reordering with.
            options["bf"] = "0"
        context.options = options

    def _profile(self, layout: SampleLayout, interlaced: bool) -> dict[str, str]:
        """For the mastering codecs, a profile of high quality: lower ones would spoil the picture and the mark."""
        full_chroma = layout.chroma_step == (1, 1)
        if self.encoder.name == "prores_ks":
            extra_quality = self.track.stream.codec_context.codec_tag == "ap4x"
            return {"profile": "4444xq" if extra_quality else "4444" if full_chroma else "hq"}
        if self.encoder.name == "dnxhd" and interlaced:  # DNxHR has no interlacing.
            return {"profile": "dnxhd", "b": "185M"}
        if self.encoder.name == "dnxhd":
            return {"profile": "dnxhr_444" if full_chroma else "dnxhr_hqx" if layout.bits > 8 else "dnxhr_hq"}
        return {}

    def shortcoming(self) -> str | None:
        """Why this encoder will not do, if it will not."""
        frame, carries = self.track.first.frame, self.encoder.carries
        if unmet := self.settings.unmet_by(self.encoder):
            return unmet
        if self.encoder.name not in av.codecs_available:
            return "is not in this build of FFmpeg"
        if self.pixel_format(frame) is None:
            return f"cannot hold {frame.format.name} samples"
        if layout_of(frame.format.name).alpha and "vpx" in self.encoder.name and self.kind.demuxer != "matroska":
            return f"cannot hold alpha in {self.kind.suffix}"
        if "A53_CC" in frame.side_data and "captions" not in carries:
            return "cannot hold the captions"
        if frame.interlaced_frame and "interlacing" not in carries and self.encoder.codec != self.track.codec:
            return "cannot hold interlaced frames"
        if self.track.pixel_aspect != 1 and "pixel aspect" not in carries | self.kind.holds:
            return f"cannot hold the pixel aspect ratio in {self.kind.suffix}"
        failures = []

        def add_stream(trial: OutputContainer) -> None:
            context = trial.add_stream(self.encoder.name, self.track.rate).codec_context
            assert isinstance(context, av.VideoCodecContext)
            self.configure(context, frame, global_header=False)
            try:
                open_encoder(context)
            except av.FFmpegError as error:
                check_memory(f"open {self.encoder.name}", _ENCODER_FRAMES * frame.width * frame.height)
                failures.append(
                    f"does not open here for {frame.width}x{frame.height} {context.pix_fmt}: {error.strerror}"
                )
                raise

        self.settings.options(self.encoder, {})  # A bad CRF is the user's to correct, not a reason to change codec.
        if self.kind.accepts(self.encoder.codec, add_stream):
            return None
        return failures[0] if failures else f"does not go in {self.kind.suffix}"


def choose_encoding(track: SourceTrack, kind: ContainerKind, settings: Encoding) -> TrackEncoding:
    """The codec asked for; else the source's own; else the container's first that keeps the pixel format."""
    own = encoders_for(settings.codec or track.codec) if settings.codec or track.keep_codec else []
    others = [] if settings.codec else [ENCODERS[name] for name in kind.encoders if ENCODERS[name] not in own]
    frame = track.first.frame

    def widens(candidate: TrackEncoding) -> bool:
        name = candidate.pixel_format(frame)
        return candidate.encoder not in own and (name is None or layout_of(name) != layout_of(frame.format.name))

    reasons = []
    for candidate in sorted((TrackEncoding(track, encoder, settings, kind) for encoder in own + others), key=widens):
        reason = candidate.shortcoming()
        if reason is None:
            return candidate
        reasons.append(f"{candidate.encoder.name} {reason}")
    raise UnfitError(f"video track {track.stream.index} ({'; '.join(reasons)})")


def _hdr_params(frame: av.VideoFrame, encoder: str) -> dict[str, str]:
    """Mastering display and content light level, as settings for x264, x265 or SVT-AV1, which ignore the frame's."""
    params = {}
    mastering = frame.side_data.get("MASTERING_DISPLAY_METADATA")
    if mastering is not None:
        *terms, has_primaries, has_luminance = struct.unpack("22i", bytes(mastering))
        if has_primaries and has_luminance:
            *xy, darkest, brightest = (top / (bottom or 1) for top, bottom in zip(terms[::2], terms[1::2], strict=True))
            if encoder == "libsvtav1":
                numbers = [f"{value:.5f}" for value in (*xy, brightest, darkest)]
            else:
                numbers = [str(round(value * 50000)) for value in xy]
                numbers += [str(round(value * 10000)) for value in (brightest, darkest)]
            key = "master-display" if encoder == "libx265" else "mastering-display"
            params[key] = "G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({8},{9})".format(*numbers)
    light = frame.side_data.get("CONTENT_LIGHT_LEVEL")
    if light is not None:
        key = {"libx265": "max-cll", "libsvtav1": "content-light"}.get(encoder, "cll")
        params[key] = "{},{}".format(*struct.unpack("2I", bytes(light)))
    return params


def _holds(name: str, held: SampleLayout, frame: av.VideoFrame) -> bool:
    described = av.VideoFormat(name)
    if described.has_palette or not described.components or any(each.bits < 8 for each in described.components):
        return False
    if name.startswith("yuvj") and not is_full_range(frame):
        return False
    layout = layout_of(name)
    return (
        layout.family == held.family
        and layout.bits >= held.bits
        and layout.alpha >= held.alpha
        and all(step <= limit for step, limit in zip(layout.chroma_step, held.chroma_step, strict=True))
    )
