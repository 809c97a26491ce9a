"""What a ledger says about the IDs found in a suspect copy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from flowmark.ledger.rows import Row


def original_frames(rows: Sequence[Row]) -> int | None:
    """A manifest can give one ID to several versions of a source. A guess between their lengths could cry "edited"."""
    lengths = {row.frames for row in rows}
    return lengths.pop() if len(lengths) == 1 else None


def with_originals(answer: dict[str, Any], look_up: Callable[..., Mapping[str, Sequence[Row]]]) -> dict[str, Any]:
    """Add to an answer of `detect` or `verify` its ID's newest row, and the rows of every ID that it names."""
    ids = _named_ids(answer)
    originals = look_up(*ids)
    rows = [asdict(row) for video_id in ids for row in originals.get(video_id, ())]
    return answer | {"original": next((row for row in rows if row["id"] == answer["id"]), None), "originals": rows}


def describe_originals(answer: dict[str, Any]) -> list[str]:
    lines = []
    for row in answer["originals"]:
        day = datetime.fromtimestamp(row["time_ns"] / 1e9, UTC).date()
        since = ", and replaced since" if row["status"] == "replaced" else ""
        lines.append(f"Original of {row['id']}: {row['source']} (marked as {row['output']}, recorded {day}{since})")
    recorded = {row["id"] for row in answer["originals"]}
    lines += [f"ID {video_id} is not in the ledger." for video_id in _named_ids(answer) if video_id not in recorded]
    return list(dict.fromkeys(lines))


def _named_ids(answer: dict[str, Any]) -> list[str]:
    places = [answer, *answer.get("segments", ()), *answer.get("edits", ())]
    return list(dict.fromkeys(place["id"] for place in places if place["id"]))
