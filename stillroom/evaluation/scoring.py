"""Runs one or two models on the same examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from stillroom.common.progress import track_progress
from stillroom.data.readers.input_file import InputFile
from stillroom.evaluation.dataset import LabelledFiles, read_plain_texts, select_model_columns
from stillroom.evaluation.groups import EMPTY_GROUP, read_group_values
from stillroom.evaluation.language_models import score_language_model
from stillroom.evaluation.quoting import RedactingFormatter, find_changed_scores, select_cleaner
from stillroom.evaluation.settings import DataOptions
from stillroom.inference.predictor import Predictor
from stillroom.report.changed_predictions import find_changed_predictions
from stillroom.tasks.examples import Example
from stillroom.tasks.task import EvaluationResult, TrainableTask


@dataclass(frozen=True)
class ScoredModels:
    """The outcome of running the models."""

    inputs: list[list[Example]]
    """For each model, the examples as it received them."""
    results: list[EvaluationResult]
    """One for each model."""
    group_values: dict[str, list[str]]
    """For each column of `--by`, the value of each row of the results' statistics."""
    changes: dict[str, Any] | None
    """The changed predictions, if there are two models."""
    notes: list[str]


def score_labelled_examples(
    predictors: Sequence[Predictor], files: list[InputFile], options: DataOptions, has_explicit_text: bool
) -> ScoredModels:
    """Score `predictors` on the labels in `files`, which `options` describe.

    Each model cleans the texts itself. Unless the user chose the text columns (`has_explicit_text`), each model also
    reads only those that it was trained on.
    """
    tasks, cleaner = [cast(TrainableTask, predictor.task) for predictor in predictors], select_cleaner(predictors)
    labelled_files = LabelledFiles.from_options(options, tasks, cleaner)
    examples = labelled_files.select_examples(tasks[-1])
    group_values = _read_groups(files, options, labelled_files.rows, examples)
    inputs, predictions = [], []
    for index, predictor in enumerate(predictors):
        read_columns, model_columns = options.text or [], None if has_explicit_text else predictor.task.config.text
        inputs.append([select_model_columns(row._replace(label=None), read_columns, model_columns) for row in examples])
        predictions.append(list(track_progress(predictor.stream(inputs[-1]), _get_activity(index))))
    results = [tasks[-1].compute_metrics(examples, model_predictions) for model_predictions in predictions]
    if indices := results[-1].first_example_indices:
        group_values = {column: [values[index] for index in indices] for column, values in group_values.items()}
    changes = None
    if len(predictors) == 2:
        format_row = RedactingFormatter(replace(predictors[-1], cleaner=cleaner))
        changes = find_changed_predictions(
            tasks[-1], examples, (predictions[0], predictions[1]), (results[0], results[1]), format_row
        )
    return ScoredModels(inputs, results, group_values, changes, labelled_files.notes)


def score_plain_texts(predictors: Sequence[Predictor], files: list[InputFile], options: DataOptions) -> ScoredModels:
    """Score the language models `predictors` on the documents in `files`, which `options` describe."""
    examples, notes = read_plain_texts(options, select_cleaner(predictors))
    group_values = _read_groups(files, options, examples, examples)
    results = [
        score_language_model(predictor, track_progress((example.text for example in examples), _get_activity(index)))
        for index, predictor in enumerate(predictors)
    ]
    changes = find_changed_scores(examples, *results) if len(results) == 2 else None
    return ScoredModels([examples] * len(predictors), results, group_values, changes, notes)


def _get_activity(model_index: int) -> str:
    return "evaluate the new model" if model_index else "evaluate"


def _read_groups(
    files: list[InputFile], options: DataOptions, rows: list[Example], examples: list[Example]
) -> dict[str, list[str]]:
    values_by_column = {column: read_group_values(files, column, rows) for column in options.group_columns}
    return {
        column: [values.get(example.location, EMPTY_GROUP) for example in examples]
        for column, values in values_by_column.items()
    }
