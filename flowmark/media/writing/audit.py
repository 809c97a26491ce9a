"""Naming what did not arrive, by comparing the finished file with its source.

Whatever the source has and the output lacks is listed, unless it is known to describe only the old file's bytes. So a
part that we have never met lists itself.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import av.logging
from av.container import InputContainer
from av.stream import Disposition, Stream

from flowmark.media.containers import avi, boxes, matroska, transport
from flowmark.media.openable import Openable
from flowmark.media.planes import layout_of
from flowmark.media.reading.decoding import open_with_every_track
from flowmark.media.reading.source import Source, format_name
from flowmark.media.writing.plan import Handling, Plan, copied_tags, stream_name
from flowmark.media.writing.source_track import CONSTANT_RATE, SourceTrack, source_tracks
from flowmark.media.writing.track_writer import TrackWriter

_SIDE_DATA = {
    "A53_CC": "captions",
    "MASTERING_DISPLAY_METADATA": "HDR mastering display metadata",
    "CONTENT_LIGHT_LEVEL": "HDR content light levels",
    "AMBIENT_VIEWING_ENVIRONMENT": "HDR ambient viewing environment",
    "DYNAMIC_HDR_PLUS": "HDR10+ dynamic metadata",
    "DYNAMIC_HDR_VIVID": "HDR Vivid dynamic metadata",
    "DOVI_METADATA": "Dolby Vision metadata",
    "ICC_PROFILE": "ICC profile",
    "SPHERICAL": "360-degree projection",
    "STEREO3D": "stereoscopic layout",
    "AFD": "active format description",
}
# Every MPEG-2 frame has the first, and the others are compared by their meaning.
_UNLISTED_SIDE_DATA = {
    "PANSCAN",
    "SEI_UNREGISTERED",
    "DISPLAYMATRIX",
    "DOVI_RPU_BUFFER",
    "GOP_TIMECODE",
    "S12M_TIMECODE",
}
# Other user data in a bitstream is nearly always an encoder's note about itself.
_USER_DATA = {
    b"MDPM": "the camcorder's dates and settings",
    b"MISPmicrosectime": "MISB time stamps",
    b" rc=cbr ": CONSTANT_RATE,
}
_ZERO_GOP_TIMECODE = 1 << 12  # Only the marker bit.
_UNSPECIFIED = 2
_ROLES = ~(Disposition.default | Disposition.multilayer | Disposition.still_image)
# One container adds these to every file or track, and the others do without.
_BOILERPLATE = re.compile(
    r"handler_name|creation_time|software|language=und|(bps|number_of_\w+|_statistics_\w+)(-\w+)?"
    r"|(generation_|product_)?uid|(product|toolkit)_version\w*|application_platform|operational_pattern_ul"
    r"|company_name=FFmpeg|product_name=OP1a Muxer"
)


def losses(
    source: Source, before: InputContainer, path: Openable, plan: Plan, writers: Iterable[TrackWriter]
) -> list[str]:
    """`path` is the finished file. Of a stream, only the opening is there to compare, and it ends anywhere."""
    written, lost = Source.of(path, [] if plan.kind.streamed else None), []
    with open_with_every_track(written) as after:
        tags = _tags(after, after.streams)
        has_timecode = any(key.lower() == "timecode" for key, _ in tags)
        for writer, track in zip(writers, source_tracks(written, after), strict=True):
            lost += _picture_losses(writer, track, has_timecode)
        if len(after.chapters()) < len(before.chapters()):
            lost.append("chapters")
        if any("timecode" in stream.metadata for stream in before.streams.data) and not has_timecode:
            lost.append("timecode")
        same = format_name(before) == format_name(after)
        lost += [f"tag {key}" for key in _missing(copied_tags(before.metadata), tags, same)]
        lost += _track_losses(before, after, path, plan)
        if not source.seekable and (late := _late_tracks(before)):
            lost.append(f"{late} track{'s' * (late != 1)} that began after the others")
        arrived = _parts(written, after, same) if same else []
        lost += [part for part in _parts(source, before, same) if part not in arrived]
    return list(dict.fromkeys(lost))


def _late_tracks(container: InputContainer) -> int:
    """PyAV passes over a track that first shows after the container is opened, and only FFmpeg's summary has it."""
    level = av.logging.get_level()
    av.logging.set_level(av.logging.INFO)  # The summary is a log.
    try:
        summary = container.dumps_format()  # type: ignore[attr-defined]
    finally:
        av.logging.set_level(level)
    return len(set(re.findall(r"(?m)^\s*Stream #0:(\d+)", summary))) - len(container.streams)


def _picture_losses(writer: TrackWriter, after: SourceTrack, has_timecode: bool) -> list[str]:
    before = writer.encoding.track
    old, new = before.first.frame, after.first.frame
    old_layout, new_layout = layout_of(old.format.name), layout_of(new.format.name)
    stored_bits = layout_of(writer.encoding.pixel_format(old) or old.format.name).bits

    kept = {kind.name for kind in new.side_data} | _UNLISTED_SIDE_DATA
    if "captions" in writer.encoding.encoder.carries:  # They may begin after the first frame.
        kept.add("A53_CC")
    lost = [_SIDE_DATA.get(name, f"frame data {name}") for name in sorted(writer.side_data - kept)]
    notes = b"".join(bytes(data) for data in old.side_data[:] if data.type.name == "SEI_UNREGISTERED")
    lost += [label for signature, label in _USER_DATA.items() if signature in notes]

    lost += sorted(before.notable_units - after.notable_units)
    colour_tags = ("colorspace", "color_primaries", "color_trc")
    gop_timecode = before.headers.gop_timecodes[:1] not in (
        (),
        (None,),
        (_ZERO_GOP_TIMECODE,),
        after.headers.gop_timecodes[:1],
    )
    frame_timecode = "S12M_TIMECODE" in old.side_data and "S12M_TIMECODE" not in new.side_data
    film_rate = f", now {float(before.rate):.5g} frames a second" if before.film_rate else ""
    limit, new_limit = before.headers.rate_limit, after.headers.rate_limit
    changes = {
        "colour tags": any(getattr(old, tag) not in (0, _UNSPECIFIED, getattr(new, tag)) for tag in colour_tags),
        "interlacing flags": old.interlaced_frame and not new.interlaced_frame,
        "pixel aspect ratio": abs(after.pixel_aspect / before.pixel_aspect - 1) > 0.001,
        "rotation": before.first.orientation != after.first.orientation,
        f"pixel format {old.format.name}, now {new.format.name}": old_layout != new_layout,
        f"sample depth beyond {stored_bits} bits": stored_bits < old_layout.bits,
        "all views and layers but the first": Disposition.multilayer in before.stream.disposition
        and not old_layout.alpha,
        "timecode in the bitstream": (gop_timecode or frame_timecode) and not has_timecode,
        f"pulldown flags{film_rate}": before.headers.pulldown_rate and not after.headers.pulldown_rate,
        str(limit): limit and limit.constant and not (new_limit and new_limit.constant),
    }
    lost += [label for label, changed in changes.items() if changed]
    return [f"{label} (video track {before.stream.index})" for label in lost]


def _track_losses(before: InputContainer, after: InputContainer, path: Openable, plan: Plan) -> list[str]:
    """Tracks keep their order, so those of each type are paired in turn."""
    same = format_name(before) == format_name(after)
    arrived: dict[str, list[Stream]] = defaultdict(list)
    for stream in after.streams:
        arrived[_role(stream)].append(stream)
    if format_name(after) == "mov":  # Its muxer adds tracks for chapters and timecode, and may leave one empty.
        with path.open("rb") as file:
            chapter_tracks = boxes.Movie.read(file).chapter_tracks()
        arrived["data"] = [
            stream
            for stream in arrived["data"]
            if len(stream.index_entries) and stream.id not in chapter_tracks and "timecode" not in stream.metadata
        ]
    lost = []
    for old in before.streams:
        handling = plan.handling.get(old.index)
        if handling is Handling.IMPLIED:
            continue
        if handling is None or not arrived[_role(old)]:
            lost.append(stream_name(old))
            continue
        new = arrived[_role(old)].pop(0)
        if _role(old) not in ("cover art", "attachment"):
            wanted, found = copied_tags(old.metadata, encoded_anew=True), _tags(after, [new, *after.streams.data])
            lost += [f"tag {key} of track {old.index}" for key in _missing(wanted, found, same)]
            lost += [f"flag {flag.name} of track {old.index}" for flag in old.disposition & _ROLES & ~new.disposition]
    return lost


def _role(stream: Stream) -> str:
    return "cover art" if stream.disposition & Disposition.attached_pic else stream.type


def _parts(source: Source, container: InputContainer, same_container: bool) -> list[str]:
    """What the file holds beside its tracks and tags, read from its own bytes."""
    with source.file() as file:
        match format_name(container):
            case "mov":
                return boxes.parts(file, is_whole=source.seekable)
            case "matroska":
                return matroska.parts(file)
            case "avi":
                return avi.parts(file)
            case "mpegts":
                pids = {stream.id for stream in container.streams}
                return transport.Tables.read(file).parts(pids, same_container=same_container)
    return []


def _missing(wanted: Mapping[str, str], found: Sequence[tuple[str, str]], same_container: bool) -> list[str]:
    """Another container renames keys and reformats values, so there either one arriving counts."""
    keys, values = {key.lower() for key, _ in found}, {value for _, value in found}
    return [
        key
        for key, value in wanted.items()
        if value
        and value not in values
        and (same_container or key.lower() not in keys)
        and not (_BOILERPLATE.fullmatch(key.lower()) or _BOILERPLATE.fullmatch(f"{key.lower()}={value}"))
    ]


def _tags(container: InputContainer, streams: Iterable[Stream]) -> list[tuple[str, str]]:
    return [*container.metadata.items(), *(tag for stream in streams for tag in stream.metadata.items())]
