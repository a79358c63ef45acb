"""Find the header among the first rows of delimited text or of a worksheet."""

import re
from collections import Counter
from collections.abc import Sequence

from stillroom.data.cells import normalize_column_name
from stillroom.data.readers.rows import MalformedRow, Row

SAMPLE_ROW_COUNT = 50
MAX_SINGLE_COLUMN_TITLE_ROWS = 3
TEXT_COLUMN_NAME = (
    "(text|body|description|summary|subject|title|message|content|comment|question|sentence|review|utterance|prompt"
    "|query|queries|input|document|ticket|note|tweet|post|email|feedback|request|complaint|abstract|paragraph|passage"
    "|sequence|data|beschreibung|inhalt|nachricht|frage|anfrage|betreff|kommentar|texte|contenu|commentaire|texto"
    "|mensaje|pregunta|descripción|testo|tekst|текст|内容|文本|本文|テキスト)s?"
)
QUALIFIER = "(customer|user|issue|case|support|raw|clean|full|short|long|original|source)"
COLUMN_NAME = re.compile(rf"(?i:(({QUALIFIER}|{TEXT_COLUMN_NAME}) )*{TEXT_COLUMN_NAME})")
IDENTIFIER = re.compile(r"[A-Za-z]+(_[A-Za-z0-9]+)+|[A-Za-z][a-z]{2,}([A-Z][a-z]+)+")


def is_blank(row: Row | MalformedRow) -> bool:
    """Return whether `row` is well-formed and has only whitespace."""
    return isinstance(row, Row) and not "".join(row.cells).strip()


def has_columns(cells: Sequence[str], names: Sequence[str]) -> bool:
    """Return whether `cells` include every one of `names`."""
    keys = {normalize_column_name(cell) for cell in cells if len(cell) < 1000}
    return all(normalize_column_name(name) in keys for name in names)


def is_text_column_name(cell: str) -> bool:
    """Return whether `cell` is a conventional name for a text column, such as `Body` or `ticket_text`."""
    return len(cell) < 60 and bool(COLUMN_NAME.fullmatch(re.sub(r"[_-]", " ", cell.strip())))


def find_header_index(sample: Sequence[Row | MalformedRow], required_columns: Sequence[str]) -> int | None:
    """Return the index of the header in `sample`, whose first row is not blank, or None for one column without one.

    A row that has the `required_columns` is preferred. Titles above the table fill fewer cells than its rows do.
    """
    grid = [row.cells if isinstance(row, Row) else [] for row in sample]
    filled_counts = [sum(bool(cell.strip()) for cell in cells) for cells in grid]
    if max(filled_counts) == 1:
        return _find_single_column_header(grid, required_columns)
    frequencies = Counter(filled_counts)
    typical_count = max(frequencies, key=lambda count: (frequencies[count] * min(count, 3), count))

    def is_full_width(index: int) -> bool:
        filled_count = filled_counts[index]
        has_unnamed_index = len(grid[index]) == typical_count == filled_count + 1 and not grid[index][0]  # From pandas.
        return filled_count >= typical_count or filled_count > max(2, typical_count / 2) or has_unnamed_index

    matches = [index for index, cells in enumerate(grid) if required_columns and has_columns(cells, required_columns)]
    candidates = matches or range(len(grid))
    return next(filter(is_full_width, candidates), candidates[0])


def _find_single_column_header(grid: list[list[str]], required_columns: Sequence[str]) -> int | None:
    """Nothing in the layout marks the header of one column, so a row is data unless it reads as a column name."""
    filled_indices = [index for index, cells in enumerate(grid) if "".join(cells).strip()]
    for index in filled_indices[: MAX_SINGLE_COLUMN_TITLE_ROWS + 1]:
        if has_columns(grid[index], required_columns or ["text"]):
            return index
    first_cell = "".join(grid[0]).strip()
    is_name = is_text_column_name(first_cell) or IDENTIFIER.fullmatch(first_cell)
    expects_other_name = any(normalize_column_name(name) != "text" for name in required_columns)
    return 0 if is_name or expects_other_name else None
