"""Extractive question answering: finding the span of a passage that answers a question."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from random import Random
from typing import TYPE_CHECKING, Any, override

import numpy as np
import regex
from numpy.lib.stride_tricks import sliding_window_view

from stillroom.common.errors import UserError
from stillroom.common.writing_systems import SPACED_WORD
from stillroom.tasks.cloze import make_cloze_question
from stillroom.tasks.dataset_builder import DatasetBuilder, Splits
from stillroom.tasks.examples import Example, RedactedText, redact_example
from stillroom.tasks.sliding_windows import IMPOSSIBLE_LOGIT, SlidingWindowTask, get_passage_tokens
from stillroom.tasks.task import Array, EvaluationResult, Prediction, Window, softmax

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel

    from stillroom.data.readers.input_file import InputFile
    from stillroom.data.readers.rows import MalformedRow

MAX_ANSWER_TOKENS = 50
PUNCTUATION = regex.compile(r"[\p{P}[:punct:]]")
ARTICLES = {"a", "an", "the"}


class QuestionAnsweringDatasetBuilder(DatasetBuilder):
    """Reads SQuAD JSON, or one record per question. A label is the list of the answers' spans."""

    setting_keys = ("folds", "abstain")
    has_span_labels = True

    @override
    def read_file(self, file: "InputFile") -> "Iterable[Example | MalformedRow]":
        from stillroom.tasks.readers.squad import read_labelled_questions

        return read_labelled_questions(file, self.settings, self.notes)

    @override
    def clean_example(self, example: Example) -> Example:
        return redact_example(self.cleaner, example)[0]

    @override
    def get_split_key(self, example: Example) -> str:
        return example.passage

    @override
    def get_config_fields(self, splits: Splits) -> dict[str, Any]:
        if self.settings.abstain is not None:
            return {"may_abstain": self.settings.abstain}
        examples = splits["train"] or splits["validation"] or splits["test"]
        model_abstains = self.model_config is not None and self.model_config.may_abstain
        return {"may_abstain": model_abstains or any(not example.label for example in examples)}


class QuestionAnsweringTask(SlidingWindowTask):
    """The two target columns are one-hot start and end positions: the first token in a window without the answer."""

    kind = "answer"
    auto_model_class = "AutoModelForQuestionAnswering"
    hf_class_suffixes = ("ForQuestionAnswering",)
    pipeline_tag = "question-answering"
    has_logit_outputs = True
    prediction_keys = ("answer", "start", "end", "score")
    text_key = "question"
    routes = ("/answer",)
    has_query_and_passage = True
    default_max_length = 384
    dataset_builder = QuestionAnsweringDatasetBuilder
    base_learning_rate = 5e-5

    @property
    @override
    def reads_pairs(self) -> bool:
        return True

    @property
    @override
    def input_columns(self) -> tuple[list[str] | None, list[str] | None]:
        return ["question"], ["context"]

    @override
    def read_input_file(self, file: "InputFile") -> "Iterator[Example | MalformedRow]":
        from stillroom.tasks.readers.squad import read_questions

        return read_questions(file, with_answers=False)

    @override
    def validate_example(self, example: Example) -> None:
        if example.pair is None:
            raise UserError("This model needs a question and a context")

    @override
    def make_unlabelled_example(self, text: str, rng: Random) -> Example:
        return Example(make_cloze_question(text, rng), text)

    @override
    def convert_teacher_outputs(self, first_rows: Array, last_rows: Array, is_start: Array, is_end: Array) -> Array:
        logits = np.column_stack([first_rows[:, 0], last_rows[:, 1]])
        return np.where(np.column_stack([is_start, is_end]), logits, IMPOSSIBLE_LOGIT)

    @override
    def run_padded(self, model: "PreTrainedModel", inputs: dict[str, "Tensor"]) -> "Tensor":
        import torch

        outputs = model(**inputs)
        return torch.stack([outputs.start_logits, outputs.end_logits], -1)

    @override
    def _decode_example(self, example: Example, windows: list[Window], outputs: list[Array]) -> Prediction:
        candidates = [(-np.inf, 0.0, 0, 0)]  # (summed logits, probability, start, end)
        null_answers = []  # (summed logits, probability)
        for window, logits in zip(windows, outputs, strict=True):
            indices, offsets = get_passage_tokens(window)
            probabilities = softmax(logits[np.append(indices, 0)], axis=0)
            null_answers.append((logits[0].sum(), probabilities[-1].prod()))
            if len(indices):
                end_logits = np.pad(logits[indices, 1], (0, MAX_ANSWER_TOKENS - 1), constant_values=-np.inf)
                span_logits = logits[indices, :1] + sliding_window_view(end_logits, MAX_ANSWER_TOKENS)
                first, distance = divmod(int(span_logits.argmax()), MAX_ANSWER_TOKENS)
                last = first + distance
                probability = probabilities[first, 0] * probabilities[last, 1]
                candidates.append((span_logits.max(), probability, int(offsets[first, 0]), int(offsets[last, 1])))
        best_logit, score, start, end = max(candidates)
        null_logit, null_probability = min(null_answers)
        if self.config.may_abstain and null_logit > best_logit:
            score, start, end = null_probability, 0, 0
        span_text = example.passage[start:end]
        start += len(span_text) - len(span_text.lstrip())
        answer = span_text.strip()
        return {"answer": answer, "start": start, "end": start + len(answer), "score": float(score)}

    @override
    def restore_offsets(self, prediction: Prediction, passage: str, redacted: RedactedText) -> None:
        start, end = redacted.to_original_span(prediction["start"], prediction["end"])
        prediction.update(answer=passage[start:end], start=start, end=end)

    @override
    def count_agreement(self, first: Prediction, second: Prediction) -> tuple[int, int]:
        return first["answer"] == second["answer"], 1

    @override
    def build_targets(self, examples: Sequence[Example], windows: list[list[Window]]) -> Array:
        return np.concatenate(
            [
                self._build_window_targets(example, window)
                for example, example_windows in zip(examples, windows, strict=True)
                for window in example_windows
            ]
        )

    def _build_window_targets(self, example: Example, window: Window) -> Array:
        if example.label is None:
            return np.full((len(window.ids), 2), np.nan)
        first = last = 0
        if example.label:
            start, end, _ = example.label[0]
            indices, offsets = get_passage_tokens(window)
            covered = indices[(offsets[:, 1] > start) & (offsets[:, 0] < end)]
            if len(covered) and offsets[0, 0] <= start and end <= offsets[-1, 1]:
                first, last = covered[0], covered[-1]
        targets = np.zeros((len(window.ids), 2))
        targets[first, 0] = targets[last, 1] = 1
        return targets

    @override
    def count_loss_items(self, targets: Array) -> int:
        return int(np.nansum(targets))

    @override
    def count_distillation_items(self, lengths: Array) -> int:
        return 2 * len(lengths)

    @override
    def to_choice_logits(self, outputs: "Tensor", lengths: Array) -> "Tensor":
        return _pad_by_window(outputs, lengths, padding_value=-1e4)

    @override
    def compute_loss(self, outputs: "Tensor", targets: "Tensor", lengths: Array) -> "Tensor":
        log_probabilities = self.to_choice_logits(outputs, lengths).log_softmax(-1)
        return -(log_probabilities * _pad_by_window(targets.nan_to_num(), lengths, padding_value=0)).sum()

    @override
    def compute_chance_level_loss(self, targets: Array, batch_windows: float) -> float:
        return float(np.log(2 * len(targets) / self.count_loss_items(targets)))

    @override
    def compute_metrics(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> EvaluationResult:
        exact_matches, f1_scores = [], []
        for example, prediction in zip(examples, predictions, strict=True):
            references = [_normalize_answer(example.passage[start:end]) for start, end, _ in example.label] or [[]]
            predicted = _normalize_answer(prediction["answer"])
            exact_matches.append(predicted in references)
            f1_scores.append(max(_compute_word_f1(reference, predicted) for reference in references))
        return EvaluationResult(
            {"f1": float(np.mean(f1_scores)), "exact_match": float(np.mean(exact_matches))},
            np.array(f1_scores),
            confidence=np.array([prediction["score"] for prediction in predictions]),
            is_correct=np.array(exact_matches),
        )

    @override
    def list_metric_names(self, examples: Sequence[Example]) -> tuple[str, ...]:
        return "f1", "exact_match"

    @override
    def predict_baseline(self, train: Sequence[Example], test: Sequence[Example]) -> list[Prediction]:
        from stillroom.tasks.tfidf import predict_answers

        return predict_answers(self.config, train, test)

    @override
    def to_label(self, prediction: Prediction) -> list[tuple[int, int, str]]:
        return [(prediction["start"], prediction["end"], "")] if prediction["answer"] else []

    @override
    def format_label(self, example: Example) -> str:
        return "; ".join(example.passage[start:end] for start, end, _ in example.label)


def _normalize_answer(answer: str) -> list[str]:
    """SQuAD's normalization, except that each character of an unspaced script is a word."""
    words = (word.strip() for word in SPACED_WORD.findall(PUNCTUATION.sub("", answer.lower())))
    return [word for word in words if word not in ARTICLES]


def _compute_word_f1(reference: list[str], predicted: list[str]) -> float:
    if not reference and not predicted:
        return 1.0
    return 2 * (Counter(reference) & Counter(predicted)).total() / (len(reference) + len(predicted))


def _pad_by_window(rows: "Tensor", lengths: Array, padding_value: float) -> "Tensor":
    """Reshape `rows` from (tokens, 2) to (windows, 2, maximum length)."""
    from stillroom.models.packing import to_device

    is_token = np.arange(lengths.max()) < lengths[:, None]
    padded = rows.new_full((is_token.size, 2), padding_value)
    return padded.index_copy(0, to_device(np.flatnonzero(is_token), rows.device), rows).view(*is_token.shape, 2).mT
