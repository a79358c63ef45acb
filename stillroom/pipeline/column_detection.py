"""Infers a table's text and label columns from a sample of its rows."""

import re
import statistics
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from stillroom.common.errors import UserError
from stillroom.common.writing_systems import UNSPACED_LETTERS
from stillroom.data.cells import normalize_column_name
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import Row, format_column_names
from stillroom.data.readers.tables import read_table, read_table_columns
from stillroom.tasks.label_cells import FALSE_CELLS, TRUE_CELLS

SAMPLE_ROWS_PER_TABLE = 1000
TEXT_NAMES = re.compile("text|body|description|summary|subject|title|message|content|comment|question|sentence|review")
LABEL_NAMES = ("label", "category", "intent", "class", "topic", "queue", "type", "team", "priority", "status")
"""In order of preference."""
WORD_PATTERN = re.compile(rf"[{UNSPACED_LETTERS}]{{2}}|(?<!\S)[^\W\d_]{{2,}}(?=[\s,.!?]|$)")
"""Two characters of a writing system without spaces count as a word. Dates and ids do not match."""


@dataclass(frozen=True)
class _ColumnSample:
    name: str
    values: list[str]
    """The sampled cells that are not blank."""

    @property
    def distinct_fraction(self) -> float:
        return len(set(self.values)) / len(self.values)

    @property
    def mean_word_count(self) -> float:
        return statistics.fmean(len(WORD_PATTERN.findall(value[:2000])) for value in self.values)


def detect_columns(tables: list[InputFile]) -> tuple[list[str], str | None]:
    """Return the text columns and the label column, if any, among the columns that all `tables` have."""
    headers = [read_table_columns(file) for file in tables]
    normalized_headers = [[normalize_column_name(name) for name in header] for header in headers]
    names = [
        name
        for name in headers[0]
        if name.strip() and all(header.count(normalize_column_name(name)) == 1 for header in normalized_headers)
    ]
    if not names:
        raise UserError(f"The tables have no column in common. {tables[0].name} has {format_column_names(headers[0])}")
    columns = _sample_columns(tables, names)
    if not any(column.mean_word_count for column in columns):
        raise UserError(f"No column of {tables[0].name} holds text. Its columns: {format_column_names(headers[0])}")
    text_columns = [column for column in columns if _is_text(column)]
    if not text_columns:
        text_columns = [max(columns, key=lambda column: column.mean_word_count)]
    label_ranks = {
        column.name: rank
        for column in columns
        if column not in text_columns and (rank := _rank_label_column(column)) is not None
    }
    label_column = min(label_ranks, key=lambda name: label_ranks[name]) if label_ranks else None
    return [column.name for column in text_columns], label_column


def find_partial_label_column(tables: list[InputFile], text_columns: list[str]) -> str | None:
    """Return a label column, other than `text_columns`, of the largest of `tables` that has one."""
    for file in sorted(tables, key=lambda file: -file.size):
        with suppress(UserError):  # a table without text
            if (label_column := detect_columns([file])[1]) and label_column not in text_columns:
                return label_column
    return None


def find_indicator_columns(table: InputFile, known_columns: list[str]) -> list[str]:
    """Return the columns of `table`, other than `known_columns`, whose cells are all 0 or 1 and not all 0."""
    known_keys = set(map(normalize_column_name, known_columns))
    header = read_table_columns(table, known_columns)
    names = [name for name in dict.fromkeys(header) if name.strip() and normalize_column_name(name) not in known_keys]
    indicator_columns = []
    for column in _sample_columns([table], names) if names else []:
        cells = {value.strip().lower().removesuffix(".0") for value in column.values}
        if cells <= TRUE_CELLS | FALSE_CELLS and cells & TRUE_CELLS:
            indicator_columns.append(column.name)
    return indicator_columns


def _sample_columns(tables: list[InputFile], names: list[str]) -> list[_ColumnSample]:
    rows = [
        row.cells
        for file in tables
        for row in islice(read_table(file, names), SAMPLE_ROWS_PER_TABLE)
        if isinstance(row, Row)
    ]
    columns = [
        _ColumnSample(name, [row[index] for row in rows if row[index].strip()]) for index, name in enumerate(names)
    ]
    return [column for column in columns if column.values]


def _is_text(column: _ColumnSample) -> bool:
    if TEXT_NAMES.search(normalize_column_name(column.name)):
        return column.mean_word_count >= 1.5 and column.distinct_fraction > 0.1
    return column.mean_word_count >= 4 and column.distinct_fraction > 0.5


def _rank_label_column(column: _ColumnSample) -> int | None:
    """Return a lower rank for a more likely label column, and None for an implausible one.

    A column with a typical name qualifies even with one distinct value, because files are often sorted by label.
    """
    name = normalize_column_name(column.name)
    name_rank = next((rank for rank, label_name in enumerate(LABEL_NAMES) if label_name in name), None)
    if name_rank is not None and (column.distinct_fraction <= 0.5 or len(column.values) < 50):
        return name_rank
    is_categorical = 2 <= len(set(column.values)) <= min(100, len(column.values) / 4)
    return len(LABEL_NAMES) if is_categorical else None
