"""`detect`'s result as a page of evidence."""

from collections.abc import Sequence

from flowmark.detection import Detection
from flowmark.reports.layout import Figure, Finding, describe_row, file_name, page
from flowmark.reports.summaries import all_notes, clock
from flowmark.storage.files import fetched, sha256_of
from flowmark.storage.location import FileName
from flowmark.tracing import Mark
from flowmark.tracing.proof import LAYER, TILE

_METHOD = (
    "Each copy is issued with an invisible ID, which only the holder of the key can read. It is there twice: in a "
    "fine tile, which is read from the file alone, and in a coarse trace layer, which shows only when the original "
    "is subtracted. The chance given is that of naming any ID that the file does not carry, counting everything that "
    "was tried. An ID shows which copy the footage came from, not who passed it on. Frames are counted from 0."
)
_SOURCES = {LAYER: "Read from the trace layer", TILE: "Read from the tile"}
_MOST_LISTED = 12


def detection_page(
    result: Detection,
    video: FileName,
    *,
    name: str | None = None,
    expect: Sequence[str] | None = None,
    with_original: bool = True,
) -> str:
    """With pictures from `video` and from the originals that it was read against."""
    against = dict.fromkeys(mark.compared_with.uri for mark in result.marks if mark.compared_with)
    with fetched(video) as path:
        return page(
            path,
            name=(name := name or file_name(video)),
            verdict="found" if result.marks else "undetermined" if result.undetermined else "unmarked",
            summary=_summary(result, bool(expect)),
            checks={
                "Looked for": " or ".join(expect) if expect else "Any ID under the keys given",
                "Region": f"{result.region} (x, y, width, height)" if result.region else None,
                "Read against": ", ".join(against),
            },
            notes=all_notes(result),
            findings=[_finding(result, mark, with_original) for mark in result.marks],
            facts={"File": name, "Its SHA-256": sha256_of(path)},
            method=_METHOD,
        )


def _summary(result: Detection, was_expected: bool) -> str:
    if not result.marks:
        if result.undetermined:
            return "No ID was found, but not everything could be checked, so the file may still be marked."
        return f"{'No expected ID' if was_expected else 'No mark'} was found under the keys given."
    copies = f"cop{'ies' if len(result.marks) > 1 else 'y'} {', '.join(mark.id for mark in result.marks)}"
    return f"The file comes from {copies}." + " No expected ID was found." * (not result.found)


def _finding(result: Detection, mark: Mark, with_original: bool) -> Finding:
    name, reference = (mark.id, mark.key_fingerprint), mark.compared_with
    segments = [each for each in result.segments if (each.id, each.key_fingerprint) == name]
    rows = [row for row in result.originals if row.id == mark.id and row.key_fingerprint in (name[1], None)]
    spans = [
        f"{clock(each.start_seconds)} to {clock(each.end_seconds)}, frames {each.start:,} to {each.end - 1:,}"
        for each in segments[:_MOST_LISTED]
    ]
    if len(segments) > _MOST_LISTED:
        spans.append(f"and {len(segments) - _MOST_LISTED:,} more stretches")
    frame = (segments[0].start + segments[0].end) // 2 if segments else 0
    figures = [Figure("This file", frame if mark.frame is None else mark.frame)] * (mark.source in _SOURCES)
    if with_original and mark.original_frame is not None and reference:
        figures.insert(0, Figure("Original", mark.original_frame, reference))
    terms = {
        **{f"Label: {label}": value for label, value in (rows[0].labels if rows else {}).items()},
        "Recorded as": "; ".join(map(describe_row, rows[:_MOST_LISTED])) or "Not in any ledger that was read",
        "Chance of a false ID": f"Under {max(mark.false_alarm, 1e-99):.0e}",
        "Key fingerprint": mark.key_fingerprint,
        "The original's SHA-256": reference.sha256 if reference else None,
    }
    sentence = _SOURCES.get(mark.source, "Not read: the ledger records that this copy was marked again with a later ID")
    return Finding("Copies", f"ID {mark.id}", sentence, "; ".join(spans), figures, terms)
