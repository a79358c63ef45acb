"""Linear classification of sparse features, in bounded time and memory for any number of labels.

A one-vs-rest SVM makes a pass over all examples for each label. Where that is too expensive, each label's weights are
the normalized centroid of its examples instead, which takes one pass in total and stays sparse.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer, normalize
from sklearn.svm import LinearSVC

from stillroom.tasks.task import Array, softmax

MAX_SVM_LABELS = 1000
MAX_SVM_WORK = 3_000_000_000
"""The label count times the number of nonzero training features."""
MAX_SVM_WEIGHTS = 30_000_000
MAX_CHUNK_SCORES = 4_000_000


def classify_single_label(train_features: Any, labels: Sequence[str], test_features: Any) -> tuple[list[str], Array]:
    """Fit on `train_features` and `labels`. Return the label and its score for each row of `test_features`."""
    label_names, indicators = _binarize_labels([[label] for label in labels])
    if len(label_names) == 1:
        return label_names * test_features.shape[0], np.ones(test_features.shape[0])
    if _is_within_svm_limit(train_features, len(label_names)):
        train_features, test_features = _keep_frequent_features(train_features, test_features, len(label_names))
        compute_margins = LinearSVC(random_state=0).fit(train_features, indicators.indices).decision_function
    else:
        compute_margins = _fit_centroids(train_features, indicators)
    predicted_labels: list[str] = []
    scores: list[float] = []
    for chunk in _split_rows(test_features, len(label_names)):
        margins = compute_margins(chunk)
        if margins.ndim == 1:  # a binary SVM returns only the second label's margin
            margins = np.stack([-margins, margins], axis=1)
        predicted_labels += [label_names[index] for index in margins.argmax(1)]
        scores += softmax(margins).max(1).tolist()
    return predicted_labels, np.array(scores)


def classify_multi_label(
    train_features: Any, label_sets: Sequence[Collection[str]], test_features: Any
) -> list[list[str]]:
    """Fit on `train_features` and `label_sets`. Return the labels for each row of `test_features`."""
    label_names, indicators = _binarize_labels(label_sets)
    if not label_names:
        return [[] for _ in range(test_features.shape[0])]
    if _is_within_svm_limit(train_features, len(label_names)):
        train_features, test_features = _keep_frequent_features(train_features, test_features, len(label_names))
        # An extra empty column keeps scikit-learn from treating a single label as two classes.
        indicators.resize(len(label_sets), len(label_names) + 1)
        model = OneVsRestClassifier(LinearSVC(random_state=0)).fit(train_features, indicators)
        index_lists = sparse.lil_array(model.predict(test_features)).rows
    else:  # centroid similarities have no decision threshold, so each row gets the mean number of labels
        compute_margins = _fit_centroids(train_features, indicators)
        top_k = max(1, round(indicators.nnz / len(label_sets)))
        chunks = _split_rows(test_features, len(label_names))
        index_lists = [
            row.tolist() for chunk in chunks for row in np.argpartition(-compute_margins(chunk), top_k - 1)[:, :top_k]
        ]
    return [[label_names[index] for index in indices] for indices in index_lists]


def _binarize_labels(label_sets: Sequence[Collection[str]]) -> tuple[list[str], Any]:
    """Return the sorted labels, and a CSR matrix with a row per example and a column per label."""
    binarizer = MultiLabelBinarizer(sparse_output=True)
    indicators = binarizer.fit_transform(label_sets)
    return binarizer.classes_.tolist(), indicators


def _is_within_svm_limit(features: Any, label_count: int) -> bool:
    return bool(label_count <= MAX_SVM_LABELS and label_count * features.nnz <= MAX_SVM_WORK)


def _keep_frequent_features(train_features: Any, test_features: Any, label_count: int) -> tuple[Any, Any]:
    """An SVM's weights are dense, so the feature count is limited to keep them within `MAX_SVM_WEIGHTS`."""
    max_features = MAX_SVM_WEIGHTS // label_count
    if train_features.shape[1] <= max_features:
        return train_features, test_features
    example_counts = np.bincount(train_features.indices, minlength=train_features.shape[1])
    columns = np.sort(np.argsort(-example_counts, kind="stable")[:max_features])
    return train_features[:, columns], test_features[:, columns]


def _fit_centroids(features: Any, indicators: Any) -> Callable[[Any], Array]:
    weights = normalize(indicators.T.astype(features.dtype) @ features).T.tocsr()
    return lambda rows: (rows @ weights).toarray()


def _split_rows(features: Any, label_count: int) -> Iterator[Any]:
    chunk_size = max(1, MAX_CHUNK_SCORES // label_count)
    for start in range(0, features.shape[0], chunk_size):
        yield features[start : start + chunk_size]
