"""Parse CSV and TSV files into rows of cells, and infer their delimiter and quoting."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import filterfalse, islice
from typing import Any, NamedTuple

from stillroom.data.readers.header_detection import (
    SAMPLE_ROW_COUNT,
    find_header_index,
    has_columns,
    is_blank,
    is_text_column_name,
)
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import MAX_DOCUMENT_CHARACTERS, MalformedRow, Row, enumerate_lines, make_size_error

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
SAMPLE_CHARACTERS = 1 << 18
DIALECT_SAMPLE_ROW_COUNT = 500
SINGLE_COLUMN_REGULARITY = 0.3
"""Any file parses as one column, so that reading is chosen only if no delimiter gives a higher regularity."""
EXCEL_DELIMITER_LINE = re.compile(r'"?sep=(.)"?\s')


class _DialectScore(NamedTuple):
    has_expected_header: bool
    regularity: float
    """The fraction of rows that are as wide as the header."""
    width: int


def read_delimited(file: InputFile, required_columns: Sequence[str]) -> Iterator[Row | MalformedRow]:
    """Yield every row of `file`, blank ones included. `required_columns` help to infer the delimiter."""
    csv.field_size_limit(MAX_DOCUMENT_CHARACTERS)
    sample = file.read_prefix(SAMPLE_CHARACTERS)
    declaration = EXCEL_DELIMITER_LINE.match(sample)
    delimiter = declaration[1] if declaration else _infer_delimiter(file, sample, required_columns)
    is_quoted = True
    if delimiter == "\t":  # TSV is often written without quoting, so a cell can start with a literal quote.
        quoted, unquoted = (_score_dialect(file, sample, delimiter, quoting, []) for quoting in (True, False))
        is_quoted = quoted.regularity >= unquoted.regularity
    # Leading spaces are content, which span offsets count, unless the header or a quoted cell is padded too.
    is_padded = f"{delimiter} " in sample.partition("\n")[0] or bool(
        re.search(f'{re.escape(delimiter)} +"[^"]', sample)
    )
    with file.open_text(newline="") as stream:
        lines = enumerate_lines(file, stream)
        if declaration:
            next(lines)
        yield from _parse_lines(file, lines, delimiter, is_quoted, is_padded)


def _parse_lines(
    file: InputFile, lines: Iterator[tuple[int, str]], delimiter: str, is_quoted: bool, is_padded: bool = True
) -> Iterator[Row | MalformedRow]:
    current_lines: list[tuple[int, str]] = []
    retry_lines: deque[tuple[int, str]] = deque()

    def read_line() -> str | None:
        numbered_line = retry_lines.popleft() if retry_lines else next(lines, None)
        if numbered_line is None:
            return None
        current_lines.append(numbered_line)
        return numbered_line[1]

    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    while True:
        try:
            source = iter(read_line, None)
            reader = csv.reader(source, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=is_padded)
            for cells in reader:
                yield Row(current_lines[0][0], cells)
                current_lines.clear()
            return
        except csv.Error as error:
            line_number = current_lines[0][0]
            if "field limit" in str(error):
                raise make_size_error(file, line_number, "Is a closing quote missing?") from None
            yield MalformedRow(line_number, "a quoted cell is not closed, or has an undoubled quote in it")
            retry_lines.extendleft(reversed(current_lines[1:]))  # The unclosed quote consumed valid rows.
            current_lines.clear()


def _infer_delimiter(file: InputFile, sample: str, required_columns: Sequence[str]) -> str:
    def score_delimiter(delimiter: str) -> _DialectScore:
        score = _score_dialect(file, sample, delimiter, True, required_columns)
        if score.width > 1:
            return score
        return score._replace(regularity=SINGLE_COLUMN_REGULARITY if delimiter == NO_DELIMITER else 0)

    return max([NO_DELIMITER, *(delimiter for delimiter in DELIMITERS if delimiter in sample)], key=score_delimiter)


def _score_dialect(
    file: InputFile, sample: str, delimiter: str, is_quoted: bool, required_columns: Sequence[str]
) -> _DialectScore:
    parsed = _parse_lines(file, enumerate(io.StringIO(sample), 1), delimiter, is_quoted)
    rows = list(islice(filterfalse(is_blank, parsed), DIALECT_SAMPLE_ROW_COUNT))
    if not rows:
        return _DialectScore(False, 0, 0)
    header_index = find_header_index(rows[:SAMPLE_ROW_COUNT], required_columns) or 0
    header = rows[header_index]
    if isinstance(header, MalformedRow):
        return _DialectScore(False, 0, 0)
    width = len(header.cells)
    regular_count = sum(isinstance(row, Row) and len(row.cells) == width for row in rows[header_index:])
    if required_columns:
        has_expected_header = has_columns(header.cells, required_columns)
    else:
        has_expected_header = any(map(is_text_column_name, header.cells))
    return _DialectScore(has_expected_header, regular_count / len(rows), width)
