"""Checks that train a reference model on generated tokens with the real `Trainer`: ZeRO, and throughput."""

import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stillroom.models.dimensions import ModelDimensions
from stillroom.pipeline.doctor.results import Finding, Status
from stillroom.pretrain.synthetic import make_pretrain_job, write_corpus
from stillroom.training.distributed import DistributedContext
from stillroom.training.fast_path import choose_fast_path
from stillroom.training.job import Event, StepMetrics
from stillroom.training.memory import release_memory
from stillroom.training.objective import BuildContext
from stillroom.training.settings import ComputeSettings
from stillroom.training.throughput import StepTimer, ThroughputMonitor
from stillroom.training.trainer import Trainer
from stillroom.training.worker import build_backend, choose_worker_plan


@dataclass(frozen=True)
class ReferenceModel:
    """A new ModernBERT, the lengths of its generated sequences, and its batch size for each worker."""

    dimensions: ModelDimensions
    sequence_lengths: tuple[int, ...]
    tokens_per_worker: int
    steps: int


SMALL_MODEL = ReferenceModel(ModelDimensions("modernbert", 2, 128, 2, 192, 1000, 256, False), (5, 31, 90, 200), 512, 4)
THROUGHPUT_MODELS = {
    "cpu": ReferenceModel(ModelDimensions("modernbert", 2, 256, 4, 384, 4096, 128, False), (64, 128), 1024, 6),
    "cuda": ReferenceModel(ModelDimensions("modernbert", 22, 768, 12, 1152, 50368, 512, False), (256, 512), 16384, 16),
}
ZERO_TOLERANCES = {"fp32": 1e-3, "bf16": 0.03}
"""The largest relative difference in any step's loss or gradient norm."""


class _NullChannel:
    """A `DriverChannel` for a trainer that nothing supervises."""

    def send_event(self, event: Event) -> None:
        pass

    def send_heartbeat(self) -> None:
        pass

    def is_stop_requested(self) -> bool:
        return False


@contextmanager
def open_trainer(model: ReferenceModel, distributed: DistributedContext, **compute: Any) -> Iterator[Trainer]:
    """Yield a trainer of `model` on the ranks of `distributed`, with the `compute` settings, on the plain path.

    Each rank generates the same corpus in a temporary directory, so the ranks need no shared storage.
    """
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        corpus = write_corpus(
            directory / "corpus", model.sequence_lengths * 128, vocab_size=model.dimensions.vocab_size, shards=1
        )
        batch_tokens = model.tokens_per_worker * distributed.world_size
        settings = {"steps": model.steps, "batch_tokens": batch_tokens, "learning_rate": 5e-4, "warmup_steps": 0}
        job = make_pretrain_job(directory / "run", corpus, model.dimensions, **settings)
        job = replace(job, compute=ComputeSettings(**compute))
        plan = choose_worker_plan(job, distributed)
        torch.manual_seed(job.seed)
        context = BuildContext(
            distributed.device,
            should_load_weights=distributed.is_main_rank,
            activation_checkpointing=plan.activation_checkpointing,
            fast_path=choose_fast_path(job, plan),
            bf16=plan.bf16,
        )
        objective = job.workload.build_objective(context).train()
        backend = build_backend(objective, job, plan)
        batch_source = job.workload.data.build_batch_source()
        yield Trainer(job, _NullChannel(), distributed, plan, batch_source, objective, backend)
        backend.close()


def run_steps(trainer: Trainer) -> list[StepMetrics]:
    """Run the steps of `trainer`'s job, and return each one's `loss`, `grad_norm` and speed metrics."""
    monitor, rows = ThroughputMonitor(trainer.job, trainer.plan), []
    steps = range(1, trainer.job.schedule.steps + 1)
    # As in training, no step waits for its batches or for the previous step's results.
    batches = [trainer.load_micro_batches(step) for step in steps]
    pending_steps = [
        trainer.train_step(step, micro_batches, StepTimer(trainer.plan.device))
        for step, micro_batches in zip(steps, batches, strict=True)
    ]
    for pending_step in pending_steps:
        totals = pending_step.totals.read()
        loss, gradient_norm = totals["sum/loss"] / totals["count/loss"], totals["grad_norm"] / trainer.plan.world_size
        speed_metrics = monitor.compute_metrics(pending_step.timer, int(totals["count/tokens"]))
        rows.append({"loss": loss, "grad_norm": gradient_norm, **speed_metrics})
    return rows


def check_zero_stage(distributed: DistributedContext, zero_stage: int) -> Finding:
    """Compare the losses and gradient norms of `zero_stage` on the ranks of `distributed` with those of ZeRO 0."""
    has_bf16 = distributed.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    errors = {}
    for precision in ("fp32", "bf16") if all(distributed.all_gather_object(has_bf16)) else ("fp32",):
        curves = []
        for stage in (0, zero_stage):
            with open_trainer(SMALL_MODEL, distributed, zero=stage, precision=precision, fast_path=False) as trainer:
                curves.append(np.array([(row["loss"], row["grad_norm"]) for row in run_steps(trainer)]))
        expected, actual = curves
        errors[precision] = float(np.max(np.abs(actual / expected - 1)))
    is_correct = all(error <= ZERO_TOLERANCES[precision] for precision, error in errors.items())
    differences = " and ".join(f"{error:.1e} in {precision}" for precision, error in errors.items())
    return Finding(
        status=Status.PASS if is_correct else Status.FAIL,
        summary=f"losses and gradient norms differ from ZeRO 0's by {differences}",
        details={"relative_errors": errors, "workers": distributed.world_size},
    )


def check_throughput(distributed: DistributedContext) -> Finding:
    """Measure the tokens per second of the reference model on the ranks of `distributed`, without `torch.compile`."""
    release_memory(distributed.device.type)
    model = THROUGHPUT_MODELS[distributed.device.type]
    with open_trainer(model, distributed, compile=False) as trainer:
        fast_path = choose_fast_path(trainer.job, trainer.plan)
        is_fast = fast_path is not None and trainer.enable_fast_path(fast_path, step=1)
        rows = run_steps(trainer)
    if not all(np.isfinite(row["loss"]) for row in rows):
        return Finding(status=Status.FAIL, summary="the reference model's loss is not finite")
    speed = statistics.median(row["speed/tokens_per_second"] for row in rows[len(rows) // 2 :])
    plan, dimensions = trainer.plan, model.dimensions
    workers = "one worker" if plan.world_size == 1 else f"{plan.world_size} workers at ZeRO {plan.zero_stage}"
    finding = Finding(
        status=Status.PASS,
        summary=f"{speed:,.0f} tokens/s on {workers} (ModernBERT, {dimensions.layers} layers of width "
        f"{dimensions.hidden}, {'bf16' if plan.bf16 else 'fp32'}, not compiled)",
        details={
            "tokens_per_second": speed,
            "gpu": torch.cuda.get_device_name() if plan.device == "cuda" else None,
            "fast_path": is_fast,
            "peak_memory_gb": rows[-1]["memory/peak_gb"],
        },
    )
    if fast_path and not is_fast:
        finding.status = Status.WARN
        finding.remedy = "The fast path failed its check, so the plain path ran. See `attention` and `step`."
    return finding


def check_scaling(distributed: DistributedContext) -> Finding:
    """Measure the throughput of all ranks of `distributed` together, if there are several."""
    if distributed.world_size == 1:
        return Finding(status=Status.SKIP, summary="there is only one worker")
    return check_throughput(distributed)
