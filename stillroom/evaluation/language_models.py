"""Scores a language model on plain text, by metrics that are comparable across tokenizers."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from random import Random
from typing import NamedTuple, cast

import numpy as np

from stillroom.common.writing_systems import WORD
from stillroom.inference.predictor import Predictor
from stillroom.tasks.task import Array, EvaluationResult, Task, Window
from stillroom.tasks.truncation import get_sequence_ids

MASK_RATE = 0.15
MAX_WORD_CHARACTERS = 30
LONG_WORD_PIECE_CHARACTERS = 6
"""A longer word, such as a DNA sequence, is masked in pieces of this length."""
MAX_BATCH_TOKENS = 1024
"""Bounds the memory of the logits, which have a value for every token of the vocabulary."""


class _MaskedWindow(NamedTuple):
    window: Window
    targets: Array
    """The original id at each mask token, or -1 where the text itself has that token."""


def score_language_model(predictor: Predictor, texts: Iterable[str]) -> EvaluationResult:
    """Return the scores of the masked or causal language model `predictor` on the cleaned `texts`."""
    return _score_decoder(predictor, texts) if predictor.task.is_causal else _score_encoder(predictor, texts)


def _batch_texts(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, character_count = [], 0
    for text in texts:
        batch.append(text)
        character_count += len(text)
        if character_count >= 4 * MAX_BATCH_TOKENS:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch


def _score_decoder(predictor: Predictor, texts: Iterable[str]) -> EvaluationResult:
    from stillroom.inference.generation import GenerationBackend

    backend, rows = cast(GenerationBackend, predictor.backend), []
    for batch in _batch_texts(texts):
        documents = [
            encoding.ids for encoding in predictor.task.tokenizer.encode_batch_fast(batch, add_special_tokens=False)
        ]
        for text, token_ids, loss in zip(batch, documents, backend.compute_losses(documents), strict=True):
            rows.append((loss / math.log(2), len(text.encode()), len(token_ids)))
    statistics = np.array(rows)
    bit_count, _, token_count = statistics.sum(0)
    scores = {"bits_per_byte": _compute_ratio(statistics), "perplexity": float(2 ** (bit_count / max(token_count, 1)))}
    return EvaluationResult(scores, statistics, _compute_ratio)


def _score_encoder(predictor: Predictor, texts: Iterable[str]) -> EvaluationResult:
    """A masked word is correct if all its tokens are, and its loss is the sum of theirs."""
    rows = []
    for batch in _batch_texts(texts):
        documents = [_mask_document(predictor.task, text) for text in batch]
        token_scores = _predict_masks(predictor, [window for windows, _ in documents for window in windows])
        for windows, word_ranges in documents:
            scores = np.concatenate([np.zeros((1, 2)), *(next(token_scores) for _ in windows)]).cumsum(0)
            error_counts, losses = (scores[word_ranges[:, 1]] - scores[word_ranges[:, 0]]).T
            is_correct = (error_counts == 0) & (word_ranges[:, 1] > word_ranges[:, 0])
            rows.append((is_correct.sum(), len(word_ranges), losses.sum()))
    statistics = np.array(rows)
    metrics = {"word_accuracy": _compute_ratio(statistics), "loss": _compute_ratio(statistics[:, [2, 1]])}
    return EvaluationResult(metrics, statistics, _compute_ratio)


def _compute_ratio(statistics: Array) -> float:
    return float(statistics[:, 0].sum() / max(statistics[:, 1].sum(), 1))


def _choose_masked_words(text: str) -> Array:
    """Return (start, end) rows. They depend on `text` alone, so that every model is asked for the same words."""
    words: list[tuple[int, int]] = []
    for start, end in (match.span() for match in WORD.finditer(text)):
        step = LONG_WORD_PIECE_CHARACTERS if end - start > MAX_WORD_CHARACTERS else MAX_WORD_CHARACTERS
        words += pairwise([*range(start, end, step), end])
    sample = Random(text).sample(words, min(len(words), max(1, round(MASK_RATE * len(words)))))
    return np.array(sorted(sample), int).reshape(-1, 2)


def _mask_document(task: Task, text: str) -> tuple[list[_MaskedWindow], Array]:
    """Return the windows of `text` that have a mask, and each masked word's range among the masked tokens."""
    encoding, words = task.tokenizer.encode(text), _choose_masked_words(text)
    all_ids, is_content = np.array(encoding.ids), get_sequence_ids(encoding) == 0
    content_indices, special_indices = np.flatnonzero(is_content), np.flatnonzero(~is_content)
    offsets = np.array(encoding.offsets).reshape(-1, 2)[content_indices]
    first_tokens = np.searchsorted(offsets[:, 1], words[:, 0], "right")
    token_ranges = np.stack([first_tokens, np.searchsorted(offsets[:, 0], words[:, 1])], 1)
    is_masked = np.zeros(len(all_ids), bool)
    for start, stop in token_ranges:
        is_masked[content_indices[start:stop]] = True
    input_ids, targets = np.where(is_masked, task.mask_id, all_ids), np.where(is_masked, all_ids, -1)
    windows, capacity = [], task.config.max_length - len(special_indices)
    for start in range(0, len(content_indices), capacity):
        indices = np.sort(np.append(special_indices, content_indices[start : start + capacity]))
        if is_masked[indices].any():
            window = Window(input_ids[indices].tolist(), len(indices))
            windows.append(_MaskedWindow(window, targets[indices][input_ids[indices] == task.mask_id]))
    return windows, np.append(0, is_masked[content_indices].cumsum())[token_ranges]


def _predict_masks(predictor: Predictor, windows: list[_MaskedWindow]) -> Iterator[Array]:
    """Yield for each of `windows` a row (is wrong, loss) per masked token."""
    from scipy.special import logsumexp

    batch_size = max(1, MAX_BATCH_TOKENS // max((len(masked.window.ids) for masked in windows), default=1))
    for start in range(0, len(windows), batch_size):
        batch = windows[start : start + batch_size]
        outputs = predictor.backend.run_windows([masked.window for masked in batch])
        for (_, targets), all_logits in zip(batch, outputs, strict=True):
            logits, targets = all_logits[targets >= 0], targets[targets >= 0]
            losses = logsumexp(logits, 1) - logits[np.arange(len(targets)), targets]
            yield np.stack([logits.argmax(1) != targets, losses], 1)
