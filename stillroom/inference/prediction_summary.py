"""The totals of a `stillroom predict` command."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from stillroom.common.errors import UserError
from stillroom.inference.prediction_rows import Record
from stillroom.inference.statistics import CONFIDENCE_BOUNDS, PredictionStatistics

MAX_ERROR_MESSAGES = 20
OTHER_ERRORS = "Other errors"


@dataclass
class PredictionSummary:
    """Counts output rows. It holds no input text."""

    row_count: int = 0
    resumed_row_count: int = 0
    """How many of the rows an earlier attempt wrote."""
    error_counts: dict[str, int] = field(default_factory=dict)
    statistics: PredictionStatistics = field(default_factory=PredictionStatistics)

    @property
    def failed_row_count(self) -> int:
        """The number of rows that have an `error`."""
        return sum(self.error_counts.values())

    def count_rows(self, rows: Iterable[Record]) -> Iterator[Record]:
        """Yield `rows`, and add each to the totals."""
        for row in rows:
            self.row_count += 1
            if "error" in row:
                self._add_error(row["error"], 1)
            else:
                self.statistics.add_prediction(row)
            yield row

    def merge(self, other: "PredictionSummary") -> None:
        """Add the totals of `other`."""
        self.row_count += other.row_count
        self.resumed_row_count += other.resumed_row_count
        self.statistics.merge(other.statistics)
        for message, count in other.error_counts.items():
            self._add_error(message, count)

    def require_predictions(self) -> None:
        """Raise `UserError` if there are rows and all of them have an `error`."""
        if self.row_count and self.failed_row_count == self.row_count:
            message = max(self.error_counts, key=lambda key: (key != OTHER_ERRORS, self.error_counts[key]))
            raise UserError(f"No input could be used. {message}")

    def to_dict(self, output: str | None, seconds: float) -> dict[str, Any]:
        """Return the JSON form, for a command that wrote `output` in `seconds`."""
        statistics = self.statistics
        result: dict[str, Any] = {
            "output": output,
            "rows": self.row_count,
            "failed_rows": self.failed_row_count,
            "resumed_rows": self.resumed_row_count,
            "seconds": seconds,
            "rows_per_second": (self.row_count - self.resumed_row_count) / seconds,
            "errors": self.error_counts,
            "labels": dict(sorted(statistics.label_counts.items(), key=lambda item: (-item[1], item[0]))),
        }
        if score_count := sum(statistics.confidence_counts):
            result["mean_score"] = statistics.confidence_sum / score_count
            bounds = map(str, (*CONFIDENCE_BOUNDS, 1.0))
            result["score_histogram"] = dict(zip(bounds, statistics.confidence_counts, strict=True))
        if statistics.value_count:
            result["mean_value"] = statistics.value_sum / statistics.value_count
        return result

    def _add_error(self, message: str, count: int) -> None:
        if message not in self.error_counts and len(self.error_counts) >= MAX_ERROR_MESSAGES:
            message = OTHER_ERRORS
        self.error_counts[message] = self.error_counts.get(message, 0) + count
