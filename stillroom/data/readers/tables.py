"""The entry point for every table format. Cells are returned as written, so `NA` and `007` remain strings."""

from collections.abc import Iterator, Sequence

from stillroom.data.readers import records, tabular
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.records import Record
from stillroom.data.readers.rows import MalformedRow, Row, validate_rows

HEADER_ROW_FORMATS = ("csv", "excel")
TABLE_FORMATS = (*HEADER_ROW_FORMATS, "json", "jsonl", "parquet", "arrow")


def read_table_columns(file: InputFile, required_columns: Sequence[str] = ()) -> list[str]:
    """Return the column names of `file`, or [] if it is empty. `required_columns` help to find the header."""
    if file.format in HEADER_ROW_FORMATS:
        return tabular.read_column_names(file, required_columns)
    return records.read_column_names(file)


def read_table(file: InputFile, columns: Sequence[str], keep_all_rows: bool = False) -> Iterator[Row | MalformedRow]:
    """Yield the cells of `columns` in each row of `file`.

    With `keep_all_rows`, blank rows, repeated headers and totals are rows too, so the result aligns with the input.
    """
    if file.format in HEADER_ROW_FORMATS:
        return validate_rows(file, tabular.read_rows(file, columns, keep_all_rows))
    return validate_rows(file, records.read_rows(file, columns))


def read_table_records(file: InputFile, columns: Sequence[str]) -> Iterator[Record | MalformedRow]:
    """Yield the rows of `file` as dicts with at least those of `columns` that they have. Lists remain lists."""
    if file.format not in HEADER_ROW_FORMATS:
        yield from records.read_records(file, columns)
        return
    for row in tabular.read_rows(file, columns, keep_all_rows=False):
        yield row if isinstance(row, MalformedRow) else Record(row.line, dict(zip(columns, row.cells, strict=True)))
