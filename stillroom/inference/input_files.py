"""Reads the input files of `stillroom predict`."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from stillroom.common.errors import UserError
from stillroom.common.output_file import is_same_file
from stillroom.data.cells import normalize_column_name
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.readers.discovery import find_files
from stillroom.data.readers.documents import read_documents, resolve_text_columns
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.records import read_arrow_schema
from stillroom.data.readers.rows import MalformedRow, match_column_name
from stillroom.data.readers.settings import InputSettings
from stillroom.data.readers.tables import TABLE_FORMATS, read_table_columns
from stillroom.inference.prediction_rows import ColumnSelection, InputItem, Record
from stillroom.inference.prediction_writers import PredictionWriter
from stillroom.inference.private_keys import redact_private_keys
from stillroom.inference.records import join_cells
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Task
from stillroom.tasks.types import TASK_REGISTRY

PREDICTION_KEYS = [task.prediction_keys for classes in TASK_REGISTRY.values() for task in classes.values()]
OUTPUT_KEYS = {"line", "file", "text", "pair", "error", "scores"}.union(*PREDICTION_KEYS)
RESTORABLE_TYPE_TESTS = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_boolean,
    pa.types.is_date,
    pa.types.is_timestamp,
)
"""The Arrow types whose values can be parsed back from the text that the readers return."""


def find_input_files(patterns: list[str], encoding: str | None, output: str | None) -> list[InputFile]:
    """Return the files that `patterns` match, to be decoded with `encoding`.

    A directory or a glob does not match `output`, by default standard output, if that file is empty or holds earlier
    predictions, so that the same command can be repeated.
    Any other match stays an input, which the caller must not overwrite.
    """
    files = []
    for pattern in patterns:
        matches = find_files(pattern).files
        files += [file for file in matches if file.name == pattern or not _is_earlier_output(file, output)]
    if not files:
        raise UserError(f"{', '.join(patterns)} matches no file except the output")
    return [file.with_options(None, encoding) for file in files]


def _is_earlier_output(file: InputFile, output: str | None) -> bool:
    output_file = Path(output).expanduser() if output else sys.stdout
    if not (file.location.uri == output or is_same_file(Path(file.location.uri), output_file)):
        return False
    if file.size == 0:
        return True
    try:
        header = set(read_table_columns(file)) if file.format in TABLE_FORMATS else set()
    except UserError:
        return False
    # JSON Lines omits the keys that a row does not have, and the other formats always have an `error` column.
    common_keys = {"line", "text"} if file.format in ("json", "jsonl") else {"line", "text", "error"}
    return any(header >= common_keys | {keys[0]} | ({"score"} & set(keys)) for keys in PREDICTION_KEYS)


def keep_column_types(writer: PredictionWriter, files: list[InputFile], columns: ColumnSelection) -> PredictionWriter:
    """Return a `writer` in which each kept one of `columns` has the numeric or date type that it has in all `files`."""
    if writer.output_format != "parquet" or not columns.keep or any(file.format != "parquet" for file in files):
        return writer
    types: dict[str, set[pa.DataType]] = {name: set() for name in columns.keep}
    for file in files:
        schema = read_arrow_schema(file)
        for name, found_types in types.items():
            found_types.add(schema.field(match_column_name(file, schema.names, name)).type)
    return replace(
        writer,
        column_types={
            _get_kept_key(name): column_type
            for name, (column_type, *others) in types.items()
            if not others and any(is_type(column_type) for is_type in RESTORABLE_TYPE_TESTS)
        },
    )


def _get_kept_key(column: str) -> str:
    return f"input_{column}" if column in OUTPUT_KEYS else column


def read_input_items(
    files: list[InputFile], task: Task, cleaner: Cleaner | None, columns: ColumnSelection
) -> Iterator[InputItem]:
    """Yield an item for `task` from `columns` of each row of `files`. `cleaner` finds keys that span several rows."""
    for file in files:
        yield from read_file_items(file, task, cleaner, columns, includes_file_name=len(files) > 1)


def read_file_items(
    file: InputFile, task: Task, cleaner: Cleaner | None, columns: ColumnSelection, includes_file_name: bool
) -> Iterator[InputItem]:
    """Like `read_input_items` with `task`, `cleaner` and `columns`, for one `file`.

    With `includes_file_name`, each row has a `file` field.
    """
    items = _read_items(file, task, cleaner, columns)
    return (({"file": file.name} | row, model_input) for row, model_input in items) if includes_file_name else items


def _read_items(file: InputFile, task: Task, cleaner: Cleaner | None, columns: ColumnSelection) -> Iterator[InputItem]:
    if not columns.is_specified and (examples := task.read_input_file(file)) is not None:
        return _convert_examples(examples, task.text_key)
    if file.format not in TABLE_FORMATS:
        if columns.is_specified:
            raise UserError(f"{file.name} is read as {file.format}, which has no columns")
        items = _read_row_items(file, ["text"], [], [])
        # The offsets of predicted spans refer to the model input, which must therefore equal the output row's text.
        if file.format == "text" and cleaner and task.output_level != "token":
            return redact_private_keys(items, cleaner)
        return items
    default_text, default_pair = task.input_columns
    text_columns = columns.text or _choose_text_columns(file, default_text or [])
    return _read_row_items(file, text_columns, columns.pair or default_pair or [], columns.keep)


def _choose_text_columns(file: InputFile, training_columns: list[str]) -> list[str]:
    """Return `training_columns` if `file` has them all, and otherwise the file's detected text column."""
    header = set(map(normalize_column_name, read_table_columns(file, training_columns)))
    if training_columns and header.issuperset(map(normalize_column_name, training_columns)):
        return training_columns
    return resolve_text_columns(file, None)


def _convert_examples(examples: Iterator[Example | MalformedRow], text_key: str) -> Iterator[InputItem]:
    for example in examples:
        if isinstance(example, MalformedRow):
            yield {text_key: None, "error": f"Line {example.line}: {example.reason}"}, None
        else:
            yield {text_key: example.text}, example._replace(label=None)


def _read_row_items(
    file: InputFile, text_columns: list[str], pair_columns: list[str], kept_columns: list[str]
) -> Iterator[InputItem]:
    settings = InputSettings(
        files=[file.name],
        text=[*text_columns, *pair_columns, *kept_columns] or None,
        document="line" if file.format == "text" else None,
    )
    kept_keys = list(map(_get_kept_key, kept_columns))
    text_keys = ["text", "pair"] if pair_columns else ["text"]
    pair_start, kept_start = len(text_columns), len(text_columns) + len(pair_columns)
    _, rows = read_documents(file, settings, keep_all_rows=True, split_short_files=True)
    for row in rows:
        if isinstance(row, MalformedRow):
            yield {"line": row.line, **dict.fromkeys(kept_keys + text_keys), "error": row.reason}, None
            continue
        fields: Record = {"line": row.line}
        if kept_keys:
            fields.update(zip(kept_keys, row.cells[kept_start:], strict=True))
        example = Example(join_cells(row.cells[:pair_start]))
        fields["text"] = str(example.text)
        if pair_columns:
            example = Example(example.text, join_cells(row.cells[pair_start:kept_start]))
            fields["pair"] = str(example.pair)
        yield fields, example
