"""Token classification: entities, or a tag for every word. Labels are character spans, independent of the tokenizer."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, override

import numpy as np

from stillroom.common.writing_systems import is_inside_word
from stillroom.tasks import metrics
from stillroom.tasks.dataset_builder import DatasetBuilder, Splits
from stillroom.tasks.examples import Example, RedactedText, redact_example
from stillroom.tasks.sliding_windows import (
    IMPOSSIBLE_LOGIT,
    SlidingWindowTask,
    get_passage_tokens,
    merge_window_outputs,
)
from stillroom.tasks.tagging import (
    OUTSIDE_TAG,
    build_span_prediction,
    get_word_offsets,
    is_entity_scheme,
    list_span_names,
    spans_to_tags,
)
from stillroom.tasks.task import Array, EvaluationResult, Prediction, Window, softmax

if TYPE_CHECKING:
    from torch import Tensor

    from stillroom.data.readers.input_file import InputFile
    from stillroom.data.readers.rows import MalformedRow
    from stillroom.tasks.labels import LabelParser

MAX_INSIDE_WORD_FRACTION = 0.05
"""Up to this fraction of span boundaries inside a word is treated as annotation noise."""


def has_subword_spans(examples: Sequence[Example]) -> bool:
    """Return whether the spans of `examples` often start or end inside a word, as in DNA or identifiers."""
    is_inside = [
        is_inside_word(example.text, boundary)
        for example in examples
        if not example.words
        for span in example.label or ()
        for boundary in span[:2]
    ]
    return sum(is_inside) > MAX_INSIDE_WORD_FRACTION * len(is_inside)


class TokenClassificationDatasetBuilder(DatasetBuilder):
    """Reads words with tags, or texts with spans. A label is a list of (start, end, name) spans."""

    setting_keys = ("folds", "names")
    has_span_labels = True
    reports_empty_label_lists = False

    @override
    def read_file(self, file: "InputFile") -> "Iterable[Example | MalformedRow]":
        from stillroom.tasks.readers.tagged import read_tagged_examples

        return read_tagged_examples(file, self.settings, self.notes)

    @override
    def create_label_parser(self) -> "LabelParser":
        from stillroom.tasks.labels import SpanLabelParser

        return SpanLabelParser(self.settings, self.model_config, self.notes)

    @override
    def clean_example(self, example: Example) -> Example:
        return redact_example(self.cleaner, example)[0]

    @override
    def get_config_fields(self, splits: Splits) -> dict[str, Any]:
        model_tags_tokens = self.model_config is not None and self.model_config.tags_tokens
        return {"tags_tokens": model_tags_tokens or has_subword_spans(splits["train"])}


class TokenClassificationTask(SlidingWindowTask):
    """Every token is trained on its tag, and a word is predicted by the tag of its first token."""

    kind = "tag"
    auto_model_class = "AutoModelForTokenClassification"
    hf_class_suffixes = ("ForTokenClassification",)
    pipeline_tag = "token-classification"
    has_logit_outputs = True
    has_label_names = True
    prediction_keys = ("entities", "score")
    routes = ("/tag",)
    accepts_pair = False
    dataset_builder = TokenClassificationDatasetBuilder

    @cached_property
    def has_entity_labels(self) -> bool:
        """Whether the labels mark entities, as opposed to one tag for every word."""
        return is_entity_scheme(self.config.labels)

    @property
    @override
    def scored_labels(self) -> list[str]:
        return list_span_names(self.config.labels)

    @override
    def read_input_file(self, file: "InputFile") -> "Iterator[Example | MalformedRow] | None":
        from stillroom.tasks.readers.conll import read_conll

        is_conll = file.name.lower().endswith((".conll", ".conllu"))
        return read_conll(file, tag_column=None) if is_conll else None

    @override
    def encode_first_window(self, example: Example) -> Window:
        return self.tokenize_and_truncate([example.texts], "right")[0]

    @override
    def _decode_example(self, example: Example, windows: list[Window], outputs: list[Array]) -> Prediction:
        offsets, logits = merge_window_outputs(windows, outputs, self.config.max_length)
        words = get_word_offsets(example)
        if self.config.tags_tokens:
            words = _split_words_at(words, offsets[:, 0])
        first_tokens = np.searchsorted(offsets[:, 1], words[:, 0], "right")
        has_token = np.append(offsets[:, 0], len(example.text))[first_tokens] < words[:, 1]
        words, first_tokens = words[has_token], first_tokens[has_token]
        probabilities = softmax(logits[first_tokens])
        tags = [self.config.labels[index] for index in probabilities.argmax(1).tolist()]
        if self.has_entity_labels:
            # Words that share one token continue the same entity.
            for index in np.flatnonzero(np.diff(first_tokens) == 0).tolist():
                tags[index + 1] = re.sub("^B-", "I-", tags[index + 1])
        return build_span_prediction(example.text, words, tags, probabilities.max(1), self.has_entity_labels)

    @override
    def convert_teacher_outputs(self, first_rows: Array, last_rows: Array, is_start: Array, is_end: Array) -> Array:
        """A token that continues a teacher's token cannot begin an entity, so `B-` probabilities move to `I-`."""
        rows, continuations = first_rows.copy(), np.flatnonzero(~is_start)
        for label, begin_id in self.label_ids.items():
            if label.startswith("B-") and (inside_id := self.label_ids.get(f"I-{label[2:]}")) is not None:
                rows[continuations, inside_id] = np.logaddexp(*rows[continuations][:, [begin_id, inside_id]].T)
                rows[continuations, begin_id] = IMPOSSIBLE_LOGIT
        return rows

    @override
    def restore_offsets(self, prediction: Prediction, passage: str, redacted: RedactedText) -> None:
        for entity in prediction["entities"]:
            start, end = redacted.to_original_span(entity["start"], entity["end"])
            entity.update(text=passage[start:end], start=start, end=end)

    @override
    def count_agreement(self, first: Prediction, second: Prediction) -> tuple[int, int]:
        first_spans, second_spans = _get_predicted_spans(first), _get_predicted_spans(second)
        return len(first_spans & second_spans), max(len(first_spans), len(second_spans))

    @override
    def build_targets(self, examples: Sequence[Example], windows: list[list[Window]]) -> Array:
        targets = [
            self._build_window_targets(example, window)
            for example, example_windows in zip(examples, windows, strict=True)
            for window in example_windows
        ]
        return np.concatenate(targets)[:, None]

    def _build_window_targets(self, example: Example, window: Window) -> Array:
        targets = np.full(len(window.ids), np.nan)
        indices, offsets = get_passage_tokens(window)
        if example.label is not None and len(indices):
            spans = [span for span in example.label if span[1] > offsets[0, 0] and span[0] < offsets[-1, 1]]
            tags = spans_to_tags(offsets, spans, self.has_entity_labels)
            targets[indices] = [self.label_ids.get(tag, np.nan) for tag in tags]
            unchecked_ids = [
                self.label_ids[tag] for name in example.unchecked_labels if (tag := f"B-{name}") in self.label_ids
            ]
            if unchecked_ids:
                targets[targets == self.label_ids[OUTSIDE_TAG]] = -min(unchecked_ids)
        return targets

    @override
    def compute_loss(self, outputs: "Tensor", targets: "Tensor", lengths: Array) -> "Tensor":
        """A target of `-k` accepts `O` and every tag from index `k` on, which updates appended after the labelling."""
        import torch

        tag_ids, target_ids = torch.arange(outputs.shape[1], device=outputs.device), targets.nan_to_num().long()
        is_unchecked = (tag_ids >= -target_ids) | (tag_ids == self.label_ids.get(OUTSIDE_TAG, -1))
        is_accepted = torch.where(target_ids < 0, is_unchecked, tag_ids == target_ids)
        log_likelihoods = outputs.log_softmax(1).masked_fill(~is_accepted, -torch.inf).logsumexp(1)
        return -log_likelihoods.where(targets[:, 0].isfinite(), 0).sum()

    @override
    def compute_chance_level_loss(self, targets: Array, batch_windows: float) -> float:
        return metrics.compute_entropy(targets)

    @override
    def compute_metrics(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> EvaluationResult:
        true_sets = [set(map(tuple, example.label)) for example in examples]
        predicted_sets = [
            {span for span in _get_predicted_spans(prediction) if span[2] not in example.unchecked_labels}
            for example, prediction in zip(examples, predictions, strict=True)
        ]
        span_counts = metrics.count_matches(true_sets, predicted_sets)
        word_counts = np.array(
            [self._count_word_matches(*row) for row in zip(examples, true_sets, predicted_sets, strict=True)]
        )
        scores = {"accuracy": metrics.compute_micro_f1(word_counts)}
        if self.has_entity_labels:
            correct_count, predicted_count, true_count = span_counts.sum(0).tolist()
            scores = {
                "f1": metrics.compute_micro_f1(span_counts),
                "precision": correct_count / max(predicted_count, 1),
                "recall": correct_count / max(true_count, 1),
                **scores,
            }
        pairs_by_example = [_pair_labels(*spans) for spans in zip(true_sets, predicted_sets, strict=True)]
        return EvaluationResult(
            scores,
            span_counts if self.has_entity_labels else word_counts,
            metrics.compute_micro_f1,
            confidence=np.array([prediction["score"] for prediction in predictions]),
            is_correct=np.ptp(span_counts, axis=1) == 0,
            label_pairs=[pair for pairs in pairs_by_example for pair in pairs],
            label_pair_counts=[len(pairs) for pairs in pairs_by_example],
        )

    def _count_word_matches(self, example: Example, true: set[Any], predicted: set[Any]) -> tuple[int, int, int]:
        """Return a row in the form of `metrics.count_matches`, whose micro F1 score is the word accuracy."""
        offsets = get_word_offsets(example)
        if self.config.tags_tokens:
            offsets = _split_words_at(offsets, np.arange(len(example.text)))
        true_tags = spans_to_tags(offsets, true, self.has_entity_labels)
        predicted_tags = spans_to_tags(offsets, predicted, self.has_entity_labels)
        return sum(map(str.__eq__, true_tags, predicted_tags)), len(offsets), len(offsets)

    @override
    def list_metric_names(self, examples: Sequence[Example]) -> tuple[str, ...]:
        if self.has_entity_labels:
            return "f1", "precision", "recall", "accuracy"
        return ("accuracy",)

    @override
    def predict_baseline(self, train: Sequence[Example], test: Sequence[Example]) -> list[Prediction]:
        from stillroom.tasks.tfidf import predict_tags

        return predict_tags(self.config, train, test)

    @override
    def to_label(self, prediction: Prediction) -> list[tuple[int, int, str]]:
        return sorted(_get_predicted_spans(prediction))

    @override
    def format_label(self, example: Example) -> str:
        return "; ".join(f"{example.text[start:end]} ({name})" for start, end, name in example.label)

    @override
    def format_prediction(self, prediction: Prediction) -> str:
        return "; ".join(f"{entity['text']} ({entity['label']})" for entity in prediction["entities"])


def _split_words_at(words: Array, boundaries: Array) -> Array:
    """Split the (start, end) rows of `words` at those character `boundaries` that lie inside a word."""
    word_indices = np.searchsorted(words[:, 0], boundaries) - 1
    inside = np.unique(boundaries[(word_indices >= 0) & (boundaries < np.append(words[:, 1], 0)[word_indices])])
    return np.sort(np.concatenate([words, np.stack([inside, inside], 1)]), axis=0)


def _get_predicted_spans(prediction: Prediction) -> set[tuple[int, int, str]]:
    return {(entity["start"], entity["end"], entity["label"]) for entity in prediction["entities"]}


def _pair_labels(true: set[Any], predicted: set[Any]) -> metrics.LabelPairs:
    """Return (true name, predicted name) for each character range that has a true or a predicted span."""
    true_names = {(start, end): name for start, end, name in true}
    predicted_names = {(start, end): name for start, end, name in predicted}
    return [(true_names.get(offsets), predicted_names.get(offsets)) for offsets in true_names | predicted_names]
