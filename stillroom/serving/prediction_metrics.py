"""The Prometheus metrics of what the model predicts, in which a drift of its inputs shows."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import accumulate
from threading import Lock

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from stillroom.inference.statistics import CONFIDENCE_BOUNDS, PredictionStatistics
from stillroom.tasks.task import Prediction, Task


class PredictionCollector(Collector):
    """Counts the predictions of `task`. Any thread may use it."""

    def __init__(self, task: Task) -> None:
        # Prometheus's `rate` misses the first increase of a series that did not start at 0.
        labels = task.config.labels if {"label", "labels"}.intersection(task.prediction_keys) else []
        self._statistics = PredictionStatistics(dict.fromkeys(labels, 0), dict.fromkeys(labels, 0.0))
        self._prediction_keys = task.prediction_keys
        self._lock = Lock()

    def add_predictions(self, predictions: list[Prediction]) -> None:
        """Count `predictions`."""
        with self._lock:
            for prediction in predictions:
                self._statistics.add_prediction(prediction)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics that apply to the task."""
        with self._lock:
            statistics = deepcopy(self._statistics)
        for name, description, values in (
            ("stillroom_predicted_labels", "Predictions of each label", statistics.label_counts),
            ("stillroom_label_confidence", "The sum of their scores", statistics.label_confidence_sums),
        ):
            counter = CounterMetricFamily(name, description, labels=["label"])
            for label, value in values.items():
                counter.add_metric([label], value)
            if values:
                yield counter
        if "score" in self._prediction_keys:
            bounds = [*map(str, CONFIDENCE_BOUNDS), "+Inf"]
            buckets = list(zip(bounds, accumulate(statistics.confidence_counts), strict=True))
            yield HistogramMetricFamily(
                "stillroom_confidence", "The score of each prediction", buckets, statistics.confidence_sum
            )
        if "value" in self._prediction_keys:
            yield SummaryMetricFamily(
                "stillroom_predicted_value", "Predicted numbers", statistics.value_count, statistics.value_sum
            )
