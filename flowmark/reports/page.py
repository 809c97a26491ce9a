"""`verify`'s result as one HTML page that needs no script, no network and no engineer."""

import base64
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from html import escape
from itertools import islice
from pathlib import Path
from string import Template

import cv2
import numpy as np

from flowmark.errors import DamagedMediaError
from flowmark.media.reader import read_pictures
from flowmark.reports.summaries import clock, describe_edit, describe_stretch, describe_verdict, frames
from flowmark.storage.atomic import atomic_output, write_errors_named
from flowmark.timeline.edits import FOREIGN_KIND, Edit
from flowmark.timeline.verdict import Stretch
from flowmark.verification import Verification

MAX_PICTURED = 40
"""This many findings get thumbnails: edits first, then undetermined stretches."""
_THUMBNAIL_SIDE = 320
_PLOT_UNITS = 1000
_MAX_STROKES = 4000
_BAND_COLUMNS = 250
_MAX_TICKS = 4
# As a share of the plot's width: what two digits take on a phone.
_NUMBER_SPACING = 0.07
_LEGEND = {"changed": "Edit", "foreign": "Footage from elsewhere", "unreadable": "Could not be read"}
_PATTERNS = (
    '<pattern id="stripes" width="6" height="6" patternUnits="userSpaceOnUse" patternTransform="rotate(45)">'
    '<rect width="6" height="6" fill="#e6d9f5"/><rect width="2" height="6" fill="#8a55c4"/></pattern>'
    '<pattern id="dots" width="5" height="5" patternUnits="userSpaceOnUse">'
    '<rect width="5" height="5" fill="#e2e5e9"/><circle cx="2" cy="2" r="1" fill="#79838f"/></pattern>'
)


@dataclass(frozen=True)
class _Finding:
    span: Edit | Stretch
    label: str
    sentence: str
    views: Mapping[str, int]
    """The frames to show, by caption."""


def write_report(result: Verification, video: Path, destination: Path, original: str | None = None) -> None:
    """Write the page for `result`, with thumbnails from `video`, a copy of `original`. An earlier one is replaced."""
    with atomic_output(video, destination, overwrite=True) as temporary:
        page = Template(Path(__file__).with_suffix(".html").read_text("utf-8")).substitute(
            name=escape(video.name),
            verdict=result.verdict.capitalize(),
            verdict_class=result.verdict,
            summary=escape(describe_verdict(result)),
            facts=_facts(result, video, original),
            plot=_plot(result) if result.id else "",
            findings=_findings(result, video),
        )
        with write_errors_named(destination):
            temporary.write_text(page, "utf-8", errors="replace")  # A file's name need not be valid Unicode.


def _facts(result: Verification, video: Path, original: str | None) -> str:
    facts = {
        "File": video.name,
        "ID": result.id or "None found",
        "Copy of": original,
        "Length": f"{clock(result.seconds)}, {frames(len(result.indices))}",
        "Original": result.original_frames and frames(result.original_frames),
        "Damage": result.damage and f"Read only in part: {result.damage}",
    }
    return "".join(f"<dt>{name}</dt><dd>{escape(str(value))}</dd>" for name, value in facts.items() if value)


def _findings(result: Verification, video: Path) -> str:
    found: list[_Finding] = []
    groups: dict[str, Sequence[Edit | Stretch]] = {"Edit": result.edits, "Stretch": result.undetermined}
    for noun, spans in groups.items():
        for number, span in enumerate(spans, 1):
            sentence = describe_edit(span) if isinstance(span, Edit) else describe_stretch(span)
            views = _views(span, len(result.indices)) if len(found) < MAX_PICTURED else {}
            found.append(_Finding(span, f"{noun} {number}", sentence, views))
    thumbnails = _thumbnails(video, {frame for finding in found for frame in finding.views.values()})
    edits = len(result.edits)
    sections = [
        f"<h2>{heading}</h2>{_cap_note(chosen)}<ol>{''.join(_item(each, thumbnails) for each in chosen)}</ol>"
        for heading, chosen in (("Edits", found[:edits]), ("Stretches that could not be checked", found[edits:]))
        if chosen
    ]
    return "\n".join(sections)


def _cap_note(findings: Sequence[_Finding]) -> str:
    if findings[-1].views:
        return ""
    return f'<p class="note">All are listed, but only the first {MAX_PICTURED} entries on this page have pictures.</p>'


def _views(span: Edit | Stretch, frame_count: int) -> dict[str, int]:
    within = {"Within": (span.start + span.end - 1) // 2} if span.end > span.start else {}
    views = {"Before": span.start - 1, **within, "After": span.end}
    return {caption: frame for caption, frame in views.items() if 0 <= frame < frame_count}


def _thumbnails(video: Path, wanted: set[int]) -> dict[int, str]:
    """Base64 JPEGs by frame number. Frames past any damage are left out."""
    thumbnails = {}
    with suppress(DamagedMediaError), closing(read_pictures(video)) as pictures:
        for frame, picture in enumerate(islice(pictures, max(wanted, default=-1) + 1)):
            if frame in wanted:
                bgr = cv2.cvtColor(picture.rgb(_THUMBNAIL_SIDE), cv2.COLOR_RGB2BGR)
                _, jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 80])
                thumbnails[frame] = base64.b64encode(jpeg.tobytes()).decode()
    return thumbnails


def _item(finding: _Finding, thumbnails: Mapping[int, str]) -> str:
    span = finding.span
    if span.end > span.start + 1:
        place = f"{clock(span.start_seconds)} to {clock(span.end_seconds)}, frames {span.start:,} to {span.end - 1:,}"
    else:
        place = f"At {clock(span.start_seconds)}" + f", frame {span.start:,}" * (span.end > span.start)
    figures = "".join(
        _figure(f"{caption}: frame {frame:,}", thumbnails.get(frame)) for caption, frame in finding.views.items()
    )
    strip = f'<div class="frames">{figures}</div>' if figures else ""
    return f'<li><p><b>{finding.label}.</b> {escape(finding.sentence)}.</p><p class="note">{place}</p>{strip}</li>\n'


def _figure(caption: str, jpeg: str | None) -> str:
    image = f'<img alt="{caption}" src="data:image/jpeg;base64,{jpeg}">'
    missing = '<p class="missing">No picture: the file is damaged</p>'
    return f"<figure>{image if jpeg else missing}<figcaption>{caption}</figcaption></figure>"


def _plot(result: Verification) -> str:
    """Positions are percentages, so that the plot fits any width while its text keeps its size."""
    indices = np.array(result.indices, float)  # None becomes NaN.
    width = len(indices)
    height = max(int(np.nanmax(indices, initial=0)) + 1, result.original_frames or width)
    foreign = (FOREIGN_KIND, "splice")
    spans: dict[str, Sequence[Edit | Stretch]] = {
        "unreadable": result.undetermined,
        "changed": [edit for edit in result.edits if edit.kind not in foreign],
        "foreign": [edit for edit in result.edits if edit.kind in foreign],
    }
    bands = "".join(band for kind in spans for band in _bands(kind, spans[kind], width))
    legend = "".join(
        f'<span><svg><rect class="{kind}" width="100%" height="100%"/></svg>{meaning}</span>'
        for kind, meaning in _LEGEND.items()
        if spans[kind]
    )
    return f"""<figure class="plot"><h2>Where each frame came from</h2>
<svg role="img" aria-label="Each frame's place in the original against its place in this file">
<defs>{_PATTERNS}</defs>{"".join(_axes(width, height))}{bands}{"".join(_numbers(result.edits, width))}
<svg viewBox="0 0 {_PLOT_UNITS} {_PLOT_UNITS}" preserveAspectRatio="none">
<path class="order" d="{_strokes(indices, height)}"/></svg></svg>
<div class="legend">{legend}</div>
<figcaption>An untouched video gives one straight, rising line. A jump up means that frames are missing, a gap that
frames are foreign or unreadable, and a piece off the line that they were moved.</figcaption></figure>"""


def _axes(width: int, height: int) -> Iterator[str]:
    for frame in _ticks(width):
        x = f"{frame / width:.2%}"
        yield f'<line x1="{x}" x2="{x}" y2="100%"/><text x="{x}" y="100%" dy="18">{frame:,}</text>'
    for frame in _ticks(height):
        y = f"{1 - frame / height:.2%}"
        yield f'<line y1="{y}" y2="{y}" x2="100%"/><text class="side" x="-8" y="{y}">{frame:,}</text>'
    yield '<text x="50%" y="100%" dy="38">Frame in this file</text>'
    yield '<text class="title" x="-68" y="-24">Frame in the original</text>'


def _ticks(top: int) -> range:
    steps = (digit * 10**power for power in range(len(str(top))) for digit in (1, 2, 5))
    return range(0, top + 1, next(step for step in steps if top // step <= _MAX_TICKS))


def _bands(kind: str, spans: Iterable[Edit | Stretch], width: int) -> Iterator[str]:
    """At least one column each, so that a cut or a single frame in a long video still shows."""
    covered = np.zeros(_BAND_COLUMNS, bool)
    for span in spans:
        first = min(span.start * _BAND_COLUMNS // width, _BAND_COLUMNS - 1)
        covered[first : max(span.end * _BAND_COLUMNS // width, first + 1)] = True
    for left, right in np.flatnonzero(np.diff(covered, prepend=False, append=False)).reshape(-1, 2) / _BAND_COLUMNS:
        yield f'<rect class="{kind}" x="{left:.1%}" width="{right - left:.1%}" height="100%"/>'


def _numbers(edits: Sequence[Edit], width: int) -> Iterator[str]:
    """Each edit's number in the list, where there is room."""
    free_from = 0.0
    for number, edit in enumerate(edits, 1):
        if (x := (edit.start + edit.end) / 2 / width) >= free_from:
            yield f'<text class="number" x="{x:.2%}" y="-6">{number}</text>'
            free_from = x + _NUMBER_SPACING * max(len(str(number)) / 2, 1)


def _strokes(indices: np.ndarray, height: int) -> str:
    """An SVG path with a stroke for each run of frames that plays, holds or rewinds, and a dot for any other frame."""
    steps = np.diff(indices, append=np.nan)
    steps[np.abs(steps) > 1] = np.nan
    starts = np.flatnonzero(np.diff(steps, prepend=np.nan) != 0)  # NaN equals nothing, so it starts and ends a run.
    ends = np.where(np.isnan(steps[starts]), starts, np.append(starts[1:], 0))
    runs = np.stack([starts, ends], 1)[~np.isnan(indices[starts])]
    points = _PLOT_UNITS * np.stack([(runs + 0.5) / len(indices), 1 - (indices[runs] + 0.5) / height], 2)
    # Strokes that land in the same cells are drawn once, so the size is bounded however long the video.
    for cell in (1, 2, 4, 8, 20):
        strokes = np.unique(cell * np.rint(points.reshape(-1, 4) / cell).astype(int), axis=0)
        if len(strokes) <= _MAX_STROKES:
            break
    return "".join("M{} {} {} {}".format(*stroke) for stroke in strokes.tolist())
