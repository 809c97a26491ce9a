"""An original's frames by their numbers, decoding as few others as its format allows."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Protocol

import numpy as np

from flowmark.errors import DamagedMediaError
from flowmark.media.picture import Picture
from flowmark.media.reader import read_pictures, video_tracks
from flowmark.media.reading.decoding import TrackDecoder, packets
from flowmark.media.reading.source import Source
from flowmark.media.reading.timing import time_base_of
from flowmark.media.stills.reading import picture_format

_FRAMES_CHECKED = 4


class Original(Protocol):
    seconds: np.ndarray
    """When each frame is shown, from the first on."""
    keyframes: np.ndarray
    """The frames from which reading can start at no cost. The first is one."""

    def pictures(self, start: int) -> Iterator[tuple[int, Picture]]:
        """Numbered, from `start` on."""

    def keyframe_pictures(self) -> Iterator[tuple[int, Picture]]: ...


def open_original(path: Path, on_frame: Callable[[], object] | None = None, track: int | None = None) -> Original:
    """By default its first video track. `on_frame` is called for each frame decoded."""
    source = Source.of(path)
    if not picture_format(source):
        indexed = IndexedOriginal(source, video_tracks(path)[0] if track is None else track, on_frame)
        if indexed.is_trustworthy():
            return indexed
    return SequentialOriginal(lambda: announced(read_pictures(path, track), on_frame))


def announced(pictures: Iterable[Picture], on_frame: Callable[[], object] | None) -> Iterator[Picture]:
    for picture in pictures:
        if on_frame:
            on_frame()
        yield picture


class SequentialOriginal:
    """For pictures in memory, and files whose packets do not say which frames they are."""

    def __init__(self, read: Callable[[], Iterable[Picture]]) -> None:
        self._read = read
        self.seconds = np.fromiter((picture.seconds for picture in read()), float)
        self.keyframes = np.zeros(1, int)

    def pictures(self, start: int) -> Iterator[tuple[int, Picture]]:
        return islice(enumerate(self._read()), start, None)

    def keyframe_pictures(self) -> Iterator[tuple[int, Picture]]:
        return islice(self.pictures(0), 1)


class IndexedOriginal:
    """A video whose packets' timestamps number its frames. Listing those decodes nothing."""

    def __init__(self, source: Source, track: int, on_frame: Callable[[], object] | None) -> None:
        self._source, self._track, self._on_frame = source, track, on_frame
        with source.container() as container:
            stream = container.streams[track]
            listed = (
                (np.nan if packet.pts is None else packet.pts, packet.is_keyframe)
                for packet in container.demux(stream)
                if packet.size and not packet.is_discard
            )
            stamps, is_key = np.fromiter(listed, (float, 2)).T
            tick = float(time_base_of(stream))
        self._stamps = np.sort(stamps)
        self.seconds = (self._stamps - self._stamps[:1]) * tick
        self.keyframes = np.union1d([0], np.searchsorted(self._stamps, stamps[is_key > 0]))

    def is_trustworthy(self) -> bool:
        """Not where stamps are missing or repeat, where a packet is a field, or where the first frames are lost."""
        if not len(self._stamps) or not (np.diff(self._stamps, prepend=-np.inf) > 0).all():
            return False
        opening = [picture.frame.pts for picture in islice(self._decoded(0, threads=1), _FRAMES_CHECKED)]
        return opening == self._stamps[:_FRAMES_CHECKED].tolist()

    def pictures(self, start: int) -> Iterator[tuple[int, Picture]]:
        # Some containers seek only roughly, so a landing past `start` is tried again from farther back.
        position, step = int(np.searchsorted(self.keyframes, start, "right")) - 1, 1
        while True:
            numbered = self._numbered(self._decoded(int(self.keyframes[max(position, 0)])))
            first = None
            with suppress(*[DamagedMediaError] * (position > 0)):
                first = next(numbered, None)
            if first and (first[0] <= start or position <= 0):
                yield from (each for each in chain([first], numbered) if each[0] >= start)
                return
            if position <= 0:
                return
            position, step = position - step, 2 * step

    def keyframe_pictures(self) -> Iterator[tuple[int, Picture]]:
        source = Source.of(self._source.origin, [])  # Frames left out look like damage to a decoder.
        with source.container() as container:
            stream = next(each for each in container.streams.video if each.index == self._track)
            chosen = (packet for packet in packets(source, container) if packet.is_keyframe)
            yield from self._numbered(announced(TrackDecoder(source, stream).pictures(chosen), self._on_frame))

    def _numbered(self, pictures: Iterator[Picture]) -> Iterator[tuple[int, Picture]]:
        last = len(self._stamps) - 1
        return ((min(int(self._stamps.searchsorted(each.frame.pts or 0)), last), each) for each in pictures)

    def _decoded(self, keyframe: int, *, threads: int | None = None) -> Iterator[Picture]:
        with self._source.container() as container:
            stream = next(each for each in container.streams.video if each.index == self._track)
            decoder = TrackDecoder(self._source, stream, threads=threads)
            if keyframe:
                container.seek(int(self._stamps[keyframe]), stream=stream)
                decoder.restart()
            yield from announced(decoder.pictures(packets(self._source, container)), self._on_frame)
