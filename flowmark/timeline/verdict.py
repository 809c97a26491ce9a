"""The verdict. `edited` and `intact` each need positive evidence; everything else is `undetermined`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flowmark.reading.thresholds import SHOWN
from flowmark.timeline.anchors import STRANGE_NOVELTY, UNKNOWN, Anchors
from flowmark.timeline.chips import FrameNotes
from flowmark.timeline.edits import FOREIGN_KIND, Edit, name_edits

INTACT_GRANULARITY = 6
"""`intact` means that every stretch of this many frames shows its own indices."""
_GRANULARITIES = (1, 2, 3, INTACT_GRANULARITY, 12, 24, 48, 96)


@dataclass(frozen=True)
class Stretch:
    """Frames `start` up to but not including `end`, whose order could not be confirmed frame by frame."""

    start: int
    end: int
    length_confirmed: bool
    """The frames on both sides show that it is as long as it was, so nothing was only cut or only added."""
    start_seconds: float = 0.0
    end_seconds: float = 0.0


@dataclass(frozen=True)
class Timeline:
    verdict: str
    indices: list[int | None]
    edits: list[Edit]
    undetermined: list[Stretch]
    granularity: int | None
    """Order is confirmed for every stretch of this many frames."""


def judge(
    anchors: Anchors,
    notes: FrameNotes,
    splices: Sequence[Edit] = (),
    original_frames: int | None = None,
) -> Timeline:
    indices = anchors.indices.copy()
    for splice in splices:
        indices[splice.start : splice.end] = UNKNOWN
    edits, explained = _with_splices(name_edits(indices, notes, original_frames), splices, len(indices))
    confirmed = _confirmed(anchors.agreement, explained, INTACT_GRANULARITY)
    doubtful = ~confirmed & (anchors.agreement < SHOWN)
    indices[doubtful & ~explained] = UNKNOWN
    _fill_in(indices, notes, explained, doubtful)

    stretches = _stretches((indices == UNKNOWN) & ~explained, indices)
    granularity = next((n for n in _GRANULARITIES if _confirmed(anchors.agreement, explained, n).all()), None)
    return _timeline(indices, edits, stretches, granularity)


def timeline_of(indices: np.ndarray, edits: Sequence[Edit], splices: Sequence[Edit]) -> Timeline:
    """For indices that are each beyond doubt."""
    edits, explained = _with_splices(edits, splices, len(indices))
    stretches = _stretches((indices == UNKNOWN) & ~explained, indices)
    return _timeline(indices, edits, stretches, None if stretches else 1)


def allowing_for_damage(timeline: Timeline, damaged: np.ndarray) -> Timeline:
    """Frames that a decoder lost or guessed are no edit."""
    edits, stretches = [], list(timeline.undetermined)
    for edit in timeline.edits:
        at_an_end = edit.kind in ("trim_start", "trim_end")
        if edit.kind == "splice" or not (at_an_end or damaged[max(edit.start - 1, 0) : edit.end + 1].any()):
            edits.append(edit)
        elif edit.end > edit.start:
            stretches.append(Stretch(edit.start, edit.end, False))
    stretches.sort(key=lambda stretch: stretch.start)
    return replace(timeline, verdict="edited" if edits else "undetermined", edits=edits, undetermined=stretches)


def _timeline(indices: np.ndarray, edits: list[Edit], stretches: list[Stretch], granularity: int | None) -> Timeline:
    verdict = "edited" if edits else "undetermined" if stretches else "intact"
    return Timeline(verdict, [None if i == UNKNOWN else i for i in indices.tolist()], edits, stretches, granularity)


def _with_splices(edits: Sequence[Edit], splices: Sequence[Edit], frames: int) -> tuple[list[Edit], np.ndarray]:
    """All in order, and which frames they explain."""
    edits = sorted([*(e for e in edits if not _is_part_of(e, splices)), *splices], key=lambda e: (e.start, e.end))
    explained = np.zeros(frames, bool)
    for edit in edits:
        explained[edit.start : edit.end] = True
    return edits, explained


def _is_part_of(edit: Edit, splices: Sequence[Edit]) -> bool:
    return edit.kind == FOREIGN_KIND and any(s.start < edit.end and edit.start < s.end for s in splices)


def _confirmed(agreement: np.ndarray, explained: np.ndarray, frames: int) -> np.ndarray:
    """Which frames lie only in stretches of `frames` that together agree with their indices."""
    window = np.ones(min(frames, len(agreement)))
    counted = np.convolve(~explained, window, "valid")
    totals = np.convolve(np.where(explained, 0, agreement), window, "valid")
    failing = (totals < SHOWN * np.sqrt(counted)) & (counted == len(window))
    return np.convolve(failing, window) == 0


def _fill_in(indices: np.ndarray, notes: FrameNotes, explained: np.ndarray, doubtful: np.ndarray) -> None:
    """Give an index to copies of a neighbour, and to a few faint frames that fit their gap and their shot."""
    for frame in np.flatnonzero(explained & (indices == UNKNOWN) & notes.is_copy & ~notes.is_blend):
        indices[frame] = indices[frame - 1]
    for gap in _stretches((indices == UNKNOWN) & ~explained, indices):
        frames = np.arange(gap.start, gap.end)
        fits = gap.length_confirmed or (gap.start == len(indices) - 1 > 0 and indices[-2] != UNKNOWN)
        if fits and not doubtful[frames].any() and notes.novelty[frames].max() <= STRANGE_NOVELTY:
            indices[frames] = frames - gap.start + (indices[gap.start - 1] + 1 if gap.start else 0)


def _stretches(chosen: np.ndarray, indices: np.ndarray) -> list[Stretch]:
    stretches = []
    for start, end in np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2).tolist():
        before = indices[start - 1] if start else -1
        bracketed = end < len(indices) and indices[end] != UNKNOWN and (start == 0 or before != UNKNOWN)
        stretches.append(Stretch(start, end, bool(bracketed and indices[end] - before == end - start + 1)))
    return stretches
