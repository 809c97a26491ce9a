"""`detect`: the exact ID of a file, or a trustworthy "no mark"."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from operator import ne
from pathlib import Path
from typing import Literal

import numpy as np

from flowmark.comparing.original import announced
from flowmark.comparing.references import References
from flowmark.errors import DamagedMediaError
from flowmark.format.payload import FALSE_ALARM_LIMIT, WORD_BITS, signs, word_text
from flowmark.format.trace import LAYERED_FORMAT
from flowmark.keys import Key, KeySources
from flowmark.ledger import LedgerSource, Row
from flowmark.media.inputs import MediaName, as_file, shown_name
from flowmark.media.picture import Picture
from flowmark.media.reader import header_frame_count, read_pictures, sample_grids, video_tracks
from flowmark.model.runtime import Model, ModelSource, load_model
from flowmark.reading.identify import Identifier, Proof
from flowmark.reading.reader import Correction
from flowmark.reading.samples import Region, Sample
from flowmark.reading.scan import Scan, Segment
from flowmark.reading.search import Expected, Known, Search
from flowmark.reading.thresholds import PLAIN
from flowmark.schemes import scheme_of
from flowmark.signing import Credentials, kept_credentials
from flowmark.storage.location import FileName, Location
from flowmark.tracing.inquiry import Inquiry
from flowmark.tracing.leads import Stretch, find_leads
from flowmark.tracing.proof import TILE, shows_layer
from flowmark.tracing.trace import Mark, Traced

_GLANCE_PLACES = 8
# A file this short may have no keyframe to seek to, and is quick to read whole.
_SHORT_FRAMES = 300
_MUDDLED_BITS = WORD_BITS // 8
"""In an average of copies, a quarter or more of the bits differ from any one recipient's."""
_Name = tuple[str | None, str | None]
"""An ID and its key's fingerprint."""


@dataclass(frozen=True)
class Detection:
    found: bool
    id: str | None
    false_alarm: float
    """A bound on the chance that a file without this ID would match it so well. 1 when nothing came near."""
    word: str
    """The best guess at the 112 bits, before error correction."""
    segments: tuple[Segment, ...] = ()
    """Every ID found and where. Empty when reading stopped early, or the mark is too faint to place."""
    damage: str | None = None
    """Why part of the file could not be read. If so, and no ID was found, the file may still be marked."""
    key_fingerprint: str | None = None
    """Of the key under which `id` was found."""
    original: Row | None = None
    """The ledgers' newest row for `id`."""
    originals: tuple[Row, ...] = ()
    """Their rows for every ID named here, newest first for each."""
    region: Region | None = None
    """The part of the picture in which `id` was read, unless that was all of it."""
    marks: tuple[Mark, ...] = ()
    """Every ID named, `id` first: each recipient of a splice or an average, and each of a file marked twice."""
    undetermined: bool = False
    """No ID was found, but the file may be marked: part of it, or an original that was needed, could not be read."""
    notes: tuple[str, ...] = ()
    """What could not be checked, and why."""
    credentials: tuple[Credentials, ...] = ()
    """The Content Credentials with which those copies were issued."""


def detect(
    path: MediaName,
    *,
    original: FileName | Literal[False] | None = None,
    expect: Expected = None,
    known: Known = (),
    scan_all: bool = False,
    region: Region | tuple[int, int, int, int] | None = None,
    key: KeySources = None,
    ledger: LedgerSource = None,
    model: ModelSource = None,
    may_open: Callable[[Location], bool] | None = None,
    on_frame: Callable[[], object] | None = None,
) -> Detection:
    """Read the mark of a video or still, and look its ID up. `expect`, `key` and `ledger` each take one or several.

    With `expect`, the answer is whether the file carries such an ID. Otherwise `known` IDs and the ledgers' are tried
    beside the blind search. All read copies too damaged for it. Reading stops once sure, unless `scan_all` is set.
    A `region`, as (x, y, width, height) in pixels, confines reading to that part of the picture.

    The file is also read against its `original`, whole and for every ID issued for that. By default this happens
    when the blind search leaves a doubt and the ledger leads to an original. False opens none, and `may_open` can
    refuse some. `on_frame` is called for each frame, of either file, that this second reading decodes.
    """
    region = None if region is None else Region.of(region)
    with as_file(path, sound=False) as local, ExitStack() as files:
        tracks = video_tracks(local)
        references = References(None if original is False else original, files, on_frame, may_open)
        identifier, model = Identifier(search := Search.of(key, expect, known, ledger)), load_model(model)
        is_long = not scan_all and len(tracks) == 1 and (header_frame_count(local) or math.inf) > _SHORT_FRAMES
        glanced = _glance(local, tracks[0], model, identifier) if is_long and not region else None
        detection, unclaimed = (glanced, []) if glanced else _scan_tracks(local, tracks, model, identifier, region)

        readers = [partial(_pictures, local, track, region, on_frame) for track in tracks]
        inquiry = Inquiry(readers, search, references, _marks_of(detection), may_stop=not (scan_all or original))
        if references.named:
            inquiry.against_named(references.named)
        elif original is None:
            leads = find_leads(unclaimed, search) if scan_all or not detection.found else []
            inquiry.against_recorded(_doubted_rows(detection, search), leads)
    damage = detection.damage and detection.damage.replace(str(local), shown_name(path))
    detection = replace(detection, damage=damage, notes=tuple(inquiry.notes), undetermined=inquiry.is_incomplete)
    return traced(with_trace(detection, inquiry.results, search) if inquiry.results else detection, search)


def detect_pictures(pictures: Iterable[Picture], model: Model, key: Key, expect: Expected = None) -> Detection:
    """`detect` with `scan_all` and no ledger, on pictures in memory."""
    return scan_pictures(pictures, model, Identifier(Search.of(key, expect)))


def glance(path: Path, track: int, model: Model, search: Search) -> Detection | None:
    """`detect`'s first quick look alone. None says nothing about the file."""
    detection = _glance(path, track, model, Identifier(search))
    return detection and traced(detection, search)


def prove_grids(
    grids: np.ndarray, model: Model, key: Key, expect: str | None = None, limit: float = FALSE_ALARM_LIMIT
) -> tuple[str | None, float]:
    """The ID that grids prove as they are, and by how many standard deviations a bit stands clear of the noise."""
    soft = scheme_of(model.config).reader(model, [key]).read(grids, Correction()).soft.sum(0)
    proof = Identifier(Search.of(key, expect), limit).test(soft)
    if proof is None:
        return None, 0.0
    margins = soft[0, :WORD_BITS] * signs(proof.word)
    return proof.id, float(margins.mean() / margins.std())


def scan_pictures(
    pictures: Iterable[Picture], model: Model, identifier: Identifier, region: Region | None = None
) -> Detection:
    return conclude(_scan(pictures, model, identifier, region))[0]


def conclude(scan: Scan) -> tuple[Detection, Proof | None]:
    """The answer is the ID that covers most frames, among the expected ones if there are any."""
    found, search = scan.segments(), scan.identifier.search
    segments = tuple(sorted((segment for each in found.values() for segment in each), key=lambda s: s.start))
    ranked = sorted(found, key=lambda proof: (-sum(s.end - s.start for s in found[proof]), proof.false_alarm))
    proof = next((proof for proof in ranked if not search.expected or proof.id in search.expected), None)
    shown = proof or next(iter(ranked), None)
    word = word_text(scan.word(found[shown], shown.key) if shown else scan.word((), None))
    if proof is None:
        return Detection(False, None, 1.0 if found else scan.identifier.closest, word, segments), None
    return replace(_found(proof, word, search, segments), region=scan.region(proof)), proof


def traced(detection: Detection, search: Search) -> Detection:
    """With what the ledgers say. Two keys may share an ID, so each is looked up under the key that read it."""
    rows = {mark: _rows_of(mark, search) for mark in _marks_of(detection)}
    for mark in (marks := list(rows)):  # It grows, so that a whole chain of markings is followed.
        for row in search.ledgers.earlier_markings(rows[mark]):
            if (row.id, row.key_fingerprint) not in map(_name, marks):
                marks.append(earlier := Mark(str(row.id), row.key_fingerprint, mark.false_alarm, "ledger"))
                rows[earlier] = [row]
    originals = tuple(chain.from_iterable(rows.values()))
    return replace(
        detection,
        marks=tuple(marks),
        undetermined=not detection.found and (detection.undetermined or detection.damage is not None),
        original=next(iter(rows[marks[0]]), None) if detection.found else None,
        originals=originals,
        credentials=kept_credentials(search.ledgers.locations, originals),
    )


def with_trace(detection: Detection, results: Sequence[Traced], search: Search) -> Detection:
    """Joins what was read against originals to what was read blind."""
    by_trace = {_name(mark): mark for mark in sorted(chain(*(r.marks for r in results)), key=lambda m: -m.false_alarm)}
    marks, notes = dict[_Name, Mark](), list(detection.notes)
    for mark in _marks_of(detection):
        rows = [] if _name(mark) in by_trace else _rows_of(mark, search)
        lacks_layer = min((row.format or 1 for row in rows), default=1) >= LAYERED_FORMAT and not any(
            shows_layer(each.records, _key_of(mark, search), mark.id) for each in results if each.is_aligned
        )
        own = [each for each in detection.segments if _name(each) == _name(mark)]
        if lacks_layer and any(each.contradicts(rows, own) for each in results):
            notes.append(f"The tile of {mark.id} was copied onto this file: the trace layer under it is another's.")
            continue
        if lacks_layer and any(each.is_aligned and not each.is_partial for each in results):
            notes.append(f"The trace layer of {mark.id} was not found, only its tile, which others can copy.")
        marks[_name(mark)] = mark
    marks |= by_trace

    def placed(name: _Name) -> list[Segment]:
        readings = [detection.segments, *(each.segments for each in results if not each.is_partial)]
        return max(([each for each in segments if _name(each) == name] for segments in readings), key=_frames)

    blind = _name(detection)
    ranked = sorted(marks, key=lambda name: (name != blind, -_frames(placed(name)), marks[name].false_alarm))
    answer = next((name for name in ranked if not search.expected or name[0] in search.expected), None)
    return replace(
        detection,
        found=answer is not None,
        id=answer and answer[0],
        key_fingerprint=answer and answer[1],
        false_alarm=marks[answer].false_alarm if answer else 1.0 if marks else detection.false_alarm,
        region=detection.region if answer == blind else None,
        segments=tuple(sorted(chain(*map(placed, marks)), key=lambda segment: segment.start)),
        marks=tuple(marks[name] for name in sorted(ranked, key=lambda name: name != answer)),
        notes=tuple(notes),
    )


def damage_text(causes: Sequence[str]) -> str | None:
    first, *others = dict.fromkeys(causes) or [None]
    return f"{first} (and {len(others)} more)" if others else first


def _found(proof: Proof, word: str, search: Search, segments: tuple[Segment, ...] = ()) -> Detection:
    fingerprint = search.keys[proof.key].fingerprint
    return Detection(True, proof.id, proof.false_alarm, word, segments, key_fingerprint=fingerprint)


def _glance(path: Path, track: int, model: Model, identifier: Identifier) -> Detection | None:
    """The answer, if a few frames spread over the file are sound and all plainly carry the same one ID."""
    try:
        grids = sample_grids(path, _GLANCE_PLACES, track)
    except DamagedMediaError:
        return None
    search = identifier.search
    soft = scheme_of(model.config).reader(model, search.keys).read(grids, Correction()).soft
    proof = identifier.test(soft.sum(0), part=True)
    if proof is None or len(identifier.proofs) > 1 or proof.agreement(soft).min() < PLAIN:
        return None
    if search.expected and proof.id not in search.expected:
        return None
    return _found(proof, word_text(soft.sum(0)[proof.key, :WORD_BITS] > 0), search)


def _scan(pictures: Iterable[Picture], model: Model, identifier: Identifier, region: Region | None) -> Scan:
    scan = Scan(scheme_of(model.config).reader(model, identifier.search.keys), identifier, region)
    for picture in pictures:
        scan.add(picture)
    scan.finish()
    return scan


def _scan_tracks(
    path: Path, tracks: Sequence[int], model: Model, identifier: Identifier, region: Region | None
) -> tuple[Detection, list[Stretch]]:
    """Also the stretches that no ID explains."""
    detections, unclaimed, damage = [], [], list[str]()
    for track in tracks:
        try:
            scan = _scan(read_pictures(path, track, damage), model, identifier, region)
            detections.append(conclude(scan)[0])
            unclaimed += scan.unclaimed()
        except DamagedMediaError as error:
            if track == tracks[-1] and not detections:
                raise
            damage.append(str(error))
    best = min(detections, key=lambda detection: (not detection.found, detection.false_alarm))
    segments = tuple(dict.fromkeys(segment for detection in detections for segment in detection.segments))
    return replace(best, segments=segments, damage=damage_text(damage)), unclaimed


def _pictures(
    path: Path, track: int, region: Region | None, on_frame: Callable[[], object] | None
) -> Iterator[Picture]:
    """For a second reading, after the first has told of any damage."""
    with suppress(DamagedMediaError):
        for picture in announced(read_pictures(path, track, damage=[]), on_frame):
            yield Sample(picture, 0, 0, False, region).picture if region else picture


def _doubted_rows(detection: Detection, search: Search) -> list[Row]:
    """Of expected IDs that did not show, or of an ID whose tile is so muddled that others may lie under it."""
    if not detection.found:
        recorded = (search.ledgers.originals(search.expected, key).values() for key in search.keys)
        return [row for rows in chain(*recorded) for row in rows]
    mark = _marks_of(detection)[0]
    word = word_text(search.codes[search.places[str(mark.key_fingerprint)]].word(mark.id))
    return _rows_of(mark, search) if sum(map(ne, word, detection.word)) > _MUDDLED_BITS else []


def _marks_of(detection: Detection) -> tuple[Mark, ...]:
    places: list[Detection | Segment] = [detection, *detection.segments]
    by_tile = (Mark(p.id, p.key_fingerprint, p.false_alarm, TILE) for p in places if p.id)
    marks: dict[_Name, Mark] = {}
    for mark in detection.marks or by_tile:
        marks.setdefault(_name(mark), mark)
    return tuple(marks.values())


def _key_of(mark: Mark, search: Search) -> Key:
    return search.keys[search.places[str(mark.key_fingerprint)]]


def _rows_of(mark: Mark, search: Search) -> list[Row]:
    return search.ledgers.originals([mark.id], _key_of(mark, search)).get(mark.id, [])


def _name(place: Detection | Mark | Segment) -> _Name:
    return place.id, place.key_fingerprint


def _frames(segments: Sequence[Segment]) -> int:
    return sum(each.end - each.start for each in segments)
