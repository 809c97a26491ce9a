"""The renditions of a DASH manifest (ISO/IEC 23009-1)."""

import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from flowmark.errors import InputError
from flowmark.media.playlists.folder import Folder, Piece, Renditions, join, playlist_bytes

_SECONDS = {"D": 86400, "H": 3600, "M": 60, "S": 1}
Levels = list[Element]
"""From the manifest down to one representation. Each inherits what those above it say."""


def renditions(playlist: Path, folder: Folder) -> Renditions:
    try:
        root = ElementTree.fromstring(playlist_bytes(playlist))
    except ElementTree.ParseError as error:
        raise ValueError(error) from error
    if len(periods := root.findall("{*}Period")) > 1:
        raise InputError("it has several periods; give a manifest of one of them")
    found = [
        [root, period, adaptation, representation]
        for period in periods
        for adaptation in period.findall("{*}AdaptationSet")
        for representation in adaptation.findall("{*}Representation")
    ]
    videos = sorted((each for each in found if _is(each, "video")), key=lambda each: -int(each[-1].get("bandwidth", 0)))
    sounds = [each for each in found if _is(each, "audio")]
    return Renditions([_pieces(each, folder) for each in videos], [_pieces(each, folder) for each in sounds])


def _is(levels: Levels, kind: str) -> bool:
    return any(level.get(name, "").startswith(kind) for level in levels for name in ("contentType", "mimeType"))


def _inherited(levels: Levels, path: str) -> list[Element]:
    return [element for level in levels if (element := level.find(path)) is not None]


def _pieces(levels: Levels, folder: Folder) -> Iterator[Piece]:
    if _inherited(levels, "{*}ContentProtection"):
        raise InputError("its segments are encrypted")
    base = ""
    for element in _inherited(levels, "{*}BaseURL"):
        base = join(base, element.text or "")
    if templates := _inherited(levels, "{*}SegmentTemplate"):
        yield from _templated(levels, templates, base, folder)
    elif lists := _inherited(levels, "{*}SegmentList"):
        for header in _inherited(lists, "{*}Initialization")[-1:]:
            yield _piece(base, header.get("sourceURL"), header.get("range"))
        for segment in lists[-1].findall("{*}SegmentURL"):
            yield _piece(base, segment.get("media"), segment.get("mediaRange"))
    else:
        yield Piece(base)


def _piece(base: str, reference: str | None, span: str | None) -> Piece:
    first, _, last = (span or "0-").partition("-")
    return Piece(join(base, reference) if reference else base, int(first), int(last) + 1 - int(first) if last else None)


def _templated(levels: Levels, templates: list[Element], base: str, folder: Folder) -> Iterator[Piece]:
    settings = {name: value for template in templates for name, value in template.items()}

    def address(pattern: str, number: int = 0, time: int = 0) -> str:
        own = {"RepresentationID": levels[-1].get("id"), "Bandwidth": levels[-1].get("bandwidth")}
        values = own | {"Number": number, "Time": time, "": "$"}
        return join(
            base, re.sub(r"\$(\w*)(?:%0(\d\d?)d)?\$", lambda m: str(values[m[1]]).zfill(int(m[2] or 0)), pattern)
        )

    if "initialization" in settings:
        yield Piece(address(settings["initialization"]))
    timelines = _inherited(templates, "{*}SegmentTimeline")
    times = _listed_times(timelines[-1]) if timelines else _even_times(levels, settings)
    for number, (time, is_promised) in enumerate(times, int(settings.get("startNumber", 1))):
        segment = address(settings["media"], number, time)
        if not is_promised and not folder.has(segment):
            return
        yield Piece(segment)


def _listed_times(timeline: Element) -> Iterator[tuple[int, bool]]:
    """Each segment's start, and whether it must be there."""
    time, entries = 0, timeline.findall("{*}S")
    for entry, following in zip(entries, [*entries[1:], None], strict=False):
        time, duration, repeats = int(entry.get("t", time)), int(entry.attrib["d"]), int(entry.get("r", 0))
        if repeats < 0 and following is None:
            yield from ((each, each == time) for each in count(time, duration))
        end = int(following.attrib["t"]) if repeats < 0 and following is not None else time + duration * (repeats + 1)
        yield from ((each, True) for each in range(time, end, duration))
        time = end


def _even_times(levels: Levels, settings: dict[str, str]) -> Iterator[tuple[int, bool]]:
    """The stated length is rounded and is that of the longest track, so only whole segments within it must be there."""
    length = levels[1].get("duration") or levels[0].get("mediaPresentationDuration", "")
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(r"([\d.]+)([DHMS])", length))
    duration, end = int(settings["duration"]), seconds * int(settings.get("timescale", 1))
    return ((time, time == 0 or time + duration <= end) for time in count(0, duration))
