"""Injects a fault into a worker at a chosen step. A fault is called with the loss terms and may replace them."""

import errno
import os
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


def kill_process(terms):
    os.kill(os.getpid(), signal.SIGKILL)


def hang_process(terms):
    time.sleep(1000)


def raise_bug(terms):
    raise ZeroDivisionError("a bug")


def raise_out_of_memory(terms):
    raise torch.AcceleratorError("CUDA error: out of memory\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")


def raise_storage_error(terms):
    raise OSError(errno.EIO, "AWS Error NETWORK_CONNECTION")


def make_loss_nan(terms):
    return {name: term * torch.nan for name, term in terms.items()}


def delay_step(terms):
    time.sleep(0.1)


@dataclass(frozen=True)
class FaultInjectingWorkload:
    """Wraps `workload` so that the last rank calls `fault` after each forward from `step` on, up to `times` times."""

    workload: Any
    fault: Any
    step: int
    times: int
    counter_path: Path
    """Gets one byte for each injected fault, so that the count survives a restart."""

    @property
    def data(self):
        return self.workload.data

    @property
    def resource_estimate(self):
        return self.workload.resource_estimate

    @property
    def injected_count(self):
        return self.counter_path.stat().st_size if self.counter_path.exists() else 0

    def build_objective(self, context):
        objective = self.workload.build_objective(context)
        objective.register_forward_hook(self._inject_if_due)
        return objective

    def _inject_if_due(self, module, _, terms):
        if not module.training or dist.get_rank() != dist.get_world_size() - 1:
            return None
        completed_steps = self.counter_path.with_name("metrics.jsonl").read_text().count("\n")
        if completed_steps + 1 < self.step or self.injected_count >= self.times:
            return None
        with self.counter_path.open("a") as file:
            file.write("x")
        return self.fault(terms)


def inject_fault(job, fault, step, times=1):
    """Return `job` with a `FaultInjectingWorkload` that calls `fault` from `step` on, `times` times in all."""
    counter_path = Path(job.directory.uri, "faults")
    return replace(job, workload=FaultInjectingWorkload(job.workload, fault, step, times, counter_path))
