"""The paired comparison of an old and a new model on the same examples."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from stillroom.report import paired_tests
from stillroom.report.changed_predictions import find_changed_predictions
from stillroom.report.paired_tests import LabelCounts
from stillroom.report.table import LOWER_IS_BETTER_METRICS
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Array, EvaluationResult, Prediction, TrainableTask


def compare_predictions(
    task: TrainableTask, examples: Sequence[Example], old: Sequence[Prediction], new: Sequence[Prediction]
) -> dict[str, Any]:
    """Return `compare_results` and the `changes` for the `old` and `new` predictions on the cleaned `examples`.

    `task` is the new model's.
    """
    results = (task.compute_metrics(examples, old), task.compute_metrics(examples, new))
    changes = find_changed_predictions(task, examples, (old, new), results)
    return compare_results(*results, task.scored_labels) | {"changes": changes}


def compare_results(old: EvaluationResult, new: EvaluationResult, new_labels: Collection[str]) -> dict[str, Any]:
    """Return how `new` differs from `old`, overall and on each label, in a form that can be written as JSON.

    `new_labels` are the labels that the new model can predict. `is_regression` is whether it is significantly worse,
    overall or on any label.
    """
    overall = compare_scores(old, new, np.arange(len(new.per_example_statistics)))
    labels = _compare_labels(old, new, set(new_labels))
    worse_labels = [row["label"] for row in labels if row["regression"]]
    return {
        "metric": new.metric_name,
        "examples": len(new.per_example_statistics),
        **overall,
        "is_regression": overall["verdict"] == "worse" or bool(worse_labels),
        "worse_labels": worse_labels,
        "labels": labels,
    }


def compare_scores(old: EvaluationResult, new: EvaluationResult, indices: Array) -> dict[str, Any]:
    """Return the primary metric of `old` and `new` on the examples at `indices`, and the difference with its interval.

    `verdict` is `better`, `worse` or `inconclusive`.
    """
    low, high = paired_tests.compute_difference_interval(
        lambda sample: new.compute_score(sample) - old.compute_score(sample), indices
    )
    old_score, new_score = old.compute_score(indices), new.compute_score(indices)
    if low <= 0 <= high:
        verdict = "inconclusive"
    else:
        verdict = "better" if (high < 0) == (new.metric_name in LOWER_IS_BETTER_METRICS) else "worse"
    return {
        "old": old_score,
        "new": new_score,
        "difference": new_score - old_score,
        "interval": [low, high],
        "verdict": verdict,
    }


def _compare_labels(old: EvaluationResult, new: EvaluationResult, new_labels: set[str]) -> list[dict[str, Any]]:
    """Return a row per label: the regressions first, and then by ascending difference in F1."""
    labels = sorted({label for pair in old.label_pairs + new.label_pairs for label in pair if label is not None})
    if not labels:
        return []
    old_counts, new_counts = _count_decisions(old, labels), _count_decisions(new, labels)
    columns = zip(
        labels,
        new_counts.true.sum(0).tolist(),
        old_counts.f1.tolist(),
        new_counts.f1.tolist(),
        *(column.tolist() for column in paired_tests.find_label_regressions(old_counts, new_counts)),
        strict=True,
    )
    rows = []
    for label, example_count, old_f1, new_f1, is_collapsed, has_lower_f1, p_value in columns:
        regression = None
        if old_f1 > 0 and label not in new_labels:  # certain, so it needs no test
            regression = "removed"
        elif is_collapsed:
            regression = "collapsed"
        elif has_lower_f1:
            regression = "lower F1"
        rows.append(
            {
                "label": label,
                "examples": example_count,
                "old": old_f1,
                "new": new_f1,
                "difference": new_f1 - old_f1,
                "p_value": p_value,
                "regression": regression,
            }
        )
    return sorted(rows, key=lambda row: (not row["regression"], row["difference"]))


def _count_decisions(result: EvaluationResult, labels: list[str]) -> LabelCounts:
    example_count = len(result.per_example_statistics)
    example_indices = np.repeat(np.arange(example_count), result.label_pair_counts)
    label_ids = {None: -1} | {label: index for index, label in enumerate(labels)}
    id_pairs = [(label_ids[true], label_ids[predicted]) for true, predicted in result.label_pairs]
    true_ids, predicted_ids = np.array(id_pairs, int).reshape(-1, 2).T

    def count_labels(ids: Array) -> sparse.csr_array:
        coordinates = (example_indices[ids >= 0], ids[ids >= 0])
        return sparse.csr_array((np.ones(len(coordinates[0]), int), coordinates), (example_count, len(labels)))

    correct_ids = np.where(true_ids == predicted_ids, true_ids, -1)
    return LabelCounts(count_labels(correct_ids), count_labels(predicted_ids), count_labels(true_ids))
