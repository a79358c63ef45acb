"""Predictions of simulated classifiers, for measuring the error rates of the paired comparison."""

import numpy as np

from stillroom.tasks.task import EvaluationResult


def simulate_predictions(rng, true_ids, accuracy, shared_fraction):
    """Return the label ids that two models of the same `accuracy` predict for examples with `true_ids`.

    The models give the same prediction on `shared_fraction` of the examples, and are independent on the others.
    """
    label_count, shape = true_ids.max() + 1, (2, len(true_ids))
    wrong_ids = (true_ids + rng.integers(1, min(label_count, 4), shape)) % label_count
    old, new = np.where(rng.random(shape) < accuracy, true_ids, wrong_ids)
    return old, np.where(rng.random(len(true_ids)) < shared_fraction, old, new)


def make_result(true_ids, predicted_ids):
    """Return the accuracy and the label pairs of `predicted_ids`. A label's name is its id."""
    is_correct = np.equal(true_ids, predicted_ids)
    label_pairs = list(zip(map(str, true_ids), map(str, predicted_ids), strict=True))
    return EvaluationResult({"accuracy": float(is_correct.mean())}, is_correct, label_pairs=label_pairs)
