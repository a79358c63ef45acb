"""Counts predicted labels and confidences, for the server's /metrics and the summary of `stillroom predict`."""

from bisect import bisect_left
from dataclasses import dataclass, field

from stillroom.tasks.task import Prediction

CONFIDENCE_BOUNDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
"""The inclusive upper bound of each confidence bucket but the last."""


@dataclass
class PredictionStatistics:
    """Sums over predictions. It holds no input text."""

    label_counts: dict[str, int] = field(default_factory=dict)
    label_confidence_sums: dict[str, float] = field(default_factory=dict)
    confidence_counts: list[int] = field(default_factory=lambda: [0] * (len(CONFIDENCE_BOUNDS) + 1))
    confidence_sum: float = 0.0
    value_count: int = 0
    value_sum: float = 0.0

    def add_prediction(self, prediction: Prediction) -> None:
        """Count the labels, the `score` and the numeric `value` that `prediction` has."""
        if (score := prediction.get("score")) is not None:
            self.confidence_counts[bisect_left(CONFIDENCE_BOUNDS, score)] += 1
            self.confidence_sum += float(score)
        elif isinstance(value := prediction.get("value"), float):
            self.value_count += 1
            self.value_sum += value
        if "label" in prediction:
            self._add_label(str(prediction["label"]), 1, float(score or 0))
        for label in prediction.get("labels", ()):
            self._add_label(label, 1, float(score or 0))
        for entity in prediction.get("entities", ()):
            self._add_label(entity["label"], 1, float(entity["score"]))

    def merge(self, other: "PredictionStatistics") -> None:
        """Add the sums of `other`."""
        for label, count in other.label_counts.items():
            self._add_label(label, count, other.label_confidence_sums[label])
        self.confidence_counts = list(map(sum, zip(self.confidence_counts, other.confidence_counts, strict=True)))
        self.confidence_sum += other.confidence_sum
        self.value_count += other.value_count
        self.value_sum += other.value_sum

    def _add_label(self, label: str, count: int, confidence_sum: float) -> None:
        self.label_counts[label] = self.label_counts.get(label, 0) + count
        self.label_confidence_sums[label] = self.label_confidence_sums.get(label, 0.0) + confidence_sum
