"""Markdown tables, printed a row at a time."""


def print_header(caption: str, *columns: str) -> None:
    print(f"\n{caption}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
