"""Bootstrap confidence intervals, per-label metrics and confusions."""

from collections import Counter
from typing import Any

import numpy as np

from stillroom.tasks.metrics import compute_label_metrics
from stillroom.tasks.task import Array, EvaluationResult

BOOTSTRAP_SAMPLE_COUNT = 1000
MAX_CONFUSIONS = 15
CALIBRATION_BIN_COUNT = 10


def bootstrap_primary_metric(result: EvaluationResult) -> Array:
    """Return the primary metric of `result` on bootstrap samples. The seed is fixed, so models' samples are paired."""
    rng, statistics = np.random.default_rng(0), result.per_example_statistics
    index_samples = (rng.integers(len(statistics), size=len(statistics)) for _ in range(BOOTSTRAP_SAMPLE_COUNT))
    return np.array([result.primary_metric(statistics[indices]) for indices in index_samples])


def compute_confidence_interval(samples: Array) -> list[float]:
    """Return the central 95% interval of `samples`."""
    return list(map(float, np.quantile(samples, [0.025, 0.975])))


def compute_calibration_error(result: EvaluationResult) -> float:
    """Return the expected calibration error of `result`: the mean gap between score and accuracy, over equal bins."""
    confidence, is_correct = np.asarray(result.confidence), np.asarray(result.is_correct)
    bins = np.minimum(confidence * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - is_correct)).sum() / len(bins))


def compute_label_scores(results: dict[str, EvaluationResult]) -> list[dict[str, Any]]:
    """Return a row per label for the last model in `results`, by ascending F1, with the F1 of every model."""
    metrics_by_role = {role: compute_label_metrics(result.label_pairs) for role, result in results.items()}
    *_, last_metrics = metrics_by_role.values()
    rows = []
    for label, label_metrics in last_metrics.items():
        f1_by_model = {role: metrics.get(label, {}).get("f1", 0) for role, metrics in metrics_by_role.items()}
        rows.append({"label": label, **label_metrics, "f1_by_model": f1_by_model})
    return sorted(rows, key=lambda row: row["f1"])


def find_top_confusions(result: EvaluationResult) -> list[dict[str, Any]]:
    """Return the most frequent pairs of a true label and a different predicted label in `result`."""
    counts = Counter((true, predicted) for true, predicted in result.label_pairs if true != predicted)
    top_pairs = sorted(counts, key=lambda pair: (-counts[pair], str(pair)))[:MAX_CONFUSIONS]
    return [{"label": true, "predicted": predicted, "count": counts[true, predicted]} for true, predicted in top_pairs]


def find_unpredicted_labels(result: EvaluationResult, model_labels: list[str]) -> dict[str, int]:
    """Return the test example count of each label that is never predicted in `result`, in descending order.

    Those of `model_labels` that have no test example are included with a count of 0.
    """
    true_counts = Counter(true for true, _ in result.label_pairs if true is not None)
    predicted_labels = {predicted for _, predicted in result.label_pairs}
    # An entity tagger's outputs are tags such as B-CITY, which are not the labels that are scored.
    if true_counts.keys() & set(model_labels):
        true_counts.update(dict.fromkeys(model_labels, 0))
    unpredicted = sorted(true_counts.keys() - predicted_labels, key=lambda label: (-true_counts[label], label))
    return {label: true_counts[label] for label in unpredicted}
