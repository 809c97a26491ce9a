"""One HTML page of evidence that needs no script, no network and no engineer."""

import base64
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from html import escape
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from string import Template

import cv2

from flowmark.comparing.changes import Box
from flowmark.comparing.original import open_original
from flowmark.comparing.references import Reference
from flowmark.errors import DamagedMediaError
from flowmark.ledger import Row
from flowmark.media.picture import Picture
from flowmark.media.reader import read_pictures
from flowmark.storage.files import fetched
from flowmark.storage.location import FileName, Location
from flowmark.text import printable

MAX_PICTURED = 40
"""This many findings get pictures, from the first on."""
_LONGEST_SIDE = 560
_Picture = tuple[Reference | None, int]


@dataclass(frozen=True)
class Figure:
    caption: str
    frame: int
    original: Reference | None = None
    """Where the frame is from, unless it is the file's own."""
    box: Box | None = None


@dataclass(frozen=True)
class Finding:
    heading: str
    label: str
    sentence: str
    place: str
    figures: Sequence[Figure] = ()
    terms: Mapping[str, str | None] | None = None


def page(
    video: FileName,
    *,
    verdict: str,
    summary: str,
    checks: Mapping[str, str | None],
    notes: Sequence[str],
    findings: Sequence[Finding],
    facts: Mapping[str, str | None],
    method: str,
    plot: str = "",
    name: str | None = None,
) -> str:
    """All but `plot` is plain text. The pictures are taken from `video`, which is called `name` if that is given."""
    found = [*findings[:MAX_PICTURED], *(replace(each, figures=()) for each in findings[MAX_PICTURED:])]
    checked = f"{_date(datetime.now(UTC).timestamp())}, by FlowMark {version('flowmark-video')}"
    return Template(Path(__file__).with_name("page.html").read_text("utf-8")).substitute(
        name=_text(name or file_name(video)),
        verdict=verdict.capitalize(),
        verdict_class=verdict,
        summary=_text(summary),
        checks=_terms(checks),
        notes="".join(f"<p>{_text(note)}</p>" for note in notes),
        findings=_sections(found, dict(_jpegs(video, [figure for each in found for figure in each.figures]))),
        plot=plot,
        facts=_terms({**facts, "Checked": checked}),
        method=_text(method),
    )


def file_name(video: FileName) -> str:
    return Location.parse(video).name


def describe_row(row: Row) -> str:
    return f"{row.output_uri}, from {row.source}, on {_date(row.time_ns / 1e9)}"


def _text(text: str) -> str:
    return escape(printable(text))


def _date(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


def _terms(terms: Mapping[str, str | None]) -> str:
    given = ((_text(name), _text(value)) for name, value in terms.items() if value)
    return "".join(f"<dt>{name}</dt><dd>{value}</dd>" for name, value in given)


def _jpegs(video: FileName, figures: Iterable[Figure]) -> Iterator[tuple[_Picture, str]]:
    wanted: dict[Reference | None, set[int]] = {}
    for figure in figures:
        wanted.setdefault(figure.original, set()).add(figure.frame)
    for reference, frames in wanted.items():
        with fetched(reference.uri if reference else video) as path:
            pictures = _original_pictures(path, reference.track, frames) if reference else _copy_pictures(path, frames)
            yield from (((reference, frame), _jpeg(picture)) for frame, picture in pictures)


def _copy_pictures(video: Path, wanted: set[int]) -> Iterator[tuple[int, Picture]]:
    with suppress(DamagedMediaError), closing(read_pictures(video, damage=[])) as pictures:
        yield from (each for each in enumerate(islice(pictures, max(wanted) + 1)) if each[0] in wanted)


def _original_pictures(path: Path, track: int | None, wanted: set[int]) -> Iterator[tuple[int, Picture]]:
    original = open_original(path, track=track)
    return ((frame, next(original.pictures(frame))[1]) for frame in wanted)


def _jpeg(picture: Picture) -> str:
    bgr = cv2.cvtColor(picture.rgb(_LONGEST_SIDE), cv2.COLOR_RGB2BGR)
    return base64.b64encode(cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 82])[1].tobytes()).decode()


def _sections(found: Sequence[Finding], jpegs: Mapping[_Picture, str]) -> str:
    sections = []
    for heading in dict.fromkeys(finding.heading for finding in found):
        items = "".join(_item(finding, jpegs) for finding in found if finding.heading == heading)
        sections.append(f"<h2>{heading}</h2><ol>{items}</ol>")
    if len(found) > MAX_PICTURED:
        sections.append(f'<p class="note">All are listed, but only the first {MAX_PICTURED} have pictures.</p>')
    return "\n".join(sections)


def _item(finding: Finding, jpegs: Mapping[_Picture, str]) -> str:
    figures = "".join(_figure(each, jpegs.get((each.original, each.frame))) for each in finding.figures)
    strip = f'<div class="frames">{figures}</div>' if figures else ""
    terms = f"<dl>{_terms(finding.terms)}</dl>" if finding.terms else ""
    sentence = f"<p><b>{_text(finding.label)}.</b> {_text(finding.sentence)}.</p>"
    return f'<li>{sentence}<p class="note">{_text(finding.place)}</p>{terms}{strip}</li>\n'


def _figure(figure: Figure, jpeg: str | None) -> str:
    caption = f"{figure.caption}: frame {figure.frame:,}"
    image = f'<img alt="{caption}" src="data:image/jpeg;base64,{jpeg}">'
    if box := figure.box:
        image += f'<i style="left:{box.x:.2%};top:{box.y:.2%};width:{box.width:.2%};height:{box.height:.2%}"></i>'
    shown = f'<div class="picture">{image}</div>' if jpeg else '<p class="missing">No picture: the file is damaged</p>'
    return f"<figure>{shown}<figcaption>{caption}</figcaption></figure>"
