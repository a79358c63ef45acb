"""Measures the speed and memory use of each step."""

import time

import torch

from stillroom.training.execution_plan import ExecutionPlan
from stillroom.training.gpus import find_gpu
from stillroom.training.job import Job, StepMetrics
from stillroom.training.memory import get_peak_memory_bytes


class StepTimer:
    """Times one step from its creation. On a `cuda` device it uses events, so that the host need not wait."""

    def __init__(self, device: str) -> None:
        self.input_seconds = 0.0
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if device == "cuda" else []
        self._start_time = self._stop_time = time.perf_counter()
        if self._events:
            self._events[0].record()

    def mark_input_ready(self) -> None:
        """Record how long the step waited for its micro-batches."""
        self.input_seconds = time.perf_counter() - self._start_time

    def stop(self) -> None:
        """Mark the end of the step's work."""
        self._stop_time = time.perf_counter()
        if self._events:
            self._events[1].record()

    def read_seconds(self) -> float:
        """Return the step's duration. The device must have finished the step."""
        if self._events:
            return float(self._events[0].elapsed_time(self._events[1])) / 1000
        return self._stop_time - self._start_time


class ThroughputMonitor:
    """Produces the `speed/`, `memory/`, `compute/` and `faults/` metrics of `job` under `plan`."""

    def __init__(self, job: Job, plan: ExecutionPlan) -> None:
        self._job = job
        self._plan = plan
        self._peak_tokens_per_second: float | None = None
        if plan.device == "cuda" and plan.bf16 and (gpu := find_gpu(torch.cuda.get_device_name())):
            flops_per_token = job.workload.resource_estimate.flops_per_token
            self._peak_tokens_per_second = gpu.peak_flops * plan.world_size / flops_per_token

    def compute_metrics(self, timer: StepTimer, token_count: int) -> StepMetrics:
        """Return the metrics of the step that `timer` timed, which processed `token_count` tokens over all ranks."""
        step_seconds = timer.read_seconds()
        tokens_per_second = token_count / step_seconds
        metrics = {
            "speed/step_seconds": step_seconds,
            "speed/input_seconds": timer.input_seconds,
            "speed/tokens_per_second": tokens_per_second,
            "memory/peak_gb": get_peak_memory_bytes(self._plan.device) / 1e9,
            "compute/workers": self._plan.world_size,
            "faults/restarts": self._job.restart_count,
        }
        if self._peak_tokens_per_second:
            metrics["speed/utilization"] = tokens_per_second / self._peak_tokens_per_second
        return metrics
