"""Joining encoded parts. They go through the writer of a single pass, so times, tags and tracks are its own."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from heapq import merge
from operator import itemgetter

import av
from av.container import InputContainer
from av.stream import Discard

from flowmark.errors import FlowMarkError
from flowmark.media.containers.kinds import CONTAINERS
from flowmark.media.openable import Draft
from flowmark.media.parts.cutting import Cutting, IndivisibleError, checked_packets, headers_digest
from flowmark.media.parts.part_file import Encoded, Seam
from flowmark.media.reading.source import Source, format_name
from flowmark.media.reading.timing import time_base_of
from flowmark.media.writing import audit
from flowmark.media.writing.output import Output
from flowmark.media.writing.plan import make_plan
from flowmark.media.writing.source_track import source_tracks
from flowmark.media.writing.track_writer import FrameFacts
from flowmark.media.writing.transcode import Rewritten

_Timed = tuple[Fraction, FrameFacts | av.Packet]


def join_parts(source: Source, cutting: Cutting, encoded: Iterable[Encoded], draft: Draft) -> Rewritten:
    """`encoded` has the records of every part, in order. The other tracks come from the source."""
    with source.container() as container:
        (track,) = source_tracks(source, container)
        plan = make_plan(source, container, [track], CONTAINERS[cutting.suffix], cutting.settings)
        output = Output(draft, source, container, plan)
        try:
            output.start()
            (writer,) = output.writers.values()
            if headers_digest(writer.headers) != cutting.headers_digest:
                raise IndivisibleError("the workers' encoders differ")
            video, others = _timed(encoded, time_base_of(track.stream)), _other_tracks(source, container, track.stream)
            for _, record in merge(video, others, key=itemgetter(0)):
                if isinstance(record, FrameFacts):
                    writer.expect(record)
                elif record.stream is None:
                    writer.take(record)
                else:
                    output.copy(record)
            output.finish()
        except BaseException as error:
            output.abandon()
            if isinstance(error, av.FFmpegError):
                raise FlowMarkError(f"could not join the parts of {source.name}: {error.strerror}") from error
            raise
        not_carried = audit.losses(source, container, draft, plan, [writer])
    return Rewritten([cutting.frames], writer.encoding.encoder.codec, not_carried)


def _timed(encoded: Iterable[Encoded], time_base: Fraction) -> Iterator[_Timed]:
    seconds, open_seam = Fraction(0), None
    for record in encoded:
        if isinstance(record, Seam):
            if open_seam not in (None, record):
                raise IndivisibleError("a frame that it calls a keyframe depends on earlier ones")
            open_seam = None if open_seam else record
            continue
        if isinstance(record, FrameFacts):
            seconds = record.pts * time_base
        yield seconds, record


def _other_tracks(source: Source, container: InputContainer, video: av.VideoStream) -> Iterator[_Timed]:
    if len(container.streams) == 1:
        return
    if format_name(container) == "mov":  # Its index lets the demuxer step over the pictures' bytes.
        video.discard = Discard.all
    for packet in checked_packets(source, container):
        if packet.stream_index != video.index:
            yield (packet.dts or packet.pts or 0) * packet.time_base, packet
