"""What MPEG-2 video says in its own headers, and broadcasters check: bit rate, buffer, pulldown and GOP timecode."""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

import av

_PICTURE, _SEQUENCE, _EXTENSION, _GOP = (b"\0\0\1" + bytes([code]) for code in (0x00, 0xB3, 0xB5, 0xB8))
_HEADER_BYTES = 4096
_UNSTATED_RATE, _UNSTATED_DELAY = 0x3FFFF, 0xFFFF
_RATE_UNIT, _BUFFER_UNIT = 400, 16384
_NEARLY_FULL = 0.95
_AMPLE_BITS_A_PIXEL = 0.75
_LAMBDA_A_QUANTISER_STEP = 118


@dataclass(frozen=True)
class RateLimit:
    bits_a_second: int
    buffer_bits: int
    constant: bool  # Otherwise a ceiling, as on a DVD.

    def __str__(self) -> str:
        return f"{'constant' if self.constant else 'maximum'} bit rate of {self.bits_a_second / 1e6:g} Mb/s"

    def encoder_options(self, pixels_a_second: Fraction) -> dict[str, str]:
        rate, buffer = str(self.bits_a_second), str(self.buffer_bits)
        options = {"b": rate, "maxrate": rate, "bufsize": buffer, "rc_init_occupancy": buffer, "qmax": "31"}
        if self.bits_a_second < _AMPLE_BITS_A_PIXEL * pixels_a_second:
            options["qmin"] = "2"  # At 1, the first frames would empty the buffer and starve the next keyframe.
            options["lmin"] = str(2 * _LAMBDA_A_QUANTISER_STEP)
        return options | ({"minrate": rate} if self.constant else {})


@dataclass(frozen=True)
class Headers:
    rate_limit: RateLimit | None = None  # One that the track declares and keeps to.
    pulldown_rate: Fraction | None = None  # The mean rate of coded frames, if flags repeat any fields.
    gop_timecodes: tuple[int | None, ...] = ()  # 25 bits for each keyframe. The decoder gives them with other frames.
    is_whole: bool = True  # Otherwise only the first frames were seen.


def read_headers(packets: Iterable[av.Packet], display_rate: Fraction) -> Headers:
    frames = fields = size = rate = buffer = 0
    progressive = timed = False
    timecodes = []
    for packet in packets:
        head = bytes(memoryview(packet)[:_HEADER_BYTES])
        if packet.is_keyframe:
            timecodes.append(_bits(_header(head, _GOP), 0, 25) if _GOP in head else None)
        if not frames and _SEQUENCE in head:
            sequence, extension = _header(head, _SEQUENCE), _header(head, _SEQUENCE, _EXTENSION)
            progressive = bool(_bits(extension, 12, 1))
            rate = _bits(extension, 19, 12) << 18 | _bits(sequence, 32, 18)
            buffer = _bits(extension, 32, 8) << 10 | _bits(sequence, 51, 10)
            timed = _bits(_header(head, _PICTURE), 13, 16) != _UNSTATED_DELAY
        elif not frames:
            continue
        coding = _header(head, _PICTURE, _EXTENSION)
        top_first, repeats = _bits(coding, 24, 1), _bits(coding, 30, 1)
        fields += 2 + repeats * (2 + 2 * top_first if progressive else 1)
        frames, size = frames + 1, size + packet.size

    allowed_bits = _RATE_UNIT * rate * fields / (2 * display_rate)
    limit = RateLimit(_RATE_UNIT * rate, _BUFFER_UNIT * buffer, timed or 8 * size > _NEARLY_FULL * allowed_bits)
    declared = rate not in (0, _UNSTATED_RATE) and buffer > 0
    kept_to = _NEARLY_FULL * 8 * size <= allowed_bits + limit.buffer_bits
    pulldown_rate = display_rate * 2 * frames / fields if fields > 2 * frames else None
    return Headers(limit if declared and kept_to else None, pulldown_rate, tuple(timecodes))


def set_gop_timecode(packet: av.Packet, timecode: int) -> None:
    """The encoder could only count on from one start, and calls a GOP open even if no frame precedes its keyframe."""
    data = bytes(packet)
    at = data.find(_GOP, 0, _HEADER_BYTES) + len(_GOP)
    if at >= len(_GOP):
        closed = _bits(_header(data, _PICTURE), 0, 10) == 0
        packet.update(data[:at] + (timecode << 7 | closed << 6).to_bytes(4) + data[at + 4 :])


def _header(data: bytes, *start_codes: bytes) -> bytes:
    """The bytes after the last of these, each of which follows the one before."""
    for code in start_codes:
        data = data.partition(code)[2]
    return data[:8].ljust(8, b"\0")


def _bits(header: bytes, start: int, count: int) -> int:
    return int.from_bytes(header) >> (64 - start - count) & (1 << count) - 1
