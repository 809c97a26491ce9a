"""`verify`: whether a marked video is as it was, and if not, how it was re-cut."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from flowmark.errors import InputError
from flowmark.keys import Key, KeySources
from flowmark.ledger import LedgerSource, Row
from flowmark.ledger.tracing import original_frames as recorded_frames
from flowmark.media.picture import Picture
from flowmark.media.reader import is_still, read_pictures
from flowmark.model.runtime import Model, ModelSource, load_model
from flowmark.reading.search import Expected, Known, Search
from flowmark.storage.files import FileName, fetched
from flowmark.timeline.edits import Edit
from flowmark.timeline.order import Order, read_order
from flowmark.timeline.verdict import Stretch, Timeline, judge

FrameCount = int | Callable[[str], int | None] | None
"""The original's number of frames, or a way to look it up by the ID found."""


@dataclass(frozen=True)
class Verification:
    verdict: str
    """intact, edited, undetermined or unmarked. A file that was read only in part is never intact or unmarked."""
    id: str | None
    indices: list[int | None]
    """Each frame's place in the original; None where it is foreign or unreadable."""
    edits: Sequence[Edit] = ()
    undetermined: Sequence[Stretch] = ()
    granularity: int | None = None
    """Outside the edits, every stretch of this many frames is confirmed to be in its place."""
    original_frames: int | None = None
    """As given or recorded. Without it, nothing shows whether the end was trimmed."""
    false_alarm: float = 1.0
    seconds: float = 0.0
    damage: str | None = None
    key_fingerprint: str | None = None
    original: Row | None = None
    originals: tuple[Row, ...] = ()


def verify(
    path: FileName,
    *,
    expect: Expected = None,
    known: Known = (),
    original_frames: FrameCount = None,
    key: KeySources = None,
    ledger: LedgerSource = None,
    model: ModelSource = None,
) -> Verification:
    """Compare the order of a video's frames with the order in which they were marked.

    The search is as for `detect`. With `original_frames`, or a ledger's row, a trimmed end shows too.
    """
    if isinstance(original_frames, int) and original_frames < 1:
        raise InputError(f"The original's frame count must be 1 or more, not {original_frames}.")
    with fetched(path) as local:
        if is_still(local):
            raise InputError(f"{local.name} is a still, which has no frames to put in order. Use detect.")
        search, damage = Search.of(key, expect, known, ledger), list[str]()
        order = read_order(read_pictures(local, damage=damage), load_model(model), search, damage)
    return _judged(order, original_frames)


def verify_pictures(
    pictures: Iterable[Picture], model: Model, key: Key, expect: Expected = None, original_frames: FrameCount = None
) -> Verification:
    return _judged(read_order(pictures, model, Search.of(key, expect)), original_frames)


def _judged(order: Order, original_frames: FrameCount) -> Verification:
    detection, seconds = order.detection, order.seconds
    nothing = Verification(
        "undetermined" if detection.damage else "unmarked",
        None,
        [None] * len(order.damaged),
        seconds=seconds[-1],
        damage=detection.damage,
        originals=detection.originals,
    )
    if detection.id is None:
        return nothing
    if callable(original_frames):
        original_frames = original_frames(detection.id)
    original_frames = original_frames or recorded_frames([r for r in detection.originals if r.id == detection.id])
    timeline = judge(order.anchors, order.notes, order.splices, original_frames)
    if detection.damage:
        timeline = _allowing_for_damage(timeline, order)
    return replace(
        nothing,
        verdict=timeline.verdict,
        id=detection.id,
        indices=timeline.indices,
        edits=[replace(e, start_seconds=seconds[e.start], end_seconds=seconds[e.end]) for e in timeline.edits],
        undetermined=[
            replace(s, start_seconds=seconds[s.start], end_seconds=seconds[s.end]) for s in timeline.undetermined
        ],
        granularity=timeline.granularity,
        original_frames=original_frames,
        false_alarm=detection.false_alarm,
        key_fingerprint=detection.key_fingerprint,
        original=detection.original,
    )


def _allowing_for_damage(timeline: Timeline, order: Order) -> Timeline:
    """Frames that a decoder lost or guessed are no edit."""
    edits, stretches = [], list(timeline.undetermined)
    for edit in timeline.edits:
        at_an_end = edit.kind in ("trim_start", "trim_end")
        if edit.kind == "splice" or not (at_an_end or order.damaged[max(edit.start - 1, 0) : edit.end + 1].any()):
            edits.append(edit)
        elif edit.end > edit.start:
            stretches.append(Stretch(edit.start, edit.end, False))
    stretches.sort(key=lambda stretch: stretch.start)
    return replace(timeline, verdict="edited" if edits else "undetermined", edits=edits, undetermined=stretches)
