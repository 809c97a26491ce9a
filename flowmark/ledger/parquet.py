"""One file of a ledger: Parquet, with rows sorted by output.

Tables are built by way of JSON, because pyarrow's own conversion imports pandas, which takes longer than all the rest.
"""

import json
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from flowmark.errors import DamagedLedgerError, InputError
from flowmark.ledger.rows import Row
from flowmark.storage.location import Location

FORMAT_VERSION = 3
FORMAT_FIELD = b"flowmark_ledger_format"
_TYPES = dict.fromkeys(["frames", "format", "time_ns"], "int64") | dict.fromkeys(["psnr", "margin", "strength"], "f8")
SCHEMA = pa.schema(
    [(field.name, _TYPES.get(field.name, "string")) for field in fields(Row) if field.name != "output_uri"],
    {FORMAT_FIELD: str(FORMAT_VERSION)},
)
_ROW_GROUP = 16_384
"""On S3, reading a column takes a request for each group."""


def write(path: Path, sorted_rows: Iterable[Row]) -> None:
    rows = iter(sorted_rows)
    # IDs and hashes never repeat, and are quicker to read without a dictionary.
    repeating = [name for name in SCHEMA.names if not name.endswith(("id", "sha256"))]
    with (
        path.open("wb") as file,
        pq.ParquetWriter(file, SCHEMA, compression="zstd", use_dictionary=repeating) as writer,
    ):
        while group := [_stored(row) for row in islice(rows, _ROW_GROUP)]:
            writer.write_table(_table(group, SCHEMA))


@contextmanager
def opened(part: Location, file: pa.NativeFile, *, pre_buffer: bool = False) -> Iterator[pq.ParquetFile]:
    try:
        with file:
            parquet = pq.ParquetFile(file, pre_buffer=pre_buffer)
            version = (parquet.metadata.metadata or {}).get(FORMAT_FIELD, b"").decode(errors="replace")
            if not version:
                raise DamagedLedgerError(f"{part} is not part of a FlowMark ledger.")
            if version not in ("1", "2", str(FORMAT_VERSION)):
                raise InputError(f"{part} has ledger format {version}; this release reads up to {FORMAT_VERSION}.")
            yield parquet
    except (pa.ArrowInvalid, OSError, UnicodeError, json.JSONDecodeError) as error:
        if isinstance(error, OSError) and (error.errno or pre_buffer):  # Arrow calls a bad page an OSError too.
            raise
        raise DamagedLedgerError(f"The ledger's file {part} is damaged: {error}") from error


def stream(file: pq.ParquetFile, prefix: str = "") -> Iterator[Row]:
    """The rows whose outputs start with `prefix`, in little memory."""
    for group, first, last in _groups(file):
        if first[: len(prefix)] <= prefix <= last:
            for batch in file.read_row_group(group, use_threads=False).to_batches(256):
                yield from (row for row in _rows(batch) if row.output.startswith(prefix))


def rows_of(file: pq.ParquetFile, sorted_outputs: Sequence[str]) -> list[Row]:
    rows = []
    for group, first, last in _groups(file):
        if outputs := sorted_outputs[bisect_left(sorted_outputs, first) : bisect_right(sorted_outputs, last)]:
            table = file.read_row_group(group, use_threads=False)
            rows += _rows(table.filter(is_in(table["output"], outputs)))
    return rows


def outputs_where(file: pq.ParquetFile, matches: pa.ChunkedArray) -> list[str]:
    """Only the row groups that hold a match are read."""
    outputs, start = [], 0
    for group in range(file.num_row_groups):
        chosen = matches.slice(start, file.metadata.row_group(group).num_rows)
        start += len(chosen)
        if any(chunk.true_count for chunk in chosen.chunks):
            outputs += file.read_row_group(group, ["output"]).column(0).filter(chosen).to_pylist()
    return outputs


def outputs_containing(file: pq.ParquetFile, column: str, text: str) -> list[str]:
    from pyarrow.compute import match_substring

    if column not in file.schema_arrow.names:
        return []
    return outputs_where(file, match_substring(file.read([column]).column(0), text))


def label_names(file: pq.ParquetFile) -> set[str]:
    texts = file.read(["labels"]).column(0).unique().to_pylist() if "labels" in file.schema_arrow.names else []
    return {name for text in texts if text for name in json.loads(text)}


def is_in(cells: pa.ChunkedArray, values: Iterable[str | None]) -> pa.ChunkedArray:
    from pyarrow import compute

    wanted = _table([{"value": value} for value in values], pa.schema({"value": "string"}))
    return compute.is_in(cells, wanted.column(0))


def _groups(file: pq.ParquetFile) -> Iterator[tuple[int, str, str]]:
    """Each row group, with its first and last output."""
    column = file.schema_arrow.get_field_index("output")
    for group in range(file.num_row_groups):
        limits = file.metadata.row_group(group).column(column).statistics
        yield (
            (group, limits.min_raw.decode(), limits.max_raw.decode())
            if limits and limits.has_min_max
            else (group, "", chr(sys.maxunicode))
        )


def _rows(table: pa.Table | pa.RecordBatch) -> list[Row]:
    rows = table.to_pylist()
    for values in rows:
        values["labels"] = json.loads(values["labels"]) if values.get("labels") else {}
        values.setdefault("format", values["id"] and 1)  # Ledger format 1 knew only one format of mark.
    return [Row(**values) for values in rows]


def _stored(row: Row) -> dict[str, Any]:
    return vars(row) | {"labels": json.dumps(row.labels, ensure_ascii=False) if row.labels else None}


def _table(records: list[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    data = "\n".join(map(json.dumps, records)).encode()
    return pyarrow.json.read_json(
        pa.BufferReader(data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore"),
    )
