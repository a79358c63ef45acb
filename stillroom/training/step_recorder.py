"""Reads the results of launched steps from the device, checks them for divergence and records them."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from stillroom.common.errors import NonRetryableError
from stillroom.training.distributed import PendingSums
from stillroom.training.divergence import DivergenceDetector, PlateauDetector
from stillroom.training.execution_plan import ExecutionPlan
from stillroom.training.job import DriverChannel, Job, StepMetrics
from stillroom.training.metrics import MetricsWriter
from stillroom.training.throughput import StepTimer, ThroughputMonitor


@dataclass(frozen=True)
class PendingStep:
    """A step that has been launched, and that the device may still be running."""

    step: int
    learning_rate: float
    totals: PendingSums
    """`sum/TERM` and `count/TERM` for each term, `count/tokens`, `grad_norm` and `gradient_order_hash`."""
    gradient_order_hash: int
    timer: StepTimer


class StepRecorder:
    """Turns each `PendingStep` of `job` into a row of `metrics.jsonl`, in order.

    Args:
        job: The job.
        plan: Its execution plan.
        channel: Receives each row.
        metrics_writer: Stores each row; None on all but the main rank.
        loss_weights: The weight of each term in the loss.
        divergence_detector: Checks each step.
        token_count: The number of tokens in earlier steps.
        evaluate_if_due: Takes a step and its metrics, and returns any evaluation metrics to add to its row.
    """

    def __init__(
        self,
        job: Job,
        plan: ExecutionPlan,
        channel: DriverChannel,
        metrics_writer: MetricsWriter | None,
        loss_weights: dict[str, float],
        divergence_detector: DivergenceDetector,
        token_count: int,
        evaluate_if_due: Callable[[int, StepMetrics], StepMetrics],
    ) -> None:
        self.token_count = token_count
        self.checkpoint_seconds = 0.0
        """How long the last checkpoint blocked training. It is reported in the next row."""
        self._schedule, self._world_size = job.schedule, plan.world_size
        self._channel, self._metrics_writer = channel, metrics_writer
        self._loss_weights, self._evaluate_if_due = loss_weights, evaluate_if_due
        self._divergence_detector = divergence_detector
        self._plateau_detector = PlateauDetector(job.chance_level_loss, job.schedule.steps)
        self._throughput = ThroughputMonitor(job, plan)
        self._pending_steps: deque[PendingStep] = deque()

    def add_step(self, pending_step: PendingStep) -> None:
        """Queue `pending_step` without waiting for the device."""
        self._pending_steps.append(pending_step)

    def record_steps(self, keep_count: int = 0) -> None:
        """Wait for, check and record all queued steps but the newest `keep_count`."""
        while len(self._pending_steps) > keep_count:
            self._record_step(self._pending_steps.popleft())

    def _record_step(self, pending_step: PendingStep) -> None:
        step, totals = pending_step.step, pending_step.totals.read()
        if totals["gradient_order_hash"] != pending_step.gradient_order_hash * self._world_size:
            raise NonRetryableError("The workers computed their gradients in different orders. Set compute.zero to 0.")
        terms = [name.removeprefix("sum/") for name in totals if name.startswith("sum/")]
        metrics = {f"train/{term}": totals[f"sum/{term}"] / max(totals[f"count/{term}"], 1) for term in terms}
        loss = sum(metrics[f"train/{term}"] * weight for term, weight in self._loss_weights.items())
        gradient_norm = totals["grad_norm"] / self._world_size
        self._divergence_detector.check_step(step, loss, gradient_norm, step == self._schedule.steps)
        self._plateau_detector.check_step(step, loss)

        step_token_count = int(totals["count/tokens"])
        self.token_count += step_token_count
        metrics |= {
            "train/loss": loss,
            "train/grad_norm": gradient_norm,
            "train/learning_rate": pending_step.learning_rate,
            "train/tokens": self.token_count,
            **self._throughput.compute_metrics(pending_step.timer, step_token_count),
        }
        if self.checkpoint_seconds:
            metrics["speed/checkpoint_seconds"] = self.checkpoint_seconds
            self.checkpoint_seconds = 0.0
        metrics |= self._evaluate_if_due(step, metrics)
        if self._metrics_writer:
            row = {"step": step, "time": time.time(), **metrics}
            self._metrics_writer.append_row(row)
            self._channel.send_event(row)
