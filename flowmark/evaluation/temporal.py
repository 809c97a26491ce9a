"""The paper's temporal experiment: edit `embed`'s default output in time, and score the order that is read blind."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import av
import cv2
import numpy as np
from numpy.random import Generator

from flowmark.evaluation.protocol import Frames
from flowmark.media import planes
from flowmark.media.picture import Picture
from flowmark.media.round_trip import round_trip
from flowmark.verification import Verification

FOREIGN = -1.0
PLACEMENT_TOLERANCE = 3
SHORTEST_CLIP = 48
DEFAULT_CRF = 18
_SHARES = (0.1, 0.2, 0.3, 0.4, 0.5)
Cut = Callable[[int, Generator], np.ndarray]
"""Gives each new frame's place in the original: a fraction for a blend of two, or FOREIGN. The ends stay in place."""


def _inner(frames: int, count: int, rng: Generator) -> np.ndarray:
    return rng.choice(np.arange(1, frames - 1), count, replace=False)


def untouched(frames: int, rng: Generator) -> np.ndarray:
    return np.arange(frames, dtype=float)


def swap(share: float, frames: int, rng: Generator) -> np.ndarray:
    places, pairs = untouched(frames, rng), _inner(frames, 2 * round(share * frames / 2), rng).reshape(2, -1)
    places[pairs] = places[pairs[::-1]]
    return places


def drop(share: float, frames: int, rng: Generator) -> np.ndarray:
    return np.delete(untouched(frames, rng), _inner(frames, max(round(share * frames), 1), rng))


def insert(share: float, frames: int, rng: Generator) -> np.ndarray:
    return np.insert(untouched(frames, rng), _inner(frames, round(share * frames), rng), FOREIGN)


def resample(rate: float, frames: int, rng: Generator) -> np.ndarray:
    return np.rint(interpolate(rate, frames, rng) + 1e-6)


def interpolate(rate: float, frames: int, rng: Generator) -> np.ndarray:
    return np.linspace(0, frames - 1, round((frames - 1) * rate) + 1)


def cut_and_insert(frames: int, rng: Generator) -> np.ndarray:
    """A cut of 6 to 12 frames in one half, and an insertion of as many in the other."""
    (gone, added), half = rng.integers(6, 13, 2), frames // 2
    cut_half, insert_half = rng.permutation([0, half])
    cut_at, insert_at = cut_half + rng.integers(6, half - 5 - gone), insert_half + rng.integers(6, half - 5)
    places = np.insert(untouched(frames, rng), insert_at, [FOREIGN] * added)
    return places[(places < cut_at) | (places >= cut_at + gone)]


@dataclass(frozen=True)
class TemporalCase:
    group: str
    name: str
    cut: Cut
    crf: int | None = None
    """How the edit is saved; None is lossless."""


CASES = (
    TemporalCase("no edit", "no edit", untouched),
    *(TemporalCase(f.__name__, f"{f.__name__} {s:.0%}", partial(f, s)) for f in (swap, drop, insert) for s in _SHARES),
    *(TemporalCase("single drop", f"single drop {n}", partial(drop, 0)) for n in (1, 2, 3)),
    *(TemporalCase("resample", f"resample x{rate:g}", partial(resample, rate)) for rate in (0.5, 0.8, 1.25)),
    TemporalCase("interpolate", "interpolate x2", partial(interpolate, 2)),
    *(TemporalCase("cut and insert, crf 23", f"cut and insert {n}", cut_and_insert, 23) for n in (1, 2)),
    *(TemporalCase(f"no edit, crf {crf}", f"no edit, crf {crf}", untouched, crf) for crf in (23, 30, 40, 51)),
)


def run_cases(
    original: Frames, marked: Frames, verify: Callable[[Iterator[Picture]], Verification], rng: Generator
) -> Iterator[dict[str, Any]]:
    output = round_trip(marked, "h264", DEFAULT_CRF).frames
    # Upside down and unmarked, the clip itself serves as other footage.
    foreign = [
        combined(frame, frame, lambda a, _: cv2.flip(a, 0)) for frame in round_trip(original[:16], "h264", 18).frames
    ]
    for case in CASES:
        places = case.cut(len(output), rng)
        frames = [foreign[n % len(foreign)] if p == FOREIGN else _frame_at(output, p) for n, p in enumerate(places)]
        if case.crf is not None:
            frames = round_trip(frames, "h264", case.crf).frames
        result = verify(map(Picture.from_frame, frames))
        yield {"case": case.name, "group": case.group} | score(
            result, places, len(output), placed=case.cut is cut_and_insert
        )


def score(result: Verification, places: np.ndarray, frames: int, *, placed: bool) -> dict[str, Any]:
    is_original = (places != FOREIGN) & (places == np.rint(places))
    truth = [int(place) if real else None for place, real in zip(places, is_original, strict=True)]
    distinct = len(set(truth) - {None})
    added, removed = (sum(getattr(edit, count) for edit in result.edits) for count in ("added", "removed"))
    row = {
        "verdict": result.order,
        "called_edited": result.order == "edited",
        "right_verdict": result.order == ("intact" if truth == list(range(frames)) else "edited"),
        "indices_right": float(np.mean([a == b for a, b in zip(result.indices, truth, strict=True)])),
        "foreign_indexed": sum(result.indices[frame] is not None for frame in np.flatnonzero(places == FOREIGN)),
        "count_error": abs(added - (len(places) - distinct)) + abs(removed - (frames - distinct)),
    }
    if placed:
        inserted = np.flatnonzero(places == FOREIGN)
        cut_at = 1 + int(np.flatnonzero((np.diff(places) > 1) & is_original[:-1])[0])
        wanted = (("cut", cut_at, cut_at), ("insert", inserted[0], inserted[-1] + 1))
        found = [
            any(
                e.kind == kind and max(abs(e.start - start), abs(e.end - end)) <= PLACEMENT_TOLERANCE
                for e in result.edits
            )
            for kind, start, end in wanted
        ]
        row["placed"] = float(np.mean(found))
    return row


def _frame_at(frames: Frames, place: float) -> av.VideoFrame:
    before, share = int(place), place % 1
    if not share:
        return frames[before]
    return combined(frames[before], frames[before + 1], lambda a, b: cv2.addWeighted(a, 1 - share, b, share, 0))


def combined(a: av.VideoFrame, b: av.VideoFrame, combine: Callable[..., np.ndarray]) -> av.VideoFrame:
    result = av.VideoFrame(a.width, a.height, a.format.name)
    result.color_range, result.colorspace = a.color_range, a.colorspace
    for target, *sources in zip(*map(planes.components, (result, a, b)), strict=True):
        target[...] = combine(*sources)
    return result
