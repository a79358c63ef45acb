"""Tables whose rows have named fields: JSON, JSON Lines, Parquet and Arrow."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from stillroom.common.errors import UserError
from stillroom.data.cells import flatten_object, format_cell, normalize_column_name
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import (
    MalformedRow,
    Row,
    SkippedRow,
    enumerate_lines,
    format_location,
    match_column_name,
)

MAX_JSON_CHARACTERS = 256_000_000
SAMPLE_RECORD_COUNT = 1000
ARROW_BATCH_SIZE = 256
ARROW_FORMATS = ("parquet", "arrow")
NON_SPACE = re.compile(r"\S")
# Numbers keep their spelling, and strings may contain raw tabs and line breaks.
DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda _: None, strict=False)


class Record(NamedTuple):
    """A row with its values by column name. Nested objects are flattened to dotted names."""

    line: int
    fields: dict[str, Any]


def read_column_names(file: InputFile) -> list[str]:
    """Return the field names in the schema of `file`, or in its first JSON records."""
    if file.format in ARROW_FORMATS:
        return list(read_arrow_schema(file).names)
    sample = list(islice(read_json_records(file), SAMPLE_RECORD_COUNT))
    records = [record for record in sample if isinstance(record, Record)]
    if sample and not records:
        line, reason = sample[0]
        raise UserError(f"{format_location(file, line)}: {reason}")
    return list(dict.fromkeys(name for record in records for name in record.fields))


def read_arrow_schema(file: InputFile) -> pa.Schema:
    """Return the schema of the Parquet or Arrow `file`, with the fields of structs as separate columns."""
    with file.open_seekable() as stream:
        schema = pq.read_schema(stream) if file.format == "parquet" else _open_arrow(stream).schema
    return _flatten_table(schema.empty_table()).schema


def read_records(file: InputFile, columns: Sequence[str]) -> Iterator[Record | MalformedRow]:
    """Yield the records of `file`. Columnar formats load only `columns`."""
    return _read_arrow_records(file, columns) if file.format in ARROW_FORMATS else read_json_records(file)


def read_rows(file: InputFile, columns: Sequence[str]) -> Iterator[Row | MalformedRow]:
    """Yield the values of `columns` in each record of `file`, as text."""
    header = read_column_names(file)
    if not header:
        return
    names = [match_column_name(file, header, name) for name in columns]
    for record in read_records(file, names):
        if isinstance(record, MalformedRow):
            yield record
            continue
        fields = record.fields
        if not all(name in fields for name in names):
            by_key = {normalize_column_name(name): value for name, value in fields.items()}
            fields = {name: by_key[key] for name in names if (key := normalize_column_name(name)) in by_key}
        if fields:
            yield Row(record.line, [format_cell(fields.get(name)) for name in names])
        else:
            yield MalformedRow(record.line, f"it has no {' or '.join(map(repr, names))}")


def read_json_records(file: InputFile) -> Iterator[Record | MalformedRow]:
    """Yield the records of `file`. Its content decides whether it is JSON or JSON Lines, whatever its extension."""
    if _has_record_per_line(file):
        yield from _read_json_lines(file)
        return
    text = file.read_prefix(MAX_JSON_CHARACTERS)
    if len(text) == MAX_JSON_CHARACTERS:
        raise UserError(f"{file.name}: a JSON file may have {MAX_JSON_CHARACTERS:,} characters. Save it as JSON Lines")
    try:
        yield from _parse_json_values(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{format_location(file, error.lineno)}: it is not valid JSON ({error.msg})") from None
    except RecursionError:
        raise UserError(f"{file.name}: its JSON is nested too deeply") from None


def _has_record_per_line(file: InputFile) -> bool:
    first_line, _, remainder = file.read_prefix(1 << 20).strip().partition("\n")
    if first_line.strip() == "{" or first_line.startswith("["):
        return False
    return file.format == "jsonl" or (first_line.rstrip().endswith("}") and remainder.lstrip().startswith("{"))


def _read_json_lines(file: InputFile) -> Iterator[Record | MalformedRow]:
    with file.open_text() as stream:
        for line_number, line in enumerate_lines(file, stream):
            if content := line.strip().lstrip("\ufeff").removesuffix(","):
                try:
                    yield _make_record(line_number, DECODER.decode(content))
                except json.JSONDecodeError as error:
                    yield MalformedRow(line_number, f"it is not valid JSON ({error.msg})")
                except RecursionError:
                    yield MalformedRow(line_number, "its JSON is nested too deeply")


def _parse_json_values(text: str) -> Iterator[Record | MalformedRow]:
    """Parse a list or a sequence of JSON values one item at a time, so that each record has a line number."""
    position, line, is_in_list = 0, 1, False
    while token := NON_SPACE.search(text, position):
        start = token.start()
        line += text.count("\n", position, start)
        if token[0] in (",]" if is_in_list else "["):
            position, is_in_list = start + 1, token[0] != "]"
            continue
        is_first_token = position == 0
        value, position = DECODER.raw_decode(text, start)
        if is_first_token and isinstance(value, dict) and not NON_SPACE.search(text, position):
            yield from _unwrap_records(line, value)
        else:
            yield _make_record(line, value)
        line += text.count("\n", start, position)
    if is_in_list:
        raise json.JSONDecodeError("the list is not closed", text, len(text))


def _unwrap_records(line: int, root: dict[str, Any]) -> Iterator[Record | MalformedRow]:
    """Yield the longest list of objects in an envelope such as {"count": 2, "tickets": [...]}, or else `root`."""
    fields = flatten_object(root)
    lists = {name: value for name, value in fields.items() if isinstance(value, list) and value}
    lists = {name: items for name, items in lists.items() if isinstance(items[0], dict)}
    has_text = any(
        isinstance(value, str) and (value.count(" ") > 10 or name in ("text", "data.text"))
        for name, value in fields.items()
    )
    if has_text or not lists:
        yield Record(line, fields)
        return
    selected = max(lists, key=lambda name: len(lists[name]))
    yield from (_make_record(line, item) for item in lists.pop(selected))
    for name, items in lists.items():
        yield SkippedRow(line, f"the list {name[:40]!r} ({len(items):,} records) is not read, only {selected[:40]!r}")


def _make_record(line: int, value: Any) -> Record | MalformedRow:
    if isinstance(value, dict):
        return Record(line, flatten_object(value))
    return Record(line, {"text": value}) if isinstance(value, str) else MalformedRow(line, "it is not a JSON object")


def _flatten_table(table: pa.Table) -> pa.Table:
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _open_arrow(stream: pa.NativeFile) -> Any:
    is_file_format = stream.read_at(6, 0) == b"ARROW1"
    stream.seek(0)
    return pa.ipc.open_file(stream) if is_file_format else pa.ipc.open_stream(stream)


def _read_arrow_records(file: InputFile, columns: Sequence[str]) -> Iterator[Record]:
    columns = list(dict.fromkeys(columns))
    with file.open_seekable() as stream:
        if file.format == "parquet":
            parquet = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            batches = parquet.iter_batches(ARROW_BATCH_SIZE, columns=columns, use_threads=False)
        elif isinstance(reader := _open_arrow(stream), pa.ipc.RecordBatchFileReader):
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader
        row_number = 1
        for batch in batches:
            for chunk in _flatten_table(pa.table(batch)).select(columns).to_batches(ARROW_BATCH_SIZE):
                yield from map(Record._make, enumerate(chunk.to_pylist(), row_number))
                row_number += chunk.num_rows
