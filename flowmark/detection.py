"""`detect`: the exact ID of a file, or a trustworthy "no mark"."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from flowmark.errors import DamagedMediaError
from flowmark.format.payload import FALSE_ALARM_LIMIT, WORD_BITS, signs, word_text
from flowmark.keys import Key, KeySources
from flowmark.ledger import LedgerSource, Row
from flowmark.media.picture import Picture
from flowmark.media.reader import header_frame_count, read_pictures, sample_grids, video_tracks
from flowmark.model.runtime import Model, ModelSource, load_model
from flowmark.reading.identify import Identifier, Proof
from flowmark.reading.reader import Correction
from flowmark.reading.samples import Region
from flowmark.reading.scan import Scan, Segment
from flowmark.reading.search import Expected, Known, Search
from flowmark.reading.thresholds import PLAIN
from flowmark.schemes import scheme_of
from flowmark.storage.files import FileName, fetched

_GLANCE_PLACES = 8
# A file this short may have no keyframe to seek to, and is quick to read whole.
_SHORT_FRAMES = 300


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


def detect(
    path: FileName,
    *,
    expect: Expected = None,
    known: Known = (),
    scan_all: bool = False,
    region: Region | tuple[int, int, int, int] | None = None,
    key: KeySources = None,
    ledger: LedgerSource = None,
    model: ModelSource = None,
) -> Detection:
    """Read the mark of a video or still, and look its ID up. `expect`, `key` and `ledger` each take one or several.

    With `expect`, the answer is whether the file carries such an ID. Otherwise `known` IDs and the ledgers' are tried
    beside the blind search. All read copies too damaged for it. Reading stops once sure, unless `scan_all` is set.
    A `region`, as (x, y, width, height) in pixels, confines reading to that part of the picture.
    """
    region = None if region is None else Region.of(region)
    with fetched(path) as local:
        tracks = video_tracks(local)
        identifier, model = Identifier(Search.of(key, expect, known, ledger)), load_model(model)
        is_long = not scan_all and len(tracks) == 1 and (header_frame_count(local) or math.inf) > _SHORT_FRAMES
        glanced = _glance(local, tracks[0], model, identifier) if is_long and not region else None
        detection = glanced or _scan_tracks(local, tracks, model, identifier, region)
    damage = detection.damage and detection.damage.replace(str(local), str(path))
    return traced(replace(detection, damage=damage), identifier.search)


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
    scan = Scan(scheme_of(model.config).reader(model, identifier.search.keys), identifier, region)
    for picture in pictures:
        scan.add(picture)
    scan.finish()
    return conclude(scan)[0]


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
    """With the ledgers' rows. Two keys may share an ID, so each is looked up under the key that read it."""
    places: list[Detection | Segment] = [detection, *detection.segments]
    names = dict.fromkeys((p.id, p.key_fingerprint) for p in places if p.id and p.key_fingerprint)
    rows = [search.ledgers.originals([name], search.keys[search.places[key]]).get(name, []) for name, key in names]
    original = rows[0][0] if detection.found and rows[0] else None
    return replace(detection, original=original, originals=tuple(row for each in rows for row in each))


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


def _scan_tracks(
    path: Path, tracks: Sequence[int], model: Model, identifier: Identifier, region: Region | None
) -> Detection:
    detections, damage = [], list[str]()
    for track in tracks:
        try:
            detections.append(scan_pictures(read_pictures(path, track, damage), model, identifier, region))
        except DamagedMediaError as error:
            if track == tracks[-1] and not detections:
                raise
            damage.append(str(error))
    best = min(detections, key=lambda detection: (not detection.found, detection.false_alarm))
    segments = tuple(dict.fromkeys(segment for detection in detections for segment in detection.segments))
    return replace(best, segments=segments, damage=damage_text(damage))
