"""Derives the `task` section for tables that have a label column, for `stillroom init`."""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePosixPath

from stillroom.common.errors import UserError
from stillroom.data.cells import normalize_column_name
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import Row
from stillroom.data.readers.tables import TABLE_FORMATS, read_table, read_table_columns
from stillroom.tasks.examples import Example
from stillroom.tasks.settings import TaskSettings
from stillroom.tasks.table_labels import TableLabelParser
from stillroom.tasks.types.sequence_classification import SequenceClassificationTask

MAX_CHECKED_ROWS = 200_000
SPLIT_NAMES = {
    "test": "test",
    "dev": "validation",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
}
PAIR_COLUMNS = (["sentence1", "sentence2"], ["premise", "hypothesis"], ["question1", "question2"], ["text1", "text2"])


@dataclass(frozen=True)
class DetectedTask:
    """A classification task."""

    section: dict[str, str | list[str]]
    """The keys of the recipe's `task`."""
    labelled_fraction: float
    """Of the text in all files, by size."""
    problem: str | None
    """Why the task would not run as it is."""


def detect_task(
    patterns: list[str], files: list[InputFile], text_columns: list[str], label_column: str
) -> DetectedTask:
    """Return the task that predicts `label_column` from `text_columns` in the `files` that `patterns` match."""
    tables = [file for file in files if file.format in TABLE_FORMATS and _has_column(file, label_column)]
    splits = _assign_splits(tables)
    section: dict[str, str | list[str]] = {"kind": SequenceClassificationTask.kind}
    section |= {name: patterns if split == files else [file.name for file in split] for name, split in splits.items()}
    if list(map(normalize_column_name, text_columns)) in PAIR_COLUMNS:
        section |= {"text": text_columns[0], "pair": text_columns[1]}
    else:
        section["text"] = text_columns
    section["label"] = label_column
    rows_per_file = MAX_CHECKED_ROWS // len(splits["train"]) + 1
    rows = (row for file in splits["train"] for row in islice(read_table(file, [label_column]), rows_per_file))
    cells = [row.cells for row in rows if isinstance(row, Row)]
    table_fraction = sum(file.size for file in tables) / max(1, sum(file.size for file in files))
    labelled_fraction = table_fraction * sum(bool(cell.strip()) for [cell] in cells) / max(1, len(cells))
    return DetectedTask(section, labelled_fraction, _check_labels(TaskSettings.model_validate(section), cells))


def _has_column(file: InputFile, name: str) -> bool:
    return normalize_column_name(name) in map(normalize_column_name, read_table_columns(file, [name]))


def _assign_splits(tables: list[InputFile]) -> dict[str, list[InputFile]]:
    """A file with a name such as test.csv or tickets-dev.jsonl is held out, unless no other file remains."""
    splits: dict[str, list[InputFile]] = {"train": []}
    for file in tables:
        words = re.findall("[a-z]+", PurePosixPath(file.name).name.lower())
        splits.setdefault(next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), "train"), []).append(file)
    return splits if splits["train"] else {"train": tables}


def _check_labels(settings: TaskSettings, cells: list[list[str]]) -> str | None:
    """Return the error with which a run would reject the label `cells`, if any."""
    parser, splits = TableLabelParser(settings, None, []), {"train": [Example("", label=row) for row in cells]}
    try:
        parser.parse_splits(splits)
        parser.get_model_labels([example for example in splits["train"] if example.label is not None])
    except UserError as error:
        return str(error)
    return None
