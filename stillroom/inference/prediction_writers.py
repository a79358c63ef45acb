"""Serializes the rows of `stillroom predict` as JSON Lines, CSV, TSV, Parquet or an Excel workbook."""

import bz2
import codecs
import csv
import gzip
import lzma
import math
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import batched, chain
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from stillroom.common.errors import UserError
from stillroom.inference.prediction_rows import Record

FORMAT_BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".xlsx": "xlsx",
}
COMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
UNSUPPORTED_SUFFIX_PATTERN = re.compile(
    r"\.(xls[bm]?|ods|arrow|feather|orc|avro|np[yz]|pkl|h5|db|sqlite|xml|html?|pdf|ya?ml|zip|zst|lz4|tar|tgz|7z)"
)
"""Suffixes of formats that are not written. Any other unknown suffix gets JSON Lines."""
FORMULA_PATTERN = re.compile(r"\s*(?![-+][\d.]+\Z)[-+=@\t\r\uff0b\uff0d\uff1d\uff20]")
"""Matches text that a spreadsheet would evaluate, including the full-width forms of the operators."""
PARQUET_ROW_GROUP_SIZE = 8192
MAX_XLSX_ROWS = 1_048_576
MAX_XLSX_CELL_CHARACTERS = 32_767
TRUNCATABLE_COLUMNS = ("text", "pair", "question")
"""Columns that only repeat the input, which a workbook may therefore shorten."""
OUTPUT_FORMATS = ("jsonl", "csv", "tsv", "parquet", "xlsx")


@dataclass(frozen=True)
class PredictionWriter:
    """Serializes rows in `output_format`."""

    output_format: str
    compressor: Callable[..., Any] | None = None
    column_types: dict[str, Any] = field(default_factory=dict)
    """In Parquet, the Arrow types to which the text of these columns is converted."""

    def __call__(self, rows: Iterable[Record], stream: BinaryIO, prediction_keys: list[str]) -> None:
        """Write `rows` to `stream`. A table has a column for each of `prediction_keys`."""
        with self.compressor(stream, "wb") if self.compressor else nullcontext(stream) as output_stream:
            if self.output_format == "jsonl":
                options = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY
                output_stream.writelines(orjson.dumps(row, option=options) for row in rows)
                return
            self.write_table(*_convert_to_table(rows, prediction_keys), output_stream)

    def write_table(self, header: list[str], cells: Iterator[list[Any]], stream: BinaryIO) -> None:
        """Write `header` and each row of `cells` to `stream`. `output_format` must be that of a table."""
        if self.output_format == "parquet":
            _write_parquet(header, cells, stream, self.column_types)
        elif self.output_format == "xlsx":
            _write_workbook(header, cells, stream)
        else:
            _write_delimited(header, cells, stream, "\t" if self.output_format == "tsv" else ",")


def select_writer(output_path: Path | None, requested_format: str | None) -> PredictionWriter:
    """Return the writer for `requested_format`.

    Without a `requested_format`, the suffix of `output_path` selects it. A further suffix selects a compression.
    """
    if requested_format and requested_format not in OUTPUT_FORMATS:
        raise UserError(f"The format must be one of {', '.join(OUTPUT_FORMATS)}, got {requested_format!r}")
    name = Path(output_path.name.lower() if output_path else "")
    compressor = COMPRESSORS.get(name.suffix)
    suffix = Path(name.stem).suffix if compressor else name.suffix
    if UNSUPPORTED_SUFFIX_PATTERN.fullmatch(suffix) and not requested_format:
        raise UserError(
            f"{output_path}: predictions cannot be written as {suffix}. Use .jsonl, .csv, .tsv, .parquet or .xlsx"
        )
    output_format = requested_format or FORMAT_BY_SUFFIX.get(suffix, "jsonl")
    is_binary = output_format in ("parquet", "xlsx")
    if is_binary and compressor:
        raise UserError(f"{output_path}: a {output_format} file is already compressed. Remove {name.suffix}")
    if is_binary and output_path is None and sys.stdout.isatty():
        raise UserError(f"--format {output_format} is binary, so it needs --output")
    return PredictionWriter(output_format, compressor)


def _convert_to_table(rows: Iterable[Record], prediction_keys: list[str]) -> tuple[list[str], Iterator[list[Any]]]:
    """Return the header, which is the first row's input fields, `prediction_keys` and `error`, and each row's cells."""
    remaining_rows, output_keys = iter(rows), [*prediction_keys, "error"]
    first_row = next(remaining_rows, None)
    header = [key for key in first_row or ["text"] if key not in output_keys] + output_keys
    all_rows = chain([first_row] if first_row else [], remaining_rows)
    return header, ([row.get(key) for key in header] for row in all_rows)


def _serialize_nested(value: Any) -> str | int | float | None:
    if value is None or isinstance(value, str | int | float):
        return value
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY).decode()


def _write_delimited(header: list[str], rows: Iterator[list[Any]], stream: BinaryIO, delimiter: str) -> None:
    writer = csv.writer(codecs.getwriter("utf-8")(stream), delimiter=delimiter)
    for cells in chain([header], rows):
        writer.writerow([_escape_formula(cell) if isinstance(cell, str) else _serialize_nested(cell) for cell in cells])


def _escape_formula(text: str) -> str:
    return f"'{text}" if FORMULA_PATTERN.match(text) else text


def _write_parquet(
    header: list[str], rows: Iterator[list[Any]], stream: BinaryIO, column_types: dict[str, Any]
) -> None:
    """Spill the row groups to disk first: a column's type is known only once it has had a non-empty value."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with tempfile.TemporaryFile() as spill_file:
        schemas = []
        for row_group in batched(rows, PARQUET_ROW_GROUP_SIZE):
            columns = zip(header, zip(*row_group, strict=True), strict=True)
            table = pa.table([_build_array(values, column_types.get(name)) for name, values in columns], names=header)
            with pa.ipc.new_stream(spill_file, table.schema) as spill_writer:
                spill_writer.write_table(table)
            schemas.append(table.schema)
        untyped_schema = pa.schema([(name, pa.null()) for name in header])
        fields = pa.unify_schemas([untyped_schema, *schemas], promote_options="permissive")
        schema = pa.schema([column.with_type(pa.string()) if column.type == pa.null() else column for column in fields])
        spill_file.seek(0)
        with pq.ParquetWriter(stream, schema) as writer:
            for _ in schemas:
                writer.write_table(pa.ipc.open_stream(spill_file).read_all().cast(schema))


def _build_array(values: tuple[Any, ...], column_type: Any) -> Any:
    import pyarrow as pa

    if column_type is not None:
        return pa.array([value or None for value in values], pa.string()).cast(column_type)
    if dict in set(map(type, values)):  # the keys, such as the top labels, differ by row, so there is no struct type
        return pa.array([_serialize_nested(value) if isinstance(value, dict) else value for value in values])
    return pa.array(values)


def _write_workbook(header: list[str], rows: Iterator[list[Any]], stream: BinaryIO) -> None:
    import xlsxwriter

    truncated_count = 0
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        xlsxwriter.Workbook(stream, {"constant_memory": True, "tmpdir": temporary_directory}) as workbook,
    ):
        workbook.use_zip64()
        sheet = workbook.add_worksheet("predictions")
        for row_index, cells in enumerate(chain([header], rows)):
            if row_index == MAX_XLSX_ROWS:
                raise UserError(f"A workbook holds at most {MAX_XLSX_ROWS - 1:,} predictions. Write .csv or .parquet")
            for column_index, value in enumerate(map(_serialize_nested, cells)):
                if isinstance(value, str):
                    text = _fit_workbook_cell(value, header[column_index], row_index)
                    truncated_count += text != value
                    sheet.write_string(row_index, column_index, text)  # `write` would create formulas and links
                elif value is not None and math.isfinite(value):
                    sheet.write_number(row_index, column_index, value)
    if truncated_count:
        print(
            f"{truncated_count:,} input texts are shortened in the workbook, whose cells hold at most "
            f"{MAX_XLSX_CELL_CHARACTERS:,} characters. This does not affect their predictions.",
            file=sys.stderr,
        )


def _fit_workbook_cell(text: str, column_name: str, row_index: int) -> str:
    code_units = text.encode("utf-16-le")  # Excel's limit counts UTF-16 code units
    if len(code_units) <= 2 * MAX_XLSX_CELL_CHARACTERS:
        return text
    if column_name not in TRUNCATABLE_COLUMNS:
        raise UserError(
            f"`{column_name}` of row {row_index:,} exceeds the {MAX_XLSX_CELL_CHARACTERS:,} characters of a workbook "
            "cell. Write .csv or .parquet"
        )
    return code_units[: 2 * (MAX_XLSX_CELL_CHARACTERS - 1)].decode("utf-16-le", "ignore") + "…"
