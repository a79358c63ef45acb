"""Out-of-fold predictions of linear models, and how strongly they contradict the given labels."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression, Ridge

from stillroom.common.progress import track_progress
from stillroom.tasks.task import Array

FOLD_COUNT = 5
REGULARIZATION = 0.05
REFIT_REGULARIZATION = 0.02
MAX_TRUSTED_SCORE = 0.9
"""A training row whose label the first pass contradicts more strongly is left out of the second."""
MIN_TRAINING_ROWS_PER_LABEL = 2
MIN_TRUSTED_ROWS_PER_LABEL = 5
MAX_PROBABILITY_ELEMENTS = 20_000_000
"""Bounds the rows of a fit, and of a chunk of predictions, at this number divided by the number of labels."""


class LabelScores(NamedTuple):
    """For each row, the most probable label other than the given one."""

    alternative_ids: Array
    scores: Array
    """Its probability divided by the sum of that and the given label's. NaN if the given label is too rare to learn."""


def score_given_labels(features: Any, label_ids: Array, folds: Array) -> LabelScores:
    """Score the `label_ids` of the rows of `features`, each with a classifier that saw none of its fold in `folds`.

    There are two passes. The second does not train on the rows that the first one contradicts.
    """
    scores = _score_folds(features, label_ids, folds, np.ones(len(label_ids), bool), REGULARIZATION).scores
    is_trusted = ~(scores > MAX_TRUSTED_SCORE)
    # A rare label must not disappear because the first pass has not learned it.
    is_scarce_label = np.bincount(label_ids, is_trusted) < MIN_TRUSTED_ROWS_PER_LABEL
    return _score_folds(features, label_ids, folds, is_trusted | is_scarce_label[label_ids], REFIT_REGULARIZATION)


def _score_folds(
    features: Any, label_ids: Array, folds: Array, is_trusted: Array, regularization: float
) -> LabelScores:
    result = LabelScores(label_ids.copy(), np.full(len(label_ids), np.nan))
    max_row_count = MAX_PROBABILITY_ELEMENTS // (label_ids.max() + 1)
    for train, test in _split_folds(folds):
        train = np.random.default_rng(0).permutation(train[is_trusted[train]])[:max_row_count]
        train = train[np.bincount(label_ids[train])[label_ids[train]] >= MIN_TRAINING_ROWS_PER_LABEL]
        if len(np.unique(label_ids[train])) < 2:
            continue
        classifier = _fit_classifier(features[train], label_ids[train], regularization)
        test = test[np.isin(label_ids[test], classifier.classes_)]
        for start in range(0, len(test), max_row_count):
            chunk = test[start : start + max_row_count]
            result.alternative_ids[chunk], result.scores[chunk] = _score_rows(
                classifier, features[chunk], label_ids[chunk]
            )
    return result


def predict_values(features: Array, targets: Array, folds: Array) -> Array:
    """Predict each row of `targets` from its row of `features`, with a ridge regression on the other `folds`."""
    predictions = np.zeros(targets.shape, np.float32)
    for train, test in _split_folds(folds):
        predictions[test] = Ridge().fit(features[train], targets[train]).predict(features[test]).reshape(len(test), -1)
    return predictions


def _split_folds(folds: Array) -> Iterator[tuple[Array, Array]]:
    splits = ((np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in np.unique(folds))
    return track_progress(splits, "cross-validate", count_rows=lambda split: len(split[1]))


def _fit_classifier(features: Any, label_ids: Array, regularization: float) -> Any:
    with warnings.catch_warnings(action="ignore"):  # the ranking needs no full convergence
        return LogisticRegression(alpha=regularization, tol=min(1e-3, 10 / len(label_ids))).fit(features, label_ids)


def _score_rows(classifier: Any, features: Any, label_ids: Array) -> LabelScores:
    probabilities = classifier.predict_proba(features).astype(float)
    given_positions = (np.arange(len(label_ids)), np.searchsorted(classifier.classes_, label_ids))
    given_probabilities = probabilities[given_positions]
    probabilities[given_positions] = 0
    best_probabilities = probabilities.max(1)
    scores = best_probabilities / (best_probabilities + given_probabilities)
    return LabelScores(classifier.classes_[probabilities.argmax(1)], scores)
