"""Rewriting a video: decode and mark on the caller's thread, encode and mux on another."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition

from flowmark.media.containers.kinds import ContainerKind
from flowmark.media.picture import Picture
from flowmark.media.planes import layout_of
from flowmark.media.reading.damage import check_structure
from flowmark.media.reading.decoding import TrackDecoder, packets
from flowmark.media.reading.source import Source
from flowmark.media.writing import audit
from flowmark.media.writing.encoders import Encoding
from flowmark.media.writing.output import Output
from flowmark.media.writing.plan import make_plan
from flowmark.media.writing.result import PictureChange, Rewritten
from flowmark.media.writing.track_encoding import Track, TrackEncoding
from flowmark.storage.atomic import write_errors_named

_FRAMES_IN_FLIGHT = 4
_PACKETS_PER_BATCH = 64

_Step = Callable[[], None]


def rewrite_video(
    source: Source,
    path: Path,
    destination: Path,
    kind: ContainerKind,
    make_marker: Callable[[], PictureChange],
    encoding: Encoding,
) -> Rewritten:
    """Write to `path`, the stand-in for `destination`."""
    with source.container() as container:
        check_structure(source, container)
        tracks = _tracks(source, container)
        plan = make_plan(source, container, tracks, kind, encoding)
        decoders = {track.stream.index: TrackDecoder(source, track.stream) for track in tracks}
        output = Output(path, source, container, plan)
        _write(output, _batches(packets(source, container), decoders, make_marker, output), destination)

        not_carried = list(plan.not_carried)
        for index, recipe in plan.recipes.items():
            not_carried += _known_losses(recipe, decoders[index], output.writers[index].had_captions)
        written = Source.of(path)
        with written.container() as result:
            for before, after in zip(tracks, _tracks(written, result), strict=True):
                not_carried += audit.track_losses(before, after)
            not_carried += audit.tag_losses(container, result, output.places)
    codec = next(iter(plan.recipes.values())).encoder.codec
    return Rewritten([decoder.frames for decoder in decoders.values()], codec, not_carried)


def _tracks(source: Source, container: InputContainer) -> list[Track]:
    """Headers are unreliable about pixel format, colours and HDR, so each track's first picture is decoded."""
    tracks = []
    for stream in source.footage(container):
        with source.container() as probe:
            same_stream = next(each for each in probe.streams.video if each.index == stream.index)
            decoder = TrackDecoder(source, same_stream, threads=1)
            tracks.append(Track(stream, next(decoder.pictures(packets(source, probe)))))
    return tracks


def _batches(
    all_packets: Iterator[av.Packet],
    decoders: dict[int, TrackDecoder],
    make_marker: Callable[[], PictureChange],
    output: Output,
) -> Iterator[list[_Step]]:
    """The writing to be done, in order. A batch has one frame at most, so that a count of batches bounds memory."""
    markers = {index: make_marker() for index in decoders}
    batch: list[_Step] = []

    def marked(index: int, pictures: Iterator[Picture]) -> Iterator[list[_Step]]:
        for picture in pictures:
            markers[index](picture)
            yield [*batch, partial(output.writers[index].write, picture.frame)]
            batch.clear()

    for packet in all_packets:
        if packet.stream_index in decoders:
            yield from marked(packet.stream_index, decoders[packet.stream_index].decode(packet))
        else:
            batch.append(partial(output.copy, packet))
            if len(batch) == _PACKETS_PER_BATCH:
                yield batch.copy()
                batch.clear()
    for index, decoder in decoders.items():
        yield from marked(index, decoder.finish())
    yield [*batch, output.finish]


def _write(output: Output, batches: Iterator[list[_Step]], destination: Path) -> None:
    """Only the writer's thread touches the output, so that it is never closed in the middle of a write."""

    def run(batch: list[_Step], previous: Future[None] | None) -> None:
        if previous:
            previous.result()  # Nothing is written after a failure.
        with write_errors_named(destination):
            for step in batch:
                step()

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


def _known_losses(recipe: TrackEncoding, decoder: TrackDecoder, had_captions: bool) -> list[str]:
    """Those that the first frame of the output does not show."""
    frame = recipe.track.first.frame
    bits = layout_of(recipe.pixel_format(frame) or frame.format.name).bits
    losses = {
        "captions": had_captions and "captions" not in recipe.encoder.carries,
        "all views and layers but the first": Disposition.multilayer in recipe.track.stream.disposition
        and not layout_of(frame.format.name).alpha,
        f"sample depth beyond {bits} bits": bits < layout_of(frame.format.name).bits,
        f"{decoder.clock.repaired} repeated timestamps, now in order": decoder.clock.repaired > 0,
    }
    return [f"{label} (video track {recipe.track.stream.index})" for label, lost in losses.items() if lost]
