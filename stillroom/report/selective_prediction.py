"""Chooses the score threshold above which predictions can be accepted without review."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaincinv

from stillroom.tasks.task import Array, EvaluationResult

TAIL_PROBABILITY = 0.025
"""The probability outside each end of a 95% interval."""
MAX_CURVE_POINTS = 200


class _CoverageCurve(NamedTuple):
    """For each distinct score, in descending order: the examples that reach it, and the correct ones among them."""

    thresholds: Array
    accepted_counts: Array
    correct_counts: Array


def compute_precision_lower_bound(correct_counts: Array, accepted_counts: Array) -> Array:
    """Return the lower end of the 95% Clopper-Pearson interval for `correct_counts` out of `accepted_counts`."""
    bounds: Array = betaincinv(np.maximum(correct_counts, 1), accepted_counts - correct_counts + 1, TAIL_PROBABILITY)
    bounds[correct_counts == 0] = 0
    return bounds


def count_required_examples(target_precision: float) -> int:
    """Return the smallest number of predictions, all correct, whose lower bound reaches `target_precision`."""
    return math.ceil(math.log(TAIL_PROBABILITY) / math.log(target_precision))


def evaluate_selective_prediction(
    validation: EvaluationResult, test: EvaluationResult, target_precision: float
) -> dict[str, Any] | None:
    """Choose a threshold on `validation` and measure it on `test`. Return None if the task has no confidence score.

    The threshold is the lowest whose lower confidence bound reaches `target_precision`. The `status` of the result is:
        met, missed: whether the precision on `test` reaches the target.
        untested: no test example reaches the threshold.
        too_few_examples: the validation examples are too few to confirm or to rule out a threshold.
        unreachable: no threshold reaches the target on the validation examples.
    """
    validation_curve, test_curve = _compute_coverage_curve(validation), _compute_coverage_curve(test)
    if validation_curve is None or test_curve is None:
        return None
    thresholds, accepted_counts, correct_counts = validation_curve
    validation_count, required_count = int(accepted_counts[-1]), count_required_examples(target_precision)
    result: dict[str, Any] = {
        "wanted_precision": target_precision,
        "validation_examples": validation_count,
        "required_examples": required_count,
        "threshold": None,
        "share": 0.0,
        "accepted_examples": 0,
        "precision": None,
        "curve": _sample_curve_points(test_curve),
    }
    is_confirmed = compute_precision_lower_bound(correct_counts, accepted_counts) >= target_precision
    if not is_confirmed.any():
        is_observed = (correct_counts / accepted_counts >= target_precision).any()
        needs_more_examples = is_observed or validation_count < required_count
        return result | {"status": "too_few_examples" if needs_more_examples else "unreachable"}
    result["threshold"] = threshold = float(thresholds[is_confirmed].min())
    reached_indices = np.flatnonzero(test_curve.thresholds >= threshold)
    if not len(reached_indices):
        return result | {"status": "untested"}
    accepted_count = int(test_curve.accepted_counts[reached_indices[-1]])
    precision = int(test_curve.correct_counts[reached_indices[-1]]) / accepted_count
    return result | {
        "status": "met" if precision >= target_precision else "missed",
        "share": accepted_count / int(test_curve.accepted_counts[-1]),
        "accepted_examples": accepted_count,
        "precision": precision,
    }


def _compute_coverage_curve(result: EvaluationResult) -> _CoverageCurve | None:
    if result.confidence is None or result.is_correct is None:
        return None
    order = np.argsort(-result.confidence, kind="stable")
    scores = result.confidence[order]
    last_indices = np.flatnonzero(np.append(np.diff(scores) < 0, True))  # a threshold cannot separate equal scores
    return _CoverageCurve(scores[last_indices], last_indices + 1, np.cumsum(result.is_correct[order])[last_indices])


def _sample_curve_points(curve: _CoverageCurve) -> list[list[float]]:
    """Return (coverage, precision) points, including both ends of `curve`."""
    _, accepted_counts, correct_counts = curve
    indices = np.unique(np.linspace(0, len(accepted_counts) - 1, MAX_CURVE_POINTS).round().astype(int))
    points = np.stack([accepted_counts / accepted_counts[-1], correct_counts / accepted_counts], axis=1)
    return [point.tolist() for point in points[indices]]
