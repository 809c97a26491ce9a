"""Whether a copy is traced to its recipients, blind and with the original, among all the IDs issued."""

import math
from collections.abc import Sequence

from flowmark.comparing.original import open_original
from flowmark.detection import scan_pictures
from flowmark.evaluation import Figures
from flowmark.evaluation.copies import Copy, Release, Route
from flowmark.evaluation.trial import named_ids
from flowmark.reading.identify import Identifier
from flowmark.reading.scan import Segment
from flowmark.reading.search import Search
from flowmark.tracing import trace_pictures

PLACEMENT_FRAMES = 12
Named = tuple[set[str], Sequence[Segment]]


def read_blind(copy: Copy, release: Release) -> Named:
    search = Search.of(release.trial.key, known=release.ids)
    detection = scan_pictures(copy.pictures(), release.model, Identifier(search))
    return named_ids(detection), detection.segments


def read_with_original(copy: Copy, release: Release) -> Named:
    traced = trace_pictures(copy.pictures(), open_original(release.trial.path), release.trial.key, release.ids)
    return {mark.id for mark in traced.marks}, traced.segments


READINGS = {"blind": read_blind, "with_original": read_with_original}


def score_route(route: Route, release: Release) -> Figures:
    copy = route.make(release)
    named = {way: read(copy, release) for way, read in READINGS.items() if route.is_read_blind or way != "blind"}
    is_wrong = any(ids - set(release.ids[: copy.innocent_from]) for ids, _ in named.values())
    successes = {way: is_traced(copy, release, each) for way, each in named.items()}
    return {"copy": route.name, "family": route.family, **successes, "wrong_id": is_wrong}


def is_traced(copy: Copy, release: Release, named: Named) -> bool:
    """Every recipient is named, and an excerpt is placed too."""
    ids, segments = named
    if not ids >= set(release.ids[: copy.recipients]):
        return False
    if copy.span is None:
        return True
    start, end = min((s.start for s in segments), default=math.inf), max((s.end for s in segments), default=0)
    return max(abs(start - copy.span.start), abs(end - copy.span.stop)) <= PLACEMENT_FRAMES
