"""Chooses the GPU fast path's configuration, and checks the fast path against the plain path before it is used."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from stillroom.common.fast_path_config import FastPathConfig
from stillroom.training.backend import compute_total_norm
from stillroom.training.distributed import DistributedContext
from stillroom.training.execution_plan import FP32_BYTES, USABLE_MEMORY_FRACTION, ExecutionPlan
from stillroom.training.job import Job

logger = logging.getLogger(__name__)

MIN_COMPILED_ACTIVATIONS = 8e12
"""Compilation saves memory traffic, so its gain grows with the activations that a worker computes in the stage."""
MAX_GRAPHED_FLOPS = 6e12
"""A larger micro-batch keeps the GPU busy while the host launches kernels, and should overlap with communication."""
OUTPUT_TOLERANCE = 0.05
GRADIENT_TOLERANCE = 0.25
"""Relative L2 errors. Both paths compute in bf16, and they round differently."""


class FastPathModule(Protocol):
    """A module that can switch between the fast and the plain path."""

    def set_fast_path(self, config: FastPathConfig | None, /) -> bool:
        """Use the fast path with `config`, or the plain path with None. Return whether the fast path is on."""


def choose_fast_path(job: Job, plan: ExecutionPlan) -> FastPathConfig | None:
    """Return how `job` runs under `plan`, or None for the plain path."""
    if not (job.compute.fast_path and plan.device == "cuda" and plan.bf16 and plan.zero_stage < 3):
        return None
    model = job.workload.resource_estimate
    stage_tokens = job.schedule.steps * plan.accumulation_steps * plan.micro_batch_tokens
    is_long_stage = stage_tokens * model.layer_count * model.activations_per_layer >= MIN_COMPILED_ACTIVATIONS
    is_small_step = plan.micro_batch_tokens * model.flops_per_token <= MAX_GRAPHED_FLOPS
    # The graphs keep their activations and three copies of the gradients, beside those of warm-up and evaluation.
    graph_bytes = (
        2 * plan.micro_batch_tokens * plan.estimate_bytes_per_token(model) + 3 * FP32_BYTES * model.parameter_count
    )
    has_graph_memory = plan.estimate_peak_bytes(model) + graph_bytes <= USABLE_MEMORY_FRACTION * plan.memory_bytes
    return FastPathConfig(
        max_token_count=plan.micro_batch_tokens + job.workload.data.max_sequence_length,
        should_compile=job.compute.compile == "always" or (job.compute.compile is True and is_long_stage),
        should_use_cuda_graphs=is_small_step and has_graph_memory and not plan.activation_checkpointing,
    )


@dataclass(frozen=True)
class FastPathCheck:
    """Compares the two paths of `module` on one batch, for which `compute_outputs(with_dropout)` runs the module.

    The gradients of `parameters` are compared too, without touching their `.grad`.
    """

    module: FastPathModule
    compute_outputs: Callable[[bool], Tensor]
    parameters: list[Tensor]

    def enable_if_correct(self, config: FastPathConfig, distributed: DistributedContext) -> bool:
        """Switch the module to `config` if that agrees with the plain path on all ranks, and return whether it did."""
        faults = distributed.all_gather_object(self._find_fault(config))
        if not any(faults):
            return True
        self.module.set_fast_path(None)
        rank, fault = next((rank, fault) for rank, fault in enumerate(faults) if fault)
        logger.warning(f"The GPU fast path failed its check on rank {rank}: {fault}. Continuing on the plain path.")
        return False

    def _find_fault(self, config: FastPathConfig) -> str | None:
        expected_outputs, expected_gradients = self._run_batch(with_dropout=False)
        try:
            if not self.module.set_fast_path(config):
                return None
            outputs, gradients = self._run_batch(with_dropout=False)
            if not (error := _compute_relative_error([outputs], [expected_outputs])) <= OUTPUT_TOLERANCE:
                return f"its outputs differ from the plain path's by {error:.1%}"
            if (
                gradients
                and not (error := _compute_relative_error(gradients, expected_gradients)) <= GRADIENT_TOLERANCE
            ):
                return f"its gradients differ from the plain path's by {error:.1%}"
            del gradients, expected_gradients
            outputs, gradients = self._run_batch(with_dropout=True)
            if not compute_total_norm([outputs, *gradients]).isfinite():
                return "its outputs or gradients are not finite with dropout"
        except Exception as error:  # Triton, the compiler and graph capture each have their own exception types.
            logger.debug("The fast path raised an exception", exc_info=True)
            return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        return None

    def _run_batch(self, with_dropout: bool) -> tuple[Tensor, list[Tensor]]:
        outputs = self.compute_outputs(with_dropout).float().flatten()
        if not self.parameters:
            return outputs.detach(), []
        direction = torch.arange(len(outputs), device=outputs.device).cos()  # Fixed, and of varying sign.
        gradients = torch.autograd.grad(outputs, self.parameters, direction, allow_unused=True)
        return outputs.detach(), [gradient for gradient in gradients if gradient is not None]


def _compute_relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Overwrites `actual`. The error is 0 if `expected` is not finite: divergence is not the fast path's fault."""
    expected_norm = compute_total_norm(expected)
    if not expected_norm.isfinite():
        return 0.0
    differences = [tensor.sub_(reference) for tensor, reference in zip(actual, expected, strict=True)]
    return float(compute_total_norm(differences) / expected_norm.clamp(min=1e-12))
