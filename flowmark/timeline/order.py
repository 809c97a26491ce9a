"""What a video's mark alone says about its frames: whose they are, and which index each shows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from flowmark.detection import Detection, conclude, damage_text, traced
from flowmark.format.frame_index import IndexCode
from flowmark.keys import Key
from flowmark.media.picture import Picture
from flowmark.model.runtime import Model
from flowmark.reading.bare import BareRegion, BareRegions
from flowmark.reading.identify import Identifier, Proof
from flowmark.reading.reader import Correction
from flowmark.reading.scan import Scan, Segment
from flowmark.reading.search import Search
from flowmark.reading.thresholds import SHOWN
from flowmark.schemes import scheme_of
from flowmark.timeline.anchors import UNKNOWN, Anchors, find_anchors
from flowmark.timeline.chips import FrameNotes
from flowmark.timeline.edits import Edit
from flowmark.timeline.sequence import log_odds

_EDGE_REACH = 12


@dataclass(frozen=True)
class Order:
    detection: Detection
    key: Key | None
    """The one that matched."""
    anchors: Anchors
    """All UNKNOWN if no ID was found."""
    notes: FrameNotes
    splices: list[Edit]
    """Stretches that carry another ID."""
    seconds: Sequence[float]
    """When each frame starts, and then when the last one ends."""
    damaged: np.ndarray
    """For each frame, whether it may be the decoder's guess. Frames may be lost just before the first of a row."""
    is_framed_whole: bool = False
    """An ID was found, and the mark lay over the whole picture throughout, as it was written."""
    bare: Sequence[BareRegion] = ()


def read_order(
    pictures: Iterable[Picture], model: Model, search: Search, damage: Sequence[str] = (), *, find_bare: bool = False
) -> Order:
    """One pass for both the ID and the index. `damage` is the list that `read_pictures` fills as it goes."""
    scheme = scheme_of(model.config)
    reader = scheme.reader(model, search.keys)
    chip_reader, identifier = scheme.chip_reader(reader), Identifier(search)
    bare = BareRegions(reader, identifier)

    def on_frame(grid: np.ndarray, correction: Correction) -> None:
        chip_reader.add(grid, correction)
        if find_bare:
            bare.add(grid, correction)

    scan, flags = Scan(reader, identifier, on_frame=on_frame), []
    for picture in pictures:
        flags.append(picture.damaged)
        scan.add(picture)
    scan.finish()
    seconds, damaged = scan.times, np.array(flags, bool)
    detection, proof = conclude(scan)
    detection = traced(replace(detection, damage=damage_text(damage)), search)
    notes = chip_reader.finish(proof.key if proof else 0)
    if proof is None:
        nothing = Anchors(np.full(scan.frames, UNKNOWN), np.zeros(scan.frames, np.float32))
        return Order(detection, None, nothing, notes, [], seconds, damaged)

    def anchors_of(proof: Proof) -> Anchors:
        return find_anchors(IndexCode(search.keys[proof.key]), proof.word, chip_reader.finish(proof.key))

    own, splices = anchors_of(proof), []
    for other, segments in scan.segments().items():
        if other is not proof and (spliced := [s for s in segments if scan.agreement(proof, s) < SHOWN]):
            theirs = anchors_of(other)
            splices += [_splice(segment, own, theirs) for segment in spliced]
    splices.sort(key=lambda splice: splice.start)
    regions = [
        replace(each, start_seconds=seconds[each.start], end_seconds=seconds[each.end]) for each in bare.finish()
    ]
    return Order(detection, search.keys[proof.key], own, notes, splices, seconds, damaged, not scan.was_moved, regions)


def _splice(segment: Segment, own: Anchors, other: Anchors) -> Edit:
    """A segment's edges are only as fine as the scan's samples. Move each to where the two videos' indices say."""
    first, last = max(segment.start - _EDGE_REACH, 0), min(segment.end + _EDGE_REACH, len(own.indices))
    favour = log_odds(other.agreement[first:last]) - log_odds(own.agreement[first:last]) - 0.5
    favour[segment.start - first : segment.end - first] += 1
    totals = np.concatenate([[0], np.cumsum(favour)])
    middle = (segment.start + segment.end) // 2 - first
    start, end = first + int(totals[: middle + 1].argmin()), first + middle + 1 + int(totals[middle + 1 :].argmax())
    return Edit("splice", start, end, added=end - start, id=segment.id)
