"""`--by`: reads each example's value in a column, and breaks the scores down by it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stillroom.common.errors import UserError
from stillroom.data.cells import format_cell
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.records import Record
from stillroom.data.readers.rows import Row
from stillroom.data.readers.tables import TABLE_FORMATS, read_table, read_table_columns
from stillroom.report.analysis import bootstrap_primary_metric, compute_confidence_interval
from stillroom.report.comparison import compare_scores
from stillroom.tasks.examples import Example, Location
from stillroom.tasks.label_cells import normalize_spelling
from stillroom.tasks.readers.exports.detection import find_export_reader
from stillroom.tasks.readers.squad import read_question_cells
from stillroom.tasks.settings import ExampleSettings
from stillroom.tasks.task import Array, EvaluationResult

MAX_GROUPS = 100
"""Beyond this number, the smallest groups are merged."""
MERGED_GROUP = "(all other values)"
EMPTY_GROUP = "(empty)"


def read_group_values(files: list[InputFile], column: str, rows: Sequence[Example]) -> dict[Location | None, str]:
    """Return the cell of `column` by the location of each of `rows`, which are all the examples in `files`."""
    cells_by_line: dict[tuple[str, int], list[str]] = defaultdict(list)
    for file in files:
        for line, cell in _read_cells(file, column):
            cells_by_line[file.name, line].append(" ".join(cell.split()) or EMPTY_GROUP)
    locations = [row.location for row in rows if row.location]
    example_counts = {(location.file, location.line): location.position + 1 for location in locations}
    for (file_name, line), example_count in example_counts.items():
        cells = cells_by_line[file_name, line]
        if len(set(cells)) <= 1:
            cells_by_line[file_name, line] = (cells[:1] or [EMPTY_GROUP]) * example_count
        elif len(cells) != example_count:
            raise UserError(
                f"--by cannot match the {len(cells):,} records on line {line} of {file_name} to its "
                f"{example_count:,} examples. Save the file with one record on each line"
            )
    return {location: cells_by_line[location.file, location.line][location.position] for location in locations}


def _read_cells(file: InputFile, column: str) -> Iterator[tuple[int, str]]:
    if file.format not in TABLE_FORMATS:
        raise UserError(f"--by names a column, but {file.name} is read as {file.format}, which has none")
    if read_export := find_export_reader(file, ExampleSettings()):
        export = read_export()
        [name] = export.resolve_columns([column])
        yield from ((row.line, format_cell(row.fields.get(name))) for row in export.records if isinstance(row, Record))
    elif "paragraphs" in (header := read_table_columns(file)):
        yield from read_question_cells(file, column, header)
    else:
        yield from ((row.line, row.cells[0]) for row in read_table(file, [column]) if isinstance(row, Row))


def score_groups(values: list[str], results: Sequence[EvaluationResult]) -> list[dict[str, Any]]:
    """Return a row for each distinct one of the examples' `values`, the most frequent first.

    As labels are, values that differ only in letter case or typography are merged.
    With one of `results`, a row has its `score` and `interval`. With two, it has the entries of `compare_scores`.
    """
    spellings = {normalize_spelling(value): value for value, _ in reversed(Counter(values).most_common())}
    merged_values = {value: spellings[normalize_spelling(value)] for value in set(values)}
    values = [merged_values[value] for value in values]
    named_values = {value for value, _ in Counter(values).most_common(MAX_GROUPS)}
    indices_by_value: dict[str, list[int]] = defaultdict(list)
    for index, value in enumerate(values):
        indices_by_value[value if value in named_values else MERGED_GROUP].append(index)
    rows = [
        {"value": value, "examples": len(indices)} | _score_group(np.array(indices), results)
        for value, indices in indices_by_value.items()
    ]
    return sorted(rows, key=lambda row: (row["value"] == MERGED_GROUP, -row["examples"], row["value"]))


def _score_group(indices: Array, results: Sequence[EvaluationResult]) -> dict[str, Any]:
    result = results[-1]
    if len(results) == 2:
        return compare_scores(results[0], result, indices)
    samples = bootstrap_primary_metric(replace(result, per_example_statistics=result.per_example_statistics[indices]))
    return {"score": result.compute_score(indices), "interval": compute_confidence_interval(samples)}
