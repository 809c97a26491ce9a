"""The ledger's rows: their Parquet schema, and which of an output's rows still count."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace

import pyarrow as pa

FORMAT_VERSION = 1
FORMAT_FIELD = b"flowmark_ledger_format"


@dataclass(frozen=True, kw_only=True)
class Row:
    source: str
    source_version: str | None = None
    source_sha256: str | None = None
    output: str
    """Relative to the destination."""
    output_version: str | None = None
    output_sha256: str | None = None
    id: str | None = None
    frames: int | None = None
    psnr: float | None = None
    margin: float | None = None
    strength: float | None = None
    codec: str | None = None
    not_carried: str | None = None
    previous_id: str | None = None
    model: str | None = None
    model_uri: str | None = None
    key_fingerprint: str | None = None
    status: str
    """With an ID: pending, marked or replaced. Without: failed or ignored."""
    error: str | None = None
    time_ns: int


_NUMBERS = {"frames": "int64", "time_ns": "int64", "psnr": "float64", "margin": "float64", "strength": "float64"}
SCHEMA = pa.schema(
    [(field.name, _NUMBERS.get(field.name, "string")) for field in fields(Row)], {FORMAT_FIELD: str(FORMAT_VERSION)}
)


def time_after(rows: Sequence[Row]) -> int:
    """Now, or later if the machine that wrote these rows had its clock ahead."""
    return max([time.time_ns(), *(row.time_ns + 1 for row in rows)])


def settle(rows: Iterable[Row]) -> list[Row]:
    """One output's history, oldest first: a row for each copy ever made, and the failures that nothing has followed.

    The result is the same in whatever order and however often rows are met, so writers need no lock.
    """
    history: list[Row] = []
    copies, sources, replaced = set(), set(), False
    for row in sorted(rows, key=lambda row: (row.time_ns, row.status), reverse=True):
        if row.id is None:
            if row.source not in sources:
                history.append(row)
        elif (row.id, row.output_sha256) not in copies:
            copies.add((row.id, row.output_sha256))
            history.append(replace(row, status="replaced") if replaced else row)
            replaced |= row.status != "pending"
        sources.add(row.source)
    return history[::-1]
