"""Results in plain words, for the terminal and the report."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from flowmark.detection import Detection
from flowmark.tracing import Mark

if TYPE_CHECKING:
    from flowmark.comparing.changes import Change
    from flowmark.comparing.sound import SoundChange
    from flowmark.comparing.treatment import Treatment
    from flowmark.timeline.edits import Edit
    from flowmark.timeline.verdict import Stretch
    from flowmark.verification import Verification

_TERMINAL_ROWS = 20


def clock(seconds: float) -> str:
    minutes, hundredths = divmod(round(100 * seconds), 6000)
    return f"{minutes // 60}:{minutes % 60:02}:{hundredths / 100:05.2f}".removeprefix("0:")


def frames(count: int) -> str:
    return f"{count:,} frame{'s' * (count != 1)}"


def describe_detection(result: Detection, expect: str | Sequence[str] | None = None) -> str:
    wanted = "" if not expect else f" with ID {' or '.join([expect] if isinstance(expect, str) else expect)}"
    if result.found:
        lines = [f"ID {result.id} ({describe_proof(result.marks[0])})"]
    elif result.damage:
        lines = [f"undetermined: the file was read only in part, and that part shows nothing{wanted}"]
    elif result.undetermined:
        lines = [f"undetermined: nothing{wanted} was found, but the file could not be read against its original"]
    else:
        lines = [f"no mark{wanted}"]
    lines += [
        f"{'Also ID' if result.found else 'It carries ID'} {mark.id} ({describe_proof(mark)})"
        for mark in result.marks[result.found :]
    ]
    if len(result.segments) > result.found:
        lines += [
            f"  {s.id}  {clock(s.start_seconds)} to {clock(s.end_seconds)}  (frames {s.start}-{s.end - 1})"
            for s in result.segments
        ]
    if result.damage:
        lines.append(f"Read only in part: {result.damage}")
    return "\n".join(lines)


def describe_proof(mark: Mark) -> str:
    if mark.source == "ledger":
        return f"key {mark.key_fingerprint}, from the ledger: its copy was marked again"
    return f"key {mark.key_fingerprint}, chance of a false match under {mark.false_alarm:.0e}"


def all_notes(result: "Detection | Verification") -> list[str]:
    return [*result.notes, *([f"Read only in part: {result.damage}"] if result.damage else [])]


def describe_edit(edit: "Edit") -> str:
    length, origin = frames(edit.end - edit.start), edit.source_start or 0
    if edit.kind == "speed":
        change = f"{frames(edit.removed)} dropped" if edit.removed > edit.added else f"{frames(edit.added)} repeated"
        return f"Speed or frame rate changed: {change} at a steady beat ({edit.speed:.2f} original frames per frame)"
    return {
        "trim_start": f"{frames(edit.removed)} trimmed from the start",
        "trim_end": f"{frames(edit.removed)} trimmed from the end",
        "drop": f"{frames(edit.removed)} dropped, from original frame {origin:,}",
        "cut": f"{frames(edit.removed)} cut out, from original frame {origin:,}",
        "insert": f"{frames(edit.added)} of other footage inserted",
        "duplicate": f"{frames(edit.added)} repeated",
        "interpolation": f"{frames(edit.added)} made up between original ones",
        "splice": f"{length} taken from another marked video, ID {edit.id}",
        "swap": f"{length} swapped in from original frame {origin:,}",
        "reorder": f"{length} moved here from original frame {origin:,}",
        "reverse": f"{length} played backwards, from original frame {origin:,}",
    }[edit.kind]


def describe_stretch(stretch: "Stretch") -> str:
    known = "; the frames around it show that its length is unchanged" if stretch.length_confirmed else ""
    return f"The order of {frames(stretch.end - stretch.start)} cannot be read{known}"


def describe_change(change: "Change") -> str:
    box = change.box
    across = ("left", "", "right")[min(int(3 * (box.x + box.width / 2)), 2)]
    down = ("top", "", "bottom")[min(int(3 * (box.y + box.height / 2)), 2)]
    place = " ".join(filter(None, (down, across))) or "centre"
    return f"A region at the {place}, {box.width * box.height:.1%} of the picture, differs from the original"


def describe_sound_change(change: "SoundChange") -> str:
    when = "late" if change.shift_seconds > 0 else "early"
    return {
        "muted": "The sound is muted",
        "replaced": "The sound differs from the original's",
        "added": "There is sound where the original is silent",
        "shifted": f"The sound comes {abs(change.shift_seconds):.2f} s {when}",
    }[change.kind]


def describe_treatment(treatment: "Treatment") -> str:
    scales = " by ".join(dict.fromkeys(f"{each:.0%}" for each in treatment.scale or ()))
    crop, borders, rates = treatment.crop, treatment.borders, treatment.frame_rate
    parts = [
        scales and f"scaled to {scales}",
        crop and f"cropped to {crop.width * crop.height:.0%} of its area",
        borders and f"set in borders or other footage, of which it fills {borders.width * borders.height:.0%}",
        treatment.mirrored and "mirrored",
        treatment.rotation_degrees and f"turned by {treatment.rotation_degrees:g} degrees",
        treatment.perspective and "seen at an angle",
        treatment.moving and "zoomed or shaken",
        treatment.colour and f"changed in colour by {treatment.colour:g} levels",
        rates and f"changed from {rates[0]:.4g} to {rates[1]:.4g} frames a second",
    ]
    return ", ".join(str(part) for part in parts if part)


def describe_verdict(result: "Verification") -> str:
    """One sentence."""
    if result.verdict == "unmarked":
        return "No mark was found under this key, so nothing can be said about edits."
    if result.verdict == "intact":
        if result.is_identical and result.compared_with:
            return f"The file is the {result.compared_with.kind}, byte for byte."
        return f"The {'pictures and the sound are' if result.sound else 'pictures are'} the original's, in its order."
    if result.footage == "different":
        return "This is other footage than the original, although it carries the mark."
    if result.verdict == "edited":
        found = len(result.edits) + len(result.changes) + len(result.sound_changes) + (result.sound == "removed")
        return f"{found} edit{'s were' if found > 1 else ' was'} found."
    if result.id is None and result.compared_with is None:
        return "The file was read only in part, and no mark was found in that part."
    return "No edit was found, but not everything could be checked."


def describe_checks(result: "Verification") -> dict[str, str]:
    """What was and was not checked, and what came of it."""
    footage = {
        "same": "The same as the original's",
        "altered": "Altered",
        "different": "Not the original's",
        "unchecked": "Not checked in full" if result.treatment else "Not checked",
    }
    sound = {
        "same": "The same as the original's",
        "altered": "Altered",
        "removed": "Removed",
        "unchecked": "Not checked",
        None: "Neither file has any",
    }
    checks = {"Order": _describe_order(result), "Footage": footage[result.footage], "Sound": sound[result.sound]}
    if result.treatment and (treatment := describe_treatment(result.treatment)):
        checks["Whole picture"] = treatment.capitalize()
    return checks


def _describe_order(result: "Verification") -> str:
    if result.order == "edited":
        return "Edited"
    if len(result.indices) == 1 and result.order == "intact":
        return "A single picture"
    if result.granularity is None:
        return "Could not be confirmed throughout"
    unit = "frame" if result.granularity == 1 else f"stretch of {result.granularity} frames"
    confirmed = f"every {unit} is confirmed in its place"
    if result.order != "intact":
        return f"Not certain, though {confirmed}"
    return confirmed.capitalize() + ("" if result.original_frames else ", but a trimmed end would not show")


def describe_verification(result: "Verification") -> list[str]:
    lines = [f"{result.verdict}{f', ID {result.id}' if result.id else ''}", describe_verdict(result)]
    if result.verdict != "unmarked" or result.compared_with:
        checks = describe_checks(result)
        if reference := result.compared_with:
            checks["Compared with"] = f"{reference.uri}, the {reference.kind}"
        lines += [f"  {name + ':':<15}{outcome}" for name, outcome in checks.items()]
    lines += result.notes
    rows = [(e.start_seconds, _span(e.start, e.end), describe_edit(e)) for e in result.edits]
    rows += [(c.start_seconds, _span(c.start, c.end), describe_change(c)) for c in result.changes]
    rows += [(s.start_seconds, _span(s.start, s.end), describe_stretch(s)) for s in result.undetermined]
    rows += [
        (s.start_seconds, "", f"{describe_sound_change(s)}, to {clock(s.end_seconds)}") for s in result.sound_changes
    ]
    if rows:
        lines += ["", f"{'Time':<12}{'Frames':<16}What"]
    lines += [f"{clock(seconds):<12}{span:<16}{what}" for seconds, span, what in sorted(rows)[:_TERMINAL_ROWS]]
    if len(rows) > _TERMINAL_ROWS:
        lines.append(f"...and {len(rows) - _TERMINAL_ROWS} more: see --json or --report.")
    if result.damage:
        lines.append(f"Read only in part: {result.damage}")
    return lines


def _span(start: int, end: int) -> str:
    return f"{start}-{end - 1}" if end > start + 1 else str(start)
