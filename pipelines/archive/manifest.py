"""A manifest, in CSV or Parquet: the sources to mark, and optionally their IDs and outputs."""

import csv
import posixpath
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from flowmark.errors import InputError
from flowmark.format.payload import parse_id
from flowmark.storage.location import Location
from flowmark.storage.scratch import scratch_folder
from pipelines.archive.request import Request, mirrored_name, suffix_of

_PARQUET, _TEXT = (".parquet", ".pq"), (".csv", ".tsv", ".txt")
_HEADINGS = {
    "source": ("source", "src", "path", "uri", "url", "file", "filepath", "filename", "input"),
    "id": ("id", "ids", "markid", "watermarkid", "videoid"),
    "output": ("output", "destination", "dst"),
}
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 50
_NO_VALUE = ("", "na", "n/a", "nan", "null", "none", "\\n")
_BLANKS = " \t\r\n\u00a0\u200b\ufeff"
_KEEP_AS_TEXT = "Spreadsheets change IDs that look like numbers: format the column as text, or start each ID with 0x."
_Record = tuple[str, dict[str, Any]]
"""Where in the manifest a row is, and its values by column."""


def read_manifest(manifest: Location) -> Iterator[Request]:
    suffix = suffix_of(manifest.name)
    if suffix not in _PARQUET + _TEXT:
        raise InputError(
            f"{manifest} is neither a folder nor a manifest ({', '.join(_TEXT + _PARQUET)}). "
            "Save a spreadsheet as CSV; for one video or still, use embed or detect."
        )
    with scratch_folder() as scratch:
        path = manifest.on_disk(scratch / "manifest")
        try:
            records = _parquet_records(path) if suffix in _PARQUET else _rounding_checked(_text_records(path))
            for place, values in records:
                try:
                    yield _request(manifest.parent, values)
                except InputError as error:
                    raise InputError(f"{place}: {error}") from error
        except UnicodeDecodeError as error:
            raise InputError(f"The manifest {manifest} is not UTF-8 text. Save it as CSV UTF-8.") from error
        except (InputError, pa.ArrowInvalid) as error:
            raise InputError(f"The manifest {manifest}, {error}") from error


def _request(folder: Location, values: dict[str, Any]) -> Request:
    source, video_id, output = (_text(values, column) for column in _HEADINGS)
    if not source:
        raise InputError("There is no source.")
    if "\0" in source or "\n" in source:
        raise InputError(f"The source {source[:80]!r} is not a path. Is a quotation mark missing?")
    location = _locate(folder, source)
    # A source from elsewhere keeps its whole path, so that its output stays the same whatever else is listed.
    mirrored = location.uri.removeprefix(f"{folder}/") if location.uri.startswith(f"{folder}/") else location.path
    name = output.replace("\\", "/").removeprefix("./") or mirrored_name(mirrored.lstrip("/"))
    return Request(location, name, _id(video_id))


def _text(values: dict[str, Any], column: str) -> str:
    value = values.get(column)
    if value is None or value != value:  # pandas writes NaN for a missing value.
        return ""
    if not isinstance(value, str):
        raise InputError(f"The {column} {value!r} is not text. Store that column as strings.")
    text = value.strip(_BLANKS)
    return "" if column != "source" and text.lower() in _NO_VALUE else text


def _locate(folder: Location, source: str) -> Location:
    if "://" in source:
        return Location.parse(source)
    source = source.replace("\\", "/")
    if source.startswith(("/", "~/")):
        return Location(posixpath.normpath(Path(source).expanduser()))
    scheme = folder.uri.removesuffix(folder.path)
    return Location(scheme + posixpath.normpath(f"{folder.path}/{source}"))


def _id(text: str) -> str | None:
    try:
        # People guard an ID from their spreadsheet as '0123 or ="0123".
        return parse_id(text.strip("'=\"")) if text else None
    except InputError as error:
        if re.fullmatch(r"[\d.,\s]+([eE][+-]?\d+)?", text):
            raise InputError(f"{error} {_KEEP_AS_TEXT}") from error
        raise


def _rounding_checked(records: Iterator[_Record]) -> Iterator[_Record]:
    """A spreadsheet keeps 15 digits of a number and zeroes the rest, which leaves a valid but wrong ID.

    One all-decimal ID that could not have come through that shows that the column was kept as text.
    """
    suspect, kept_as_text = None, False
    for place, values in records:
        text = _text(values, "id")
        if re.fullmatch(r"[1-9]\d{14}0+", text):
            suspect = suspect or f"{place}: The ID {text} may have been rounded to 15 digits. {_KEEP_AS_TEXT}"
        elif text.isdecimal():
            kept_as_text = True
        yield place, values
    if suspect and not kept_as_text:
        raise InputError(suspect)


def _parquet_records(path: Path) -> Iterator[_Record]:
    with pq.ParquetFile(path) as file:
        headings = file.schema_arrow.names
        names = {column: headings[position] for column, position in _columns(headings).items()}
        rows = (row for batch in file.iter_batches(1024, columns=list(names.values())) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"row {number}", {column: row[name] for column, name in names.items()}


def _text_records(path: Path) -> Iterator[_Record]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        header_line, delimiter, headings = _find_header(file)
        columns = _columns(headings)
        rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in rows:
                place, cells = f"line {header_line + rows.line_num}", [cell.strip(_BLANKS) for cell in cells]
                if any(cells[len(headings) :]):
                    raise InputError(
                        f"{place}: There are {len(cells)} values for {len(headings)} columns. "
                        f"Put quotation marks around a value that has {delimiter!r} in it."
                    )
                values = {column: cells[position] for column, position in columns.items() if position < len(cells)}
                # Joined files repeat their header, and pasted ones may end in a Markdown fence.
                if any(cells) and cells not in (headings, ["```"]):
                    yield place, values
        except csv.Error as error:
            raise InputError(f"line {header_line + rows.line_num}: {error}. Is a quotation mark missing?") from error


def _find_header(file: TextIO) -> tuple[int, str, list[str]]:
    """The first line that names a source column, with the delimiter that makes the most columns of it."""
    for number, line in enumerate(islice(file, _MAX_TITLE_LINES), 1):
        if "\0" in line:
            raise InputError(f"line {number}: This is not UTF-8 text. Save it as CSV UTF-8.")
        text = line[: csv.field_size_limit()]
        splits = {each: next(csv.reader([text], delimiter=each, skipinitialspace=True), []) for each in _DELIMITERS}
        fitting = [each for each, cells in splits.items() if set(map(_plain, cells)) & set(_HEADINGS["source"])]
        if fitting:
            delimiter = max(fitting, key=lambda each: len(splits[each]))
            return number, delimiter, [cell.strip(_BLANKS) for cell in splits[delimiter]]
    raise InputError("header: There is none. Start with a line such as `source,id`.")


def _columns(headings: Sequence[str]) -> dict[str, int]:
    plain, columns = [_plain(heading) for heading in headings], dict[str, int]()
    for column, accepted in _HEADINGS.items():
        # The column's own name wins over the others that it may go by.
        matches = [at for at, name in enumerate(plain) if name in ((column,) if column in plain else accepted)]
        if len(matches) > 1:
            rivals = " and ".join(repr(headings[at]) for at in matches)
            raise InputError(f"header: {rivals} could each be the {column}. Name just one of them `{column}`.")
        if matches:
            columns[column] = matches[0]
    if "source" not in columns:
        raise InputError(f"header: No column is named `source`; there are {', '.join(map(repr, headings))}.")
    if "id" not in columns and (others := [h for at, h in enumerate(headings) if h and at not in columns.values()]):
        print(f"The manifest has no `id` column, and these are not used: {', '.join(others)}.", file=sys.stderr)
    return columns


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()
