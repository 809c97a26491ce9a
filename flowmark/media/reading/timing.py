"""Timestamps that always advance, and are the file's own wherever those do."""

from fractions import Fraction

import av
from av.stream import Stream

from flowmark.media.reading.source import format_name

_PLAUSIBLE_RATES = (Fraction(1, 3600), 500)
_ASSUMED_RATE = Fraction(25)
_SPLICE_SECONDS = Fraction(1, 2)


def frame_rate(stream: av.VideoStream) -> Fraction:
    """The nominal rate. Containers with none report their clock's, such as 1000 or 90000."""
    slowest, fastest = _PLAUSIBLE_RATES
    rates = (stream.guessed_rate, stream.average_rate)
    return next((rate for rate in rates if rate and slowest <= rate <= fastest), _ASSUMED_RATE)


def time_base_of(stream: Stream) -> Fraction:
    return stream.time_base or Fraction(1, av.time_base)


def shown_duration(stream: Stream, pts: int, duration: int) -> int:
    """An edit list can end a track part of the way through its last packet. Fragments state no end."""
    left = (stream.start_time or 0) + (stream.duration or 0) - pts
    return left if 0 < left < duration and stream.frames and format_name(stream.container) == "mov" else duration


class Clock:
    """Fills in one track's missing timestamps and separates repeated ones."""

    def __init__(self, step: Fraction) -> None:
        self.step = step
        self.repaired = 0
        self._first: int | None = None
        self._last: Fraction | None = None

    def stamp(self, given: int | None) -> int:
        if self._last is None:
            self._first = given
            self._last = Fraction(given or 0)
        elif given is not None and given > round(self._last):
            self._last = Fraction(given)
        else:
            stopped = given is None or given == self._first
            self._last = self._last + max(self.step, Fraction(1)) if stopped else Fraction(round(self._last) + 1)
            self.repaired += given is not None
        return round(self._last)


class Splices:
    """Makes time run on where transport streams were joined end to end. All tracks move by the same amount."""

    def __init__(self) -> None:
        self.shifts_seconds = [Fraction(0)]
        self._tracks: dict[int, tuple[int, int]] = {}  # Splices passed, and the timestamp that should come next.

    def straighten(self, packet: av.Packet) -> None:
        if packet.dts is None:
            return
        unit = packet.time_base
        passed, expected = self._tracks.get(packet.stream_index, (0, packet.dts))
        if (expected - packet.dts) * unit > _SPLICE_SECONDS:
            passed += 1
            if passed == len(self.shifts_seconds):
                self.shifts_seconds.append(self.shifts_seconds[-1] + (expected - packet.dts) * unit)
        self._tracks[packet.stream_index] = (passed, packet.dts + (packet.duration or 0))
        shift = round(self.shifts_seconds[passed] / unit)
        packet.dts += shift
        if packet.pts is not None:
            packet.pts += shift
