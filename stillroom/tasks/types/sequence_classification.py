"""Sequence classification: one label or several for a text or a pair of texts. `regression.py` predicts numbers."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, override

import numpy as np

from stillroom.common.errors import UserError
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.tasks import metrics
from stillroom.tasks.config import CONFIG_KEY, TaskConfig
from stillroom.tasks.dataset_builder import DatasetBuilder, Splits
from stillroom.tasks.examples import Example
from stillroom.tasks.sentence_transformers_io import reject_default_prompt
from stillroom.tasks.settings import LabelType, TaskSettings
from stillroom.tasks.task import Array, EvaluationResult, Prediction, TrainableTask, Window, softmax

if TYPE_CHECKING:
    from torch import Tensor

    from stillroom.data.readers.input_file import InputFile
    from stillroom.data.readers.rows import MalformedRow
    from stillroom.tasks.labels import LabelParser

PROBLEM_TYPES: dict[LabelType, str] = {
    "one": "single_label_classification",
    "several": "multi_label_classification",
    "number": "regression",
}
"""transformers' `problem_type` for each label type."""


def sigmoid(logits: Array) -> Array:
    """Return the logistic function of `logits`, without overflow."""
    probabilities: Array = np.exp(-np.logaddexp(0, -logits))
    return probabilities


class ClassificationDatasetBuilder(DatasetBuilder):
    """Reads one example from each row of a table."""

    setting_keys = ("folds", "pair", "label_type", "separator", "names", "truncation")

    def __init__(self, settings: TaskSettings, cleaner: Cleaner, model_config: TaskConfig | None) -> None:
        from stillroom.tasks.readers.example_reader import resolve_label_column

        super().__init__(resolve_label_column(settings), cleaner, model_config)

    @override
    def read_file(self, file: "InputFile") -> "Iterable[Example | MalformedRow]":
        from stillroom.tasks.readers.tables import read_table_examples

        return read_table_examples(file, self.settings, self.cleaner, requires_labels=self.settings.finetune)

    @override
    def create_label_parser(self) -> "LabelParser":
        from stillroom.tasks.table_labels import TableLabelParser

        return TableLabelParser(self.settings, self.model_config, self.notes)

    @override
    def has_text(self, example: Example) -> bool:
        return any(text.strip() for text in example.texts)

    @override
    def get_config_fields(self, splits: Splits) -> dict[str, Any]:
        model = self.model_config
        if model and model.apply_sigmoid and not self.settings.finetune:
            return {"apply_sigmoid": True}
        if self.label_parser.label_type != "number":
            return {}
        values = [example.label for example in splits["train"]]
        if model and not values:
            return {"label_mean": model.label_mean, "label_std": model.label_std}
        if len(set(values)) < 2:
            raise UserError("Every example of task.train has the same number as its label")
        return {"label_mean": statistics.fmean(values), "label_std": statistics.pstdev(values)}


class SequenceClassificationTask(TrainableTask):
    """One label for each example."""

    kind = "classify"
    auto_model_class = "AutoModelForSequenceClassification"
    hf_class_suffixes = ("ForSequenceClassification",)
    pipeline_tag = "text-classification"
    has_logit_outputs = True
    has_label_names = True
    prediction_keys: ClassVar[tuple[str, ...]] = ("label", "score")
    top_k_key = "scores"
    routes = ("/predict", "/rerank")
    dataset_builder = ClassificationDatasetBuilder
    is_first_token_classifier = True

    @classmethod
    @override
    def read_config_fields(cls, hf_config: dict[str, Any], directory: Path, name: str) -> dict[str, Any]:
        reject_default_prompt(directory, name)
        fields = super().read_config_fields(hf_config, directory, name)
        if hf_config.get(CONFIG_KEY):
            return fields
        label_types = {problem_type: label_type for label_type, problem_type in PROBLEM_TYPES.items()}
        label_type = label_types.get(hf_config.get("problem_type", ""), "one")
        if len(fields["labels"]) == 1 and label_type != "number":
            return fields | {"label_type": "number", "apply_sigmoid": True}
        return fields | {"label_type": label_type}

    @classmethod
    @override
    def build_config_entries(cls, config: TaskConfig) -> dict[str, Any]:
        problem_type = PROBLEM_TYPES["several" if config.apply_sigmoid else config.label_type]
        return super().build_config_entries(config) | {"problem_type": problem_type}

    @property
    @override
    def reads_pairs(self) -> bool:
        return bool(self.config.pair) or self.config.apply_sigmoid

    @property
    @override
    def tei_model_type(self) -> str:
        return "reranker" if len(self.config.labels) == 1 else "classifier"

    @property
    @override
    def supports_label_propagation(self) -> bool:
        return self.label_type == "one" and not self.config.pair

    @property
    @override
    def has_adaptive_truncation(self) -> bool:
        return not self.reads_pairs

    @override
    def validate_example(self, example: Example) -> None:
        if self.config.pair and example.pair is None:
            raise UserError("This model was trained on pairs of texts, and needs a pair")

    @override
    def get_default_epochs(self, example_count: float) -> float:
        """A label with many examples is learned within a few epochs, however small the data set is."""
        examples_per_label = example_count / max(len(self.config.labels), 1)
        epochs = min(400 / np.sqrt(example_count), max(4, 45 / np.sqrt(examples_per_label)))
        return float(np.clip(epochs, 1, 15))

    @staticmethod
    def compute_scores(logits: Array) -> Array:
        """Return the score of each label from `logits`."""
        return softmax(logits)

    def rank_labels(self, scores: Array, top: int | None = None) -> dict[str, float]:
        """Return the `top` labels, or all, with their `scores` in descending order."""
        order = np.argsort(-scores, kind="stable")[:top]
        return dict(zip([self.config.labels[index] for index in order.tolist()], scores[order].tolist(), strict=True))

    @override
    def decode(
        self, examples: Sequence[Example], windows: list[list[Window]], outputs: list[list[Array]], top: int = 0
    ) -> list[Prediction]:
        scores = self.compute_scores(np.array([logits for (logits,) in outputs]))
        predictions = self._build_predictions(scores)
        if top:
            for prediction, row in zip(predictions, scores, strict=True):
                prediction["scores"] = self.rank_labels(row, top)
        return predictions

    def _build_predictions(self, scores: Array) -> list[Prediction]:
        best = zip(scores.argmax(1).tolist(), scores.max(1).tolist(), strict=True)
        return [{"label": self.config.labels[index], "score": score} for index, score in best]

    @override
    def count_agreement(self, first: Prediction, second: Prediction) -> tuple[int, int]:
        return first["label"] == second["label"], 1

    @override
    def build_targets(self, examples: Sequence[Example], windows: list[list[Window]]) -> Array:
        return np.array([[self.label_ids.get(example.label, np.nan)] for example in examples])

    @override
    def compute_chance_level_loss(self, targets: Array, batch_windows: float) -> float:
        return metrics.compute_entropy(targets)

    @override
    def compute_metrics(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> EvaluationResult:
        pairs = [
            (example.label, prediction["label"]) for example, prediction in zip(examples, predictions, strict=True)
        ]
        is_correct = np.array([true == predicted for true, predicted in pairs])
        return EvaluationResult(
            {"accuracy": float(is_correct.mean()), "macro_f1": metrics.compute_macro_f1(pairs)},
            is_correct,
            confidence=np.array([prediction["score"] for prediction in predictions]),
            is_correct=is_correct,
            label_pairs=pairs,
        )

    @override
    def list_metric_names(self, examples: Sequence[Example]) -> tuple[str, ...]:
        return "accuracy", "macro_f1"

    @override
    def predict_baseline(self, train: Sequence[Example], test: Sequence[Example]) -> list[Prediction]:
        from stillroom.tasks.tfidf import predict_labels

        return predict_labels(self.config, train, test)


class MultiLabelClassificationTask(SequenceClassificationTask):
    """Any number of labels for each example.

    A target row lists their indices, and `-2 - index` for each unchecked label. It is padded with -1.
    """

    label_type = "several"
    prediction_keys = ("labels", "score")

    @staticmethod
    @override
    def compute_scores(logits: Array) -> Array:
        return sigmoid(logits)

    @override
    def _build_predictions(self, scores: Array) -> list[Prediction]:
        """The score is the probability that the decisions for all labels are correct."""
        joint_probabilities = np.maximum(scores, 1 - scores).prod(1).tolist()
        return [
            {"labels": list(self.rank_labels(row, int((row > 0.5).sum()))), "score": probability}
            for row, probability in zip(scores, joint_probabilities, strict=True)
        ]

    @override
    def count_agreement(self, first: Prediction, second: Prediction) -> tuple[int, int]:
        return set(first["labels"]) == set(second["labels"]), 1

    @override
    def build_targets(self, examples: Sequence[Example], windows: list[list[Window]]) -> Array:
        width = max(1, *(len(example.label or ()) + len(example.unchecked_labels) for example in examples))
        targets = np.full((len(examples), width), -1.0)
        for row, example in zip(targets, examples, strict=True):
            if example.label is None:
                row[0] = np.nan
            else:
                values = [self.label_ids.get(label, -1) for label in example.label]
                values += [-2 - self.label_ids.get(label, -1) for label in example.unchecked_labels]
                row[: len(values)] = values
        return targets

    @override
    def to_choice_logits(self, outputs: "Tensor", lengths: Array) -> "Tensor":
        """Treat each label as a binary decision, whose logits are 0 and its value in `outputs`."""
        from torch.nn.functional import pad

        return pad(outputs[..., None], (1, 0))

    @override
    def compute_loss(self, outputs: "Tensor", targets: "Tensor", lengths: Array) -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        label_count = outputs.shape[1]
        # The middle column absorbs the padding. The unchecked labels precede it in reverse order.
        columns = targets.nan_to_num(-1).long() + 1 + label_count
        flags = outputs.new_zeros(len(outputs), 2 * label_count + 1).scatter_(1, columns, 1)
        weight = targets[:, :1].isfinite() * (1 - flags[:, :label_count].flip(1))
        return binary_cross_entropy_with_logits(outputs, flags[:, label_count + 1 :], weight=weight, reduction="sum")

    @override
    def compute_chance_level_loss(self, targets: Array, batch_windows: float) -> float:
        rates = np.unique(targets[targets >= 0], return_counts=True)[1] / (self.count_loss_items(targets) + 1)
        return float(-(rates * np.log(rates) + (1 - rates) * np.log1p(-rates)).sum())

    @override
    def list_metric_names(self, examples: Sequence[Example]) -> tuple[str, ...]:
        return "micro_f1", "macro_f1", "accuracy"

    @override
    def compute_metrics(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> EvaluationResult:
        true_sets = [set(example.label) for example in examples]
        predicted_sets = [
            set(prediction["labels"]).difference(example.unchecked_labels)
            for example, prediction in zip(examples, predictions, strict=True)
        ]
        match_counts = metrics.count_matches(true_sets, predicted_sets)
        pairs = [
            (label if label in true else None, label if label in predicted else None)
            for true, predicted in zip(true_sets, predicted_sets, strict=True)
            for label in true | predicted
        ]
        is_correct = np.ptp(match_counts, axis=1) == 0
        scores = {
            "micro_f1": metrics.compute_micro_f1(match_counts),
            "macro_f1": metrics.compute_macro_f1(pairs),
            "accuracy": float(is_correct.mean()),
        }
        confidence = np.array([prediction["score"] for prediction in predictions])
        pair_counts = [len(true | predicted) for true, predicted in zip(true_sets, predicted_sets, strict=True)]
        return EvaluationResult(
            scores, match_counts, metrics.compute_micro_f1, confidence, is_correct, pairs, pair_counts
        )
