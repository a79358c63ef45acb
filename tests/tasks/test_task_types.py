"""Encoding, decoding and metrics of the task types, without a model."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import CleaningSettings
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.examples import Example, RedactedText
from stillroom.tasks.readers.conll import join_words
from stillroom.tasks.types import create_task

CLEANER = Cleaner(CleaningSettings())
WORDS = st.lists(st.text("abc", min_size=1, max_size=3), min_size=1, max_size=40)


def make_letter_task(task_type, **fields):
    """Return a task whose tokens are single letters, so that most words have several."""
    tokens = ["[CLS]", "[SEP]", "[UNK]", *"abc北京", "##a", "##b", "##c"]
    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 1), ("[CLS]", 0))
    return create_task(TaskConfig(kind=task_type, max_length=16, **fields), tokenizer)


def predict_from_targets(task, example, to_one_hot=np.asarray):
    """Return the prediction of a model whose logits are proportional to the one-hot targets of `example`."""
    [windows] = task.encode([example])
    assert all(len(window.ids) <= task.config.max_length for window in windows)
    logits = 9.0 * to_one_hot(task.build_targets([example], [windows]))
    return task.decode([example], [windows], [task.split_outputs(logits, windows)])[0]


def make_examples(labels):
    return [Example("", None, label) for label in labels]


@given(WORDS, st.data())
def test_tag_targets_decode_to_spans_for_any_window_count(words, data):
    task, example = make_letter_task("tag", labels=["O", "B-X", "I-X"]), join_words(words, None)
    boundaries = sorted(data.draw(st.sets(st.integers(0, len(words)))))
    word_spans = [pair for pair in itertools.pairwise(boundaries) if data.draw(st.booleans())]
    spans = [(example.words[first][0], example.words[stop - 1][1], "X") for first, stop in word_spans]
    prediction = predict_from_targets(task, Example(example.text, None, spans), lambda ids: ids == np.arange(3))
    assert [(entity["start"], entity["end"], entity["label"]) for entity in prediction["entities"]] == spans


@given(WORDS, WORDS, st.data())
def test_answer_targets_decode_to_span_for_any_window_count(question, words, data):
    passage = join_words(words, None)
    start, end = data.draw(st.sampled_from(passage.words))
    example = Example(" ".join(question), passage.text, [(start, end, "")])
    prediction = predict_from_targets(make_letter_task("answer"), example)
    assert (prediction["start"], prediction["end"], prediction["answer"]) == (start, end, passage.text[start:end])


def test_answer_is_empty_only_if_model_may_abstain():
    example = Example("a", "b c", [])
    assert predict_from_targets(make_letter_task("answer", may_abstain=True), example)["answer"] == ""
    assert predict_from_targets(make_letter_task("answer"), example)["answer"]


@given(st.lists(st.sampled_from(["ann@corp.org", "10.1.2.3", "word", "北京", "é"]), min_size=1, max_size=8))
def test_spans_round_trip_through_redaction(words):
    example = join_words(words, None, [False] * len(words))
    redacted = RedactedText(CLEANER, example.text)
    for word, span in zip(words, example.words, strict=True):
        start, end = redacted.to_redacted_span(*span)
        assert redacted.text[start:end] in (word, "[EMAIL]", "[IP]")
        assert redacted.to_original_span(start, end) == span
    assert "@" not in redacted.text


def test_single_label_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    true, predicted = rng.choice(["a", "b", "c"], 50).tolist(), rng.choice(["a", "b", "d"], 50).tolist()
    predictions = [{"label": label, "score": 1} for label in predicted]
    result = make_letter_task("classify").compute_metrics(make_examples(true), predictions)
    macro_f1 = metrics.f1_score(true, predicted, average="macro")
    assert result.metrics == approx({"accuracy": metrics.accuracy_score(true, predicted), "macro_f1": macro_f1})


def test_multi_label_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    label_sets = [rng.choice(list("abcd"), rng.integers(3), replace=False).tolist() for _ in range(100)]
    true, predicted = label_sets[:50], label_sets[50:]
    predictions = [{"labels": labels, "score": 1} for labels in predicted]
    result = make_letter_task("classify", label_type="several").compute_metrics(make_examples(true), predictions)
    matrices = [MultiLabelBinarizer(classes=list("abcd")).fit_transform(sets) for sets in (true, predicted)]
    expected = {f"{average}_f1": metrics.f1_score(*matrices, average=average) for average in ("micro", "macro")}
    assert result.metrics == approx(expected | {"accuracy": metrics.accuracy_score(*matrices)})


def test_regression_metrics_match_scipy():
    rng = np.random.default_rng(0)
    true, predicted = rng.integers(5, size=50), rng.normal(size=50)
    predictions = [{"value": value} for value in predicted]
    result = make_letter_task("classify", label_type="number").compute_metrics(make_examples(true), predictions)
    assert result.metrics["pearson"] == approx(stats.pearsonr(true, predicted)[0])
    assert result.metrics["spearman"] == approx(stats.spearmanr(true, predicted)[0])


def test_retrieval_recall_matches_scikit_learn():
    queries, documents = np.random.default_rng(0).normal(size=(2, 40, 3))
    predictions = [
        {"embedding": query, "pair_embedding": document} for query, document in zip(queries, documents, strict=True)
    ]
    result = make_letter_task("embed").compute_metrics(make_examples(range(40)), predictions)
    similarities = metrics.pairwise.cosine_similarity(queries, documents)
    assert result.metrics["recall@5"] == approx(metrics.top_k_accuracy_score(range(40), similarities, k=5))


def test_entity_metrics_count_only_exact_spans():
    example = Example("a b c a", None, [(0, 3, "X"), (6, 7, "X")])
    entities = [{"start": start, "end": start + 1, "label": "X"} for start in (0, 6, 4)]
    task = make_letter_task("tag", labels=["O", "B-X", "I-X"])
    result = task.compute_metrics([example], [{"entities": entities, "score": 1}])
    assert result.metrics == approx({"f1": 0.4, "precision": 1 / 3, "recall": 0.5, "accuracy": 0.5})


@pytest.mark.parametrize(
    ("true", "predicted", "exact_match", "f1"),
    [("The cat.", "cat", 1, 1), ("big red cat", "red dog", 0, 0.4), ("北京大学", "北京", 0, 2 / 3)],
)
def test_answer_metrics_use_squad_normalization(true, predicted, exact_match, f1):
    example = Example("?", true, [(0, len(true), "")])
    result = make_letter_task("answer").compute_metrics([example], [{"answer": predicted, "score": 1}])
    assert result.metrics == approx({"f1": f1, "exact_match": exact_match})
