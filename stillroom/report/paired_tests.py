"""Significance tests for two models that are scored on the same examples.

The three one-sided levels sum to 5%, which bounds the probability that any test calls an equally good model worse,
whatever the number of labels. Seeds are fixed, so the same predictions always give the same verdict.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

from stillroom.tasks.task import Array

OVERALL_LEVEL = 0.025
"""The level of the test of the primary metric, which is the upper end of its 95% interval."""
LABEL_PERMUTATION_LEVEL = 0.02
"""The family-wise level that the permutation tests of the labels, for a collapse and for a lower F1, share."""
LABEL_BINOMIAL_LEVEL = 0.005
"""The family-wise level of the binomial test for a collapse."""
HALF_SAMPLE_COUNT = 2000
PERMUTATION_COUNT = 10_000
MAX_CHUNK_ELEMENTS = 1 << 22
DIFFERENCE_DECIMALS = 7
"""A smaller difference is a floating-point error."""


class LabelCounts(NamedTuple):
    """One model's decisions, as sparse matrices with a row per example and a column per label."""

    correct: sparse.csr_array
    predicted: sparse.csr_array
    true: sparse.csr_array

    @property
    def f1(self) -> Array:
        """The F1 score of each label; 0 if it is neither true nor predicted."""
        scores: Array = 2 * self.correct.sum(0) / np.maximum(self.predicted.sum(0) + self.true.sum(0), 1)
        return scores


class LabelRegressions(NamedTuple):
    """The outcome of the tests, for each label."""

    is_collapsed: Array
    has_lower_f1: Array
    p_values: Array
    """The smallest of its p-values, each of which is adjusted for the number of labels."""


def compute_difference_interval(compute_difference: Callable[[Array], float], indices: Array) -> list[float]:
    """Return the 95% interval of `compute_difference`, a function of example indices, on the examples at `indices`.

    The interval holds the central values over random halves of the examples (Hartigan, 1969). For a mean, that inverts
    the paired permutation test, so it excludes 0 when McNemar's exact test rejects. A bootstrap interval would exclude
    0 after only four changed predictions.
    """
    rng = np.random.default_rng(0)
    half_samples = (indices[rng.integers(2, size=len(indices), dtype=bool)] for _ in range(HALF_SAMPLE_COUNT))
    differences = [compute_difference(sample) if len(sample) else 0.0 for sample in half_samples]
    differences = sorted(round(difference, DIFFERENCE_DECIMALS) + 0.0 for difference in differences)
    tail_count = int(OVERALL_LEVEL * HALF_SAMPLE_COUNT)
    return [differences[tail_count - 1], differences[-tail_count]]


def find_label_regressions(old: LabelCounts, new: LabelCounts) -> LabelRegressions:
    """Test each label for being found in some examples by `old` and in none by `new`, and for a lower F1."""
    permutation_p_values = _compute_collapse_probabilities(old, new)
    # The collapse test is discrete and mostly cannot reject. The F1 test gets the part of the level that it leaves.
    used_level = permutation_p_values[permutation_p_values <= LABEL_PERMUTATION_LEVEL].max(initial=0)
    permutation_p_values[new.correct.sum(0) > 0] = 1
    binomial_p_values, f1_p_values = _compute_binomial_p_values(old, new), _compute_f1_drop_p_values(old, new)
    return LabelRegressions(
        is_collapsed=(permutation_p_values <= LABEL_PERMUTATION_LEVEL) | (binomial_p_values <= LABEL_BINOMIAL_LEVEL),
        has_lower_f1=f1_p_values <= LABEL_PERMUTATION_LEVEL - used_level,
        p_values=np.minimum.reduce([permutation_p_values, binomial_p_values, f1_p_values]),
    )


def _compute_collapse_probabilities(old: LabelCounts, new: LabelCounts) -> Array:
    """Return for each label the probability that it, or a label with more hits, collapses under random swaps.

    Only a label that `old` and `new` never find in the same example can collapse, with a probability of 2^-k if either
    finds it in k examples. Such labels are rare, so the many others cost no power.
    """
    old_hits, new_hits = old.correct > 0, new.correct > 0
    hit_counts = (old_hits + new_hits).sum(0)
    can_collapse = (hit_counts > 0) & ((old_hits * new_hits).sum(0) == 0)
    probabilities = np.sort(0.5 ** hit_counts[can_collapse])
    adjusted = np.ones(len(hit_counts))
    adjusted[can_collapse] = probabilities.cumsum()[
        np.searchsorted(probabilities, 0.5 ** hit_counts[can_collapse], "right") - 1
    ]
    return np.minimum(adjusted, 1)


def _compute_f1_drop_p_values(old: LabelCounts, new: LabelCounts) -> Array:
    """Return each label's p-value for a lower F1 in `new` than in `old`, adjusted for the number of labels.

    This is Westfall and Young's max-T permutation test, which swaps the two models' decisions on random examples.
    Unlike with Bonferroni's correction, a label with too few changes to be significant costs the others no power.
    """
    decision_counts = (old.predicted + old.true + new.predicted + new.true).sum(0)
    pooled_f1 = 2 * (old.correct + new.correct).sum(0) / np.maximum(decision_counts, 1)
    # Each example's contribution to the drop in F1. A column's sum has the sign of that label's drop.
    drops = sparse.csr_array(2 * (old.correct - new.correct) - (old.predicted - new.predicted) * pooled_f1)
    norms = np.sqrt(drops.power(2).sum(0))
    p_values, is_changed = np.ones(len(norms)), norms > 0
    if not is_changed.any():
        return p_values
    drops = drops[np.flatnonzero(abs(drops).sum(1))][:, np.flatnonzero(is_changed)]
    standardized = sparse.csr_array((drops * (1 / norms[is_changed])).T)
    rng, example_count = np.random.default_rng(0), standardized.shape[1]
    chunk_size = max(1, MAX_CHUNK_ELEMENTS // max(standardized.shape))
    maxima = []
    for start in range(0, PERMUTATION_COUNT, chunk_size):
        is_kept = rng.integers(2, size=(example_count, min(chunk_size, PERMUTATION_COUNT - start)), dtype=bool)
        maxima.append((standardized @ (2.0 * is_kept - 1)).max(0))
    smaller_counts = np.searchsorted(np.sort(np.concatenate(maxima)), standardized.sum(1) - 1e-9)
    p_values[is_changed] = (1 + PERMUTATION_COUNT - smaller_counts) / (1 + PERMUTATION_COUNT)
    return p_values


def _compute_binomial_p_values(old: LabelCounts, new: LabelCounts) -> Array:
    """Return each label's Bonferroni-adjusted p-value for being found in some examples by `old` and in none by `new`.

    If both models have the recall r and their errors are not negatively correlated, `old` finds the label in at least
    k of its n examples and `new` in none with a probability of at most P(Binomial(n, r) >= k) (1 - r)^n. The p-value
    is the maximum over r. That is 4^-n if k = n, where a permutation test cannot go below 2^-n.
    """
    example_counts, old_hit_counts = (old.true > 0).sum(0), (old.correct > 0).sum(0)
    p_values, recalls = np.ones(len(example_counts)), np.geomspace(1e-7, 0.5, 1000)
    for index in np.flatnonzero((old_hit_counts > 0) & (new.correct.sum(0) == 0)):
        example_count = example_counts[index]
        bounds = stats.binom.sf(old_hit_counts[index] - 1, example_count, recalls) * (1 - recalls) ** example_count
        p_values[index] = min(1, bounds.max() * np.count_nonzero(example_counts))
    return p_values
