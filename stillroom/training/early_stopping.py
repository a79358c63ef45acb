"""Shortens a schedule once validation has stopped improving."""

import logging
import math
from collections.abc import Callable

from stillroom.training.distributed import DistributedContext
from stillroom.training.job import Job, StepMetrics
from stillroom.training.metrics import read_metrics
from stillroom.training.schedule import Schedule

logger = logging.getLogger(__name__)

COOLDOWN_FRACTION = 0.25
"""The length of the final decay, as a fraction of `early_stopping_steps`."""
MIN_RELATIVE_LOSS_DECREASE = 0.01
MIN_COMPLETED_FRACTION = 0.5
"""Before this fraction of the schedule, a stall may be a slow start, which `PlateauDetector` handles."""


class EarlyStopping:
    """The last step and the learning rates of a schedule, given the evaluations so far.

    When neither `eval/loss` nor the selection metric has improved for `early_stopping_steps`, the learning rate decays
    linearly to zero over a few more steps, so that the last evaluation is of annealed weights, as in a full run.

    Args:
        schedule: The full schedule.
        get_selection_metric: Returns the value in a step's metrics that the saved model maximizes. If it returns
            None, training does not stop early.
    """

    def __init__(self, schedule: Schedule, get_selection_metric: Callable[[StepMetrics], float | None]) -> None:
        self.last_step = schedule.steps
        self._schedule, self._get_selection_metric = schedule, get_selection_metric
        self._stall_steps = schedule.config.early_stopping_steps
        self._cooldown_start: int | None = None
        self._best_loss, self._best_metric = math.inf, -math.inf
        self._last_improved_step = 0

    def restore_state(self, job: Job, completed_steps: int, distributed: DistributedContext) -> None:
        """Replay the evaluations of the `completed_steps` of `job`. All ranks of `distributed` must call this."""
        if not (self._stall_steps and completed_steps):
            return
        rows = read_metrics(job.directory) if distributed.is_main_rank else iter(())
        evaluations = [row for row in rows if "eval/loss" in row and 0 < row["step"] <= completed_steps]
        for row in distributed.broadcast_object(evaluations):
            self.record_evaluation(row)

    def record_on_all_ranks(self, row: StepMetrics, distributed: DistributedContext) -> None:
        """Record the main rank's `row` on every rank of `distributed`, so that rounding cannot make them disagree."""
        if self._stall_steps:
            self.record_evaluation(distributed.broadcast_object(row))

    def record_evaluation(self, row: StepMetrics) -> None:
        """Note the evaluated step `row`, and shorten the schedule if validation has stalled."""
        if self._cooldown_start is not None or (metric := self._get_selection_metric(row)) is None:
            return
        step = int(row["step"])
        if row["eval/loss"] < (1 - MIN_RELATIVE_LOSS_DECREASE) * self._best_loss:
            self._best_loss, self._last_improved_step = row["eval/loss"], step
        if metric > self._best_metric:
            self._best_metric, self._last_improved_step = metric, step
        last_step = step + math.ceil(COOLDOWN_FRACTION * self._stall_steps)
        has_stalled = step - self._last_improved_step >= self._stall_steps
        if has_stalled and step >= MIN_COMPLETED_FRACTION * self.last_step and last_step < self.last_step:
            logger.info(
                f"validation has not improved since step {self._last_improved_step:,}, "
                f"so training ends at step {last_step:,} instead of {self.last_step:,}"
            )
            self._cooldown_start, self.last_step = step, last_step

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate of `step`, where the first step is 1."""
        start = self._cooldown_start
        if start is None or step <= start:
            return self._schedule.get_learning_rate(step)
        return self._schedule.get_learning_rate(start) * (1 - (step - start) / (self.last_step - start + 1))
