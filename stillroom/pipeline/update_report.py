"""The part of an update's report that compares its model with the one that the earlier run deployed."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stillroom.report.comparison import compare_predictions, compare_scores
from stillroom.report.comparison_findings import build_paired_findings
from stillroom.report.findings import ROLE_DESCRIPTIONS, Finding, Severity, format_count, join_first_names, quote_label
from stillroom.report.table import format_metric
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Prediction, TrainableTask

PART_DESCRIPTIONS = {"earlier": "earlier test example", "new": "new test example"}
MIN_STUDENT_RETENTION = 0.95


def compare_update(
    task: TrainableTask,
    examples: Sequence[Example],
    earlier_count: int,
    predictions: tuple[Sequence[Prediction], Sequence[Prediction]],
    deployed_labels: Sequence[str],
) -> dict[str, Any]:
    """Return the `task.update` entry of report.json.

    Args:
        task: The updated model's task.
        examples: The test examples.
        earlier_count: The number of examples at their start that the earlier run also tested on.
        predictions: The predictions of the deployed and of the updated model.
        deployed_labels: The labels that the deployed model can predict.
    """
    comparison = compare_predictions(task, examples, *predictions)
    parts = {"earlier": slice(earlier_count), "new": slice(earlier_count, None)}
    rows, known_labels = {row["label"]: row for row in comparison["labels"]}, set(deployed_labels)
    return {
        "comparison": comparison,
        "parts": {
            name: _compare_part(task, examples[part], [model_predictions[part] for model_predictions in predictions])
            for name, part in parts.items()
            if examples[part]
        },
        "new_labels": [
            {"label": label, "examples": rows[label]["examples"], "f1": rows[label]["new"]}
            if label in rows
            else {"label": label, "examples": 0, "f1": 0.0}
            for label in task.scored_labels
            if label not in known_labels
        ],
    }


def _compare_part(
    task: TrainableTask, examples: Sequence[Example], predictions: list[Sequence[Prediction]]
) -> dict[str, Any]:
    old, new = (task.compute_metrics(examples, model_predictions) for model_predictions in predictions)
    return {"examples": len(examples), **compare_scores(old, new, np.arange(len(new.per_example_statistics)))}


def build_update_findings(update: dict[str, Any]) -> Iterator[Finding]:
    """Describe `update`, the result of `compare_update`."""
    metric = update["comparison"]["metric"]
    yield from build_paired_findings(update["comparison"], ROLE_DESCRIPTIONS["deployed"], "the updated model")
    if len(update["parts"]) > 1:
        changes = [
            f"from {format_metric(metric, part['old'])} to {format_metric(metric, part['new'])} on "
            f"{format_count(part['examples'], PART_DESCRIPTIONS[name])}"
            + (", which is significantly worse" if part["verdict"] == "worse" else "")
            for name, part in update["parts"].items()
        ]
        is_worse = any(part["verdict"] == "worse" for part in update["parts"].values())
        severity = Severity.REGRESSION if is_worse else Severity.INFORMATION
        yield Finding(severity, f"it goes {', and '.join(changes)}.")
    if rows := sorted(update["new_labels"], key=lambda row: row["f1"]):
        scores = (
            f"{quote_label(row['label'])} {row['f1']:.0%} ({format_count(row['examples'], 'test example')})"
            if row["examples"]
            else f"{quote_label(row['label'])} is not tested"
            for row in rows
        )
        severity = Severity.INFORMATION if rows[0]["f1"] > 0 else Severity.CAVEAT
        text = f"the update adds {format_count(len(rows), 'label')}."
        yield Finding(severity, text, f"F1: {join_first_names(scores, len(rows))}.")


def build_continued_student_findings(teacher_score: float, student_score: float) -> Iterator[Finding]:
    """Warn if `student_score` has fallen behind `teacher_score`: no quality floor applies to a continued student."""
    if teacher_score > 0 and (retention := student_score / teacher_score) < MIN_STUDENT_RETENTION:
        text = (
            f"the student continues the earlier one, and keeps only {retention:.1%} of the teacher's score. "
            "To train a new one of the size that the task now needs, set distill.student.retention."
        )
        yield Finding(Severity.CAVEAT, text)
