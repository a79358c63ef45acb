import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.stats import binomtest

from stillroom.report.analysis import bootstrap_primary_metric, compute_confidence_interval, find_unpredicted_labels
from stillroom.report.findings import (
    Finding,
    Severity,
    build_comparison_findings,
    build_label_findings,
    build_selective_prediction_finding,
    serialize_findings,
)
from stillroom.report.loss_curves import extract_loss_curves
from stillroom.report.selective_prediction import compute_precision_lower_bound, evaluate_selective_prediction
from stillroom.tasks.task import EvaluationResult

REGRESSION = Finding(Severity.REGRESSION, "a baseline wins.")


def make_result(*groups):
    """Each group is (score, correct count, incorrect count)."""
    rows = [(score, index < correct) for score, correct, incorrect in groups for index in range(correct + incorrect)]
    scores, is_correct = map(np.array, zip(*rows, strict=True))
    return EvaluationResult({}, is_correct, confidence=scores, is_correct=is_correct)


def test_comparisons_are_ordered_by_severity():
    correct_counts = {"teacher": 900, "student": 890, "tfidf": 700, "untaught": 889, "small": 930}
    results = {
        role: EvaluationResult({"accuracy": count / 1000}, np.arange(1000) < count)
        for role, count in correct_counts.items()
    }
    entries = {role: {"metrics": result.metrics, "latency_ms": 1, "bytes": 1} for role, result in results.items()}
    entries["teacher"]["latency_in"] = "torch"
    samples = {role: bootstrap_primary_metric(result) for role, result in results.items()}
    findings = serialize_findings(build_comparison_findings(entries, samples, "accuracy"))
    assert [finding["is_warning"] for finding in findings] == [True, True, False, False]
    assert "directly beats the student by 4.0" in findings[0]["text"] and "within noise" in findings[1]["text"]
    assert "timed in torch" in findings[3]["text"]
    assert compute_confidence_interval(samples["teacher"]) == approx([0.881, 0.919], abs=0.004)  # 1.96 standard errors


def test_unpredicted_labels_come_first_and_are_omitted_from_shared_text():
    pairs = [
        ("card", "card"),
        ("fraud\x1b", "card"),
        ("fraud\x1b", None),
        ("loan", "card"),
        ("fee", "card"),
        (None, "fee"),
    ]
    result = EvaluationResult({}, np.array([]), label_pairs=pairs)
    unpredicted = find_unpredicted_labels(result, ["card", "fee", "fraud\x1b", "loan", "rare"])
    assert unpredicted == {"fraud\x1b": 2, "loan": 1, "rare": 0}
    first, _, last = serialize_findings([REGRESSION, *build_label_findings("student", unpredicted)])
    assert first["is_warning"] and "never predicts 2 labels" in first["text"] and "3 test examples" in first["text"]
    assert r"'fraud\x1b' (2), 'loan' (1)" in first["text"] and "loan" not in first["text_without_labels"]
    assert "'rare'" in last["text"] and "rare" not in last["text_without_labels"]


def test_entity_tags_are_not_reported_as_unpredicted_labels():
    result = EvaluationResult({}, np.array([]), label_pairs=[("CITY", "CITY"), ("NAME", None)])
    assert find_unpredicted_labels(result, ["O", "B-CITY", "I-CITY", "B-NAME"]) == {"NAME": 1}


def test_finding_names_only_most_frequent_unpredicted_labels():
    [finding] = build_label_findings("teacher", {f"label{index}": 1 for index in range(20_000)})
    assert finding.details.endswith("and 19,995 more.") and len(finding.details) < 200


@given(st.integers(0, 500), st.integers(1, 500))
def test_precision_bound_matches_exact_binomial_interval(correct_count, incorrect_count):
    total = correct_count + incorrect_count
    expected = binomtest(correct_count, total).proportion_ci(0.95, "exact").low
    assert compute_precision_lower_bound(np.array([correct_count]), np.array([total])) == approx([expected], abs=1e-9)


@pytest.mark.parametrize(
    ("validation_groups", "test_groups", "status", "threshold", "phrase"),
    [
        ([(0.9, 71, 0)], [(0.9, 9, 0)], "too_few_examples", None, "at least 72"),
        ([(0.9, 74, 1)], [(0.9, 9, 0)], "too_few_examples", None, "75 validation examples"),
        ([(0.9, 10, 10)], [(0.9, 9, 0)], "too_few_examples", None, "too few examples"),
        ([(0.9, 900, 100)], [(0.9, 9, 0)], "unreachable", None, "reaches 95% precision"),
        ([(0.9, 72, 0), (0.5, 9, 9)], [(0.9, 19, 1), (0.5, 0, 20)], "met", 0.9, "20 test examples (50.0%)"),
        ([(0.9, 72, 0), (0.99999, 9, 0)], [(0.95, 67, 6)], "missed", 0.9, "91.78%"),
        ([(0.99999, 72, 0)], [(0.5, 9, 0)], "untested", 0.99999, "at least 0.99999,"),
    ],
)
def test_selective_prediction_status_and_finding(validation_groups, test_groups, status, threshold, phrase):
    selective_result = evaluate_selective_prediction(make_result(*validation_groups), make_result(*test_groups), 0.95)
    assert (selective_result["status"], selective_result["threshold"]) == (status, threshold)
    findings = serialize_findings([REGRESSION, build_selective_prediction_finding("student", selective_result)])
    finding = findings[0] if status == "missed" else findings[1]
    assert phrase in finding["text"] and finding["is_warning"] == (status != "met")


@pytest.mark.parametrize(("example_count", "min_chosen_count"), [(75, 0), (300, 50), (1500, 300)])
def test_chosen_threshold_rarely_misses_true_precision(example_count, min_chosen_count):
    """Scores are calibrated and are distributed as Beta(6, 1), so the true precision of a threshold is known."""
    rng, true_precisions = np.random.default_rng(0), []
    for _ in range(400):
        scores = rng.beta(6, 1, example_count)
        result = EvaluationResult({}, scores, confidence=scores, is_correct=rng.random(example_count) < scores)
        if threshold := evaluate_selective_prediction(result, result, 0.95)["threshold"]:
            true_precisions.append(6 / 7 * (1 - threshold**7) / (1 - threshold**6))
    assert len(true_precisions) >= min_chosen_count
    assert sum(precision < 0.95 for precision in true_precisions) <= 0.05 * 400


@pytest.mark.parametrize(
    "metrics",
    [
        {"train/loss": 1, "eval/loss": 2},
        {"train/loss": 9, "train/mlm": 1, "train/logits": 7, "eval/loss": 2},
        {"train/loss": 9, "train/mlm": 1, "train/pair_loss": 8, "eval/loss": 2, "eval/pair_loss": 7},
        {"train/loss": 9, "train/logits": 1, "train/hidden": 8, "eval/loss": 5, "eval/logits": 2},
    ],
    ids=["single-term", "mlm-distillation", "sentence-pairs", "task-distillation"],
)
def test_loss_curves_compare_same_term(metrics):
    curves = extract_loss_curves([{"step": step, **metrics} for step in range(3)])
    assert curves.training == [[1, 1], [2, 1]] and curves.held_out == [[0, 2], [1, 2], [2, 2]]
