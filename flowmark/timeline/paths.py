"""One model of how a copy's frames follow the original's, and what it makes of the evidence.

It is a hidden Markov model, whose state is the last index reached and one of the modes below. Every path through the
states is weighed by its prior and by how well the frames show its indices, which gives each frame a probability for
each index. The chances here were chosen on the cases that `flowmark evaluate` makes, with training clips.
"""

from dataclasses import dataclass

import numpy as np

from flowmark.format.frame_index import INDEX_PERIOD
from flowmark.timeline.chips import FrameNotes
from flowmark.timeline.sequence import SequenceDecoder, wrapped

_MODES = 7
_IN_ORDER = 0
_ERASED = 1
"""In order, but a codec has wiped the index."""
_BACKWARDS = 2
_THINNED = 3
"""Among many drops, as after a fall in the frame rate."""
_PADDED = 4
"""Among many extra frames, as after a rise."""
_PADDING = 5
"""One of those extra frames. This mode and the next have no index."""
_INSERTED = 6

_EDIT = 1 / 150
"""The chance of a given small edit in a file. Its frames share it, so a long file is no easier to accuse."""
_MANY_EDITS, _BACKWARD_JUMP, _REPEAT = 0.05, 0.2, 20.0
"""Relative to that: a stretch of many drops or extras, a jump back, and an extra frame that looks like a copy."""
_JUMP_DECAY = 1.5
_THINNED_STEPS = (0.5, 0.33, 0.11, 0.04, 0.015, 0.005)
_ERASURE_CHANGES, _INSERT_ENDS, _MANY_EDITS_END = 0.03, 0.02, 0.002
_LIKELY_PADDING, _UNLIKELY_PADDING, _MORE_PADDING = 0.5, 0.05, 0.2
_NOVELTY_WORTH, _MOST_NOVELTY_WORTH = 1.5, 3.5
"""A frame that looks unlike the one before raises the log of the chance of any change by this much for each unit."""
_BEAM = 12

_STILL = len(_THINNED_STEPS) + 1
_USUAL_STEPS = np.zeros((_MODES, 2 * _STILL + 1))
"""[mode, _STILL + step]: how the index moves on arriving in each mode, with no jump."""
_USUAL_STEPS[[_IN_ORDER, _ERASED, _PADDED], _STILL + 1] = 1
_USUAL_STEPS[_BACKWARDS, _STILL - 1] = 1
_USUAL_STEPS[_PADDING:, _STILL] = 1
_USUAL_STEPS[_THINNED, _STILL + 1 : -1] = _THINNED_STEPS


@dataclass(frozen=True)
class Beliefs:
    indices: np.ndarray
    """Each frame's likeliest index."""
    placed: np.ndarray
    """The probability that it has that index..."""
    shown: np.ndarray
    """...and that it also belongs to a stretch that shows its indices."""


def weigh_paths(decoder: SequenceDecoder, notes: FrameNotes) -> Beliefs:
    """The forward-backward algorithm, over the indices that are likeliest so far and those that a seed suggests."""
    prior, frames = _Prior(notes), decoder.frames
    states = np.full((frames, 2 * _BEAM), -1, np.int32)
    weights = np.zeros((frames, 2 * _BEAM, _MODES), np.float32)
    last, weight = np.array([-1]), np.eye(_MODES)[[_IN_ORDER]]
    for frame in range(frames):
        seeded = last[0] + wrapped(decoder.seeded(frame) - last[0])
        seeded += INDEX_PERIOD * (seeded < 0)
        indices = np.unique(np.concatenate([seeded, last, last + 1, last[:_BEAM] + 2, last[:2] + 3, last[:2] - 1]))
        weight = np.einsum("mab,bm->am", prior.steps(frame, last, indices), weight @ prior.switches(frame))
        weight[:, [_IN_ORDER, _BACKWARDS, _THINNED, _PADDED]] *= np.exp(decoder.own_log_odds(frame, indices))[:, None]
        weight[indices < 0, :_PADDING] = 0
        # A faint run takes many frames to make up for its unlikely jump, so seeded ones have their own places.
        is_seeded, ranking = np.zeros(len(indices), bool), np.argsort(-weight.sum(1))
        is_seeded[np.searchsorted(indices, seeded)] = True
        kept = np.concatenate([ranking[:_BEAM], ranking[_BEAM:][is_seeded[ranking[_BEAM:]]][:_BEAM]])
        last, weight = indices[kept], weight[kept] / weight.sum()
        states[frame, : len(kept)], weights[frame, : len(kept)] = last, weight

    for frame in reversed(range(frames - 1)):
        steps, switches = prior.steps(frame + 1, states[frame], states[frame + 1]), prior.switches(frame + 1)
        predicted = np.einsum("mab,bm->am", steps, weights[frame] @ switches)
        weights[frame] *= np.einsum("mab,am->bm", steps, weights[frame + 1] / (predicted + 1e-300)) @ switches.T
    placed = weights[..., :_PADDING].sum(2)
    best = np.arange(frames), placed.argmax(1)
    return Beliefs(states[best].astype(int), placed[best], placed[best] - weights[best][:, _ERASED])


class _Prior:
    def __init__(self, notes: FrameNotes) -> None:
        self._edit = _EDIT / len(notes.novelty)
        self._surprise = np.exp(np.minimum(_NOVELTY_WORTH * notes.novelty, _MOST_NOVELTY_WORTH)).tolist()
        self._looks_extra = (notes.is_copy | notes.is_blend).tolist()

    def steps(self, frame: int, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """[mode, after, before]: the chance of each move of the index, on arriving in each mode."""
        moves = after[:, None] - before
        chances = _USUAL_STEPS.take(moves + _STILL, axis=1, mode="clip")
        jumps = np.where(moves < 0, _BACKWARD_JUMP, moves > 0) * np.maximum(np.abs(moves - 1.0), 1) ** -_JUMP_DECAY
        chances[:_PADDING] += self._edit * self._surprise[frame] * jumps
        return chances

    def switches(self, frame: int) -> np.ndarray:
        """[mode before, mode after]"""
        surprise, looks_extra = self._surprise[frame], self._looks_extra[frame]
        edit, many, calm = self._edit * surprise, self._edit * _MANY_EDITS, _MANY_EDITS_END
        erase, end = _ERASURE_CHANGES * surprise if frame else 1, _INSERT_ENDS * surprise
        pad = _LIKELY_PADDING if looks_extra else min(_UNLIKELY_PADDING * surprise, _LIKELY_PADDING)
        insert = edit * _REPEAT if looks_extra else edit
        return np.array(
            [
                [1, erase, edit, many, many, many * pad, insert],
                [erase, 1, edit, many, many, many * pad, insert],
                [end, end, 1, 0, 0, 0, 0],
                [calm, calm, edit, 1, 0, 0, insert],
                [calm, calm, edit, 0, 1 - pad, pad, insert],
                [calm, calm, 0, 0, 1 - pad, max(pad, _MORE_PADDING), insert],
                [end, end, edit, many, many, 0, 1],
            ]
        )
