"""Prints users' text, which may hold control characters, as plain text."""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

MAX_CELL_CHARACTERS = 200


def make_printable(text: str, max_characters: int | None = None) -> str:
    """Return the first `max_characters` of `text` on one line, without terminal control characters."""
    line = "".join(filter(str.isprintable, " ".join(text.split())))
    return line if max_characters is None or len(line) <= max_characters else f"{line[:max_characters]}..."


def print_table(rows: Sequence[Sequence[str]], console: Console, max_row_count: int | None = None) -> None:
    """Print the header `rows[0]` and up to `max_row_count` other rows on `console`, without wrapping them."""
    header, *body = ([make_printable(cell, MAX_CELL_CHARACTERS) for cell in row] for row in rows)
    table = Table(*header, box=None)
    for row in body[:max_row_count]:
        table.add_row(*row)
    table_width = sum(max(map(cell_len, column)) + 2 for column in zip(header, *body[:max_row_count], strict=True))
    console.width = max(console.width, table_width)
    console.print("", table)
    if omitted_count := len(body) - table.row_count:
        console.print(f" and {omitted_count:,} more")
    console.print()
