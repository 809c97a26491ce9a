"""Which parts of the likeliest sequence are beyond doubt. Only those may ever support a claim of an edit.

Besides noise, the danger is echoes: a codec builds a frame from those around it, so in an untouched video a frame can
show a neighbour's index, clearly. An echo never moves an index away from its own frame, and never lasts.
"""

from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np

from flowmark.format.frame_index import INDEX_PERIOD
from flowmark.timeline.sequence import FOREIGN, SequenceDecoder, log_odds, wrapped

FAINT_AGREEMENT = 2.5
_EDIT_PRICE, _PRICE_AMONG_EDITS = 7.0, 3.0
_RUN_LOG_ODDS, _LOG_ODDS_AMONG_EDITS = 15.0, 2.0
_FIRM_LOG_ODDS, _END_LOG_ODDS = 7.0, 11.0
_MANY_EDITS = 0.04
_CODEC_REACH = 32
_DRIFT_STEPS = 4


@dataclass(frozen=True)
class Run:
    frames: np.ndarray
    indices: np.ndarray
    firm: bool
    """Several of its frames speak for it."""

    @property
    def offset(self) -> int:
        return int(self.indices[-1] - self.frames[-1])


def proved_runs(decoder: SequenceDecoder) -> list[Run]:
    return _without_passing_echoes(_supported(decoder, _EDIT_PRICE, _RUN_LOG_ODDS), decoder.frames)


def is_edited_all_over(runs: list[Run], frames: int) -> bool:
    return sum(a.offset != b.offset for a, b in pairwise(runs)) >= max(3, _MANY_EDITS * frames)


def likely_runs(decoder: SequenceDecoder) -> list[Run]:
    """For a file that is proved to be edited all over, where one more edit needs less proof."""
    return _supported(decoder, _PRICE_AMONG_EDITS, _LOG_ODDS_AMONG_EDITS)


def expected_indices(runs: list[Run], frames: int) -> np.ndarray:
    """Each frame's index if the last firm run before it had gone on."""
    offsets = np.zeros(frames, int)
    firm = [run for run in runs if run.firm]
    for run, end in zip(firm, [*(run.frames[0] for run in firm[1:]), frames], strict=False):
        offsets[run.frames[0] : end] = run.offset
    return np.arange(frames) + offsets


def _supported(decoder: SequenceDecoder, price: float, needed: float) -> list[Run]:
    """The path's runs. One that does not prove its jump is read as if there had been none."""
    path = _without_echoes_at_joins(decoder, decoder.path(price))
    runs, offset, firm_offset = [], 0, 0
    for frames in _split_into_runs(path):
        first = frames[0] + offset + int(wrapped(path[frames[0]] - frames[0] - offset))
        steps = wrapped(np.diff(path[frames], prepend=path[frames[0]]))
        indices = first + INDEX_PERIOD * (first < -len(frames)) + np.cumsum(steps)
        odds = _odds_beyond_echoes(decoder, frames, indices, firm_offset)
        jump = int(np.abs(indices - frames - offset).max())
        # Only a few indices lie just past the file's end, and none of them can be an echo.
        just_past_the_end = 0 <= indices[-1] - offset - decoder.frames < 3 and jump <= 3
        if jump and _support(odds) < (
            min(needed, _END_LOG_ODDS) if just_past_the_end else needed + 1.5 * np.log1p(jump)
        ):
            indices = frames + firm_offset
            odds = log_odds(decoder.agreement(frames, indices))
            if _support(odds) < _FIRM_LOG_ODDS:
                continue
        firm = len(frames) > 2 and _support(np.delete(odds, odds.argmax())) >= _FIRM_LOG_ODDS
        runs.append(run := Run(frames, indices, firm))
        offset, firm_offset = run.offset, run.offset if firm else firm_offset
    return runs


def _without_echoes_at_joins(decoder: SequenceDecoder, path: np.ndarray) -> np.ndarray:
    """Beside a cut, a frame may echo one that is gone. If it also shows the index that continues a run, take that."""
    runs = _split_into_runs(path)
    for before, run, after in zip(runs, runs[1:], runs[2:], strict=False):
        if len(run) == 1:
            options = np.array([path[r[0]] + run[0] - r[0] for r in (before, after) if len(r) > 2], int)
            agreements = decoder.agreement(int(run[0]), options)
            if len(options) and agreements.max() > FAINT_AGREEMENT:
                path[run] = options[agreements.argmax()] % INDEX_PERIOD
    return path


def _support(odds: np.ndarray) -> float:
    """The best stretch: erased frames elsewhere in a run say nothing against it."""
    totals = np.concatenate([[0], np.cumsum(odds)])
    return float((totals - np.minimum.accumulate(totals)).max())


def _odds_beyond_echoes(decoder: SequenceDecoder, frames: np.ndarray, indices: np.ndarray, offset: int) -> np.ndarray:
    """Each frame's log odds for `indices`, less whatever an unbroken video at `offset` would explain."""
    agreements = decoder.agreement(frames, indices)
    homes = indices - offset
    displaced = homes != frames
    inside = (homes >= 0) & (homes < decoder.frames)
    at_home = inside * decoder.agreement(np.where(inside, homes, 0), indices)
    echoes = displaced & (at_home > np.maximum(FAINT_AGREEMENT, 0.4 * agreements))
    unbroken = np.maximum(log_odds(decoder.agreement(frames, frames + offset)), 0)
    return np.where(echoes, 0, log_odds(agreements)) - displaced * unbroken


def _split_into_runs(path: np.ndarray) -> list[np.ndarray]:
    """Stretches of frames whose index rises by one each frame, or falls by one."""
    steps = np.where((path[1:] == FOREIGN) | (path[:-1] == FOREIGN), 0, wrapped(np.diff(path)))
    joined = np.abs(steps) == 1
    joined[1:] &= ~(joined[:-1] & (steps[1:] != steps[:-1]))
    return [run for run in np.split(np.arange(len(path)), np.flatnonzero(~joined) + 1) if path[run[0]] != FOREIGN]


def _without_passing_echoes(runs: list[Run], frames: int) -> list[Run]:
    """Drop displaced runs that are not firm, unless the displacement lasts or is one that no codec makes."""
    shown = np.full(frames, FOREIGN)
    for run in runs:
        shown[run.frames] = run.indices
    groups = [(firm, list(group)) for firm, group in groupby(runs, lambda run: run.firm)]
    kept: list[Run] = []
    for position, (firm, group) in enumerate(groups):
        before = groups[position - 1][1][-1].offset if position else 0
        after = groups[position + 1][1][0].offset if position + 1 < len(groups) else None
        drift = np.diff([before, *(run.offset for run in group)])
        drifts = (
            max((drift > 0).sum(), (drift < 0).sum()) >= _DRIFT_STEPS and abs(drift.sum()) > 0.9 * np.abs(drift).sum()
        )
        lasts = after != before if after is not None else drifts and len({int(run.indices[-1]) for run in group}) > 3
        kept += [run for run in group if firm or lasts or _is_no_echo(run, before, shown)]
    return kept


def _is_no_echo(run: Run, offset: int, shown: np.ndarray) -> bool:
    """It is in its place, or too far ahead of it, or has changed places with another frame."""
    return run.indices[-1] - offset >= len(shown) or all(
        home == frame or home >= min(len(shown), frame + _CODEC_REACH) or (home >= 0 and shown[home] == frame + offset)
        for frame, home in zip(run.frames, run.indices - offset, strict=True)
    )
