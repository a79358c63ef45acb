"""Metrics that several task types share."""

from collections.abc import Collection, Hashable, Sequence

import numpy as np

from stillroom.tasks.task import Array

LabelPairs = list[tuple[str | None, str | None]]


def count_matches(true_sets: Sequence[Collection[Hashable]], predicted_sets: Sequence[Collection[Hashable]]) -> Array:
    """Return a row (correct, predicted, true) of item counts for each pair from `true_sets` and `predicted_sets`."""
    pairs = zip(true_sets, predicted_sets, strict=True)
    return np.array([(len({*true} & {*predicted}), len(predicted), len(true)) for true, predicted in pairs])


def compute_micro_f1(match_counts: Array) -> float:
    """Return the F1 score of `match_counts` from `count_matches`; 1 if nothing is true or predicted."""
    correct, predicted, true = match_counts.sum(0)
    return float(2 * correct / (predicted + true)) if predicted + true else 1.0


def compute_macro_f1(label_pairs: LabelPairs) -> float:
    """Return the mean F1 score of the labels in the (true, predicted) `label_pairs`; 1 if there are none."""
    scores = [row["f1"] for row in compute_label_metrics(label_pairs).values()]
    return float(np.mean(scores)) if scores else 1.0


def compute_label_metrics(label_pairs: LabelPairs) -> dict[str, dict[str, float]]:
    """Return the precision, recall, F1 score and support of each label in the (true, predicted) `label_pairs`."""
    from sklearn.metrics import precision_recall_fscore_support

    labels = sorted({label for pair in label_pairs for label in pair if label is not None})
    if not labels:
        return {}
    label_ids = {None: -1} | {label: index for index, label in enumerate(labels)}
    true_ids, predicted_ids = np.array([(label_ids[true], label_ids[predicted]) for true, predicted in label_pairs]).T
    columns = precision_recall_fscore_support(
        true_ids, predicted_ids, labels=range(len(labels)), average=None, zero_division=0
    )
    keys, rows = ("precision", "recall", "f1", "examples"), np.transpose(columns).tolist()
    return {label: dict(zip(keys, row, strict=True)) for label, row in zip(labels, rows, strict=True)}


def compute_pearson(value_pairs: Array) -> float:
    """Return the Pearson correlation of the two columns of `value_pairs`; 0 if either is constant."""
    return float(np.corrcoef(value_pairs.T)[0, 1]) if np.ptp(value_pairs, axis=0).all() else 0.0


def compute_spearman(value_pairs: Array) -> float:
    """Return the Spearman correlation of the two columns of `value_pairs`; 0 if either is constant."""
    from scipy.stats import rankdata

    return compute_pearson(rankdata(value_pairs, axis=0))


def compute_entropy(label_ids: Array) -> float:
    """Return the entropy in nats of the distribution of `label_ids`, ignoring NaN."""
    counts = np.unique(label_ids[np.isfinite(label_ids)], return_counts=True)[1]
    probabilities = counts / counts.sum()
    return float(-(probabilities * np.log(probabilities)).sum())
