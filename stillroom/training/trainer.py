"""The training loop."""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import torch
from torch import Tensor

from stillroom.common.fast_path_config import FastPathConfig
from stillroom.common.hashing import derive_key
from stillroom.training.backend import TrainingBackend
from stillroom.training.best_model import BestModelSaver
from stillroom.training.checkpointer import AsyncCheckpointer
from stillroom.training.distributed import DistributedContext, PendingSums
from stillroom.training.divergence import DivergenceDetector, DivergenceError
from stillroom.training.early_stopping import EarlyStopping
from stillroom.training.execution_plan import ExecutionPlan
from stillroom.training.fast_path import FastPathCheck
from stillroom.training.job import Batch, BatchSource, DriverChannel, Job, StepMetrics
from stillroom.training.metrics import MetricsWriter
from stillroom.training.objective import Objective
from stillroom.training.step_recorder import PendingStep, StepRecorder
from stillroom.training.throughput import StepTimer

logger = logging.getLogger(__name__)

READ_DELAY_STEPS = {"cpu": 0, "cuda": 1}
"""How many steps the host may launch before it reads a result."""

type Totals = dict[str, float | Tensor]


@dataclass
class Trainer:
    """Runs one rank's part of a job. Every method is a collective operation."""

    job: Job
    channel: DriverChannel
    distributed: DistributedContext
    plan: ExecutionPlan
    batch_source: BatchSource
    objective: Objective[Any]
    backend: TrainingBackend

    @cached_property
    def _early_stopping(self) -> EarlyStopping:
        return EarlyStopping(self.job.schedule, self.objective.get_selection_metric)

    def train(self, completed_steps: int, token_count: int, divergence_detector: DivergenceDetector) -> bool:
        """Train to the end of the schedule, or until validation stalls. Return False if a stop request ended it.

        On a GPU, a step's results and the ranks' votes are read while the next step runs. Every launched step is
        read and checked before an evaluation or a checkpoint, so a diverged step reaches neither.

        Args:
            completed_steps: The number of steps restored from a checkpoint, or 0.
            token_count: The number of tokens in those steps.
            divergence_detector: Holds the reference loss after those steps.
        """
        job, schedule, read_delay = self.job, self.job.schedule, READ_DELAY_STEPS[self.plan.device]
        metrics_writer = MetricsWriter(job.directory, completed_steps) if self.distributed.is_main_rank else None
        checkpointer = AsyncCheckpointer(job, self.backend, self.distributed, metrics_writer, self.plan.bf16)
        model_saver = BestModelSaver(job, self.objective, self.backend, self.distributed, completed_steps > 0)
        evaluate_if_due = partial(self._evaluate_if_due, model_saver)
        weights = self.objective.loss_weights
        recorder = StepRecorder(
            job, self.plan, self.channel, metrics_writer, weights, divergence_detector, token_count, evaluate_if_due
        )
        pending_votes: deque[PendingSums] = deque()
        self._early_stopping.restore_state(job, completed_steps, self.distributed)

        with ThreadPoolExecutor(1) as prefetcher:
            next_micro_batches = prefetcher.submit(self.load_micro_batches, completed_steps + 1)
            for step in range(completed_steps + 1, schedule.steps + 1):
                timer = StepTimer(self.plan.device)
                micro_batches = next_micro_batches.result()
                timer.mark_input_ready()
                next_micro_batches = prefetcher.submit(self.load_micro_batches, step + 1)

                recorder.add_step(self.train_step(step, micro_batches, timer))
                recorder.record_steps(keep_count=0 if self._is_evaluation_due(step) else read_delay)
                checkpointer.raise_if_failed()
                if step == self._early_stopping.last_step:
                    break

                local_votes = {"stop": self.channel.is_stop_requested(), "save": checkpointer.is_overdue()}
                pending_votes.append(self.distributed.start_all_reduce_sum(local_votes))
                votes = {"stop": 0.0, "save": 0.0}
                if len(pending_votes) > read_delay:
                    votes = pending_votes.popleft().read()
                if votes["stop"] or votes["save"] or checkpointer.is_scheduled(step):
                    while pending_votes:  # Their requests to save are met by this checkpoint.
                        votes["stop"] += pending_votes.popleft().read()["stop"]
                    recorder.record_steps()
                    if divergence_detector.is_stable:
                        recorder.checkpoint_seconds = checkpointer.save_checkpoint(
                            step, recorder.token_count, divergence_detector.reference_loss
                        )
                    else:
                        logger.warning(f"Skipping the checkpoint at step {step} because the loss is spiking")
                if votes["stop"]:
                    break

        checkpointer.wait_for_write()
        if metrics_writer:
            metrics_writer.flush()
        return step == self._early_stopping.last_step

    def train_step(self, step: int, micro_batches: list[Batch], timer: StepTimer) -> PendingStep:
        """Launch optimizer step `step` on this rank's `micro_batches`, and stop `timer`. It reads nothing back."""
        self._seed_dropout(step)
        self.objective.prepare_step(step, micro_batches, self.backend.forward)
        self._seed_dropout(step)

        local_counts: Totals = defaultdict(float)
        for batch in micro_batches:
            batch_counts = self.objective.count_loss_items(batch) | {"tokens": batch.token_count}
            _accumulate_totals(local_counts, batch_counts, batch)
        counts = self.distributed.start_all_reduce_sum(local_counts).values
        scales = {name: weight / _clamp_to_one(counts[name]) for name, weight in self.objective.loss_weights.items()}

        learning_rate = self._early_stopping.get_learning_rate(step)
        local_sums: Totals = defaultdict(float)
        for batch in micro_batches:
            terms = self.backend.forward(batch)
            loss = reduce(torch.add, (terms[name] * scale for name, scale in scales.items()))
            if batch.token_count == 0:
                loss = loss * 0  # a dummy batch still runs backward, because ZeRO's collectives need every rank
            self.backend.backward_and_step(loss, learning_rate)
            _accumulate_totals(local_sums, terms, batch)
            self.channel.send_heartbeat()
        timer.stop()

        order_hash = self.backend.pop_gradient_order_hash()
        totals = {f"sum/{name}": total for name, total in local_sums.items()}
        totals |= {f"count/{name}": count for name, count in local_counts.items()}
        totals |= {"grad_norm": self.backend.get_gradient_norm(), "gradient_order_hash": order_hash}
        return PendingStep(step, learning_rate, self.distributed.start_all_reduce_sum(totals), order_hash, timer)

    def enable_fast_path(self, config: FastPathConfig, step: int) -> bool:
        """Switch to the fast path with `config` if it passes its check on the batch of `step`, else return False."""
        batch = self.load_micro_batches(step)[0]

        def compute_outputs(with_dropout: bool) -> Tensor:
            for module in self.objective.children():
                module.train(with_dropout)
            with torch.autocast(self.plan.device, torch.bfloat16, self.plan.bf16):
                outputs = self.objective.compute_check_outputs(batch)
            self.channel.send_heartbeat()
            return outputs

        check = FastPathCheck(self.objective, compute_outputs, list(self.objective.parameters()))
        is_enabled = check.enable_if_correct(config, self.distributed)
        self.objective.train()
        return is_enabled

    def _is_evaluation_due(self, step: int) -> bool:
        return step == self._early_stopping.last_step or step % self.job.schedule.eval_every == 0

    def _evaluate_if_due(self, model_saver: BestModelSaver, step: int, metrics: StepMetrics) -> StepMetrics:
        if not self._is_evaluation_due(step):
            return {}
        evaluation_metrics = self.evaluate(step)
        row = {"step": step, **metrics, **evaluation_metrics}
        model_saver.save_if_best(row, step == self._early_stopping.last_step)
        self._early_stopping.record_on_all_ranks(row, self.distributed)
        return evaluation_metrics

    @torch.no_grad()
    def evaluate(self, step: int) -> StepMetrics:
        """Return the held-out metrics of the weights after `step`. Raise `DivergenceError` if one is not finite."""
        self.objective.eval()
        metrics: StepMetrics = {}
        batches_by_prefix = self.batch_source.get_evaluation_batches(
            self.distributed.rank, self.distributed.world_size, self.plan.micro_batch_tokens
        )
        for prefix, batches in batches_by_prefix.items():
            local_counts: Totals = defaultdict(float)
            local_sums: Totals = defaultdict(float)
            for batch in batches:
                _accumulate_totals(local_counts, self.objective.count_loss_items(batch), batch)
                _accumulate_totals(local_sums, self.backend.forward(batch), batch)
                self.channel.send_heartbeat()
            counts = self.distributed.all_reduce_sum(local_counts)
            sums = self.distributed.all_reduce_sum(local_sums)
            means = {name: total / counts[name] for name, total in sums.items() if counts[name]}
            values = means | self.objective.compute_metrics(means)
            metrics |= {f"{prefix}/{name}": value for name, value in values.items()}
        self.objective.train()
        if not all(map(math.isfinite, metrics.values())):
            raise DivergenceError(step + 1, f"the held-out loss was not finite after step {step}")
        return metrics

    def load_micro_batches(self, step: int) -> list[Batch]:
        """Return this rank's micro-batches of `step`."""
        first_index = self.distributed.rank * self.plan.accumulation_steps
        micro_batch_count = self.distributed.world_size * self.plan.accumulation_steps
        indices = range(first_index, first_index + self.plan.accumulation_steps)
        return [self.batch_source.get_training_batch(step, index, micro_batch_count) for index in indices]

    def _seed_dropout(self, step: int) -> None:
        seed = derive_key(self.job.seed, step, self.distributed.rank)
        torch.default_generator.manual_seed(seed)
        if self.plan.device == "cuda":
            torch.cuda.manual_seed(seed)


def _clamp_to_one(count: float | Tensor) -> float | Tensor:
    return count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)


def _accumulate_totals(totals: Totals, values: Mapping[str, float | Tensor], batch: Batch) -> None:
    """Add `values` to `totals`. A dummy `batch` adds zeros, so that every rank still has the same keys."""
    for name, value in values.items():
        if batch.token_count == 0:
            totals[name] += 0.0
        elif isinstance(value, Tensor):
            totals[name] += value.detach().double()
        else:
            totals[name] += value
