"""Each frame's place in the original against its place in the copy, as SVG."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from flowmark.timeline.edits import FOREIGN_KIND, Edit
from flowmark.timeline.verdict import Stretch
from flowmark.verification import Verification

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


def order_plot(result: Verification) -> str:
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
