"""Chooses a batch of texts that are both uncertain and unlike each other (Zhdanov, 2019)."""

import warnings

import numpy as np
from sklearn.cluster import KMeans

from stillroom.tasks.task import Array

UNCERTAIN_CANDIDATES_PER_SUGGESTION = 5
RANDOM_CANDIDATES_PER_SUGGESTION = 20
"""For a model without confidence scores, whose candidates are a random sample."""
MAX_CANDIDATES = 50_000
MAX_SUGGESTIONS = 10_000
MAX_ITERATIONS = 10
MAX_SEEDED_CLUSTERS = 2000
"""With more clusters, k-means++ seeding would take longer than the clustering."""


def count_candidates(suggestion_count: int, has_uncertainty: bool) -> int:
    """Return the number of texts among which `suggestion_count` are chosen, for a model that `has_uncertainty`."""
    factor = UNCERTAIN_CANDIDATES_PER_SUGGESTION if has_uncertainty else RANDOM_CANDIDATES_PER_SUGGESTION
    return min(factor * suggestion_count, MAX_CANDIDATES)


def compute_margin_uncertainty(best_score: float, second_score: float) -> float:
    """Return 1 if `best_score` and `second_score` are equal, down to 0 for a certain prediction."""
    return 1 - (best_score - second_score)


def select_representatives(features: Array, uncertainties: Array, count: int, seed: int) -> list[int]:
    """Return the indices of `count` rows of `features`, in ascending order.

    The rows are clustered with k-means, weighted by `uncertainties` and initialized with `seed`, and each cluster
    gives its most central row. If equal rows leave a cluster empty, the first unchosen rows take its place.
    """
    if count >= len(features):
        return list(range(len(features)))
    initialization = "k-means++" if count <= MAX_SEEDED_CLUSTERS else "random"
    clustering = KMeans(count, init=initialization, n_init=1, max_iter=MAX_ITERATIONS, random_state=seed)
    with warnings.catch_warnings(action="ignore"):
        clusters = clustering.fit_predict(features, sample_weight=np.maximum(uncertainties, 1e-6))
    order = np.argsort(np.square(features - clustering.cluster_centers_[clusters]).sum(1), kind="stable")
    chosen = order[np.unique(clusters[order], return_index=True)[1]]
    others = np.setdiff1d(np.arange(len(features)), chosen)[: count - len(chosen)]
    return sorted([*chosen.tolist(), *others.tolist()])
