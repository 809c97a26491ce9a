"""The edits in time that a comparison shows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flowmark.comparing.comparison import Comparison
from flowmark.comparing.ordering import CONVERTER_WANDER, LONGEST_PADDING, frame_period
from flowmark.timeline.anchors import UNKNOWN
from flowmark.timeline.chips import FrameNotes
from flowmark.timeline.edits import Edit, name_edits
from flowmark.timeline.verdict import Timeline, timeline_of


def judge_order(comparison: Comparison, notes: FrameNotes, splices: Sequence[Edit]) -> Timeline:
    indices = comparison.indices.copy()
    for splice in splices:
        indices[splice.start : splice.end] = UNKNOWN
    if comparison.offsets is None:
        indices[_made_up(indices, notes.is_blend)] = UNKNOWN
        edits = name_edits(indices, notes, len(comparison.original_seconds), comparison.is_foreign)
    else:
        edits = _edits_at_another_rate(comparison, comparison.offsets, indices != UNKNOWN, notes)
    for padding in [edit for edit in edits if _is_padding(edit, comparison)]:
        edits.remove(padding)
        indices[padding.start : padding.end] = comparison.indices[padding.start : padding.end]
    return timeline_of(indices, edits, splices)


def _is_padding(edit: Edit, comparison: Comparison) -> bool:
    last = len(comparison.original_seconds) - 1
    is_held = (comparison.indices[: edit.end] == 0).all() or (comparison.indices[edit.start :] == last).all()
    return bool(is_held and 0 < edit.added <= LONGEST_PADDING and not edit.removed)


def _made_up(indices: np.ndarray, is_blend: np.ndarray) -> np.ndarray:
    """A mix of two frames is nearest to one of them, which would pass for a repeat."""
    twins = indices[1:] == indices[:-1]
    return is_blend & (np.append(twins & ~is_blend[1:], False) | np.append(False, twins & ~is_blend[:-1]))


def _edits_at_another_rate(
    comparison: Comparison, offsets: np.ndarray, is_placed: np.ndarray, notes: FrameNotes
) -> list[Edit]:
    """Named against the original as it would be at the copy's rate, and then counted in its own frames again."""
    ratio = frame_period(comparison.seconds) / frame_period(comparison.original_seconds)
    slack = max(1 / ratio, CONVERTER_WANDER) + 1
    converted = np.arange(len(offsets)) + np.rint(offsets / ratio).astype(int)
    if converted[0] <= slack:
        converted -= converted[0]
    length = round(comparison.original_seconds[-1] / frame_period(comparison.seconds)) + 1
    length = int(converted[-1]) + 1 if length - converted[-1] <= slack + 2 else length
    edits = name_edits(np.where(is_placed, converted.clip(0), UNKNOWN), notes, length, comparison.is_foreign)
    return [
        replace(e, removed=round(e.removed * ratio), source_start=e.source_start and round(e.source_start * ratio))
        for e in edits
    ]
