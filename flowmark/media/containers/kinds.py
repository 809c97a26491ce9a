"""The video containers that can be written, and what each can hold."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import av
from av.container import OutputContainer

_H26X = ("libx264", "libx264rgb", "libx265")


@dataclass(frozen=True)
class ContainerKind:
    suffix: str
    muxer: str
    demuxer: str
    encoders: tuple[str, ...]  # In order of preference, for when the source's own codec cannot stay.
    # Of: rotation, pixel aspect, chapters, attachments, cover art, uneven timing.
    holds: frozenset[str] = frozenset()
    options: dict[str, str] = field(default_factory=dict)
    only_codecs: frozenset[str] | None = None  # For a muxer that accepts anything, and writes it as nameless data.
    streamed: bool = False  # It is sent as it is written, so nothing can be changed afterwards.

    def accepts(self, codec: str, add_stream: Callable[[OutputContainer], object]) -> bool:
        """Whether the muxer writes a header for the stream. Its own list of codecs is incomplete both ways."""
        if self.only_codecs is not None and codec not in self.only_codecs:
            return False
        trial = av.open(io.BytesIO(), "w", format=self.muxer, metadata_errors="surrogateescape")
        try:
            add_stream(trial)
            trial.start_encoding()
        except (ValueError, av.FFmpegError):
            return False
        finally:
            with suppress(av.FFmpegError):  # Some muxers object to ending a file that has no packets.
                trial.close()
        return True


_UNEVEN = frozenset({"uneven timing"})
_RICH = _UNEVEN | {"rotation", "pixel aspect", "chapters"}
_MP4 = ContainerKind(
    ".mp4",
    "mp4",
    "mov",
    (*_H26X, "libvpx-vp9"),
    _RICH | {"cover art"},
    {"strict": "unofficial"},  # Or Dolby Vision, 360-degree and stereo descriptions are left out.
)
_TS = ContainerKind(
    ".ts",
    "mpegts",
    "mpegts",
    _H26X,
    _UNEVEN,
    {"mpegts_copyts": "1"},
    frozenset(
        {"h264", "hevc", "mpeg2video", "mpeg4", "aac", "aac_latm", "ac3", "eac3", "dts", "truehd", "mp2", "mp3"}
        | {"opus", "s302m", "dvb_subtitle", "dvb_teletext", "klv", "timed_id3", "smpte_2038"}
    ),
)
_M2TS = replace(
    _TS,
    suffix=".m2ts",
    options=_TS.options | {"mpegts_m2ts_mode": "1"},
    only_codecs=frozenset(
        {"h264", "hevc", "mpeg2video", "ac3", "eac3", "dts", "truehd", "pcm_bluray", "hdmv_pgs_subtitle"}
    ),
)
# Matroska can keep the audio that primes a decoder before time zero; by default every track would be delayed for it.
_UNSHIFTED = {"avoid_negative_ts": "disabled"}
_MKV = ContainerKind(
    ".mkv", "matroska", "matroska", (*_H26X, "libvpx-vp9", "ffv1"), _RICH | {"cover art", "attachments"}, _UNSHIFTED
)
_MPG = ContainerKind(".mpg", "vob", "mpeg", ("mpeg2video", "libx264"), _UNEVEN)

CONTAINERS = {
    kind.suffix: kind
    for kind in (
        _MP4,
        _MKV,
        ContainerKind(".mov", "mov", "mov", (*_H26X, "prores_ks", "png", "ffv1"), _RICH),
        ContainerKind(".webm", "webm", "matroska", ("libvpx-vp9", "libsvtav1"), _RICH, _UNSHIFTED),
        replace(_MP4, suffix=".m4v"),
        replace(_MP4, suffix=".3gp", muxer="3gp"),
        _TS,
        _M2TS,
        replace(_M2TS, suffix=".mts"),
        _MPG,
        replace(_MPG, suffix=".mpeg"),
        replace(_MPG, suffix=".vob", muxer="dvd", encoders=("mpeg2video",)),
        ContainerKind(".avi", "avi", "avi", ("libx264", "libx264rgb", "ffv1")),
        ContainerKind(".mxf", "mxf", "mxf", ("libx264", "ffv1")),
        ContainerKind(".flv", "flv", "flv", ("libx264",), _UNEVEN),
        ContainerKind(".wmv", "asf", "asf", ("wmv2", "libx264"), _UNEVEN | {"chapters"}),
        ContainerKind(".ivf", "ivf", "ivf", ("libvpx-vp9", "libsvtav1"), _UNEVEN),
    )
}


def _streamed(kind: ContainerKind, **options: str) -> ContainerKind:
    return replace(kind, options=kind.options | {"flush_packets": "1"} | options, streamed=True)


STREAMS = {
    kind.suffix: kind
    for kind in (
        _streamed(_MKV, cluster_time_limit="200"),
        _streamed(CONTAINERS[".webm"], cluster_time_limit="200"),
        _streamed(_TS),
        _streamed(
            replace(_MP4, holds=_RICH),
            movflags="frag_keyframe+delay_moov+default_base_moof+skip_trailer",
            frag_duration="200000",
        ),
    )
}
