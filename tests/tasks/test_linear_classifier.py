import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse
from sklearn.svm import LinearSVC

from stillroom.tasks import linear_classifier
from stillroom.tasks.linear_classifier import classify_multi_label, classify_single_label

MANY_LABELS_SCRIPT = """
import random, re, resource
from pathlib import Path
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.examples import Example
from stillroom.tasks.tfidf import predict_labels

limit = 1024 * int(re.search(r"VmData:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) + 500_000_000
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
rng = random.Random(0)
labels = ["".join(rng.choices("abcdefghijklmnop", k=8)) for _ in range(20_000)]
test = [Example(f"the {label} broke") for label in labels[:4000]]
for label_type, key, wrap in (("one", "label", str), ("several", "labels", lambda label: [label])):
    config = TaskConfig(kind="classify", max_length=64, labels=labels, label_type=label_type)
    predictions = predict_labels(config, [Example(f"the {label}", label=wrap(label)) for label in labels], test)
    print(sum(prediction[key] == wrap(label) for prediction, label in zip(predictions, labels)))
"""


@pytest.mark.parametrize("label_count", [2, 5])
def test_single_label_predictions_match_scikit_learn_across_chunks(monkeypatch, label_count):
    monkeypatch.setattr(linear_classifier, "MAX_CHUNK_SCORES", 35)
    rng = np.random.default_rng(0)
    train, test = (sparse.csr_matrix(rng.random((60, 20))) for _ in range(2))
    labels = [f"label{index}" for index in rng.integers(label_count, size=60)]
    expected = LinearSVC(random_state=0).fit(train, labels).predict(test).tolist()
    assert classify_single_label(train, labels, test)[0] == expected


@pytest.mark.filterwarnings("ignore:Label not")
@pytest.mark.parametrize("limits", [{}, {"MAX_SVM_LABELS": 0}, {"MAX_SVM_WORK": 0}, {"MAX_SVM_WEIGHTS": 9}])
def test_separable_labels_are_learned_under_each_limit(monkeypatch, limits):
    for name, value in limits.items():
        monkeypatch.setattr(linear_classifier, name, value)
    features = sparse.csr_matrix(np.hstack([np.zeros((30, 4)), np.tile(np.eye(3), (10, 1))]))
    assert classify_single_label(features, list("abc") * 10, features[:3])[0] == list("abc")
    predictions = classify_multi_label(features, [["a", "b"], ["b", "c"], ["a", "c"]] * 10, features[:3])
    assert list(map(sorted, predictions)) == [["a", "b"], ["b", "c"], ["a", "c"]]


@pytest.mark.filterwarnings("ignore:Label not")
def test_one_label_or_none_is_handled():
    features = sparse.csr_matrix(np.tile(np.eye(2), (5, 1)))
    assert classify_single_label(features, ["a"] * 10, features[:2])[0] == ["a", "a"]
    assert classify_multi_label(features, [["a"], []] * 5, features[:2]) == [["a"], []]
    assert classify_multi_label(features, [[]] * 10, features[:2]) == [[], []]


def test_baseline_handles_20000_labels_within_memory_cap():
    correct_counts = subprocess.check_output([sys.executable, "-c", MANY_LABELS_SCRIPT], text=True).split()
    assert correct_counts == ["4000", "4000"]
