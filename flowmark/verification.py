"""`verify`: whether a marked video is as it was, and if not, how it was re-cut."""

import os
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from flowmark.detection import conclude, new_identifier, new_reader, until_damage
from flowmark.errors import InputError
from flowmark.format.frame_index import IndexCode
from flowmark.format.payload import KnownIds, parse_id
from flowmark.keys import Key, KeySource, resolve_key
from flowmark.media.picture import Picture
from flowmark.media.reader import is_still, read_pictures
from flowmark.model.runtime import Model, ModelSource, load_model
from flowmark.reading.scan import Scan, Segment
from flowmark.schemes import scheme_of
from flowmark.timeline.anchors import Anchors, find_anchors
from flowmark.timeline.chips import ChipReader, FrameNotes
from flowmark.timeline.edits import Edit
from flowmark.timeline.sequence import SequenceDecoder, log_odds
from flowmark.timeline.verdict import Stretch, judge

_ABSENT_AGREEMENT = 3.0
_EDGE_REACH = 12
FrameCount = int | Callable[[str], int | None] | None
"""The original's number of frames, or a way to look it up by the ID found."""


@dataclass(frozen=True)
class Verification:
    verdict: str
    """intact, edited, undetermined or unmarked."""
    id: str | None
    indices: list[int | None]
    """Each frame's place in the original; None where it is foreign or unreadable."""
    edits: Sequence[Edit] = ()
    undetermined: Sequence[Stretch] = ()
    granularity: int | None = None
    """Outside the edits, every stretch of this many frames is confirmed to be in its place."""
    original_frames: int | None = None
    """As given. Without it, nothing shows whether the end was trimmed."""
    false_alarm: float = 1.0
    seconds: float = 0.0
    damage: str | None = None


def verify(
    path: str | os.PathLike[str],
    *,
    expect: str | None = None,
    known: Sequence[str] | KnownIds = (),
    original_frames: FrameCount = None,
    key: KeySource = None,
    model: ModelSource = None,
) -> Verification:
    """Compare the order of a video's frames with the order in which they were marked.

    `expect` and `known` are as for `detect`. With `original_frames`, a trimmed end shows too.
    """
    path, expect = Path(path), expect if expect is None else parse_id(expect)
    if is_still(path):
        raise InputError(f"{path.name} is a still, which has no frames to put in order. Use detect.")
    if isinstance(original_frames, int) and original_frames < 1:
        raise InputError(f"The original's frame count must be 1 or more, not {original_frames}.")
    return verify_pictures(read_pictures(path), load_model(model), resolve_key(key), expect, original_frames, known)


def verify_pictures(
    pictures: Iterable[Picture],
    model: Model,
    key: Key,
    expect: str | None = None,
    original_frames: FrameCount = None,
    known: Sequence[str] | KnownIds = (),
) -> Verification:
    reader = new_reader(model, key)
    scan, damage = Scan(reader, new_identifier(key, expect, known)), list[str]()
    notes, seconds = _read(until_damage(pictures, damage), scan, scheme_of(model.config).chip_reader(reader))
    detection = conclude(scan, expect)
    unmarked = Verification(
        "unmarked", None, [None] * scan.frames, seconds=seconds[-1], damage=next(iter(damage), None)
    )
    if detection.id is None:
        return unmarked

    if callable(original_frames):
        original_frames = original_frames(detection.id)
    code = IndexCode(key)
    anchors = {
        video_id: find_anchors(SequenceDecoder(code, proof.word, notes.chips, notes.novelty), notes)
        for video_id, proof in scan.identifier.proofs.items()
    }
    own = anchors.pop(detection.id)
    spliced = [s for s in detection.segments if scan.agreement(detection.id, s) < _ABSENT_AGREEMENT]
    splices = [_splice(segment, own, anchors[segment.id]) for segment in spliced if segment.id != detection.id]
    timeline = judge(own, notes, splices, original_frames)
    return replace(
        unmarked,
        verdict="undetermined" if damage and timeline.verdict == "intact" else timeline.verdict,
        id=detection.id,
        indices=timeline.indices,
        edits=[replace(e, start_seconds=seconds[e.start], end_seconds=seconds[e.end]) for e in timeline.edits],
        undetermined=[
            replace(s, start_seconds=seconds[s.start], end_seconds=seconds[s.end]) for s in timeline.undetermined
        ],
        granularity=timeline.granularity,
        original_frames=original_frames,
        false_alarm=detection.false_alarm,
    )


def _read(pictures: Iterable[Picture], scan: Scan, chip_reader: ChipReader) -> tuple[FrameNotes, Sequence[float]]:
    """One pass for both the ID and the index. The times end with that at which the last frame ends."""
    seconds = array("d")
    waiting: list[np.ndarray] = []

    def pass_on() -> None:
        for frame, grid in enumerate(waiting, scan.frames - len(waiting)):
            chip_reader.add(grid, scan.correction(frame))
        waiting.clear()

    for picture in pictures:
        seconds.append(picture.seconds)
        waiting.append(picture.grid())
        if scan.add(picture, waiting[-1]):
            pass_on()
    scan.finish()
    pass_on()
    seconds.append(scan.seconds)
    return chip_reader.finish(), seconds


def _splice(segment: Segment, own: Anchors, other: Anchors) -> Edit:
    """A segment's edges are only as fine as the scan's samples. Move each to where the two videos' indices say."""
    first, last = max(segment.start - _EDGE_REACH, 0), min(segment.end + _EDGE_REACH, len(own.indices))
    favour = log_odds(other.agreement[first:last]) - log_odds(own.agreement[first:last]) - 0.5
    favour[segment.start - first : segment.end - first] += 1
    totals = np.concatenate([[0], np.cumsum(favour)])
    middle = (segment.start + segment.end) // 2 - first
    start, end = first + int(totals[: middle + 1].argmin()), first + middle + 1 + int(totals[middle + 1 :].argmax())
    return Edit("splice", start, end, added=end - start, id=segment.id)
