"""The paired comparison, against exact tests and by simulation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.stats import binomtest
from sklearn.metrics import f1_score

from stillroom.report.comparison import compare_results, compare_scores
from stillroom.tasks.task import EvaluationResult
from testing.simulated_predictions import make_result, simulate_predictions


def compare_labels(true, old, new, new_labels=None):
    return compare_results(make_result(true, old), make_result(true, new), map(str, new_labels or set(true)))


@pytest.mark.parametrize(("broken_count", "fixed_count"), [(0, 0), (4, 0), (7, 0), (12, 6), (30, 12), (12, 30)])
def test_overall_verdict_matches_exact_mcnemar_test(broken_count, fixed_count):
    old, new = np.ones((2, 200), bool)
    new[:broken_count], old[broken_count : broken_count + fixed_count] = False, False
    results = [EvaluationResult({"accuracy": flags.mean()}, flags) for flags in (old, new)]
    comparison = compare_scores(*results, np.arange(200))
    is_significant = broken_count > 0 and binomtest(broken_count, broken_count + fixed_count).pvalue < 0.05
    expected = ("worse" if broken_count > fixed_count else "better") if is_significant else "inconclusive"
    assert comparison["verdict"] == expected
    assert comparison["difference"] == approx((fixed_count - broken_count) / 200)


def test_interval_matches_paired_standard_error():
    old, new = np.random.default_rng(0).random((2, 2000)) < 0.8
    results = [EvaluationResult({"accuracy": flags.mean()}, flags) for flags in (old, new)]
    differences = new.astype(float) - old
    radius = 1.96 * differences.std() / np.sqrt(2000)
    expected = [differences.mean() - radius, differences.mean() + radius]
    assert compare_scores(*results, np.arange(2000))["interval"] == approx(expected, abs=0.1 * radius)


def test_higher_loss_is_worse():
    results = [EvaluationResult({"loss": value}, np.full(20, value)) for value in (1.0, 2.0)]
    assert compare_scores(*results, np.arange(20))["verdict"] == "worse"


def test_many_labels_do_not_cause_false_alarms():
    """An uncorrected test of each label would fail nearly every one of these pairs of equally good models."""
    rng = np.random.default_rng(0)
    true = np.repeat(np.arange(30), 20)
    comparisons = [compare_labels(true, *simulate_predictions(rng, true, 0.7, 0.0)) for _ in range(40)]
    assert sum(comparison["is_regression"] for comparison in comparisons) <= 4


@pytest.mark.parametrize("seed", range(3))
def test_collapse_of_rare_label_is_caught_among_noisy_labels(seed):
    true = np.append(np.repeat(np.arange(1, 77), 20), np.zeros(10, int))
    old, new = simulate_predictions(np.random.default_rng(seed), true, 0.8, 0.5)
    old[true == 0], new[true == 0] = [0] * 6 + [7, 8, 9, 10], np.arange(1, 11)
    comparison = compare_labels(true, old, new)
    assert comparison["is_regression"] and comparison["worse_labels"] == ["0"]
    assert comparison["labels"][0]["regression"] == "collapsed"


def test_collapse_of_five_examples_is_caught_among_few_labels():
    true = np.repeat(np.arange(3), [5, 50, 50])
    assert compare_labels(true, true, np.maximum(true, 1))["worse_labels"] == ["0"]


def test_many_unstable_rare_labels_do_not_cause_false_collapses():
    """Each example is found by one model or the other, so about six labels collapse by chance in every trial."""
    rng, true = np.random.default_rng(0), np.repeat(np.arange(400), 6)
    for _ in range(3):
        is_found_by_old = rng.random(len(true)) < 0.5
        old, new = (np.where(flags, true, 400) for flags in (is_found_by_old, ~is_found_by_old))
        assert "collapsed" not in [row["regression"] for row in compare_labels(true, old, new)["labels"]]


def test_label_regression_is_caught_when_overall_score_improves():
    true = np.repeat(np.arange(10), 40)
    old, new = np.where(np.arange(400) % 3 == 0, (true + 1) % 9 + 1, true), true.copy()
    old[:40], new[:20] = 0, np.arange(20) % 9 + 1
    comparison = compare_labels(true, old, new)
    assert (comparison["verdict"], comparison["worse_labels"]) == ("better", ["0"])


def test_label_that_attracts_false_positives_is_caught():
    true = np.repeat(np.arange(20), 20)
    assert compare_labels(true, true, np.where(np.arange(400) % 20 == 0, 0, true))["worse_labels"] == ["0"]


def test_removed_label_is_a_regression_and_added_label_is_not():
    true, known, unknown = [0, 1, 1, 1], [0, 1, 1, 1], [1, 1, 1, 1]
    assert compare_labels(true, known, unknown, new_labels=[1])["labels"][0]["regression"] == "removed"
    assert not compare_labels(true, known, unknown)["is_regression"]
    assert not compare_labels(true, unknown, known)["is_regression"]


@settings(max_examples=10)
@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=40))
def test_label_scores_match_scikit_learn_and_only_drops_are_regressions(rows):
    true, old, new = np.array(rows).T
    for row in compare_labels(true, old, new, new_labels=range(4))["labels"]:
        label = int(row["label"])
        expected = [f1_score(true == label, predicted == label, zero_division=0) for predicted in (old, new)]
        assert [row["old"], row["new"]] == approx(expected)
        assert row["difference"] < 0 or not row["regression"]
