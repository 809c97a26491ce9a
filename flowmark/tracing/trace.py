"""Reading one copy against one original."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from flowmark.comparing.original import Original, SequentialOriginal
from flowmark.comparing.references import Reference
from flowmark.format.payload import parse_id
from flowmark.keys import Key
from flowmark.ledger import Row
from flowmark.media.picture import Picture
from flowmark.reading.identify import runs
from flowmark.reading.scan import Segment
from flowmark.tracing.proof import LAYER, Named, Suspects, claims, prove
from flowmark.tracing.readings import Readings

TRACING_SHARE = 0.25
"""Of a file's false-alarm limit. Blind reading has the rest."""
_FIRST_STOP_FRAMES = 300
_STOPS_SHARE, _OTHERS_SHARE = 0.1, 0.1


@dataclass(frozen=True)
class Mark:
    """One ID that a file is traced to."""

    id: str
    key_fingerprint: str | None
    false_alarm: float
    source: str
    """The tile, the trace layer, or the ledger if it records that a later ID was put on this one's copy."""
    compared_with: Reference | None = None
    """The original against which it was read."""
    frame: int | None = None
    """Then also the frame in which it read best, and that frame's number in the original."""
    original_frame: int | None = None


@dataclass(frozen=True)
class Traced:
    marks: Sequence[Mark]
    segments: Sequence[Segment]
    records: np.ndarray = field(repr=False, compare=False)
    """Of each sample that showed the original."""
    is_partial: bool
    """Whether reading stopped before the end."""

    @property
    def is_aligned(self) -> bool:
        return bool(len(self.records))

    def contradicts(self, rows: Sequence[Row], segments: Sequence[Segment]) -> bool:
        """Whether others' trace layers fill most of the `segments` of an ID's tile, or lie anywhere if it has none.

        The ID's `rows` must have this same original. From another, its layer could lie elsewhere in the picture.
        """
        issued = {(row.key_fingerprint, row.source_sha256) for row in rows}
        read = ((each, each.compared_with) for each in self.marks if each.source == LAYER and each.compared_with)
        rivals = {each.id for each, original in read if issued == {(each.key_fingerprint, original.sha256)}}
        theirs = {n for each in self.segments if each.id in rivals for n in range(each.start, each.end)}
        own = {n for each in segments for n in range(each.start, each.end)}
        return bool(rivals) and 2 * len(own & theirs) >= len(own)


def trace_pictures(
    copy: Iterable[Picture], original: Sequence[Picture] | Original, key: Key, ids: Sequence[str]
) -> Traced:
    """Which of `ids` a whole copy carries. It makes no blind search, and needs no model."""
    opened = SequentialOriginal(lambda: original) if isinstance(original, Sequence) else original
    return trace(copy, opened, [Suspects(key, [[parse_id(each) for each in ids]])])


def trace(
    copy: Iterable[Picture],
    original: Original,
    suspects: Sequence[Suspects],
    others: Iterable[Suspects] = (),
    *,
    share: float = TRACING_SHARE,
    may_stop: bool = False,
    reference: Reference | None = None,
) -> Traced:
    """There are `suspects` for each key. So may there be `others`, which are tried if none of those is found.

    If it `may_stop`, it does so once any ID is sure.
    """
    readings = Readings(original, [each.key for each in suspects])

    def named_among(groups: Iterable[Suspects], part: float) -> list[Named]:
        records, each_share = readings.records, share * part / len(suspects)
        placed = enumerate(groups if len(records) else ())
        return [name for n, each in placed for name in prove(records, n, each, each_share, readings.original_frames)]

    stops, early = 0, []
    for frames in readings.read(copy):
        if may_stop and frames > _FIRST_STOP_FRAMES << stops:
            stops += 1
            if early := named_among(suspects, _STOPS_SHARE / (stops * (stops + 1))):
                break
    named = early or named_among(suspects, 1 - _STOPS_SHARE - _OTHERS_SHARE) or named_among(others, _OTHERS_SHARE)
    records = readings.records
    return Traced(_marks(named, records, reference), list(_segments(named, records)), records, bool(early))


def _marks(named: Sequence[Named], records: np.ndarray, reference: Reference | None) -> list[Mark]:
    marks = []
    for each in sorted(named, key=lambda each: each.false_alarm):
        clearest = records[each.agreements[0].argmax()]
        frames = int(clearest["position"]), int(clearest["number"])
        marks.append(Mark(each.id, each.key.fingerprint, each.false_alarm, each.source, reference, *frames))
    return marks


def _segments(named: Sequence[Named], records: np.ndarray) -> Iterator[Segment]:
    for each in named:
        is_claimed = claims(each, [other for other in named if (other.key, other.source) == (each.key, each.source)])
        # Frames in which the original was lost were not read.
        for start, end in runs(np.where(is_claimed, records["stretch"], -1)):
            if is_claimed[start]:
                first, last = records[start], records[end - 1]
                frames = int(first["position"]), int(last["position"]) + 1
                seconds = float(first["seconds"][0]), float(last["seconds"][1])
                yield Segment(each.id, *frames, *seconds, each.false_alarm, each.key.fingerprint)
