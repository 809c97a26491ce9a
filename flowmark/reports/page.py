"""`verify`'s result as one HTML page of evidence that needs no script, no network and no engineer."""

import base64
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from html import escape
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from string import Template

import cv2

from flowmark.comparing.changes import Box, Change
from flowmark.comparing.original import open_original
from flowmark.errors import DamagedMediaError
from flowmark.media.picture import Picture
from flowmark.media.reader import read_pictures
from flowmark.reports import summaries
from flowmark.reports.order_plot import order_plot
from flowmark.reports.summaries import clock, frames
from flowmark.storage.files import fetched
from flowmark.storage.location import FileName, Location
from flowmark.text import printable
from flowmark.timeline.edits import Edit
from flowmark.timeline.verdict import Stretch
from flowmark.verification import Verification

MAX_PICTURED = 40
"""This many findings get pictures: changes first, then edits, then undetermined stretches."""
_LONGEST_SIDE = 560


@dataclass(frozen=True)
class _Figure:
    caption: str
    frame: int
    of_original: bool = False
    box: Box | None = None


@dataclass(frozen=True)
class _Finding:
    heading: str
    label: str
    sentence: str
    place: str
    figures: Sequence[_Figure] = ()


def report_page(result: Verification, video: FileName, *, with_original: bool = True) -> str:
    """With pictures from `video` and from what it was compared with."""
    reference = None if result.is_identical else result.compared_with
    found = list(_findings(result, with_original and reference is not None))
    found[MAX_PICTURED:] = [replace(finding, figures=()) for finding in found[MAX_PICTURED:]]
    figures = [figure for finding in found for figure in finding.figures]
    with ExitStack() as files:
        jpegs = dict(_copy_jpegs(files.enter_context(fetched(video)), {f.frame for f in figures if not f.of_original}))
        if reference and (wanted := {figure.frame for figure in figures if figure.of_original}):
            jpegs |= _original_jpegs(files.enter_context(fetched(reference.uri)), reference.track, wanted)
    name = printable(Location.parse(video).name)
    return Template(Path(__file__).with_suffix(".html").read_text("utf-8")).substitute(
        name=escape(name),
        verdict=result.verdict.capitalize(),
        verdict_class=result.verdict,
        summary=escape(summaries.describe_verdict(result)),
        checks=_terms(summaries.describe_checks(result)),
        notes="".join(f"<p>{escape(printable(note))}</p>" for note in _notes(result)),
        findings=_sections(found, jpegs),
        plot=order_plot(result) if len(result.indices) > 1 and (result.id or result.treatment) else "",
        facts=_terms(_facts(result, name)),
    )


def _notes(result: Verification) -> list[str]:
    return [*result.notes, *([f"Read only in part: {result.damage}"] if result.damage else [])]


def _facts(result: Verification, name: str) -> dict[str, str | None]:
    row, reference = result.original, result.compared_with
    return {
        "File": name,
        "Its SHA-256": result.sha256,
        "Length": f"{clock(result.seconds)}, {frames(len(result.indices))}" if result.indices else None,
        "Compared with": f"{reference.uri}, the {reference.kind}" if reference else "Nothing",
        "That file's SHA-256": reference.sha256 if reference else None,
        "The original's length": frames(result.original_frames) if result.original_frames else None,
        "ID": result.id or "None found",
        "Chance of a false ID": f"Under {max(result.false_alarm, 1e-99):.0e}" if result.id else None,
        "Key fingerprint": result.key_fingerprint,
        "Recorded as": f"{row.output_uri}, from {row.source}, on {_date(row.time_ns / 1e9)}" if row else None,
        **{f"Label: {label}": value for label, value in (row.labels if row else {}).items()},
        "Checked": f"{_date(datetime.now(UTC).timestamp())}, by FlowMark {version('flowmark-video')}",
    }


def _date(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


def _terms(terms: Mapping[str, str | None]) -> str:
    given = ((escape(printable(name)), escape(printable(value))) for name, value in terms.items() if value)
    return "".join(f"<dt>{name}</dt><dd>{value}</dd>" for name, value in given)


def _findings(result: Verification, with_original: bool) -> Iterator[_Finding]:
    if result.footage == "different":
        frame, theirs = len(result.indices) // 2, _Figure("Original", 0, of_original=True)
        figures = [*[theirs] * with_original, _Figure("This file", frame)]
        yield _Finding("Other footage", "Throughout", "No frame is the original's", "", figures)
    for number, change in enumerate(result.changes, 1):
        theirs = _Figure("Original", change.original_frame, True, change.original_box)
        figures = [*[theirs] * with_original, _Figure("This file", change.clearest, False, change.box)]
        sentence = summaries.describe_change(change)
        yield _Finding("Changes in the picture", f"Change {number}", sentence, _place(change), figures)
    for number, edit in enumerate(result.edits, 1):
        figures = list(_around(edit, len(result.indices)))
        if with_original and edit.removed and edit.source_start is not None:
            gone = min(edit.source_start + edit.removed // 2, (result.original_frames or 1) - 1)
            figures.insert(edit.start > 0, _Figure("Gone from the original", gone, of_original=True))
        yield _Finding("Edits in time", f"Edit {number}", summaries.describe_edit(edit), _place(edit), figures)
    for number, sound in enumerate(result.sound_changes, 1):
        place = f"{clock(sound.start_seconds)} to {clock(sound.end_seconds)}"
        yield _Finding("Changes in the sound", f"Sound {number}", summaries.describe_sound_change(sound), place)
    for number, stretch in enumerate(result.undetermined, 1):
        sentence, figures = summaries.describe_stretch(stretch), list(_around(stretch, len(result.indices)))
        yield _Finding("Stretches that could not be checked", f"Stretch {number}", sentence, _place(stretch), figures)


def _place(span: Edit | Stretch | Change) -> str:
    if span.end > span.start + 1:
        return f"{clock(span.start_seconds)} to {clock(span.end_seconds)}, frames {span.start:,} to {span.end - 1:,}"
    return f"At {clock(span.start_seconds)}" + f", frame {span.start:,}" * (span.end > span.start)


def _around(span: Edit | Stretch, frame_count: int) -> Iterator[_Figure]:
    within = {"Within": (span.start + span.end - 1) // 2} if span.end > span.start else {}
    views = {"Before": span.start - 1, **within, "After": span.end}
    return (_Figure(caption, frame) for caption, frame in views.items() if 0 <= frame < frame_count)


def _copy_jpegs(video: Path, wanted: set[int]) -> Iterator[tuple[tuple[bool, int], str]]:
    with suppress(DamagedMediaError), closing(read_pictures(video, damage=[])) as pictures:
        for frame, picture in enumerate(islice(pictures, max(wanted, default=-1) + 1)):
            if frame in wanted:
                yield (False, frame), _jpeg(picture)


def _original_jpegs(path: Path, track: int | None, wanted: Iterable[int]) -> dict[tuple[bool, int], str]:
    original = open_original(path, track=track)
    return {(True, frame): _jpeg(next(original.pictures(frame))[1]) for frame in wanted}


def _jpeg(picture: Picture) -> str:
    bgr = cv2.cvtColor(picture.rgb(_LONGEST_SIDE), cv2.COLOR_RGB2BGR)
    return base64.b64encode(cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 82])[1].tobytes()).decode()


def _sections(found: Sequence[_Finding], jpegs: Mapping[tuple[bool, int], str]) -> str:
    sections = []
    for heading in dict.fromkeys(finding.heading for finding in found):
        items = "".join(_item(finding, jpegs) for finding in found if finding.heading == heading)
        sections.append(f"<h2>{heading}</h2><ol>{items}</ol>")
    if len(found) > MAX_PICTURED:
        sections.append(f'<p class="note">All are listed, but only the first {MAX_PICTURED} have pictures.</p>')
    return "\n".join(sections)


def _item(finding: _Finding, jpegs: Mapping[tuple[bool, int], str]) -> str:
    figures = "".join(_figure(each, jpegs.get((each.of_original, each.frame))) for each in finding.figures)
    strip = f'<div class="frames">{figures}</div>' if figures else ""
    sentence = f"<p><b>{finding.label}.</b> {escape(finding.sentence)}.</p>"
    return f'<li>{sentence}<p class="note">{finding.place}</p>{strip}</li>\n'


def _figure(figure: _Figure, jpeg: str | None) -> str:
    caption = f"{figure.caption}: frame {figure.frame:,}"
    image = f'<img alt="{caption}" src="data:image/jpeg;base64,{jpeg}">'
    if box := figure.box:
        image += f'<i style="left:{box.x:.2%};top:{box.y:.2%};width:{box.width:.2%};height:{box.height:.2%}"></i>'
    shown = f'<div class="picture">{image}</div>' if jpeg else '<p class="missing">No picture: the file is damaged</p>'
    return f"<figure>{shown}<figcaption>{caption}</figcaption></figure>"
