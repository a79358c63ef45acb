"""The subprocess of workbook.py: `workbook_parser.py (dense | streaming) MEMORY_LIMIT < WORKBOOK > JSON`.

It does not import stillroom, so that it starts in a few milliseconds.
"""

import contextlib
import datetime
import io
import json
import resource
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

MAX_ROW_COUNT = 1_048_576

type Sheet = tuple[str, bool, list[tuple[int, list[str]]]]


def parse_dense(stream: io.BytesIO) -> Iterator[Sheet]:
    """Parse any workbook format in `stream` with calamine, which allocates each sheet's bounding rectangle."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    workbook = CalamineWorkbook.from_filelike(stream)
    for metadata in workbook.sheets_metadata:
        if metadata.typ == SheetTypeEnum.WorkSheet:
            sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
            first_row_number = sheet.start[0] + 1 if sheet.start else 1
            rows = _format_rows(enumerate(sheet.to_python(), first_row_number))
            yield metadata.name, metadata.visible == SheetVisibleEnum.Visible, rows


def parse_streaming(stream: io.BytesIO) -> Iterator[Sheet]:
    """Parse the xlsx file in `stream` with openpyxl, which is slower but allocates one row at a time."""
    sys.modules["numpy"] = None  # type: ignore[assignment]  # openpyxl's optional import would exceed the limit.
    from openpyxl import load_workbook
    from openpyxl.cell.cell import ERROR_CODES
    from openpyxl.utils.escape import unescape

    def convert_value(value: Any) -> Any:
        if value is None or value in ERROR_CODES:
            return ""
        return unescape(value) if isinstance(value, str) else value

    def iterate_rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
        sheet.reset_dimensions()  # Otherwise every row is padded to the declared width.
        for row_number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            if row_number > MAX_ROW_COUNT:
                raise ValueError(f"a sheet may have {MAX_ROW_COUNT:,} rows at most")
            if values:
                yield row_number, [convert_value(value) for value in values]

    for sheet in load_workbook(stream, read_only=True, data_only=True, keep_links=False).worksheets:
        yield sheet.title, sheet.sheet_state == "visible", _format_rows(iterate_rows(sheet))


def _format_rows(numbered_rows: Iterable[tuple[int, Sequence[Any]]]) -> list[tuple[int, list[str]]]:
    rows = []
    for row_number, values in numbered_rows:
        cells = [value if isinstance(value, str) else _format_value(value) for value in values]
        if "".join(cells).strip():
            while not cells[-1]:
                cells.pop()
            rows.append((row_number, cells))
    return rows


def _format_value(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # Workbooks store every number as a float.
        return str(int(value))
    return value.isoformat(" ") if isinstance(value, datetime.datetime) else str(value)


def main() -> None:
    """Write the sheets of the workbook on standard input as JSON."""
    mode, memory_limit = sys.argv[1], int(sys.argv[2])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # The inherited limit is lower already.
        resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
    parse_workbook = parse_dense if mode == "dense" else parse_streaming
    # Serializing in memory makes the limit apply to the output too, in which shared strings are repeated.
    sys.stdout.write(json.dumps(list(parse_workbook(io.BytesIO(sys.stdin.buffer.read())))))


if __name__ == "__main__":
    main()
