"""Judges each example's label, for every form that a label can have."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import MultiLabelBinarizer

from stillroom.labelling.out_of_fold import predict_values, score_given_labels
from stillroom.tasks.examples import Example
from stillroom.tasks.tagging import get_word_offsets, spans_to_tags
from stillroom.tasks.task import Array
from stillroom.tasks.tfidf import extract_word_features

SUSPECT_SCORE = 0.5
"""Above this score, the out-of-fold prediction differs from the label."""
SUSPECT_RESIDUAL_DEVIATIONS = 2
"""A number has `SUSPECT_SCORE` if it is this many standard deviations of the residuals from its prediction."""


class Judgement(NamedTuple):
    """The verdict on one example."""

    score: float
    """From 0 to 1, how strongly the prediction contradicts the label. NaN if the label could not be judged."""
    label: Any
    suggested_label: Any


def judge_single_labels(features: Array, labels: Sequence[str], folds: Array) -> list[Judgement]:
    """Judge the one label in `labels` that each row of `features` has, across `folds`."""
    names, label_ids = np.unique(np.array(labels, object), return_inverse=True)
    alternative_ids, scores = score_given_labels(features, label_ids, folds)
    suggested_ids = np.where(scores > SUSPECT_SCORE, alternative_ids, label_ids)
    return [Judgement(*row) for row in zip(scores.tolist(), labels, names[suggested_ids], strict=True)]


def judge_label_lists(features: Array, label_lists: Sequence[list[str]], folds: Array) -> list[Judgement]:
    """Judge the `label_lists` of the rows of `features` across `folds`, each by its most doubtful label."""
    binarizer = MultiLabelBinarizer()
    targets = binarizer.fit_transform(label_lists).astype(np.float32)
    predictions = predict_values(features, targets, folds)
    # A regression on 0 and 1 underestimates a rare label, so the mean prediction of each side becomes 0 and 1.
    present_means, absent_means = (
        (predictions * side).sum(0) / np.maximum(side.sum(0), 1) for side in (targets, 1 - targets)
    )
    is_learned = present_means > absent_means
    predictions = np.where(
        is_learned, (predictions - absent_means) / np.maximum(present_means - absent_means, 0.1), targets
    )
    scores = np.where(targets == 1, 1 - predictions, predictions).max(1).clip(0)
    return [
        Judgement(
            score / (score + SUSPECT_SCORE), "; ".join(labels), "; ".join(binarizer.classes_[row > SUSPECT_SCORE])
        )
        for score, labels, row in zip(scores.tolist(), label_lists, predictions, strict=True)
    ]


def judge_numbers(features: Array, numbers: Sequence[float], folds: Array) -> list[Judgement]:
    """Judge the `numbers` of the rows of `features` across `folds`."""
    predictions = predict_values(features, np.array(numbers)[:, None], folds)[:, 0]
    distances = np.abs(predictions - numbers)
    scores = distances / np.maximum(distances + SUSPECT_RESIDUAL_DEVIATIONS * np.std(predictions - numbers), 1e-12)
    return [Judgement(*row) for row in zip(scores.tolist(), numbers, predictions.tolist(), strict=True)]


def judge_spans(examples: Sequence[Example], folds: Array) -> list[Judgement]:
    """Judge each of `examples` across `folds` by its most doubtful word, from the word's form and its neighbours."""
    offsets = [get_word_offsets(example) for example in examples]
    word_counts = [len(example_offsets) for example_offsets in offsets]
    tags = [
        tag
        for example, words in zip(examples, offsets, strict=True)
        for tag in spans_to_tags(words, example.label, False)
    ]
    features = TfidfVectorizer(analyzer=list, dtype=np.float32).fit_transform(extract_word_features(examples))
    word_judgements = iter(judge_single_labels(features, tags, np.repeat(folds, word_counts)))
    judgements = []
    for example, example_offsets in zip(examples, offsets, strict=True):
        words = [(next(word_judgements), start, end) for start, end in example_offsets.tolist()]
        # Inside a span any word can occur, such as "of", so only its first and last word are judged.
        edge_words = [
            word for word in words if not any(left < word[1] and word[2] < right for left, right, _ in example.label)
        ]
        (score, tag, suggested_tag), start, end = max(
            edge_words or words, key=lambda item: np.nan_to_num(item[0].score, nan=-1)
        )
        word = example.text[start:end]
        judgements.append(Judgement(score, f"{word} ({tag})", f"{word} ({suggested_tag})"))
    return judgements
