"""Results in plain words, for the terminal and the report."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from flowmark.detection import Detection

if TYPE_CHECKING:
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
        lines = [
            f"ID {result.id} (key {result.key_fingerprint}, chance of a false match under {result.false_alarm:.0e})"
        ]
    elif result.damage:
        lines = [f"undetermined: the file was read only in part, and that part shows nothing{wanted}"]
    else:
        lines = [f"no mark{wanted}"]
    if len(result.segments) > result.found:
        lines += [
            f"  {s.id}  {clock(s.start_seconds)} to {clock(s.end_seconds)}  (frames {s.start}-{s.end - 1})"
            for s in result.segments
        ]
    if result.damage:
        lines.append(f"Read only in part: {result.damage}")
    return "\n".join(lines)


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


def describe_verdict(result: "Verification") -> str:
    """One or two sentences."""
    if result.verdict == "unmarked":
        return "No mark was found under this key, so nothing can be said about edits."
    if result.id is None:
        return "The file was read only in part, and no mark was found in that part."
    if result.verdict == "edited":
        return f"{len(result.edits)} edit{'s were' if len(result.edits) > 1 else ' was'} found."
    if result.granularity is None:
        order = "The order of the frames could not be confirmed throughout."
    elif result.granularity == 1:
        order = "Every frame is confirmed in its original place."
    else:
        order = f"Every stretch of {result.granularity} frames is confirmed in its original place."
    if result.verdict == "undetermined":
        return f"No edit was found, but one cannot be ruled out. {order}"
    return order if result.original_frames else f"{order} A trimmed end shows only given the original's frame count."


def describe_verification(result: "Verification") -> str:
    lines = [f"{result.verdict}{f', ID {result.id}' if result.id else ''}", describe_verdict(result)]
    rows = [(edit.start, edit.end, edit.start_seconds, describe_edit(edit)) for edit in result.edits]
    rows += [(s.start, s.end, s.start_seconds, describe_stretch(s)) for s in result.undetermined]
    if rows:
        lines.append(f"\n{'Time':<12}{'Frames':<16}What")
    for start, end, seconds, what in sorted(rows)[:_TERMINAL_ROWS]:
        lines.append(f"{clock(seconds):<12}{f'{start}-{end - 1}' if end > start + 1 else start:<16}{what}")
    if len(rows) > _TERMINAL_ROWS:
        lines.append(f"...and {len(rows) - _TERMINAL_ROWS} more: see --json or --report.")
    if result.damage:
        lines.append(f"Read only in part: {result.damage}")
    return "\n".join(lines)
