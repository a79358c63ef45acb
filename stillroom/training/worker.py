"""The function that each worker runs. It needs a process group and a `DriverChannel`, and does not import Ray."""

import logging
import os
import socket
from collections import Counter
from typing import Any

import psutil
import torch

from stillroom.common.logs import route_logs
from stillroom.common.processor import has_native_bf16
from stillroom.training.backend import WEIGHT, TrainingBackend
from stillroom.training.checkpoint_reader import open_latest_checkpoint
from stillroom.training.distributed import DistributedContext
from stillroom.training.divergence import DivergenceDetector
from stillroom.training.execution_plan import ExecutionPlan, choose_execution_plan
from stillroom.training.fast_path import choose_fast_path
from stillroom.training.job import DriverChannel, Job, TrainingStarted
from stillroom.training.memory import release_memory
from stillroom.training.metrics import INITIAL_METRICS_FILE
from stillroom.training.objective import BuildContext, Objective
from stillroom.training.preflight import check_network, check_storage
from stillroom.training.trainer import Trainer


class _ForwardingHandler(logging.Handler):
    """Sends each log message to the driver as an event."""

    def __init__(self, channel: DriverChannel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send_event(self.format(record))


def initialize_worker() -> DistributedContext:
    """Return this worker's context, and set the variables that DeepSpeed reads at import time."""
    distributed = DistributedContext()
    os.environ.update(DS_ACCELERATOR=distributed.device.type, LOCAL_RANK=str(distributed.device.index or 0))
    return distributed


def run_worker(job: Job, channel: DriverChannel) -> bool:
    """Train `job` from its latest valid checkpoint and export the model, reporting progress to `channel`.

    Returns:
        False if a stop request ended training early.
    """
    distributed = initialize_worker()
    with route_logs(_ForwardingHandler(channel) if distributed.is_main_rank else logging.NullHandler()):
        is_finished = _train_job(job, channel, distributed)
    release_memory(distributed.device.type)
    return is_finished


def _train_job(job: Job, channel: DriverChannel, distributed: DistributedContext) -> bool:
    check_storage(job, distributed)
    check_network(distributed)
    checkpoint = open_latest_checkpoint(job.directory, distributed, channel.send_heartbeat)
    plan = choose_worker_plan(job, distributed, is_resuming_fp32=checkpoint is not None and not checkpoint.bf16)
    channel.send_heartbeat()

    torch.manual_seed(job.seed)
    context = BuildContext(
        distributed.device,
        should_load_weights=distributed.is_main_rank and checkpoint is None,
        activation_checkpointing=plan.activation_checkpointing,
        fast_path=choose_fast_path(job, plan),
        send_heartbeat=channel.send_heartbeat,
        bf16=plan.bf16,
        zero_stage=plan.zero_stage,
        checkpoint_parameter_names=checkpoint.parameter_names if checkpoint else frozenset(),
    )
    objective = job.workload.build_objective(context)
    if checkpoint:
        for name, parameter in objective.named_parameters():
            weight = checkpoint.read_tensor(name, WEIGHT)  # a collective operation
            if distributed.is_main_rank:  # the backend broadcasts and shards rank 0's weights
                parameter.data = weight.clone()
    backend = build_backend(objective.train(), job, plan)
    trainer = Trainer(job, channel, distributed, plan, job.workload.data.build_batch_source(), objective, backend)
    completed_steps = checkpoint.step if checkpoint else 0
    if distributed.is_main_rank:
        channel.send_event(TrainingStarted(completed_steps, plan))
    if context.fast_path:  # Before the optimizer's state exists, whose memory the check borrows.
        trainer.enable_fast_path(context.fast_path, completed_steps + 1)
    channel.send_heartbeat()

    if checkpoint:
        backend.restore_optimizer(completed_steps, checkpoint.read_tensor)
        reference_loss, token_count = checkpoint.reference_loss, checkpoint.token_count
        del checkpoint  # unmaps the files, which frees the disk space of downloaded parts
    else:
        initial_metrics = {"step": 0, **trainer.evaluate(0)}
        reference_loss, token_count = initial_metrics.get("eval/loss", 0), 0
        if distributed.is_main_rank:
            (job.directory / INITIAL_METRICS_FILE).write_json(initial_metrics)
            channel.send_event(initial_metrics)
    is_finished = trainer.train(completed_steps, token_count, DivergenceDetector(reference_loss))
    backend.close()
    return is_finished


def build_backend(objective: Objective[Any], job: Job, plan: ExecutionPlan) -> TrainingBackend:
    """Return the backend that trains `objective` for `job` under `plan`."""
    if plan.world_size == 1 and plan.zero_stage == 0:
        return TrainingBackend(objective, plan, job.schedule.config)
    from stillroom.training.deepspeed_backend import DeepSpeedBackend

    return DeepSpeedBackend(objective, plan, job.schedule.config, job.compute.collective_timeout)


def choose_worker_plan(job: Job, distributed: DistributedContext, is_resuming_fp32: bool = False) -> ExecutionPlan:
    """Return the same plan for `job` on every rank of `distributed`, sized for the rank with the least memory.

    If `is_resuming_fp32`, `precision: auto` stays fp32 on CPUs, so that the run continues with the same losses.
    """
    worker_counts = Counter(distributed.all_gather_object(socket.gethostname()))
    if distributed.device.type == "cuda":
        memory_bytes = torch.cuda.get_device_properties(distributed.device).total_memory
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        memory_bytes = psutil.virtual_memory().total // worker_counts[socket.gethostname()]
        has_bf16 = has_native_bf16() and not is_resuming_fp32
    return choose_execution_plan(
        job.workload.resource_estimate,
        job.compute,
        device=distributed.device.type,
        memory_bytes=min(distributed.all_gather_object(memory_bytes)),
        has_bf16=all(distributed.all_gather_object(has_bf16)),
        world_size=distributed.world_size,
        batch_tokens=job.schedule.batch_tokens,
        max_sequence_length=job.workload.data.max_sequence_length,
        node_worker_counts=worker_counts.values(),
    )
