"""Writes the rows of a `labels` command in the format that the output's suffix selects."""

from collections.abc import Collection
from pathlib import Path

import orjson

from stillroom.common.errors import UserError
from stillroom.common.output_file import open_output_file
from stillroom.inference.prediction_rows import Record
from stillroom.inference.prediction_writers import select_writer

SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl", ".json")


def check_suffix(path: Path) -> None:
    """Raise `UserError` unless `write_rows` can write `path`."""
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"--output is {path}, but it must end in one of {', '.join(SUFFIXES)}")


def write_rows(path: Path, columns: Collection[str], rows: list[Record]) -> None:
    """Atomically write `rows` to `path`. A table has the header `columns`, and no cell of it is a formula."""
    suffix = path.suffix.lower()
    with open_output_file(path) as stream:
        if suffix == ".json":
            stream.write(orjson.dumps(rows, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
        elif suffix == ".jsonl":
            stream.writelines(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)
        else:
            cells = ([row.get(column) for column in columns] for row in rows)
            select_writer(path, None).write_table(list(columns), cells, stream)
