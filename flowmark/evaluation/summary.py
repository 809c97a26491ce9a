"""From each file's measurements to the tables of an evaluation."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from flowmark.evaluation import Figures
from flowmark.evaluation.protocol import STILLS, VIDEO

_WORST_OF = ("smooth_rms", "smooth_luma_rms", "bitrate_growth", "count_error")
_TOTAL_OF = ("wrong_id", "foreign_indexed", "files", "blind", "with_original")


def summarise(files: Sequence[Figures]) -> Figures:
    """Means over files, for videos and for stills. `worst_` figures are maxima; wrong answers and copies are counts."""
    summary: Figures = {}
    for kind, protocol in (("videos", VIDEO), ("stills", STILLS)):
        if not (chosen := [file for file in files if file["kind"] == kind]):
            continue
        order = {distortion.name: position for position, distortion in enumerate(protocol)}
        rows = sorted((row for file in chosen for row in file["distortions"]), key=lambda r: order[r["distortion"]])
        copies = [{"files": 1} | row for file in chosen for row in file.get("copies", ())]
        summary[kind] = {
            "files": len(chosen),
            "false_alarms": sum(file.get("false_alarm", 0) for file in chosen),
            "wrong_ids": sum(row["wrong_id"] for row in (*rows, *copies)),
            "quality": _combine(file["quality"] for file in chosen),
            "families": _grouped(({k: v for k, v in row.items() if k != "confirmed"} for row in rows), "family"),
            "distortions": _grouped(rows, "distortion"),
            "copies": _grouped(copies, "copy"),
            "temporal": _grouped((row for file in chosen for row in file["temporal"]), "group"),
        }
    return summary


def _grouped(rows: Iterable[Figures], by: str) -> Figures:
    groups = defaultdict(list)
    for row in rows:
        groups[row[by]].append(row)
    return {name: _combine(group) for name, group in groups.items()}


def _combine(rows: Iterable[Figures]) -> Figures:
    columns = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if not isinstance(value, str):
                columns[name].append(value)
    combined = {name: sum(values) if name in _TOTAL_OF else fmean(values) for name, values in columns.items()}
    return combined | {f"worst_{name}": max(columns[name]) for name in _WORST_OF if name in columns}


def flatten(summary: Figures, prefix: str = "") -> dict[str, float]:
    flat: dict[str, float] = {}
    for name, value in summary.items():
        flat |= flatten(value, f"{prefix}{name}/") if isinstance(value, dict) else {prefix + name: float(value)}
    return flat


def as_markdown(summary: Figures) -> str:
    sections = []
    for kind, part in summary.items():
        counts = f"{part['files']} files, {part['wrong_ids']} wrong IDs, {part['false_alarms']} false alarms"
        sections.append(f"## {kind.capitalize()}: {counts}")
        tables = {"quality": {name: {"value": value} for name, value in part["quality"].items()}}
        tables |= {name: part[name] for name in ("families", "distortions", "copies", "temporal")}
        sections += [_table(name, rows) for name, rows in tables.items() if rows]
    return "\n\n".join(sections)


def _table(title: str, rows: dict[str, Figures]) -> str:
    return markdown_table([{title: name.replace("_", " ")} | row for name, row in rows.items()])


def markdown_table(rows: Sequence[Figures]) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[name.replace("_", " ") for name in columns], *([_cell(row.get(c, "")) for c in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def _cell(value: object) -> str:
    return f"{value:.{2 if abs(value) > 10 else 4}f}" if isinstance(value, float) else str(value)
