"""Rewriting a video: decode and mark on the caller's thread, encode and mux on another."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import av
import cv2

from flowmark.media.containers.kinds import ContainerKind
from flowmark.media.errors import check_memory
from flowmark.media.openable import Draft
from flowmark.media.picture import Picture
from flowmark.media.reading.damage import check_structure
from flowmark.media.reading.decoding import TrackDecoder, open_with_every_track, packets
from flowmark.media.reading.source import Source
from flowmark.media.scheduling import codec_threads
from flowmark.media.writing import audit
from flowmark.media.writing.encoders import Encoding
from flowmark.media.writing.output import Output, Watch
from flowmark.media.writing.plan import make_plan
from flowmark.media.writing.source_track import source_tracks
from flowmark.storage.atomic import write_errors_named
from flowmark.storage.location import FileName

_FRAMES_IN_FLIGHT = 4
_PACKETS_PER_BATCH = 64

_Step = Callable[[], None]
PictureChange = Callable[[Picture], None]
"""Changes each picture of one track in place, in display order."""


@dataclass(frozen=True)
class Rewritten:
    frames: list[int]  # For each video track.
    codec: str  # Of the first video track, or the still's format.
    not_carried: list[str]


def rewrite_video(
    source: Source,
    path: Draft,
    destination: FileName,
    kind: ContainerKind,
    make_change: Callable[[], PictureChange],
    settings: Encoding,
    *,
    keep_codec: bool = True,
    watch: Watch | None = None,
) -> Rewritten:
    """Write to `path`, the stand-in for `destination`. Without `keep_codec`, the container chooses the codec."""
    with open_with_every_track(source) as container:
        check_structure(source, container)
        is_live = kind.streamed and not source.seekable
        tracks = [replace(track, keep_codec=keep_codec, is_live=is_live) for track in source_tracks(source, container)]
        plan = make_plan(source, container, tracks, kind, settings)
        threads = codec_threads(live=is_live)
        decoders = {track.stream.index: TrackDecoder(source, track.stream, threads=threads) for track in tracks}
        output = Output(path, source, container, plan, watch)
        pixels = max(track.first.frame.width * track.first.frame.height for track in tracks)
        try:
            _write(output, _batches(packets(source, container), decoders, make_change, output), destination, pixels)
        except (RuntimeError, cv2.error):  # A thread that cannot start, or an array that cannot be made.
            check_memory(f"mark {source.name}", pixels)
            raise
        not_carried = audit.losses(source, container, path, plan, output.writers.values())
    not_carried += [
        f"{decoder.clock.repaired} repeated timestamps, now in order (video track {index})"
        for index, decoder in decoders.items()
        if decoder.clock.repaired
    ]
    codec = next(iter(plan.encodings.values())).encoder.codec
    return Rewritten([decoder.frames for decoder in decoders.values()], codec, not_carried)


def _batches(
    all_packets: Iterator[av.Packet],
    decoders: dict[int, TrackDecoder],
    make_change: Callable[[], PictureChange],
    output: Output,
) -> Iterator[list[_Step]]:
    """The writing to be done, in order. A batch has one frame at most, so that a count of batches bounds memory."""
    changes = {index: make_change() for index in decoders}
    batch: list[_Step] = []

    def changed(index: int, pictures: Iterator[Picture]) -> Iterator[list[_Step]]:
        for picture in pictures:
            changes[index](picture)
            yield [*batch, partial(output.writers[index].write, picture.frame)]
            batch.clear()

    for packet in all_packets:
        if packet.stream_index in decoders:
            yield from changed(packet.stream_index, decoders[packet.stream_index].decode(packet))
        else:
            batch.append(partial(output.copy, packet))
            if len(batch) == _PACKETS_PER_BATCH:
                yield batch.copy()
                batch.clear()
    for index, decoder in decoders.items():
        yield from changed(index, decoder.finish())
    yield [*batch, output.finish]


def _write(output: Output, batches: Iterator[list[_Step]], destination: FileName, pixels: int) -> None:
    """Only the writer's thread touches the output, so that it is never closed in the middle of a write."""

    def run(batch: list[_Step], previous: Future[None] | None) -> None:
        if previous:
            previous.result()  # Nothing is written after a failure.
        with write_errors_named(destination):
            try:
                for step in batch:
                    step()
            except av.FFmpegError:
                check_memory(f"encode {destination}", pixels)
                raise

    queue: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1, "flowmark-writer") as writer:
        try:
            writer.submit(run, [output.start], None).result()
            for batch in batches:
                queue.append(writer.submit(run, batch, queue[-1] if queue else None))
                if len(queue) > _FRAMES_IN_FLIGHT:
                    queue.popleft().result()
            queue[-1].result()
        except BaseException:
            for future in queue:
                future.cancel()
            writer.submit(output.abandon)
            raise
