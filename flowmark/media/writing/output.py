"""The output container of a rewrite: its streams, tags and chapters, and the packets that are only copied."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream

from flowmark.errors import InputError
from flowmark.media.containers import matroska, transport
from flowmark.media.openable import Draft
from flowmark.media.picture import Picture
from flowmark.media.pipes import Outlet
from flowmark.media.reading.source import Source, file_url, format_name
from flowmark.media.reading.timing import shown_duration, time_base_of
from flowmark.media.writing.plan import Handling, Plan, add_copy, codec_name, copied_tags
from flowmark.media.writing.track_encoding import TrackEncoding
from flowmark.media.writing.track_writer import TrackWriter

Watch = Callable[[int, Picture], None]
"""Is shown the encoded pictures, on the writer's thread, with their track's place among the video tracks."""

_MAX_MOVIE_TIMESCALE = 1_000_000
_WAIT_FOR_SPARSE_TRACKS_MICROSECONDS = 300_000  # The muxer would hold everything for 10 s until the next subtitle.
# All that the muxer writes in the iTunes form that players show.
_ITUNES_TAGS = re.compile(
    r"title|artist|album_artist|composer|album|date|comment|genre|copyright|grouping|lyrics|description|synopsis|show"
    r"|episode_id|network|keywords|episode_sort|season_number|media_type|track|disc|location(-\w+)?|creation_time",
    re.IGNORECASE,
)


class Output:
    """Streams keep their order. `writers` is keyed by the source's stream index."""

    def __init__(
        self, path: Draft, source: Source, container: InputContainer, plan: Plan, watch: Watch | None = None
    ) -> None:
        self._watch = watch
        self.writers: dict[int, TrackWriter] = {}
        self._streams: dict[int, Stream] = {}
        self._path, self._source, self._input, self._plan = path, source, container, plan
        self._movie = plan.movie
        options, self._tags = plan.kind.options | self._movie_options(), copied_tags(container.metadata)
        if format_name(container) == plan.kind.demuxer == "mpegts":
            with source.file() as file:
                tables = transport.Tables.read(file)
            options, self._tags = options | tables.muxer_options(), self._tags | tables.muxer_tags()
        if plan.kind.streamed and (container.streams.subtitles or container.streams.data):
            options["max_interleave_delta"] = str(_WAIT_FOR_SPARSE_TRACKS_MICROSECONDS)
        self._filters: dict[int, av.BitStreamFilterContext] = {}
        self._last_dts: dict[int, int] = {}
        self._container = av.open(
            file_url(path) if isinstance(path, Path) else path.open("wb"),
            "w",
            format=plan.kind.muxer,
            container_options=options,
            metadata_errors="surrogateescape",
            # To put its index at the front, the MP4 muxer reads its own output.
            io_open=None if isinstance(path, Path) else lambda *_: path.open("rb"),
        )

    def start(self) -> None:
        for stream in self._input.streams:
            self._add(stream)
        self._container.metadata.update(self._tags)
        if self._movie:
            self._container.metadata["comment"] = " " * self._movie.room_needed()  # Replaced by the graft.
        self._container.set_chapters(self._input.chapters())
        try:
            self._container.start_encoding()
        except OSError:
            raise
        except av.FFmpegError as error:
            raise InputError(
                f"{self._plan.kind.suffix} cannot hold the tracks of {self._source.name} together; write it as .mkv"
            ) from error
        if isinstance(self._path, Outlet):
            self._state_display_shapes()
            self._path.release()

    def copy(self, packet: av.Packet) -> None:
        index = packet.stream_index
        stream = self._streams.get(index)
        if stream is None or (packet.is_discard and stream.type == "audio" and (packet.pts or 0) > 0):
            return  # The second kind lies in a stretch that an edit list cuts out.
        last = self._last_dts.get(index)
        dts = packet.pts if packet.dts is None else packet.dts
        if last is not None:
            # The muxer stops at a timestamp that goes back or, except in Matroska, stands still.
            tick = 0 if self._plan.kind.demuxer == "matroska" else math.ceil(time_base_of(stream) / packet.time_base)
            dts = last + max(tick, packet.duration or 0) if dts is None else max(dts, last + tick)
        packet.dts = self._last_dts[index] = dts or 0
        packet.pts = max(packet.dts, packet.dts if packet.pts is None else packet.pts)
        packet.duration = shown_duration(packet.stream, packet.pts, packet.duration or 0)
        for filtered in self._filters[index].filter(packet) if index in self._filters else [packet]:
            filtered.stream = stream
            self._container.mux(filtered)

    def finish(self) -> None:
        for writer in self.writers.values():
            writer.finish()
        self._container.close()
        if not self._plan.kind.streamed:
            self._state_display_shapes()
        if self._movie:
            ids = [stream.id for stream in self._input.streams]
            self._movie.graft(
                self._path,
                {ids[index] for index, handling in self._plan.handling.items() if handling is Handling.OPAQUE},
                {ids[index] for index, writer in self.writers.items() if writer.keeps_dolby_vision},
            )

    def abandon(self) -> None:
        with suppress(OSError):
            self._path.unlink()  # First, or closing might copy the whole file to move its index to the front.
        with suppress(av.FFmpegError, OSError):
            self._container.close()

    def _add(self, original: Stream) -> None:
        handling = self._plan.handling.get(original.index)
        metadata = copied_tags(original.metadata, encoded_anew=handling is Handling.ENCODE)
        stream: Stream
        if encoding := self._plan.encodings.get(original.index):
            watch = partial(self._watch, len(self.writers)) if self._watch else None
            self.writers[original.index] = writer = TrackWriter(self._container, encoding, watch)
            stream = writer.stream
            metadata = self._timecode_tags() | metadata
            if self._needs_display_shape(encoding):
                metadata["title"] = metadata.get("title", "") + matroska.NAME_PADDING
        elif handling is Handling.COPY or (handling is Handling.OPAQUE and self._plan.kind.muxer == "mov"):
            stream = add_copy(self._container, original)
            if self._plan.kind.streamed and self._plan.kind.muxer != "mpegts" and _is_adts(original):
                self._unwrap_adts(original, stream)
        elif handling is Handling.OPAQUE:  # The MP4 muxer takes data of one type only.
            stream = self._container.add_data_stream("bin_data")
            stream.time_base = original.time_base
        else:
            if handling is Handling.ATTACH:
                self._attach(original)
            return
        self._streams[original.index] = stream
        original.discard = Discard.default  # The demuxer passes over a track whose samples all last no time.
        stream.metadata.update(metadata)
        stream.disposition = original.disposition
        if format_name(self._input) == self._plan.kind.demuxer:
            stream.id = original.id

    def _unwrap_adts(self, original: Stream, stream: Stream) -> None:
        """The sound's description moves from its packets to the header. In a file, the muxer goes back to do that."""
        with self._source.container() as container:
            first = next(container.demux(container.streams[original.index]))
            for packet in av.BitStreamFilterContext("aac_adtstoasc", original).filter(first):
                stream.codec_context.extradata = bytes(packet.get_sidedata("new_extradata"))
        self._filters[original.index] = av.BitStreamFilterContext("aac_adtstoasc", original)

    def _state_display_shapes(self) -> None:
        encodings = self._plan.encodings.values()
        if any(self._needs_display_shape(encoding) for encoding in encodings):
            matroska.set_pixel_aspects(self._path, [encoding.track.pixel_aspect for encoding in encodings])

    def _needs_display_shape(self, encoding: TrackEncoding) -> bool:
        return self._plan.kind.demuxer == "matroska" and encoding.track.pixel_aspect != 1

    def _timecode_tags(self) -> dict[str, str]:
        """The muxer makes a timecode track from these tags of the video."""
        carriers = [self._input.metadata, *(stream.metadata for stream in self._input.streams.data)]
        found = {key.lower(): value for each in carriers for key, value in each.items()}
        return {key: found[key] for key in ("timecode", "reel_name") if key in found}

    def _attach(self, cover: Stream) -> None:
        with self._source.container() as container:
            data = bytes(next(container.demux(container.streams[cover.index])))
        image_type = codec_name(cover).replace("mjpeg", "jpeg")
        name = cover.metadata.get("filename", f"cover.{image_type.replace('jpeg', 'jpg')}")
        attachment = self._container.add_attachment(name, f"image/{image_type}", data)
        attachment.metadata.update(cover.metadata)

    def _movie_options(self) -> dict[str, str]:
        if self._plan.kind.demuxer != "mov":
            return {}
        # A track's late start is stored in this unit, which by default is a whole millisecond.
        starts = [(stream.start_time or 0) * time_base_of(stream) for stream in self._input.streams]
        timescale = math.lcm(1000, *(start.denominator for start in starts))
        options = {"movie_timescale": str(timescale if timescale <= _MAX_MOVIE_TIMESCALE else 90_000)}
        if self._movie:
            options["use_stream_ids_as_track_ids"] = "1"
            if self._movie.streamable:
                options["movflags"] = "+faststart"
        elif not all(map(_ITUNES_TAGS.fullmatch, copied_tags(self._input.metadata))) and not self._has_cover():
            # It takes any key, but leaves no place for cover art.
            options["movflags"] = self._plan.kind.options.get("movflags", "") + "+use_metadata_tags"
        return options

    def _has_cover(self) -> bool:
        return any(stream.disposition & Disposition.attached_pic for stream in self._input.streams)


def _is_adts(stream: Stream) -> bool:
    return codec_name(stream) == "aac" and not stream.codec_context.extradata
