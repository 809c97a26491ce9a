"""Reading videos and stills as pictures. Tracks are named by their stream index in the container."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer

from flowmark.media.errors import NoVideoTrackError
from flowmark.media.openable import Openable
from flowmark.media.picture import Picture
from flowmark.media.reading.decoding import TrackDecoder, packets
from flowmark.media.reading.source import Source
from flowmark.media.reading.timing import frame_rate, time_base_of
from flowmark.media.stills.reading import open_picture_file, picture_format, read_frames


def is_still(path: Openable) -> bool:
    """Judged by content, not by name. An animation is a video."""
    source = Source.of(path)
    if not (file_type := picture_format(source)) or not file_type.animates:
        return file_type is not None
    with open_picture_file(source) as file:
        return not file.animated


def video_tracks(path: Openable) -> list[int]:
    """The real video tracks, without cover art. A still has track 0."""
    source = Source.of(path)
    if picture_format(source):
        return [0]
    with source.container() as container:
        return [stream.index for stream in source.footage(container)]


def header_frame_count(path: Openable, track: int | None = None) -> int | None:
    """What the header suggests. Good for a progress bar only."""
    source = Source.of(path)
    if picture_format(source):
        with open_picture_file(source) as file:
            return len(file.delays) or 1
    with source.container() as container:
        stream = _track(source, container, track)
        return stream.frames or round(_duration_seconds(container, stream) * frame_rate(stream)) or None


def duration_seconds(path: Openable) -> float:
    """As the header has it, for all tracks together; 0 if it does not say."""
    source = Source.of(path)
    if picture_format(source):
        return 0.0
    with source.container() as container:
        return _duration_seconds(container)


def read_pictures(
    source: Openable | BinaryIO, track: int | None = None, damage: list[str] | None = None
) -> Generator[Picture, None, None]:
    """Every picture of a track (by default the first), in display order.

    Raises InputError if the input cannot be read, and DamagedMediaError after the pictures that precede damage. Given a
    `damage` list, it instead reads on and appends the causes, and raises only if there is no picture at all.
    """
    opened = Source.of(source, damage)
    if picture_format(opened):
        yield from _file_pictures(opened, track)
        return
    with opened.container() as container:
        yield from TrackDecoder(opened, _track(opened, container, track)).pictures(packets(opened, container))


def sample_pictures(
    path: Openable, places: int, run: int, track: int | None = None, damage: list[str] | None = None
) -> Generator[list[Picture], None, None]:
    """Up to `places` runs of up to `run` consecutive pictures, in order, spread evenly from the first picture on.

    A run starts at a keyframe, so that nothing is decoded in vain. Where the file offers no later keyframe, or cannot
    seek, it follows on from the run before. No picture comes twice. `damage` is as in `read_pictures`, and tells
    only of the parts that were read.
    """
    source = Source.of(path, damage)
    if picture_format(source):
        yield from _spread_runs(_file_pictures(source, track), header_frame_count(path) or 1, places, run)
        return
    with ExitStack() as stack:
        container = stack.enter_context(source.container())
        stream = _track(source, container, track)
        decoder = TrackDecoder(source, stream)
        pictures = decoder.pictures(packets(source, container))
        spacing = _duration_seconds(container, stream) / places / time_base_of(stream)
        scout = None
        for place in range(1, places + 1):
            found = list(islice(pictures, run))
            if found:
                yield found
            if len(found) < run or place == places:
                return
            target, reached = (stream.start_time or 0) + round(place * spacing), found[-1].frame.pts or 0
            if target > reached:
                # A second reader looks first, because a seek that leads nowhere new cannot be taken back.
                scout = scout or stack.enter_context(source.container())
                keyframe_pts = _keyframe_near(scout, stream.index, target)
                if keyframe_pts is not None and keyframe_pts > reached:
                    container.seek(target, stream=stream)
                    decoder.restart()
                    pictures = decoder.pictures(packets(source, container))


def _keyframe_near(container: InputContainer, track: int, target: int) -> int | None:
    stream = container.streams[track]
    try:
        container.seek(target, stream=stream)
        return next((packet.pts or packet.dts for packet in container.demux(stream) if packet.is_keyframe), None)
    except av.FFmpegError:
        return None


def _file_pictures(source: Source, track: int | None) -> Generator[Picture, None, None]:
    if track:
        raise NoVideoTrackError(f"{source.name} has no video track {track}; a still or animation has only track 0")
    with open_picture_file(source) as file:
        yield from (frame.picture for frame in read_frames(file))


def _spread_runs(
    pictures: Generator[Picture, None, None], count: int, places: int, run: int
) -> Iterator[list[Picture]]:
    """An animation has no keyframes, so the pictures between the runs are decoded and passed over."""
    spacing = max(run, count // places)
    with closing(pictures):
        for place in range(min(places, -(-count // spacing))):
            skipped = spacing - run if place else 0
            if found := list(islice(pictures, skipped, skipped + run)):
                yield found


def _track(source: Source, container: InputContainer, track: int | None) -> av.VideoStream:
    streams = {stream.index: stream for stream in source.footage(container)}
    if track is not None and track not in streams:
        raise NoVideoTrackError(f"{source.name} has no video track {track}; its video tracks are {list(streams)}")
    return streams[min(streams) if track is None else track]


def _duration_seconds(container: InputContainer, stream: av.VideoStream | None = None) -> float:
    if stream and stream.duration:
        return float(stream.duration * time_base_of(stream))
    return (container.duration or 0) / av.time_base


def sample_grids(path: Openable, places: int, track: int | None = None, damage: list[str] | None = None) -> np.ndarray:
    """The grids of single pictures spread over the file."""
    with closing(sample_pictures(path, places, 1, track, damage)) as runs:
        return np.stack([picture.grid() for run in runs for picture in run])
