"""Tables whose header is one of their rows: delimited text and worksheets."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice
from typing import NamedTuple

from stillroom.common.errors import UserError
from stillroom.data.readers.delimited import read_delimited
from stillroom.data.readers.header_detection import SAMPLE_ROW_COUNT, find_header_index, has_columns, is_blank
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import MalformedRow, Row, SkippedRow, find_column_indices, format_location
from stillroom.data.readers.workbook import Worksheet, read_worksheets

TOTAL_CAPTION = re.compile(
    r"\W*(?:(?P<subtotal>sub[ -]?total|zwischensumme|sous-total|小計|小计)|(?:grand |overall )?(?:totals?|sum|average)"
    r"|total (?:général|general)|totale|totaal|summe|gesamt(?:summe|ergebnis)?|suma|razem"
    r"|итого|всего|合計|合计|总计|総計)"
    r"(?: (?:rows|records|count|tickets|issues|cases|items))?(?:\W+\d[\d\W]*[^\W\d]{0,12})?\W*",
    re.IGNORECASE,
)
AGGREGATE_VALUE = re.compile(r"\W*+(?:\d[\d\W]*+[^\W\d]{0,12}\W*+)?")
JIRA_COMMENT_PREFIX = re.compile(r"\A\d{1,4}[/.-]\w{1,4}\.?[/.-]\d{2,4} \d{1,2}:\d\d(?::\d\d)?(?: [AP]M)?;[^;\n]*;")


class _Table(NamedTuple):
    header: list[str]
    body: Iterator[Row | MalformedRow]
    has_header_row: bool
    """False for a single column of data, which is given the name `text`."""


def read_column_names(file: InputFile, required_columns: Sequence[str]) -> list[str]:
    """Return the header of the first table in `file`, preferring one that has `required_columns`."""
    tables, _ = _find_tables(file, required_columns, keep_all_rows=False)
    return tables[0].header if tables else []


def read_rows(file: InputFile, columns: Sequence[str], keep_all_rows: bool) -> Iterator[Row | MalformedRow]:
    """Yield the cells of `columns` in each row of `file`. `keep_all_rows` is as for `read_table`."""
    tables, skipped_sheets = _find_tables(file, columns, keep_all_rows)
    for table in tables:
        rows = _drop_trailing_blank_rows(table) if keep_all_rows else _exclude_non_data_rows(table)
        yield from _select_cells(file, table.header, rows, columns)
    yield from skipped_sheets


def _find_tables(
    file: InputFile, required_columns: Sequence[str], keep_all_rows: bool
) -> tuple[list[_Table], list[SkippedRow]]:
    """Return the tables to read, and a report for each other worksheet that has content."""
    if file.format != "excel":
        table = _split_header(file, read_delimited(file, required_columns), required_columns)
        return [table] if table else [], []
    sheets, tables = read_worksheets(file), {}
    for sheet in sheets:
        rows = _insert_blank_rows(sheet.rows) if keep_all_rows else iter(sheet.rows)
        if sheet.is_visible and (table := _split_header(file, rows, required_columns)):
            tables[sheet.name] = table
    names = required_columns or ["text"]
    selected = [name for name, table in tables.items() if table.has_header_row and has_columns(table.header, names)]
    if tables and not selected:  # Beside a sheet of notes, the data is in the longest sheet.
        selected = [max((sheet for sheet in sheets if sheet.is_visible), key=lambda sheet: len(sheet.rows)).name]
    skipped = [_report_sheet(sheet, tables.get(sheet.name), names) for sheet in sheets if sheet.name not in selected]
    return [tables[name] for name in selected], skipped


def _report_sheet(sheet: Worksheet, table: _Table | None, columns: Sequence[str]) -> SkippedRow:
    reason = "it is hidden"
    if table:
        missing = [name for name in columns if not (table.has_header_row and has_columns(table.header, [name]))]
        reason = f"it has no column {' or '.join(map(repr, missing))}"
    return SkippedRow(sheet.rows[0].line, f"sheet {sheet.name!r} ({len(sheet.rows):,} rows) is not read: {reason}")


def _insert_blank_rows(rows: list[Row]) -> Iterator[Row]:
    next_line = rows[0].line
    for row in rows:
        yield from (Row(line, [""]) for line in range(next_line, row.line))
        yield row
        next_line = row.line + 1


def _split_header(
    file: InputFile, rows: Iterator[Row | MalformedRow], required_columns: Sequence[str]
) -> _Table | None:
    rows = dropwhile(is_blank, rows)
    sample = list(islice(rows, SAMPLE_ROW_COUNT))
    if not sample:
        return None
    header_index = find_header_index(sample, required_columns)
    if header_index is None:
        return _Table(["text"], chain(sample, rows), has_header_row=False)
    header = sample[header_index]
    if isinstance(header, MalformedRow):
        raise UserError(f"{format_location(file, header.line)}: the header is malformed: {header.reason}")
    return _Table(header.cells, chain(sample[header_index + 1 :], rows), has_header_row=True)


def _drop_trailing_blank_rows(table: _Table) -> Iterator[Row | MalformedRow]:
    """An empty line is a row only in a single column, where it is the way to write an empty cell."""
    width = len(table.header)
    blank_lines: list[int] = []
    for row in table.body:
        if isinstance(row, MalformedRow) or not is_blank(row) or (width == 1 and row.cells == [""]):
            yield from (Row(line, [""] * width) for line in blank_lines)
            blank_lines.clear()
            yield row
        elif row.cells or width == 1:
            blank_lines.append(row.line)
    if width == 1:
        yield from (Row(line, [""]) for line in blank_lines)


def _exclude_non_data_rows(table: _Table) -> Iterator[Row | MalformedRow]:
    """Drop blank rows and the repeated headers of concatenated exports, and report totals below the data."""
    has_several_columns = len(table.header) > 1
    possible_totals: list[Row] = []
    for row in table.body:
        if isinstance(row, MalformedRow):
            yield row
            continue
        first_cell = next(filter(str.strip, row.cells), None)
        if first_cell is None:
            continue
        if has_several_columns and row.cells[-1] == table.header[-1] and _is_repeated_header(row.cells, table.header):
            yield from _report_totals(possible_totals)
            possible_totals.clear()
        elif has_several_columns and len(first_cell) < 50 and (caption := _match_total(first_cell, row.cells)):
            if caption["subtotal"]:
                yield from _report_totals([row])
            else:
                possible_totals.append(row)
        else:
            if possible_totals and sum(map(bool, row.cells)) > 1:  # Data follows, and not just a footnote.
                yield from possible_totals
                possible_totals.clear()
            yield row
    yield from _report_totals(possible_totals)


def _is_repeated_header(cells: list[str], header: list[str]) -> bool:
    """A concatenated file keeps its byte-order mark, which also hides the quotes of its first cell from the parser."""
    return cells[1:] == header[1:] and cells[0].strip('\ufeff"') == header[0].strip('"')


def _match_total(first_cell: str, cells: list[str]) -> re.Match[str] | None:
    caption = TOTAL_CAPTION.fullmatch(first_cell)
    if caption and all(AGGREGATE_VALUE.fullmatch(cell) for cell in cells if cell != first_cell):
        return caption
    return None


def _report_totals(rows: list[Row]) -> list[SkippedRow]:
    return [SkippedRow(row.line, "it is a totals row") for row in rows]


def _select_cells(
    file: InputFile, header: list[str], rows: Iterable[Row | MalformedRow], columns: Sequence[str]
) -> Iterator[Row | MalformedRow]:
    index_groups = [find_column_indices(file, header, name) for name in columns]
    first_indices, width = [indices[0] for indices in index_groups], len(header)
    merged_columns = [
        (position, indices)
        for position, indices in enumerate(index_groups)
        if len(indices) > 1 or has_columns([header[indices[0]]], ["comment"])
    ]
    # Some programs omit a row's trailing empty cells. A row that is shorter than this is a fragment.
    min_width = max(*first_indices, width // 2) + 1
    is_delimited = file.format != "excel"
    for row in rows:
        if isinstance(row, MalformedRow):
            yield row
            continue
        cells = row.cells
        if len(cells) != width:
            if is_delimited and (len(cells) < min_width or "".join(cells[width:]).strip()):
                yield MalformedRow(row.line, f"it has {len(cells)} cells where the header has {width}")
                continue
            cells = cells + [""] * (width - len(cells))
        selected = [cells[index] for index in first_indices]
        for position, indices in merged_columns:
            values = (JIRA_COMMENT_PREFIX.sub("", cells[index]) for index in indices)
            selected[position] = "\n\n".join(filter(None, values))
        yield Row(row.line, selected)
