"""`flowmark ledger`: look copies up, and export them."""

import argparse
import heapq
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from datetime import UTC, datetime
from operator import attrgetter
from typing import TYPE_CHECKING

from flowmark.cli.common import Once, Outcome, Subparsers, add_command
from flowmark.cli.options import add_label_option
from flowmark.errors import InputError
from flowmark.text import write_csv

if TYPE_CHECKING:
    from flowmark.ledger import Ledgers, Row

_TERMINAL_ROWS = 100
_FIRST_COLUMNS = ("id", "status", "time", "source", "output_uri")


def add_commands(subparsers: Subparsers) -> None:
    command = add_command(subparsers, "ledger", _ledger, "look up or export the record of marked copies")
    command.add_argument(
        "uri", metavar="URI", nargs="*", help="default: FLOWMARK_LEDGER, or the one in the data folder"
    )
    command.add_argument("--ledger", metavar="URI", action="append", default=[], help=argparse.SUPPRESS)
    command.add_argument("--id", metavar="HEX", action="append", default=[], help="only this ID; repeatable")
    command.add_argument("--source", metavar="NAME", action=Once, help="only copies of this file, or from this folder")
    add_label_option(command, "only copies with this label; repeatable")
    command.add_argument("--failures", action="store_true", help="list the files that archives did not mark, instead")
    command.add_argument("--csv", metavar="FILE.csv", action=Once, help="write the rows to a table")


def _ledger(args: argparse.Namespace) -> Outcome:
    from flowmark.format.payload import parse_id
    from flowmark.ledger import Ledger, Ledgers, check_labels, default_location, open_ledgers

    names = args.uri + args.ledger
    ledgers = open_ledgers(names) if names else Ledgers([Ledger(at=default_location())])
    found = ledgers.rows(ids=set(map(parse_id, args.id)), source=args.source, labels=check_labels(args.labels))
    count = 0

    def counted() -> "Iterator[Row]":
        nonlocal count
        for row in found:
            if (row.id is None) == args.failures:
                count += 1
                yield row

    data: dict[str, object] = {"ledgers": [location.uri for location in ledgers.locations]}
    if args.csv:
        _export(counted(), ledgers, args.csv)
        data["csv"], lines = args.csv, [f"Wrote {count:,} row{'s' * (count != 1)} to {args.csv}"]
    elif args.json:
        data["rows"], lines = [asdict(row) for row in sorted(counted(), key=attrgetter("time_ns"), reverse=True)], []
    else:
        lines = [_describe(row) for row in heapq.nlargest(_TERMINAL_ROWS, counted(), key=attrgetter("time_ns"))]
        if count > _TERMINAL_ROWS:
            lines.append(f"...and {count - _TERMINAL_ROWS:,} older: narrow the search, or use --csv or --json.")
    looked_up = args.id or args.source or args.labels
    nothing = [f"No such rows in {', '.join(map(str, ledgers.locations))}"]
    return Outcome({"count": count, **data}, lines or nothing, 1 if looked_up and not count else 0)


def _describe(row: "Row") -> str:
    copy = f"{row.id}  {row.status}  {row.source} -> {row.output_uri}"
    what = copy if row.id else f"{row.status}  {row.source}: {row.error}"
    return "  ".join([_time(row), what, *(f"{name}={value}" for name, value in row.labels.items())])


def _export(rows: "Iterable[Row]", ledgers: "Ledgers", destination: str) -> None:
    """Each label gets a column. A spreadsheet would round a bare ID, so IDs start with 0x."""
    from flowmark.ledger import Row
    from flowmark.storage.atomic import atomic_output, write_errors_named

    if not destination.lower().endswith(".csv"):
        raise InputError(f"The table's name must end in .csv, unlike {destination}.")
    columns = list(dict.fromkeys([*_FIRST_COLUMNS, *(field.name for field in fields(Row) if field.name != "labels")]))
    labels = ledgers.label_names()

    def cells(row: Row) -> list[object]:
        ids = {"id": row.id and f"0x{row.id}", "previous_id": row.previous_id and f"0x{row.previous_id}"}
        values = vars(row) | ids | {"time": _time(row)}
        return [*(values[column] for column in columns), *map(row.labels.get, labels)]

    header = columns + [f"label:{name}" if name in columns or name.startswith("label:") else name for name in labels]
    with atomic_output(ledgers.locations, destination, overwrite=True) as draft, write_errors_named(destination):
        write_csv(draft, header, map(cells, rows))


def _time(row: "Row") -> str:
    return f"{datetime.fromtimestamp(row.time_ns / 1e9, UTC):%Y-%m-%dT%H:%M:%SZ}"
