"""Which checkpoint of a task's model is saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from stillroom.common.errors import UserError
from stillroom.tasks.examples import Example
from stillroom.tasks.task import TrainableTask
from stillroom.training.job import StepMetrics

LOWER_IS_BETTER = ("loss", "mean_error")


@dataclass(frozen=True)
class SelectionOptions:
    """How a stage chooses and calibrates the checkpoint that it saves."""

    metrics: tuple[str, ...] = ("score",)
    """The validation metrics whose mean is maximized. `score` is the task's primary metric."""
    min_step: int = 0
    """Earlier checkpoints are not candidates."""
    temperature: float = 1.0
    """Calibrates a model that has no labelled validation examples."""

    def compute_selection_metric(self, row: StepMetrics) -> float | None:
        """Return the value to maximize for the evaluation in `row`, or None if its checkpoint is not a candidate."""
        if row["step"] < self.min_step or "eval/loss" not in row:
            return None
        return fmean(-row[f"eval/{name}"] if name in LOWER_IS_BETTER else row[f"eval/{name}"] for name in self.metrics)


def select_metric_names(
    requested: str | None, task: TrainableTask, validation: Sequence[Example], has_rare_labels: bool
) -> tuple[str, ...]:
    """Return `SelectionOptions.metrics` for the `requested` value of `task.metric`, on the `validation` examples.

    If the data `has_rare_labels`, which hardly change the primary metric of `task`, macro F1 counts equally.
    """
    available = (*task.list_metric_names(validation), "loss")
    if requested is None:
        return ("score", "macro_f1") if has_rare_labels and "macro_f1" in available else ("score",)
    if requested not in available:
        raise UserError(f"task.metric is {requested!r}, but this task's metrics are {', '.join(available)}")
    return (requested,)
