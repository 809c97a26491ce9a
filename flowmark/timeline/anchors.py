"""Each frame's index, where it is beyond doubt."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from flowmark.format.carriers import INDEX_CHIPS
from flowmark.timeline.chips import FrameNotes
from flowmark.timeline.exchanges import exchanged_pairs
from flowmark.timeline.gaps import Placing, at_home, in_order
from flowmark.timeline.runs import FAINT_AGREEMENT, Run, expected_indices, is_edited_all_over, likely_runs, proved_runs
from flowmark.timeline.sequence import SequenceDecoder

UNKNOWN = -1
STRANGE_NOVELTY = 1.2
_SURE_AGREEMENT, _PLAIN_AGREEMENT = 3.5, 7.3
_ECHO_REACH = 3


@dataclass(frozen=True)
class Anchors:
    indices: np.ndarray
    """For each frame, its index, counted on past the 16-bit wrap; or UNKNOWN."""
    agreement: np.ndarray
    """With that index; 0 where there is none."""


def find_anchors(decoder: SequenceDecoder, notes: FrameNotes) -> Anchors:
    """Most of the noise in a faint frame is its neighbours' indices. Once they are known, it is read without them."""
    first = _read(decoder, notes)
    faint = np.flatnonzero(first.agreement < _PLAIN_AGREEMENT)
    sure = np.where(first.agreement >= _SURE_AGREEMENT, first.indices, UNKNOWN)
    # A model whose message has room for only 16 chips has none to spare.
    if not len(faint) or sure.max() == UNKNOWN or notes.chips.shape[1] < INDEX_CHIPS:
        return first
    nearby = np.clip(faint[:, None] + np.arange(-_ECHO_REACH, _ECHO_REACH + 1), 0, decoder.frames - 1)
    others = sure[np.hstack([notes.compared[faint], nearby])]
    decoder.cancel(faint, np.where(others == first.indices[faint, None], UNKNOWN, others))
    return _read(decoder, notes)


def _read(decoder: SequenceDecoder, notes: FrameNotes) -> Anchors:
    runs = proved_runs(decoder)
    expected, among_edits = expected_indices(runs, decoder.frames), is_edited_all_over(runs, decoder.frames)
    if among_edits:
        runs = likely_runs(decoder)
    indices, agreement = np.full(decoder.frames, UNKNOWN), np.zeros(decoder.frames, np.float32)

    def place(placings: Iterable[Placing]) -> None:
        for frames, found in list(placings):
            indices[frames], agreement[frames] = found, decoder.agreement(frames, found)

    place(placing for run in runs for placing in _shown_parts(decoder, run, notes.novelty))
    _forget_false_repeats(indices, agreement, notes.is_copy)
    strays = np.flatnonzero(((agreement < _SURE_AGREEMENT) | (indices != expected)) & (expected >= 0))
    place((pair, expected[pair[::-1]]) for pair in map(np.array, exchanged_pairs(decoder, strays, expected, agreement)))
    _forget_false_repeats(indices, agreement, notes.is_copy)
    if (indices != np.arange(decoder.frames))[indices != UNKNOWN].any():
        strange = notes.novelty > STRANGE_NOVELTY
        if among_edits:
            place(in_order(decoder, indices, agreement > _PLAIN_AGREEMENT, strange, notes.is_blend))
        place(in_order(decoder, indices, indices != UNKNOWN, strange, notes.is_blend))
        place([at_home(decoder, indices, expected)])
    return Anchors(indices, agreement)


def _shown_parts(decoder: SequenceDecoder, run: Run, novelty: np.ndarray) -> Iterator[Placing]:
    """A faint frame takes its index from the run only if it looks like a frame of the run that shows its own."""
    agreements = decoder.agreement(run.frames, run.indices)
    shots = np.split(np.arange(len(run.frames)), np.flatnonzero(novelty[run.frames[1:]] > STRANGE_NOVELTY) + 1)
    for shot in shots:
        combined = max(agreements[shot].sum() / np.sqrt(len(shot)), agreements[shot].max() - np.log10(len(shot)))
        if combined >= (_SURE_AGREEMENT if len(shots) > 1 else FAINT_AGREEMENT):
            shot = shot[run.indices[shot] >= 0]
            yield run.frames[shot], run.indices[shot]


def _forget_false_repeats(indices: np.ndarray, agreement: np.ndarray, is_copy: np.ndarray) -> None:
    """Frames outside any run that show an index which another shows better, and do not look like a copy of it."""
    _, groups = np.unique(indices, return_inverse=True)
    best = np.zeros(len(indices), np.float32)
    np.maximum.at(best, groups, agreement)
    steps = np.abs(np.diff(indices, prepend=-3, append=-3)) == 1
    in_run = steps[:-1] & steps[1:]
    repeats = np.append(is_copy & (np.diff(indices, prepend=-3) == 0), False)
    needed = np.where(repeats[:-1] | repeats[1:], 0.65, np.where(agreement > _PLAIN_AGREEMENT, 0.9, 1)) * best[groups]
    false = ~in_run & (agreement < needed)
    indices[false], agreement[false] = UNKNOWN, 0
