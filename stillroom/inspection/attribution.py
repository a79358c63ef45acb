"""Finds the words that decided a classifier's output, by deleting each from the model's input.

It needs only forward passes, so a bundle and a model directory are treated alike.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import chain, pairwise
from typing import Any

import numpy as np

from stillroom.common.writing_systems import SPACED_WORD
from stillroom.inference.predictor import Predictor
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Array, Prediction, Window

MAX_EVALUATED_TOKENS = 20_000
MIN_DELETIONS = 32
"""The number of forward passes that even the longest window gets."""
MIN_PROBABILITY = 1e-15


@dataclass
class _Word:
    text: str
    """With its leading whitespace."""
    token_indices: list[int] = field(default_factory=list)


def attribute_prediction(predictor: Predictor, example: Example, window: Window, top_k: int) -> list[dict[str, Any]]:
    """Return an attribution for each of up to `top_k` labels that `predictor` predicts for the cleaned `example`.

    Each has the `label`, its `score`, and `spans` that cover the text in `window`. A span has its `text`, the
    `score_without` it, and its `effect`: how much it adds to the label's log-odds, or to a predicted number. A span is
    one word, unless the text is too long to delete every word; then the spans with the largest effect are the shortest.
    """
    if predictor.task.output_level != "window" or predictor.task.top_k_key != "scores":
        return []
    words = _find_words(predictor, example, window)
    [prediction] = _predict_windows(predictor, example, [window])
    scores = prediction["scores"]
    labels = (prediction.get("labels") or list(scores)[:1])[:top_k]
    is_number = "value" in prediction and not predictor.task.config.apply_sigmoid
    full_scores = np.array([scores[label] for label in labels])

    scores_without: dict[range, Array] = {}
    effects: dict[range, Array] = {}
    deletion_budget = max(MIN_DELETIONS, MAX_EVALUATED_TOKENS // len(window.ids))
    spans = _split_span(range(len(words)), len(words) if len(words) <= deletion_budget else deletion_budget // 2)
    while spans:
        windows = [_delete_words(window, words[span.start : span.stop]) for span in spans]
        for span, result in zip(spans, _predict_windows(predictor, example, windows), strict=True):
            scores_without[span] = np.array([result["scores"][label] for label in labels])
            effects[span] = _compute_effects(full_scores, scores_without[span], is_number)
        deletion_budget -= len(spans)
        spans = []
        if deletion_budget >= 2 and (divisible := [span for span in effects if len(span) > 1]):
            strongest = max(divisible, key=lambda span: np.abs(effects[span]).max())
            del effects[strongest]
            spans = _split_span(strongest, 2)
    return [
        {
            "label": "the output" if "value" in prediction and len(scores) == 1 else label,
            "score": scores[label],
            "spans": [
                {
                    "text": "".join(word.text for word in words[span.start : span.stop]),
                    "effect": float(effects[span][index]),
                    "score_without": float(scores_without[span][index]),
                }
                for span in sorted(effects, key=lambda span: span.start)
            ],
        }
        for index, label in enumerate(labels if words else [])
    ]


def _find_words(predictor: Predictor, example: Example, window: Window) -> list[_Word]:
    """Return the words of `example` that have tokens in `window`, which may be truncated."""
    encoding = predictor.task.tokenizer.encode(example.text, example.pair)
    sequence_ids, offsets = encoding.sequence_ids, encoding.offsets
    word_texts = [SPACED_WORD.findall(text) for text in example.texts]
    word_ends = [np.cumsum(list(map(len, texts))).tolist() for texts in word_texts]
    words: dict[tuple[int, int], _Word] = {}
    for start, window_start, size in SequenceMatcher(None, encoding.ids, window.ids, False).get_matching_blocks():
        for step in range(size):
            text_index = sequence_ids[start + step]
            if text_index is None or not word_texts[text_index]:
                continue
            word_index = bisect_right(word_ends[text_index], offsets[start + step][1] - 1)
            word_index = min(word_index, len(word_texts[text_index]) - 1)  # a token of trailing whitespace
            word = words.setdefault((text_index, word_index), _Word(word_texts[text_index][word_index]))
            word.token_indices.append(window_start + step)
    for (previous_text, previous_index), (text_index, word_index) in pairwise(words):
        if previous_text != text_index or previous_index + 1 != word_index:
            separator = "\n" if previous_text != text_index else " …"
            words[text_index, word_index].text = separator + words[text_index, word_index].text
    return list(words.values())


def _split_span(span: range, count: int) -> list[range]:
    return [span[len(span) * index // count : len(span) * (index + 1) // count] for index in range(count)]


def _delete_words(window: Window, words: Sequence[_Word]) -> Window:
    deleted = set(chain.from_iterable(word.token_indices for word in words))
    if len(deleted) == len(window.ids):  # a tokenizer without special tokens
        return window
    ids = [token_id for index, token_id in enumerate(window.ids) if index not in deleted]
    return Window(ids, window.pair_start - sum(index < window.pair_start for index in deleted))


def _predict_windows(predictor: Predictor, example: Example, windows: list[Window]) -> list[Prediction]:
    """Decode in float64, because a confident model's probabilities round to 1 in float32."""
    outputs = [[logits.astype(np.float64)] for logits in predictor.backend.run_windows(windows)]
    examples, groups = [example] * len(windows), [[window] for window in windows]
    return predictor.task.decode(examples, groups, outputs, len(predictor.labels))


def _compute_effects(full_scores: Array, scores_without: Array, is_number: bool) -> Array:
    if is_number:
        return np.asarray(full_scores - scores_without)
    return np.asarray(_compute_log_odds(full_scores) - _compute_log_odds(scores_without))


def _compute_log_odds(probabilities: Array) -> Array:
    clipped = np.clip(probabilities, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    log_odds: Array = np.log(clipped) - np.log1p(-clipped)
    return log_odds
