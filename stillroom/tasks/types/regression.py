"""The forms of sequence classification whose output is a number."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, override

import numpy as np

from stillroom.tasks import metrics
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Array, EvaluationResult, Prediction, Window
from stillroom.tasks.types.sequence_classification import SequenceClassificationTask, sigmoid

if TYPE_CHECKING:
    from torch import Tensor


PROBABILITY_TOLERANCE = 0.025
"""Two predicted probabilities agree if they differ by at most this."""
REGRESSION_TOLERANCE = 0.05
"""Two predicted numbers agree if they differ by at most this many standard deviations of the labels."""


class RegressionTask(SequenceClassificationTask):
    """A number for each example. During training, outputs and targets are z-scores."""

    label_type = "number"
    has_logit_outputs = False
    prediction_keys = ("value",)

    @staticmethod
    @override
    def compute_scores(logits: Array) -> Array:
        return logits

    @override
    def _build_predictions(self, scores: Array) -> list[Prediction]:
        return [{"value": row[0] if len(row) == 1 else row} for row in scores.tolist()]

    @override
    def count_agreement(self, first: Prediction, second: Prediction) -> tuple[int, int]:
        tolerance = REGRESSION_TOLERANCE * self.config.label_std
        return np.allclose(first["value"], second["value"], rtol=0, atol=tolerance), 1

    @override
    def build_targets(self, examples: Sequence[Example], windows: list[list[Window]]) -> Array:
        values = np.array([[example.label] for example in examples], float)
        z_scores: Array = (values - self.config.label_mean) / self.config.label_std
        return z_scores

    @override
    def compute_loss(self, outputs: "Tensor", targets: "Tensor", lengths: Array) -> "Tensor":
        return (outputs - targets.nan_to_num()).square().where(targets.isfinite(), 0).sum()

    @override
    def compute_distillation_loss(
        self, outputs: "Tensor", teacher_outputs: "Tensor", lengths: Array, temperature: float
    ) -> "Tensor":
        return (outputs - teacher_outputs).square().sum()

    @override
    def compute_chance_level_loss(self, targets: Array, batch_windows: float) -> float:
        return float(np.nanvar(targets))

    @override
    def list_metric_names(self, examples: Sequence[Example]) -> tuple[str, ...]:
        return "pearson", "spearman", "mean_error"

    @override
    def compute_metrics(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> EvaluationResult:
        pairs = np.array(
            [(example.label, prediction["value"]) for example, prediction in zip(examples, predictions, strict=True)]
        )
        scores = {
            "pearson": metrics.compute_pearson(pairs),
            "spearman": metrics.compute_spearman(pairs),
            "mean_error": float(np.abs(np.diff(pairs)).mean()),
        }
        return EvaluationResult(scores, pairs, metrics.compute_pearson)


class CrossEncoderTask(RegressionTask):
    """A published model whose single output is the logit of a probability."""

    label_type = "probability"
    has_logit_outputs = True

    @staticmethod
    @override
    def compute_scores(logits: Array) -> Array:
        return sigmoid(logits)

    @override
    def count_agreement(self, first: Prediction, second: Prediction) -> tuple[int, int]:
        return abs(first["value"] - second["value"]) <= PROBABILITY_TOLERANCE, 1

    @override
    def compute_loss(self, outputs: "Tensor", targets: "Tensor", lengths: Array) -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        probabilities = targets.nan_to_num().clamp(0, 1)
        return binary_cross_entropy_with_logits(outputs, probabilities, weight=targets.isfinite(), reduction="sum")
