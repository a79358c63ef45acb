"""Finds the examples on which a new model's prediction differs from an old model's."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stillroom.report.disagreements import format_quoted_row
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Array, EvaluationResult, Prediction, TrainableTask

MAX_LISTED_CHANGES = 500
"""The limit for each of `EFFECTS`."""
EFFECTS = ("broken", "fixed", "changed")
"""Correct before and wrong now; wrong before and correct now; and any other change."""

type RowFormatter = Callable[[TrainableTask, Example, dict[str, Prediction]], dict[str, Any]]


def find_changed_predictions(
    task: TrainableTask,
    examples: Sequence[Example],
    predictions: tuple[Sequence[Prediction], Sequence[Prediction]],
    results: tuple[EvaluationResult, EvaluationResult],
    format_row: RowFormatter = format_quoted_row,
) -> dict[str, Any]:
    """Return the number of changed predictions, in total and for each of `EFFECTS`, and the most notable ones.

    Args:
        task: The task of both models.
        examples: The labelled examples.
        predictions: The old and the new model's predictions for `examples`.
        results: The scores of `predictions`.
        format_row: Quotes an example and its predictions. The default is for examples that are already redacted.
    """
    old, new = predictions
    was_correct, is_correct = (_get_correctness(result, len(examples)) for result in results)
    if task.is_bi_encoder and was_correct.any() | is_correct.any():  # two models' embeddings are not comparable
        changed_indices = np.flatnonzero(was_correct != is_correct).tolist()
    else:
        changed_indices = [index for index in range(len(examples)) if _has_changed(task, old[index], new[index])]
    changed_indices.sort(key=lambda index: -_get_priority(old[index], new[index]))
    effects = np.select([was_correct & ~is_correct, ~was_correct & is_correct], EFFECTS[:2], EFFECTS[2]).tolist()
    rows = []
    for effect in EFFECTS:
        for index in [index for index in changed_indices if effects[index] == effect][:MAX_LISTED_CHANGES]:
            rows.append({"effect": effect} | format_row(task, examples[index], {"old": old[index], "new": new[index]}))
    counts = Counter(effects[index] for index in changed_indices)
    return {"count": len(changed_indices), "broken": counts["broken"], "fixed": counts["fixed"], "examples": rows}


def _get_correctness(result: EvaluationResult, example_count: int) -> Array:
    """No prediction of a number counts as correct."""
    for flags in (result.is_correct, result.per_example_statistics):
        if flags is not None and flags.dtype == bool and flags.shape == (example_count,):
            return flags
    return np.zeros(example_count, bool)


def _has_changed(task: TrainableTask, old: Prediction, new: Prediction) -> bool:
    if task.is_bi_encoder:
        return task.format_prediction(old) != task.format_prediction(new)
    equal_count, decision_count = task.count_agreement(old, new)
    return bool(equal_count < decision_count)


def _get_priority(old: Prediction, new: Prediction) -> float:
    """Return the size of the change in a predicted number, or else the new model's confidence."""
    if key := next((key for key in ("similarity", "value") if key in new), None):
        return float(np.abs(np.subtract(new[key], old[key])).max())
    return float(new.get("score", 0))
