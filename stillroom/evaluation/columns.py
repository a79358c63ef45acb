"""Chooses the text, pair and label columns of an evaluation file where the user names none."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from stillroom.common.errors import UserError
from stillroom.data.cells import normalize_column_name
from stillroom.data.readers.header_detection import has_columns
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import Row, format_column_names
from stillroom.data.readers.tables import TABLE_FORMATS, read_table, read_table_columns
from stillroom.evaluation.settings import DataOptions
from stillroom.pipeline.column_detection import SAMPLE_ROWS_PER_TABLE, detect_columns
from stillroom.tasks.label_cells import normalize_spelling, split_cell
from stillroom.tasks.readers.exports.detection import find_export_reader
from stillroom.tasks.readers.tables import DEFAULT_LABEL_COLUMNS
from stillroom.tasks.settings import ExampleSettings
from stillroom.tasks.task import Task, TrainableTask


def resolve_columns(file: InputFile, options: DataOptions, tasks: Sequence[Task]) -> DataOptions:
    """Return `options` with the columns of `file` that the models of `tasks` read. The readers default the rest."""
    if file.format not in TABLE_FORMATS:
        return options
    task, training_columns = tasks[-1], [task.config.text for task in tasks if task.config.text]
    read_export = find_export_reader(file, ExampleSettings())
    header = read_export().header if read_export else read_table_columns(file, options.text or task.config.text or [])
    present_columns = [name for columns in training_columns if has_columns(header, columns) for name in columns]
    text = options.text or list(dict.fromkeys(present_columns)) or None
    if task.output_level == "token" or not header:
        return replace(options, text=text)
    pair = options.pair or _choose_pair_columns(header, tasks)
    if read_export:
        return replace(options, text=text, pair=pair)
    text = text or _choose_text_column(file, header)
    label = options.label
    if text and not label and _requires_label_column(task):
        label = _choose_label_columns(file, header, [*text, *(pair or [])], options.group_columns, tasks)
    return replace(options, text=text, pair=pair, label=label)


def _requires_label_column(task: Task) -> bool:
    return isinstance(task, TrainableTask) and "label_type" in task.dataset_builder.setting_keys


def _choose_pair_columns(header: list[str], tasks: Sequence[Task]) -> list[str] | None:
    task = tasks[-1]
    for columns in (task.config.pair, tasks[0].config.pair, ["pair"]):
        if task.accepts_pair and columns and has_columns(header, columns):
            return columns
    if task.reads_pairs:
        raise UserError(f"The model reads pairs of texts. Set --pair to one of {format_column_names(header)}")
    return None


def _choose_text_column(file: InputFile, header: list[str]) -> list[str] | None:
    if has_columns(header, ["text"]):
        return ["text"]
    text_columns, _ = detect_columns([file])
    if len(text_columns) > 1:
        raise UserError(f"Set --text to the column of {file.name} that holds the text: {format_column_names(header)}")
    return text_columns


def _choose_label_columns(
    file: InputFile, header: list[str], input_columns: list[str], group_columns: list[str], tasks: Sequence[Task]
) -> list[str]:
    """Prefer the usual name, then columns named after the model's outputs, then the column with its labels."""
    input_keys, group_keys = (set(map(normalize_column_name, columns)) for columns in (input_columns, group_columns))
    candidates = [name for name in dict.fromkeys(header) if normalize_column_name(name) not in {"", *input_keys}]
    if defaults := [name for name in candidates if normalize_column_name(name) in DEFAULT_LABEL_COLUMNS]:
        return defaults[:1]
    labels = list(dict.fromkeys(label for task in tasks for label in task.config.labels))
    if has_columns(candidates, labels):
        return labels
    candidates = _find_columns_with_labels(file, candidates, labels) or candidates
    if len(candidates) > 1:
        candidates = [name for name in candidates if normalize_column_name(name) not in group_keys]
    if len(candidates) != 1:
        raise UserError(f"Set --label to the column of {file.name} that holds the label: {format_column_names(header)}")
    return candidates


def _find_columns_with_labels(file: InputFile, columns: list[str], labels: list[str]) -> list[str]:
    """Return those of `columns` in which most sampled cells start with one of `labels`."""
    if len(columns) < 2:
        return []
    known_spellings = set(map(normalize_spelling, labels))
    rows = [row for row in islice(read_table(file, columns), SAMPLE_ROWS_PER_TABLE) if isinstance(row, Row)]
    match_counts = Counter(
        column
        for row in rows
        for column, cell in zip(columns, row.cells, strict=True)
        if any(normalize_spelling(item) in known_spellings for mark in ",;|" for item in split_cell(cell, mark)[:1])
    )
    return [column for column in columns if 2 * match_counts[column] > len(rows)]
