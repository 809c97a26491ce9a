"""`verify`: whether a copy is what was marked, and if not, what changed. It vouches only for what it compared."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from flowmark.comparing.changes import Change
from flowmark.comparing.comparison import Comparison, PassingComparison, compare
from flowmark.comparing.original import SequentialOriginal, announced
from flowmark.comparing.recutting import judge_order
from flowmark.comparing.references import RECORDED_OUTPUT, Reference, References
from flowmark.comparing.sound import SoundChange, compare_sound, sound_tracks
from flowmark.comparing.treatment import Treatment
from flowmark.detection import Detection, glance
from flowmark.errors import InputError
from flowmark.keys import Key, KeySources
from flowmark.ledger import LedgerSource, Row
from flowmark.ledger.tracing import original_frames as recorded_frames
from flowmark.media.inputs import MediaName, as_file, shown_name
from flowmark.media.picture import Picture
from flowmark.media.reader import duration_seconds, is_still, read_pictures, video_tracks
from flowmark.model.runtime import Model, ModelSource, load_model
from flowmark.reading.bare import BareRegion
from flowmark.reading.search import Expected, Known, Search
from flowmark.storage.files import FileName, sha256_of
from flowmark.timeline.anchors import UNKNOWN
from flowmark.timeline.edits import Edit
from flowmark.timeline.order import Order, read_order
from flowmark.timeline.verdict import Stretch, Timeline, allowing_for_damage, judge

MAX_SOURCES_TRIED = 8
"""Of those that a ledger has for one ID."""
FrameCount = int | Callable[[str], int | None] | None
"""The original's number of frames, or a way to look it up by the ID found."""


@dataclass(frozen=True)
class Verification:
    verdict: str
    """intact, edited, undetermined or unmarked. A file that was read only in part is never intact or unmarked."""
    id: str | None
    indices: list[int | None]
    """Each frame's place in the original; None where it is foreign or unreadable."""
    order: str = "undetermined"
    """intact, edited or undetermined."""
    footage: str = "unchecked"
    """same, altered, different or unchecked."""
    sound: str | None = "unchecked"
    """same, altered, removed or unchecked; None if neither file has any."""
    edits: Sequence[Edit] = ()
    changes: Sequence[Change] = ()
    sound_changes: Sequence[SoundChange] = ()
    treatment: Treatment | None = None
    undetermined: Sequence[Stretch] = ()
    granularity: int | None = None
    """Outside the edits, every stretch of this many frames is confirmed to be in its place."""
    original_frames: int | None = None
    """Without it, nothing shows whether the end was trimmed."""
    sha256: str | None = None
    compared_with: Reference | None = None
    notes: Sequence[str] = ()
    """What could not be compared, and why."""
    false_alarm: float = 1.0
    seconds: float = 0.0
    damage: str | None = None
    key_fingerprint: str | None = None
    original: Row | None = None
    originals: tuple[Row, ...] = ()
    suspect_regions: Sequence[BareRegion] = ()
    """With nothing to compare: where the mark is missing. They are worth a look, and have no part in the verdict."""

    @property
    def is_identical(self) -> bool:
        return self.compared_with is not None and self.compared_with.sha256 == self.sha256


def verify(
    path: MediaName,
    *,
    original: FileName | None = None,
    expect: Expected = None,
    known: Known = (),
    original_frames: FrameCount = None,
    key: KeySources = None,
    ledger: LedgerSource = None,
    model: ModelSource = None,
    on_frame: Callable[[], object] | None = None,
) -> Verification:
    """Compare a video or still with its `original`, by default the one that the ledger has for its ID.

    The search for the ID is as for `detect`. With nothing to compare, only the order of the frames is checked, and
    `original_frames` lets that include the end.
    """
    if isinstance(original_frames, int) and original_frames < 1:
        raise InputError(f"The original's frame count must be 1 or more, not {original_frames}.")
    with ExitStack() as files:
        copy, damage = files.enter_context(as_file(path)), list[str]()
        track, references = video_tracks(copy)[0], References(original, files, on_frame)
        search, model, sha256 = Search.of(key, expect, known, ledger), load_model(model), sha256_of(copy)
        glanced = glance(copy, track, model, search) if search.ledgers and original is None else None
        if glanced and (identical := _as_recorded(glanced, copy, sha256)):
            return identical

        pictures = announced(read_pictures(copy, damage=damage), on_frame)
        likely = next(references.of(_rows(glanced) if glanced else ()), None)
        passing = likely and PassingComparison(references.original(likely))
        order = read_order(
            passing.watch(pictures) if passing else pictures, model, search, damage, find_bare=not likely
        )
        if original is None and (identical := _as_recorded(order.detection, copy, sha256)):
            return identical

        def against(reference: Reference) -> Verification:
            claimed = order.anchors.indices
            comparison = (
                passing.if_untouched(claimed) if passing and reference == likely and not reference.track else None
            ) or compare(
                lambda: announced(read_pictures(copy, damage=[]), on_frame),
                references.original(reference),
                claimed,
                is_framed_whole=order.is_framed_whole,
            )
            return _of_files(order, comparison, copy, references.path(reference), reference)

        rows, notes = _rows(order.detection), references.notes
        result = _best(order, (against(each) if each else None for each in references.of(rows)))
        if result is None:
            result = _by_mark_alone(order, original_frames, still=is_still(copy))
            if result.id and not rows:
                notes.append("No ledger has this ID, so there was nothing to compare with. Give the original.")
        causes = result.damage and result.damage.replace(str(copy), shown_name(path))
        return _concluded(replace(result, sha256=sha256, notes=[*notes, *result.notes], damage=causes))


def verify_pictures(
    pictures: Iterable[Picture],
    model: Model,
    key: Key,
    expect: Expected = None,
    original_frames: FrameCount = None,
    original: Sequence[Picture] | None = None,
) -> Verification:
    """`verify` for pictures in memory, which have no sound."""
    pictures = pictures if original is None else list(pictures)
    order = read_order(pictures, model, Search.of(key, expect), find_bare=original is None)
    if original is None:
        return _concluded(replace(_by_mark_alone(order, original_frames), sound=None))
    comparison = compare(
        lambda: pictures,
        SequentialOriginal(lambda: original),
        order.anchors.indices,
        is_framed_whole=order.is_framed_whole,
    )
    return _concluded(replace(_by_comparison(order, comparison), sound=None))


def _concluded(result: Verification) -> Verification:
    is_changed = result.order == "edited" or result.footage == "altered" or result.sound in ("altered", "removed")
    if (result.order, result.footage) == ("intact", "same") and result.sound in ("same", None) and not result.damage:
        return replace(result, verdict="intact")
    # Footage that carries no mark and shows nothing of the original was never a copy of it.
    if (
        result.id is None
        and result.footage in ("different", "unchecked")
        and not any(i is not None for i in result.indices)
    ):
        return replace(result, verdict="undetermined" if result.damage else "unmarked")
    return replace(result, verdict="edited" if is_changed or result.footage == "different" else "undetermined")


def _as_recorded(detection: Detection, copy: Path, sha256: str) -> Verification | None:
    row = next((row for row in _rows(detection) if row.output_sha256 == sha256), None)
    if row is None or not row.frames:
        return None
    return replace(
        _unjudged(detection, []),
        verdict="intact",
        indices=list(range(row.frames)),
        order="intact",
        footage="same",
        sound="same" if sound_tracks(copy) else None,
        treatment=Treatment(),
        granularity=1,
        original_frames=row.frames,
        sha256=sha256,
        compared_with=Reference(RECORDED_OUTPUT, row.output_uri or row.output, sha256),
        seconds=duration_seconds(copy),
        original=row,
    )


def _rows(detection: Detection) -> list[Row]:
    return [row for row in detection.originals if row.id == detection.id]


def _best(order: Order, comparisons: Iterator[Verification | None]) -> Verification | None:
    """One ID may have been given to several sources. A copy is accused only if it is none of them."""
    results = []
    for result in islice(comparisons, MAX_SOURCES_TRIED + 1):
        if result and result.verdict == "intact":
            return result
        results.append(result)
    best = max(filter(None, results), key=_nearness, default=None)
    if best and best.verdict == "edited" and (None in results or len(results) > MAX_SOURCES_TRIED):
        note = "This ID was given to several sources. The file differs from those compared, but may be another's copy."
        return replace(_by_mark_alone(order, None), notes=[note])
    return best


def _nearness(result: Verification) -> tuple[bool, int, int]:
    placed = sum(index is not None for index in result.indices)
    return placed > 0 and result.verdict != "edited", placed, -len(result.edits) - len(result.changes)


def _of_files(order: Order, comparison: Comparison, copy: Path, original: Path, reference: Reference) -> Verification:
    result = replace(_by_comparison(order, comparison), compared_with=reference)
    if is_still(copy) and len(comparison.original_seconds) > 1 and result.indices[0] is not None:
        note = f"This is frame {result.indices[0]:,} of the original, and says nothing about the rest."
        return _concluded(replace(result, order="intact", edits=[], sound=None, notes=[*result.notes, note]))
    sound, sound_changes = compare_sound(copy, original, list(comparison.passages()), float(comparison.seconds[-1]))
    if result.damage and sound == "altered":
        sound, sound_changes = "unchecked", []
    if result.footage == "same" and len(video_tracks(copy)) > 1:
        result = replace(result, footage="unchecked", notes=["Only the first of the video tracks was compared."])
    return _concluded(replace(result, sound=sound, sound_changes=sound_changes))


def _by_comparison(order: Order, comparison: Comparison) -> Verification:
    frames, footage, notes = len(comparison.original_seconds), comparison.footage, []
    if (comparison.indices != UNKNOWN).any():
        result = _with_timeline(order, judge_order(comparison, order.notes, order.splices), frames)
        if footage == "unchecked":
            unchecked = int((~comparison.is_checked).sum())
            notes.append(f"Of the frames, {unchecked:,} are too worn, cropped or damaged to rule out a change in them.")
    elif footage == "different":
        result = _unjudged(order.detection, order.seconds)
    else:
        result = _by_mark_alone(order, frames)
        notes.append("The footage could not be aligned with the original.")
    return replace(result, footage=footage, changes=comparison.changes, treatment=comparison.treatment, notes=notes)


def _by_mark_alone(order: Order, frames: FrameCount, *, still: bool = False) -> Verification:
    detection = order.detection
    if detection.id is None:
        return _unjudged(detection, order.seconds)
    if still:
        return replace(_unjudged(detection, order.seconds), order="intact")
    frames = frames(detection.id) if callable(frames) else frames
    frames = frames or recorded_frames(_rows(detection))
    result = _with_timeline(order, judge(order.anchors, order.notes, order.splices, frames), frames)
    return replace(result, suspect_regions=order.bare, notes=[_pointer(order.bare)] if order.bare else ())


def _pointer(regions: Sequence[BareRegion]) -> str:
    first, *others = regions
    x, y, width, height = first.box
    return (
        f"The mark is missing from frames {first.start:,} to {first.end - 1:,}, {x:.0%} to {x + width:.0%} across and "
        f"{y:.0%} to {y + height:.0%} down{f', and in {len(others):,} more place(s)' if others else ''}. That is worth "
        "a look, but proves no edit: compression can do the same."
    )


def _with_timeline(order: Order, timeline: Timeline, original_frames: int | None) -> Verification:
    if order.detection.damage:
        timeline = allowing_for_damage(timeline, order.damaged)
    at = order.seconds
    return replace(
        _unjudged(order.detection, at),
        order=timeline.verdict,
        indices=timeline.indices,
        edits=[replace(e, start_seconds=at[e.start], end_seconds=at[e.end]) for e in timeline.edits],
        undetermined=[replace(s, start_seconds=at[s.start], end_seconds=at[s.end]) for s in timeline.undetermined],
        granularity=timeline.granularity,
        original_frames=original_frames,
    )


def _unjudged(detection: Detection, seconds: Sequence[float]) -> Verification:
    return Verification(
        "undetermined",
        detection.id,
        [None] * (len(seconds) - 1),
        false_alarm=detection.false_alarm if detection.found else 1.0,
        seconds=seconds[-1] if seconds else 0.0,
        damage=detection.damage,
        key_fingerprint=detection.key_fingerprint,
        original=detection.original,
        originals=detection.originals,
    )
