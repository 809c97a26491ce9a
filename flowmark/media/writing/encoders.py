"""The video encoders, their visually transparent defaults, and the settings that a user may change."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import av

from flowmark.errors import InputError

PRESETS = ("ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow", "slower", "veryslow")
_BITRATES = range(1_000, 1_000_000_001)
_BUFFER_SECONDS = 2
_ROUNDING_SECONDS = 0.0005  # Matroska's times are whole milliseconds.


@dataclass(frozen=True)
class Encoder:
    name: str
    options: Mapping[str, str] = field(default_factory=dict)
    crf_option: str | None = None
    default_crf: int = 18
    crf_range: tuple[int, int] = (0, 51)
    preset_option: str | None = None
    presets: tuple[object, ...] = PRESETS  # The encoder's own word for each of PRESETS.
    lossless_options: Mapping[str, str] | None = None
    params_option: str | None = None  # Takes the library's own `key=value:...` settings.
    params: Mapping[str, str] = field(default_factory=dict)
    # What the bitstream can say, of: captions, interlacing, pixel aspect, size changes.
    carries: frozenset[str] = frozenset()
    crf_reversed: bool = False  # Its scale rises with quality.
    given_keyframes: Mapping[str, str] = field(default_factory=dict)  # Options to make keyframes only where told.
    bitrate_options: Mapping[str, str] | None = None  # What else a bit rate needs. None if it cannot keep to one.
    live_options: Mapping[str, str] = field(default_factory=dict)  # These two keep it from looking far ahead.
    live_params: Mapping[str, str] = field(default_factory=dict)
    live_bitrate_options: Mapping[str, str] | None = None  # If they differ.

    @property
    def codec(self) -> str:
        return av.Codec(self.name, "w").canonical_name


_RESIZES = frozenset({"size changes"})
_ASPECT = frozenset({"pixel aspect"})
_FIELDS = frozenset({"interlacing"})
_BROADCAST = _RESIZES | _ASPECT | _FIELDS | {"captions"}
_FINE_QUANTISER = {"qmin": "1", "qmax": "1", "lmin": "1", "mblmin": "1"}
_FREE_QUANTISER = {"qmin": "2", "qmax": "31", "lmin": "236", "mblmin": "236"}
_NEVER = str(2**30)
_LONGEST_MPEG_GOP = {"g": "600", "sc_threshold": _NEVER}


def _x264(name: str) -> Encoder:
    return Encoder(
        name,
        crf_option="crf",
        preset_option="preset",
        lossless_options={"qp": "0"},
        params_option="x264-params",
        carries=_BROADCAST,
        given_keyframes={"g": _NEVER, "sc_threshold": "0", "forced-idr": "1"},
        bitrate_options={},
        live_params={"rc-lookahead": "10", "sync-lookahead": "0"},
    )


def _vpx(name: str, options: Mapping[str, str], crf: int, lossless: Mapping[str, str] | None) -> Encoder:
    speeds = (8, 7, 6, 5, 4, 4, 2, 1, 0)
    encoder = Encoder(name, options, "crf", crf, (0, 63), "cpu-used", speeds, lossless, carries=_RESIZES)
    return replace(
        encoder,
        given_keyframes={"g": "9999", "keyint_min": "9999"},
        bitrate_options={"minrate": "{rate}"},
        live_options={"lag-in-frames": "0"},
    )


def _mpeg(name: str, carries: frozenset[str]) -> Encoder:
    return Encoder(
        name, _FINE_QUANTISER, carries=carries, given_keyframes=_LONGEST_MPEG_GOP, bitrate_options=_FREE_QUANTISER
    )


def _hardware(codec: str) -> list[Encoder]:
    carries = {"h264": _BROADCAST, "hevc": _BROADCAST - _FIELDS, "av1": _RESIZES}[codec]
    nvenc_presets = ("p1", "p1", "p2", "p3", "p3", "p4", "p5", "p6", "p7")
    qsv_presets = ("veryfast", "veryfast", *PRESETS[2:])
    amf_presets = ("speed",) * 4 + ("balanced",) * 2 + ("quality",) * 3
    nvenc = Encoder(f"{codec}_nvenc", {"rc": "vbr"}, "cq", 18, (1, 51), "preset", nvenc_presets)
    qsv = Encoder(f"{codec}_qsv", {}, "global_quality", 18, (1, 51), "preset", qsv_presets)
    amf = Encoder(f"{codec}_amf", {"rc": "qvbr"}, "qvbr_quality_level", 18, (1, 51), "quality", amf_presets)
    return [
        replace(nvenc, carries=carries, given_keyframes={"forced-idr": "1"}, bitrate_options={}),
        replace(qsv, carries=carries, given_keyframes={"forced_idr": "1"}, bitrate_options={}),
        replace(
            amf,
            carries=_RESIZES,
            given_keyframes={"forced_idr": "1"},
            crf_reversed=True,
            bitrate_options={"rc": "vbr_peak"},
        ),
    ]


ENCODERS = {
    encoder.name: encoder
    for encoder in (
        _x264("libx264"),
        _x264("libx264rgb"),
        Encoder(
            "libx265",
            {"a53cc": "1"},
            "crf",
            preset_option="preset",
            lossless_options={},
            params_option="x265-params",
            params={"log-level": "none"},
            carries=_BROADCAST - _FIELDS,
            given_keyframes={"forced-idr": "1", "x265-params": "keyint=-1:scenecut=0:open-gop=0"},
            live_params={"rc-lookahead": "10"},
            bitrate_options={},
        ),
        _vpx("libvpx-vp9", {"row-mt": "1"}, 15, {"lossless": "1"}),
        # VP8 treats the bit rate as a ceiling, and cannot combine hidden frames with alpha.
        _vpx("libvpx", {"b": "200M", "auto-alt-ref": "0"}, 6, None),
        Encoder(
            "libsvtav1",
            crf_option="crf",
            crf_range=(1, 63),
            preset_option="preset",
            presets=(12, 11, 10, 9, 9, 8, 6, 4, 2),
            params_option="svtav1-params",
            params={"mbr-overshoot-pct": "0"},  # It would pass a bit rate by half.
            carries=_RESIZES,
            given_keyframes={"svtav1-params": "keyint=-1"},
            bitrate_options={"b": "0", "crf": "10"},  # Only under a CRF does it take keyframes where it is told.
            live_params={"pred-struct": "1"},
            live_bitrate_options={},  # In that mode it would ignore a limit on a CRF.
        ),
        Encoder("prores_ks", {"vendor": "apl0"}, carries=_FIELDS),
        Encoder("dnxhd", carries=_FIELDS),
        Encoder("cfhd"),
        Encoder("dvvideo", carries=_ASPECT | _FIELDS),
        _mpeg("mpeg2video", _BROADCAST),
        _mpeg("mpeg1video", _ASPECT),
        _mpeg("mpeg4", _ASPECT | _FIELDS),
        _mpeg("wmv2", frozenset()),
        Encoder("mjpeg", _FINE_QUANTISER, carries=_ASPECT | _RESIZES),
        Encoder("ffv1", {"level": "3", "g": "1", "slicecrc": "1"}, lossless_options={}, carries=_ASPECT | _FIELDS),
        *(
            Encoder(name, lossless_options={})
            for name in ("huffyuv", "ffvhuff", "utvideo", "magicyuv", "png", "qtrle", "v210", "rawvideo")
        ),
        *(encoder for codec in ("h264", "hevc", "av1") for encoder in _hardware(codec)),
    )
}

# The software encoders of each codec that is not named like its encoder.
_BY_CODEC = {
    "h264": ("libx264", "libx264rgb"),
    "hevc": ("libx265",),
    "h265": ("libx265",),
    "av1": ("libsvtav1",),
    "vp9": ("libvpx-vp9",),
    "vp8": ("libvpx",),
    "prores": ("prores_ks",),
}


def encoders_for(codec: str) -> list[Encoder]:
    """By the name of a codec or of an encoder. Empty if we cannot encode it."""
    names = _BY_CODEC.get(codec.lower(), (codec.lower(),))
    return [ENCODERS[name] for name in names if name in ENCODERS]


@dataclass(frozen=True)
class Encoding:
    """How video is encoded. What is left out follows the source, or has a visually transparent default."""

    codec: str | None = None
    crf: float | None = None
    preset: str | None = None
    lossless: bool = False
    bitrate: int | None = None
    """Of each video track, in bits a second: both the aim and, over a buffer of two seconds, the limit."""
    keyframe_seconds: float | None = None

    def __post_init__(self) -> None:
        if self.codec is not None and not encoders_for(self.codec):
            raise InputError(f"unknown codec {self.codec!r}; choose from {', '.join([*_BY_CODEC, *ENCODERS])}")
        if self.preset is not None and self.preset not in PRESETS:
            raise InputError(f"unknown preset {self.preset!r}; choose from {', '.join(PRESETS)}")
        if self.crf is not None and self.lossless:
            raise InputError(f"a CRF ({self.crf:g}) and lossless encoding exclude each other; give one of them")
        if self.crf is not None and not 0 <= self.crf <= 63:
            raise InputError(f"CRF {self.crf:g} is out of range: 0 to 51 for H.264 and HEVC, up to 63 for VP9 and AV1")
        if self.bitrate is not None and (self.crf is not None or self.lossless):
            raise InputError("a bit rate excludes a CRF and lossless encoding; give one of the three")
        if self.bitrate is not None and not (isinstance(self.bitrate, int) and self.bitrate in _BITRATES):
            raise InputError(
                f"the bit rate must be a whole number of bits a second from 1k to 1000M, not {self.bitrate!r}"
            )
        if self.keyframe_seconds is not None and not 0 < self.keyframe_seconds < math.inf:
            raise InputError(f"the seconds between keyframes must be above 0, not {self.keyframe_seconds:g}")

    def starts_interval(self, seconds: float, previous_seconds: float) -> bool:
        """Whether a frame is the first at or after a multiple of `keyframe_seconds`, where segmenters look to cut."""
        interval = self.keyframe_seconds or math.inf
        return (seconds + _ROUNDING_SECONDS) // interval > (previous_seconds + _ROUNDING_SECONDS) // interval

    def unmet_by(self, encoder: Encoder) -> str | None:
        if self.lossless and encoder.lossless_options is None:
            return "has no lossless mode"
        if self.crf is not None and encoder.crf_option is None:
            return "has no CRF"
        if self.bitrate and encoder.bitrate_options is None:
            return "cannot keep to a bit rate"
        return None

    def options(
        self, encoder: Encoder, params: Mapping[str, str], *, given_keyframes: bool = False, live: bool = False
    ) -> dict[str, str]:
        """The options to open `encoder` with. `params` go to its library, if that takes any."""
        options = {**encoder.options, **(encoder.given_keyframes if given_keyframes else {})}
        params = {**encoder.params, **params}
        for_bitrate = encoder.bitrate_options
        if live:
            options, params = {**options, **encoder.live_options}, {**params, **encoder.live_params}
            for_bitrate = for_bitrate if encoder.live_bitrate_options is None else encoder.live_bitrate_options
        if self.lossless:
            options |= encoder.lossless_options or {}
            if encoder.name == "libx265":
                params["lossless"] = "1"
        elif rate := self.bitrate:
            options |= {"b": str(rate), "maxrate": str(rate), "bufsize": str(_BUFFER_SECONDS * rate)}
            options |= {name: value.format(rate=rate) for name, value in (for_bitrate or {}).items()}
        elif encoder.crf_option:
            crf = encoder.default_crf if self.crf is None else self.crf
            lowest, highest = encoder.crf_range
            if not lowest <= crf <= highest:
                raise InputError(f"CRF {crf:g} is out of range for {encoder.name}: {lowest} to {highest}")
            options[encoder.crf_option] = f"{lowest + highest - crf if encoder.crf_reversed else crf:g}"
        if encoder.preset_option:
            options[encoder.preset_option] = str(encoder.presets[PRESETS.index(self.preset or "medium")])
        if encoder.params_option and params:
            settings = [options.get(encoder.params_option), *(f"{key}={value}" for key, value in params.items())]
            options[encoder.params_option] = ":".join(filter(None, settings))
        return options
