"""The row types that every reader yields, their shared limits, and column name matching."""

import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from typing import NamedTuple, TextIO

from stillroom.common.errors import UserError
from stillroom.data.cells import normalize_column_name
from stillroom.data.readers.input_file import InputFile

MAX_DOCUMENT_CHARACTERS = 5_000_000
MAX_LINE_CHARACTERS = 8 * MAX_DOCUMENT_CHARACTERS
"""A stored row also has other columns and escape sequences."""
MAX_MALFORMED_COUNT = 10
MAX_MALFORMED_FRACTION = 0.05
LONE_SURROGATE = re.compile("[\ud800-\udfff]")
INVALID_TEXT_REASON = "it is not valid text; if the file has another encoding, set `encoding`"


class Row(NamedTuple):
    """The requested cells of one row or document."""

    line: int
    """The 1-based line where it starts, or its row number in a format without lines."""
    cells: list[str]


class MalformedRow(NamedTuple):
    """Input that is left out, and reported to the user."""

    line: int
    reason: str
    """Must not quote the row, which has not been redacted."""


class SkippedRow(MalformedRow):
    """Well-formed input that is not data, such as a totals row. It does not count toward the malformed-row limit."""


def format_location(file: InputFile, line: int) -> str:
    """Return the name of `file` and the position `line`, for a message."""
    return f"{file.name}, {'row' if file.format in ('excel', 'parquet', 'arrow') else 'line'} {line}"


def make_size_error(file: InputFile, line: int, hint: str = "Split it up") -> UserError:
    """Return the error for an oversized document at `line` of `file`, ending with `hint`."""
    location = format_location(file, line)
    return UserError(f"{location}: a document may have {MAX_DOCUMENT_CHARACTERS:,} characters at most. {hint}")


def enumerate_lines(file: InputFile, stream: TextIO) -> Iterator[tuple[int, str]]:
    """Yield the lines of `stream`, which reads `file`, with 1-based numbers. Check their length and decoding."""
    for line_number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS), ""), 1):
        if len(line) == MAX_LINE_CHARACTERS:
            raise make_size_error(file, line_number)
        if not line.isascii() or "\0" in line:
            file.check_decoded(line, line_number)
        yield line_number, line


def validate_rows(file: InputFile, rows: Iterable[Row | MalformedRow]) -> Iterator[Row | MalformedRow]:
    """Yield the `rows` of `file`. Raise UserError at an oversized row, or if too many rows are malformed."""
    malformed_count, row_count, first_malformed = 0, 0, None
    for row_count, row in enumerate(rows, 1):
        if isinstance(row, Row):
            text = "".join(row.cells)
            if len(text) > MAX_DOCUMENT_CHARACTERS:
                raise make_size_error(file, row.line)
            if has_invalid_characters(text):
                row = MalformedRow(row.line, INVALID_TEXT_REASON)
        if type(row) is MalformedRow:
            malformed_count, first_malformed = malformed_count + 1, first_malformed or row
            if malformed_count > 1000 and malformed_count > row_count / 2:
                break
        yield row
    if first_malformed:
        first_message = f"{format_location(file, first_malformed.line)}: {first_malformed.reason}"
        check_malformed_fraction(malformed_count, row_count, first_message)


def has_invalid_characters(text: str) -> bool:
    """Return whether `text` has undecodable bytes or unpaired surrogate escapes."""
    return not text.isascii() and bool(LONE_SURROGATE.search(text))


def check_malformed_fraction(malformed_count: int, row_count: int, first_message: str) -> None:
    """Raise UserError, citing `first_message`, if `malformed_count` of `row_count` rows exceeds both limits."""
    if malformed_count > max(MAX_MALFORMED_COUNT, MAX_MALFORMED_FRACTION * row_count):
        raise UserError(f"{malformed_count:,} of the {row_count:,} rows read are broken. The first is {first_message}")


def find_column_indices(file: InputFile, header: Sequence[str], name: str) -> list[int]:
    """Return the indices of the column `name` in the `header` of `file`, or raise UserError.

    There are several if adjacent columns repeat the name, as Jira writes a field that has several values.
    """
    keys, key = [normalize_column_name(column) for column in header], normalize_column_name(name)
    indices = [index for index, column in enumerate(header) if column == name]
    indices = indices or [index for index, column_key in enumerate(keys) if column_key == key]
    if not indices:
        similar = get_close_matches(key, keys, 1)
        hint = f" Did you mean {header[keys.index(similar[0])]!r}?" if similar else ""
        raise UserError(f"{file.name} has no column {name!r}.{hint} Its columns: {format_column_names(header)}")
    if indices[-1] - indices[0] >= len(indices):
        raise UserError(f"{file.name} has {len(indices)} columns named {name!r}. Rename all but one")
    # pandas renames repeated columns to NAME.1, NAME.2 and so on.
    while (index := indices[-1] + 1) < len(keys) and keys[index] == f"{key}.{len(indices)}":
        indices.append(index)
    return indices


def match_column_name(file: InputFile, header: Sequence[str], name: str) -> str:
    """Return `name` as the `header` of `file` spells it, or raise UserError."""
    return header[find_column_indices(file, header, name)[0]]


def format_column_names(header: Sequence[str]) -> str:
    """Return the first 40 names of `header`, quoted, for a message."""
    listing = ", ".join(repr(name[:40]) for name in header[:40])
    return f"{listing}, ..." if len(header) > 40 else listing
