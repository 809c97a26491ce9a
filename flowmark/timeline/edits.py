"""Naming the edits that explain a sequence of indices."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from flowmark.timeline.anchors import STRANGE_NOVELTY, UNKNOWN
from flowmark.timeline.chips import FrameNotes

FOREIGN_KIND, DUPLICATE_KIND, INTERPOLATED_KIND = "insert", "duplicate", "interpolation"
_LONGEST_DROP = 5
_TRAIN_EDITS = 5
_TRAIN_SPACING = 30
_WIDEST_RATE = 6
_RATE_TOLERANCE = 1.5
"""Half a frame of rounding, and one more for a frame that shows a dropped neighbour's index."""


@dataclass(frozen=True)
class Edit:
    """It concerns frames `start` up to but not including `end`. Frames that are gone were just before `start`."""

    kind: str
    """trim_start, trim_end, drop, cut, insert, duplicate, interpolation, splice, swap, reorder, reverse or speed."""
    start: int
    end: int
    added: int = 0
    removed: int = 0
    source_start: int | None = None
    """The index of the first frame removed, moved or repeated."""
    id: str | None = None
    """Of a splice: the video that the frames came from."""
    start_seconds: float = 0.0
    end_seconds: float = 0.0

    @property
    def speed(self) -> float:
        """Original frames per present frame."""
        return (self.end - self.start + self.removed - self.added) / (self.end - self.start)


def name_edits(
    indices: np.ndarray, notes: FrameNotes, original_frames: int | None, is_foreign: np.ndarray | None = None
) -> list[Edit]:
    """`is_foreign` marks frames known to be other footage. Other frames without an index may be the missing ones."""
    is_foreign = np.zeros(len(indices), bool) if is_foreign is None else is_foreign & (indices == UNKNOWN)
    backbone = _backbone(indices)
    moved = indices != UNKNOWN
    moved[backbone] = False
    if not moved.any() and not len(backbone):
        return []
    repeated = moved & np.isin(indices, indices[backbone])
    elsewhere = np.unique(indices[moved & ~repeated])
    places = [(-1, -1), *zip(backbone.tolist(), indices[backbone].tolist(), strict=True)]
    places.append((len(indices), original_frames if original_frames is not None else UNKNOWN))

    edits: list[Edit] = []
    for (before, low), (after, high) in pairwise(places):
        if after - before == high - low == 1:
            continue
        frames = np.arange(before + 1, after)
        in_step = after - before == high - low
        edits += _moves(frames[moved[frames]], indices, repeated, in_step)
        foreign, unread = frames[is_foreign[frames]], frames[(indices[frames] == UNKNOWN) & ~is_foreign[frames]]
        for run in np.split(foreign, np.flatnonzero(np.diff(foreign) > 1) + 1) if len(foreign) else ():
            edits.append(Edit(FOREIGN_KIND, int(run[0]), int(run[-1]) + 1, added=len(run)))
        if (len(foreign) or not in_step) and high > low:
            missing = high - low - 1 - int(np.diff(np.searchsorted(elsewhere, [low + 1, high]))[0])
            edits += _count_change(unread, missing, (before, after), low + 1, notes)
    edits = _merge_trains(_merge_frayed_cuts(sorted(edits, key=lambda edit: (edit.start, edit.end))))
    return edits if is_foreign.any() else _allowing_for_a_new_rate(edits, indices, original_frames)


def _allowing_for_a_new_rate(edits: list[Edit], indices: np.ndarray, original_frames: int | None) -> list[Edit]:
    """If the indices lie on one sloping line, a change of rate explains them, and no other edit is proved.

    Where few frames can be read, it would otherwise look like a cut or an insertion in each gap between them.
    """
    known = indices != UNKNOWN
    beats = [e.kind for e in edits if e.kind in ("speed", INTERPOLATED_KIND) and e.added + e.removed >= _TRAIN_EDITS]
    if not edits or not (beats or known.mean() < 0.5):
        return edits
    line = indices.copy()
    line[0] = indices[0] if known[0] else 0
    line[-1] = indices[-1] if known[-1] or original_frames is None else original_frames - 1
    frames = np.flatnonzero(line != UNKNOWN)
    if len(frames) < 2:
        return edits
    rate, first = np.polyfit(frames, line[frames], 1)
    is_new = abs(rate - 1) > 1 / _TRAIN_SPACING and 1 / _WIDEST_RATE < rate < _WIDEST_RATE
    if not is_new or np.abs(line[frames] - first - rate * frames).max() > _RATE_TOLERANCE:
        return edits
    head = [edit for edit in edits if edit.kind == "trim_start" and known[0]]
    tail = [edit for edit in edits if edit.kind == "trim_end" and known[-1]]
    train = [edit for edit in edits if edit not in head + tail]
    return [*head, *([replace(_as_one(train), kind=beats[0])] if beats else []), *tail]


def _backbone(indices: np.ndarray) -> np.ndarray:
    """The most frames that are in their original order, leaving out any that run backwards."""
    falls = (np.diff(indices) == -1) & (indices[1:] != UNKNOWN)
    usable = (indices != UNKNOWN) & ~np.append(falls, False) & ~np.insert(falls, 0, False)
    lowest: list[int] = []
    ends: list[int] = []
    before = np.full(len(indices), -1)
    for frame in np.flatnonzero(usable).tolist():
        length = bisect.bisect_left(lowest, index := int(indices[frame]))
        if lowest[length : length + 1] != [index]:
            lowest[length : length + 1], ends[length : length + 1] = [index], [frame]
            before[frame] = ends[length - 1] if length else -1
    chain = ends[-1:]
    while chain and before[chain[-1]] >= 0:
        chain.append(int(before[chain[-1]]))
    return np.array(chain[::-1], int)


def _moves(frames: np.ndarray, indices: np.ndarray, repeated: np.ndarray, in_step: bool) -> Iterator[Edit]:
    if not len(frames):
        return
    steps, gaps = np.diff(indices[frames]), np.diff(frames)
    apart = (np.abs(steps) != gaps) & ~((steps == 0) & (gaps == 1)) | np.diff(repeated[frames])
    for group in np.split(frames, np.flatnonzero(apart) + 1):
        start, end, first = int(group[0]), int(group[-1]) + 1, int(indices[group[0]])
        if repeated[start]:
            yield Edit(DUPLICATE_KIND, start, end, len(group), len(group) * in_step, first)
        elif len(group) > 2 and indices[group[-1]] < first:
            yield Edit("reverse", start, end, source_start=first)
        else:
            yield Edit("swap" if in_step else "reorder", start, end, source_start=first)


def _count_change(
    unread: np.ndarray, missing: int, between: tuple[int, int], first_missing: int, notes: FrameNotes
) -> Iterator[Edit]:
    """Unread frames may be the missing ones, so only the difference between the two counts is certain."""
    before, after = between
    start, end = (int(unread[0]), int(unread[-1]) + 1) if len(unread) else (after, after)
    if len(unread) > missing:
        added = len(unread) - missing
        if notes.is_blend[unread].all():
            kind = INTERPOLATED_KIND
        elif notes.novelty[unread].max() > STRANGE_NOVELTY or before < 0:
            kind = FOREIGN_KIND
        elif 2 * notes.is_copy[start : end + 1].sum() > added:
            kind = DUPLICATE_KIND
        else:
            kind = INTERPOLATED_KIND if added <= _LONGEST_DROP else FOREIGN_KIND
        yield Edit(kind, start, end, added=added)
    elif len(unread) < missing:
        removed = missing - len(unread)
        if before < 0:
            yield Edit("trim_start", 0, 0, removed=removed, source_start=0)
        else:
            kind = "trim_end" if after == len(notes.novelty) else "drop" if removed <= _LONGEST_DROP else "cut"
            yield Edit(kind, start, end, removed=removed, source_start=first_missing)


def _merge_frayed_cuts(edits: list[Edit]) -> list[Edit]:
    """The frame beside a cut may show only the index of one that is gone, which looks like a drop of its own."""
    merged = edits[:1]
    for edit in edits[1:]:
        last = merged[-1]
        if {last.kind, edit.kind} == {"drop", "cut"} and edit.start - last.end <= 1:
            merged[-1] = replace(last, kind="cut", end=edit.end, removed=last.removed + edit.removed)
        else:
            merged.append(edit)
    return merged


def _merge_trains(edits: list[Edit]) -> list[Edit]:
    """A change of speed or frame rate drops or adds frames at a steady beat: report that once."""
    families = {"drop": "fewer", DUPLICATE_KIND: "more", INTERPOLATED_KIND: "more"}
    merged: list[Edit] = []
    for family, group in groupby(edits, lambda edit: families.get(edit.kind)):
        alike = list(group)
        breaks = [n + 1 for n, (a, b) in enumerate(pairwise(alike)) if b.start - a.end > _TRAIN_SPACING]
        for first, end in pairwise([0, *breaks, len(alike)]):
            train = alike[first:end]
            merged += [_as_one(train)] if family and _is_steady(train) else train
    return merged


def _is_steady(train: list[Edit]) -> bool:
    """Whether the frames gained or lost so far stay on a straight line, which chance edits do not."""
    if len(train) < _TRAIN_EDITS:
        return False
    places = np.array([edit.end for edit in train])
    gained = np.cumsum([edit.added - edit.removed for edit in train])
    return bool(np.std(gained - np.polyval(np.polyfit(places, gained, 1), places)) < 0.4)


def _as_one(train: list[Edit]) -> Edit:
    interpolated = 2 * sum(edit.kind == INTERPOLATED_KIND for edit in train) > len(train)
    return replace(
        train[0],
        kind=INTERPOLATED_KIND if interpolated else "speed",
        end=max(train[-1].end, train[0].start + 1),
        added=sum(edit.added for edit in train),
        removed=sum(edit.removed for edit in train),
        source_start=None,
    )
