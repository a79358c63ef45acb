"""Finds the examples on which the student and the teacher disagree."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from stillroom.tasks.examples import Example
from stillroom.tasks.task import Prediction, TrainableTask

MAX_LISTED_DISAGREEMENTS = 20
MAX_QUOTED_CHARACTERS = 300


class _Comparison(NamedTuple):
    example: Example
    teacher: Prediction
    student: Prediction


def find_disagreements(
    task: TrainableTask, examples: Sequence[Example], teacher: list[Prediction], student: list[Prediction]
) -> dict[str, Any]:
    """Return the agreement of the `teacher` and `student` predictions for `task`, and the `examples` that differ most.

    Examples are ordered by the teacher's score. Embeddings of two models are not comparable, so for a bi-encoder they
    are ordered by the difference in similarity, and the agreement is None.
    """
    comparisons = [_Comparison(*row) for row in zip(examples, teacher, student, strict=True)]
    if task.is_bi_encoder:
        agreement = None
        comparisons.sort(key=lambda row: -abs(row.teacher["similarity"] - row.student["similarity"]))
    else:
        agreement = task.compute_agreement(teacher, student)
        comparisons = [row for row in comparisons if _is_disagreement(task, row)]
        comparisons.sort(key=lambda row: -row.teacher.get("score", 0))
    rows = [
        format_quoted_row(task, row.example, {"teacher": row.teacher, "student": row.student})
        for row in comparisons[:MAX_LISTED_DISAGREEMENTS]
    ]
    return {"agreement": agreement, "examples": rows}


def _is_disagreement(task: TrainableTask, comparison: _Comparison) -> bool:
    equal_count, decision_count = task.count_agreement(comparison.teacher, comparison.student)
    return equal_count < decision_count


def format_quoted_row(task: TrainableTask, example: Example, predictions: dict[str, Prediction]) -> dict[str, Any]:
    """Return the start of the text and the label of `example`, and of each of its named `predictions` for `task`."""
    return {
        "text": " | ".join(text[:MAX_QUOTED_CHARACTERS] for text in example.texts),
        "label": "" if example.label is None else task.format_label(example)[:MAX_QUOTED_CHARACTERS],
    } | {name: task.format_prediction(prediction)[:MAX_QUOTED_CHARACTERS] for name, prediction in predictions.items()}
