"""A manifest, in CSV or Parquet: the sources to mark, and optionally their IDs, outputs and labels."""

import csv
import posixpath
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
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
# A heading was meant for one of these columns if, without the _FILLERS, it fits the pattern or misspells a word.
_NEAR_HEADINGS = {
    "source": (".*source.*|src|input", ["source"]),
    "id": ("i+d+s?|di|mark", ["identifier", "watermark", "watermarkid"]),
    "output": (".*output.*|out|dest|dst|marked", ["output", "destination", "target"]),
}
_FILLERS = re.compile(r"file|path|name|ur[il]|key|folder|dir|location|video|flowmark|hex|\d")
LABEL_PREFIX = "label:"
_PANDAS_INDEX = re.compile(r"|Unnamed: 0|__index_level_0__")
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 50
_NO_VALUE = ("", "na", "n/a", "nan", "null", "none", "\\n")
_BLANKS = " \0\t\r\n\u00a0\u200b\ufeff"
_KEEP_AS_TEXT = "Spreadsheets change IDs that look like numbers: format the column as text, or start each ID with 0x."
_OPEN_QUOTE = "Is a quotation mark missing?"
_Record = tuple[str, dict[str, Any]]
"""Where in the manifest a row is, and its values by column: source, id, output, or LABEL_PREFIX and a name."""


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
    for column, text in (("source", source), ("output", output)):
        if re.search("[\0\r\n]", text):
            raise InputError(f"The {column} {text[:80]!r} is not a path. {_OPEN_QUOTE}")
    location = _locate(folder, source)
    # A source from elsewhere keeps its whole path, so that its output stays the same whatever else is listed.
    mirrored = location.uri.removeprefix(f"{folder}/") if location.uri.startswith(f"{folder}/") else location.path
    name = output.replace("\\", "/").removeprefix("./") or mirrored_name(mirrored.lstrip("/"))
    labels = {
        column.removeprefix(LABEL_PREFIX): text
        for column, value in values.items()
        if column not in _HEADINGS and (text := _label_text(value))
    }
    return Request(location, name, _id(video_id), labels, mirrored=not output)


def _label_text(value: object) -> str:
    return "" if value is None or value != value else str(value).strip(_BLANKS)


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
        for number, cells in _rows(file, delimiter, header_line + 1):
            for line in (line for cell in cells for line in cell.splitlines()[1:]):
                if _looks_like_row(line.split(delimiter), len(headings), columns["source"]):
                    raise InputError(f"line {number}: A value runs on into the row {line[:80]!r}. {_OPEN_QUOTE}")
            if any(cells[len(headings) :]):
                raise InputError(
                    f"line {number}: There are {len(cells)} values for {len(headings)} columns. "
                    f"Put quotation marks around a value that has {delimiter!r} in it."
                )
            # Joined files repeat their header, and pasted ones may end in a Markdown fence.
            if any(cells) and cells not in (headings, ["```"]):
                yield f"line {number}", {column: cells[at] for column, at in columns.items() if at < len(cells)}


def _rows(file: TextIO, delimiter: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it starts. The strict dialect would also refuse a space after a quoted value."""
    number = first_line

    def lines() -> Iterator[str]:
        yield from file
        if first_line + reader.line_num > number:
            raise InputError(f"line {number}: A quoted value never ends. {_OPEN_QUOTE}")

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield number, [cell.strip(_BLANKS) for cell in cells]
            number = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"line {number}: {error}. {_OPEN_QUOTE}") from error


def _looks_like_row(cells: Sequence[str], columns: int, source_position: int) -> bool:
    """Two stray quotation marks make valid CSV, in which the rows between them are one value."""
    source = "".join(cells[source_position : source_position + 1]).strip(_BLANKS)
    return len(cells) > 1 and (len(cells) == columns > 2 or bool(re.search(r"\.[a-zA-Z]\w{1,3}$", source)))


def _find_header(file: TextIO) -> tuple[int, str, list[str]]:
    """The first line that names a source column, with the delimiter that makes the most columns of it."""
    misspelt = None
    for number, line in enumerate(islice(file, _MAX_TITLE_LINES), 1):
        if "\0" in line:
            raise InputError(f"line {number}: This is not UTF-8 text. Save it as CSV UTF-8.")
        text = line[: csv.field_size_limit()]
        splits = {each: next(csv.reader([text], delimiter=each, skipinitialspace=True), []) for each in _DELIMITERS}
        fitting = [each for each, cells in splits.items() if set(map(_plain, cells)) & set(_HEADINGS["source"])]
        if fitting:
            delimiter = max(fitting, key=lambda each: len(splits[each]))
            if any(re.search("[\r\n]", cell) for cell in splits[delimiter]):
                raise InputError(f"line {number}: A heading runs on past the end of the line. {_OPEN_QUOTE}")
            return number, delimiter, [cell.strip(_BLANKS) for cell in splits[delimiter]]
        misspelt = misspelt or next((cell for cell in max(splits.values(), key=len) if _is_near(cell, "source")), None)
    if misspelt:
        raise _misspelt(misspelt, "source")
    raise InputError("header: There is none. Start with a line such as `source,id`.")


def _columns(headings: Sequence[str]) -> dict[str, int]:
    """Each column's position."""
    plain, columns = [_plain(heading) for heading in headings], dict[str, int]()
    for column, accepted in _HEADINGS.items():
        # The column's own name wins over the others that it may go by.
        matches = [at for at, name in enumerate(plain) if name in ((column,) if column in plain else accepted)]
        if len(matches) > 1:
            rivals = " and ".join(repr(headings[at]) for at in matches)
            raise InputError(f"header: {rivals} could each be the {column}. Name just one of them `{column}`.")
        if matches:
            columns[column] = matches[0]
    for at, heading in enumerate(headings):
        if at in columns.values() or (_PANDAS_INDEX.fullmatch(heading) and (heading or not at)):
            continue
        if meant := next((column for column in _HEADINGS if column not in plain and _is_near(heading, column)), None):
            raise _misspelt(heading, meant)
        name = heading.removeprefix(LABEL_PREFIX).strip() or f"column {at + 1}"
        if columns.setdefault(LABEL_PREFIX + name, at) != at:
            raise InputError(f"header: Two columns are named {name!r}.")
    if "source" not in columns:
        raise InputError(f"header: No column is named `source`; there are {', '.join(map(repr, headings))}.")
    return columns


def _is_near(heading: str, column: str) -> bool:
    core, (pattern, words) = _FILLERS.sub("", _plain(heading)), _NEAR_HEADINGS[column]
    near = re.fullmatch(pattern, core) or get_close_matches(core, words, cutoff=0.8)
    return bool(near) and not heading.startswith(LABEL_PREFIX)


def _misspelt(heading: str, column: str) -> InputError:
    return InputError(
        f"header: The column {heading!r} looks like the {column}. "
        f"Name it `{column}` if it is, and `{LABEL_PREFIX}{heading}` if it is a label."
    )


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()
