"""`detect`: the exact ID of a file, or a trustworthy "no mark"."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from flowmark.errors import DamagedMediaError
from flowmark.format.payload import FALSE_ALARM_LIMIT, Code, KnownIds, parse_id, signs, word_text
from flowmark.keys import Key, KeySource, resolve_key
from flowmark.media.picture import Picture
from flowmark.media.reader import header_frame_count, read_pictures, sample_grids, video_tracks
from flowmark.model.runtime import Model, ModelSource, load_model
from flowmark.reading.identify import Identifier
from flowmark.reading.reader import Correction, Reader
from flowmark.reading.scan import Scan, Segment
from flowmark.schemes import scheme_of

_GLANCE_PLACES = 8
# A file this short may have no keyframe to seek to, and is quick to read whole.
_SHORT_FRAMES = 300
_SURE_AGREEMENT = 6.0


@dataclass(frozen=True)
class Detection:
    found: bool
    id: str | None
    false_alarm: float
    """A bound on the chance that a file without this ID would match it so well. 1 when nothing came near."""
    word: str
    """The best guess at the 112 bits, before error correction."""
    segments: tuple[Segment, ...] = ()
    """Every ID found and where. Empty when reading stopped early, because every place sampled had the same ID."""
    damage: str | None = None
    """Why the file could not be read to its end."""


def detect(
    path: str | os.PathLike[str],
    *,
    expect: str | None = None,
    known: Sequence[str] | KnownIds = (),
    scan_all: bool = False,
    key: KeySource = None,
    model: ModelSource = None,
) -> Detection:
    """Read the mark of a video or still.

    With `expect`, the answer is whether the file carries that ID. `known` IDs, such as a ledger's, are tried beside the
    blind search. Both read copies too damaged for it. Reading stops once sure, unless `scan_all` is set.
    """
    path, expect = Path(path), expect if expect is None else parse_id(expect)
    tracks = video_tracks(path)
    key = resolve_key(key)
    reader, identifier = new_reader(load_model(model), key), new_identifier(key, expect, known)
    if not scan_all and len(tracks) == 1 and (header_frame_count(path) or math.inf) > _SHORT_FRAMES:
        detection = glance(path, tracks[0], reader, identifier)
        if detection and expect in (None, detection.id):
            return detection
    detections = [scan_pictures(read_pictures(path, track), reader, identifier, expect) for track in tracks]
    best = min(detections, key=lambda detection: (not detection.found, detection.false_alarm))
    return replace(best, segments=tuple(dict.fromkeys(s for detection in detections for s in detection.segments)))


def new_reader(model: Model, key: Key) -> Reader:
    return scheme_of(model.config).reader(model, key)


def new_identifier(key: Key, expect: str | None = None, known: Sequence[str] | KnownIds = ()) -> Identifier:
    ids = known if expect is None else [expect]
    if isinstance(ids, KnownIds):
        return Identifier(key, ids)
    return Identifier(key, KnownIds(Code(key), [parse_id(each) for each in ids]) if ids else None)


def prove_grids(
    grids: np.ndarray, model: Model, key: Key, expect: str | None = None, limit: float = FALSE_ALARM_LIMIT
) -> tuple[str | None, float]:
    """The ID that grids prove as they are, and by how many standard deviations a bit stands clear of the noise."""
    soft = new_reader(model, key).read(grids, Correction()).soft.sum(0)
    proof = Identifier(key, KnownIds(Code(key), [expect]) if expect else None, limit).test(soft)
    if proof is None:
        return None, 0.0
    margins = soft * signs(proof.word)
    return proof.id, float(margins.mean() / margins.std())


def glance(path: Path, track: int, reader: Reader, identifier: Identifier) -> Detection | None:
    """The ID, if a few frames spread over the file all plainly carry the same one."""
    try:
        grids = sample_grids(path, _GLANCE_PLACES, track)
    except DamagedMediaError:
        return None
    soft = reader.read(grids, Correction()).soft
    proof = identifier.test(soft.sum(0), part=True)
    if proof is None or proof.agreement(soft).min() < _SURE_AGREEMENT:
        return None
    return Detection(True, proof.id, proof.false_alarm, word_text(soft.sum(0) > 0))


def scan_pictures(
    pictures: Iterable[Picture], reader: Reader, identifier: Identifier, expect: str | None = None
) -> Detection:
    scan, damage = Scan(reader, identifier), list[str]()
    for picture in until_damage(pictures, damage):
        scan.add(picture)
    scan.finish()
    return replace(conclude(scan, expect), damage=next(iter(damage), None))


def until_damage(pictures: Iterable[Picture], damage: list[str]) -> Iterator[Picture]:
    """A damaged copy is still worth tracing: yield what can be read, and add the reason for stopping to `damage`."""
    picture = None
    try:
        for picture in pictures:
            yield picture
    except DamagedMediaError as error:
        if picture is None:
            raise
        damage.append(str(error))


def detect_pictures(pictures: Iterable[Picture], model: Model, key: Key, expect: str | None = None) -> Detection:
    """`detect` with `scan_all`, on pictures in memory."""
    return scan_pictures(pictures, new_reader(model, key), new_identifier(key, expect), expect)


def conclude(scan: Scan, expect: str | None = None) -> Detection:
    segments, soft = scan.segments()
    frames: Counter[str] = Counter()
    for segment in segments:
        frames[segment.id] += segment.end - segment.start
    video_id = expect or max(frames, key=frames.__getitem__, default=next(iter(scan.identifier.proofs), None))
    proof = scan.identifier.proofs.get(video_id or "")
    if proof is None:
        closest = 1.0 if segments else scan.identifier.closest
        return Detection(False, None, closest, word_text(soft > 0), tuple(segments))
    return Detection(True, proof.id, proof.false_alarm, word_text(soft > 0), tuple(segments))
