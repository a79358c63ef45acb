"""Converts a record with the training columns, such as {"title": ..., "body": ...}, to an example."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stillroom.common.errors import UserError
from stillroom.data.cells import flatten_object, format_cell, normalize_column_name
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Task


class JoinedCells(str):
    """The text of several columns. As in training, its `cells` are cleaned separately and then joined."""

    cells: Sequence[str]


def join_cells(cells: Sequence[str]) -> str:
    """Return the non-empty `cells` as one text."""
    if len(cells) == 1:
        return cells[0]
    text = JoinedCells("\n\n".join(filter(None, cells)))
    text.cells = cells
    return text


def convert_record(task: Task, record: Mapping[str, Any]) -> Example:
    """Return the input of `task` in `record`, or raise `UserError`. Names and values are read as a file's are."""
    example = task.parse_record(record) or _select_columns(task, record)
    return example._replace(prompt_name=record.get("prompt_name", example.prompt_name))


def _select_columns(task: Task, record: Mapping[str, Any]) -> Example:
    fields = flatten_object(record)
    text_columns, pair_columns = task.config.text or ["text"], task.config.pair or []
    text, pair = _read_columns(fields, text_columns), _read_columns(fields, pair_columns)
    if text is not None and pair is not None:
        return Example(text, pair)
    if "question" in record and "context" in record and set(text_columns) <= {"text", "question"}:
        return Example(record["question"], record["context"])
    if text is not None and (not pair_columns or task.is_bi_encoder):
        return Example(text, record.get("pair") if text_columns == ["text"] else None)
    if pair is not None and task.is_bi_encoder:
        return Example(pair, prompt_name=task.pair_prompt_names[1])
    if "text" in record:
        return Example(record["text"], record.get("pair"))
    default_text, default_pair = task.input_columns
    expected_columns = [*(default_text or text_columns), *(default_pair or [])]
    missing_columns = [name for name in expected_columns if _read_columns(fields, [name]) is None]
    raise UserError(
        f"The record has no {' or '.join(map(repr, missing_columns))}. "
        f"This model reads the columns {', '.join(map(repr, expected_columns))}"
    )


def _read_columns(fields: Mapping[str, Any], columns: list[str]) -> str | None:
    """Return the joined text of `columns`, or None if one is absent. Among several columns, a null value is empty."""
    if not all(name in fields for name in columns):
        by_key = {normalize_column_name(str(name)): value for name, value in fields.items()}
        if not all(normalize_column_name(name) in by_key for name in columns):
            return None
        fields = {name: by_key[normalize_column_name(name)] for name in columns}
    values = [_convert_value(fields[name]) for name in columns]
    return None if values in ([], [None]) else join_cells([format_cell(value) for value in values])


def _convert_value(value: Any) -> Any:
    """A data frame holds a list as an array, and a missing value as NaN or NaT, which differ from themselves."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    return None if value != value else value
