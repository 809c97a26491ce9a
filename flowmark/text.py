"""Names and labels come from anywhere. These keep them from acting as commands in a terminal or a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from flowmark.errors import InputError

# Control codes, line breaks, overrides of the writing direction, and bytes of a name that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def printable(text: object) -> str:
    r"""One line, with escapes such as \x1b for whatever a terminal would obey."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def parse_bitrate(text: str) -> int:
    """Bits a second, written as for FFmpeg."""
    if not (match := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM]?)", text)):
        raise InputError(f"give a bit rate such as 5M or 800k, not {text!r}")
    return round(float(match[1]) * {"": 1, "k": 10**3, "m": 10**6}[match[2].lower()])


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Text that a spreadsheet would take for a formula gets an apostrophe first."""
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        table = csv.writer(file)
        table.writerow(map(_cell, header))
        table.writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
