"""`verify`'s result as a page of evidence."""

from collections.abc import Iterator

from flowmark.comparing.changes import Change
from flowmark.comparing.references import Reference
from flowmark.reports import summaries
from flowmark.reports.layout import Figure, Finding, describe_row, file_name, page
from flowmark.reports.order_plot import order_plot
from flowmark.reports.summaries import clock, frames
from flowmark.storage.location import FileName
from flowmark.timeline.edits import Edit
from flowmark.timeline.verdict import Stretch
from flowmark.verification import Verification

_METHOD = (
    "A marked file carries an invisible ID, which leads to its original, and each frame (a single picture, counted "
    "from 0) carries its own number. Where there is an original, every frame and the sound are compared with it, "
    "allowing for compression and for what was done to the whole picture. Changes too small or faint to stand out "
    "from that compression, whatever surrounds the picture, subtitles and tags are not checked."
)


def report_page(result: Verification, video: FileName, *, with_original: bool = True) -> str:
    """With pictures from `video` and from what it was compared with."""
    return page(
        video,
        verdict=result.verdict,
        summary=summaries.describe_verdict(result),
        checks=summaries.describe_checks(result),
        notes=summaries.all_notes(result),
        findings=list(_findings(result, result.compared_with if with_original and not result.is_identical else None)),
        plot=order_plot(result) if len(result.indices) > 1 and (result.id or result.treatment) else "",
        facts=_facts(result, file_name(video)),
        method=_METHOD,
    )


def _facts(result: Verification, name: str) -> dict[str, str | None]:
    row, reference = result.original, result.compared_with
    return {
        "File": name,
        "Its SHA-256": result.sha256,
        "Length": f"{clock(result.seconds)}, {frames(len(result.indices))}" if result.indices else None,
        "Compared with": f"{reference.uri}, the {reference.kind}" if reference else "Nothing",
        "That file's SHA-256": reference.sha256 if reference else None,
        "The original's length": frames(result.original_frames) if result.original_frames else None,
        "ID": result.id or "None found",
        "Chance of a false ID": f"Under {max(result.false_alarm, 1e-99):.0e}" if result.id else None,
        "Key fingerprint": result.key_fingerprint,
        "Recorded as": describe_row(row) if row else None,
        **{f"Label: {label}": value for label, value in (row.labels if row else {}).items()},
    }


def _findings(result: Verification, original: Reference | None) -> Iterator[Finding]:
    if result.footage == "different":
        frame, theirs = len(result.indices) // 2, Figure("Original", 0, original)
        figures = [*[theirs] * bool(original), Figure("This file", frame)]
        yield Finding("Other footage", "Throughout", "No frame is the original's", "", figures)
    for number, change in enumerate(result.changes, 1):
        theirs = Figure("Original", change.original_frame, original, change.original_box)
        figures = [*[theirs] * bool(original), Figure("This file", change.clearest, None, change.box)]
        sentence = summaries.describe_change(change)
        yield Finding("Changes in the picture", f"Change {number}", sentence, _place(change), figures)
    for number, edit in enumerate(result.edits, 1):
        figures = list(_around(edit, len(result.indices)))
        if original and edit.removed and edit.source_start is not None:
            gone = min(edit.source_start + edit.removed // 2, (result.original_frames or 1) - 1)
            figures.insert(edit.start > 0, Figure("Gone from the original", gone, original))
        yield Finding("Edits in time", f"Edit {number}", summaries.describe_edit(edit), _place(edit), figures)
    for number, sound in enumerate(result.sound_changes, 1):
        place = f"{clock(sound.start_seconds)} to {clock(sound.end_seconds)}"
        yield Finding("Changes in the sound", f"Sound {number}", summaries.describe_sound_change(sound), place)
    for number, stretch in enumerate(result.undetermined, 1):
        sentence, figures = summaries.describe_stretch(stretch), list(_around(stretch, len(result.indices)))
        yield Finding("Stretches that could not be checked", f"Stretch {number}", sentence, _place(stretch), figures)


def _place(span: Edit | Stretch | Change) -> str:
    if span.end > span.start + 1:
        return f"{clock(span.start_seconds)} to {clock(span.end_seconds)}, frames {span.start:,} to {span.end - 1:,}"
    return f"At {clock(span.start_seconds)}" + f", frame {span.start:,}" * (span.end > span.start)


def _around(span: Edit | Stretch, frame_count: int) -> Iterator[Figure]:
    within = {"Within": (span.start + span.end - 1) // 2} if span.end > span.start else {}
    views = {"Before": span.start - 1, **within, "After": span.end}
    return (Figure(caption, frame) for caption, frame in views.items() if 0 <= frame < frame_count)
