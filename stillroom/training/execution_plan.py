"""Estimates memory use, and chooses the ZeRO stage and micro-batch size that fit a device. Used by `plan` and `run`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from stillroom.common.resource_estimate import ModelResourceEstimate
from stillroom.training.settings import ComputeSettings

FP32_BYTES = 4
BF16_BYTES = 2
USABLE_MEMORY_FRACTION = 0.8  # the remainder is reserved for fragmentation
MAX_MICRO_BATCH_TOKENS = {"cpu": 4096, "cuda": 65536}  # larger micro-batches are no faster
RUNTIME_BYTES = {"cpu": 0.72e9, "cuda": 1.5e9}  # loaded libraries and the CUDA context
BUCKET_ELEMENTS = {"cpu": 5_000_000, "cuda": 25_000_000}  # the size of a gradient reduction bucket


@dataclass(frozen=True)
class ExecutionPlan:
    """The parallelism, precision and micro-batch size with which a job runs. The estimates are for one rank."""

    device: str
    world_size: int
    bf16: bool
    zero_stage: int
    offload: bool
    activation_checkpointing: bool
    accumulation_steps: int
    micro_batch_tokens: int
    replica_count: int = 1
    """The number of copies of ZeRO's sharded state. If there are several, each is within a node."""
    memory_bytes: float = math.inf
    """The memory available to one rank."""

    @property
    def shard_count(self) -> int:
        """The number of ranks over which ZeRO runs."""
        return self.world_size // self.replica_count

    @property
    def has_gradient_partitions(self) -> bool:
        """Whether the backend can replicate, measure and clip ZeRO's gradient partitions before the optimizer step."""
        return self.zero_stage in (1, 2) and not self.offload

    def estimate_state_bytes(self, model: ModelResourceEstimate) -> float:
        """Return the size of the weights, gradients, optimizer state and reduction buckets of `model`."""
        shard_fraction = 1 / self.shard_count
        weight_copies = shard_fraction if self.zero_stage == 3 else 1
        gradient_copies = shard_fraction if self.zero_stage >= 2 else 1
        if self.zero_stage == 0:
            optimizer_copies = 2.0  # AdamW's two moments
        elif self.offload and self.device == "cuda":
            optimizer_copies = 0.0
        else:
            optimizer_copies = 4 * shard_fraction  # the moments, and ZeRO's master weights with their gradients
        bucket_elements = 2 * min(BUCKET_ELEMENTS[self.device], model.parameter_count) if self.zero_stage else 0
        trained_elements = model.parameter_count * (weight_copies + gradient_copies + optimizer_copies)
        return FP32_BYTES * (trained_elements + bucket_elements + model.frozen_parameter_count)

    def estimate_bytes_per_token(self, model: ModelResourceEstimate) -> float:
        """Return the activation memory that one token of a micro-batch needs in `model`."""
        layer_elements = model.activations_per_layer
        if self.device == "cpu":
            layer_elements += model.extra_cpu_activations_per_layer
        saved_elements = model.checkpointed_activations_per_layer if self.activation_checkpointing else layer_elements
        bytes_per_element = 3 if self.bf16 else FP32_BYTES  # autocast keeps norms and residuals in fp32
        return (model.layer_count * saved_elements + layer_elements) * bytes_per_element

    def estimate_peak_bytes(self, model: ModelResourceEstimate) -> float:
        """Return the peak device memory while training `model`."""
        scratch_bytes = FP32_BYTES * model.scratch_element_count * (8 if self.device == "cuda" else 1)
        fixed_bytes = RUNTIME_BYTES[self.device] + scratch_bytes + self.estimate_state_bytes(model)
        activation_bytes = self.micro_batch_tokens * self.estimate_bytes_per_token(model)
        # A checkpoint's weights and moments are copied to host memory between steps, when no activations are live.
        checkpoint_bytes = 3 * FP32_BYTES * model.parameter_count / self.world_size if self.device == "cpu" else 0
        return fixed_bytes + max(activation_bytes, checkpoint_bytes)

    def estimate_sent_bytes(self, model: ModelResourceEstimate) -> tuple[float, float]:
        """Return the bytes that one step of `model` sends within ZeRO's shard group, and between replicas.

        An all-gather or a reduce-scatter sends its tensor once, and an all-reduce twice.
        """
        element_bytes = BF16_BYTES if self.bf16 else FP32_BYTES
        all_reduce_bytes = 2 * element_bytes
        bytes_by_zero_stage = (
            all_reduce_bytes,
            all_reduce_bytes + FP32_BYTES,  # the updated weights are gathered in fp32
            all_reduce_bytes * self.accumulation_steps + FP32_BYTES,
            3 * element_bytes * self.accumulation_steps,
        )
        shard_elements = model.parameter_count / self.shard_count
        return (
            bytes_by_zero_stage[self.zero_stage] * shard_elements * (self.shard_count - 1),
            all_reduce_bytes * shard_elements * (self.replica_count - 1) / self.replica_count,
        )


def choose_execution_plan(
    model: ModelResourceEstimate,
    compute: ComputeSettings,
    *,
    device: str,
    memory_bytes: float,
    has_bf16: bool,
    world_size: int,
    batch_tokens: int,
    max_sequence_length: int,
    node_worker_counts: Iterable[int] = (),
) -> ExecutionPlan:
    """Choose the values that `compute` leaves unset.

    Args:
        model: The size of the model to train.
        compute: The recipe's `compute` section.
        device: `cpu` or `cuda`.
        memory_bytes: The memory available to one rank.
        has_bf16: Whether `precision: auto` selects bf16.
        world_size: The number of ranks.
        batch_tokens: The tokens in one optimizer step, over all ranks.
        max_sequence_length: The tokens in the longest sequence.
        node_worker_counts: The number of ranks on each node. By default, all ranks are on one node.
    """
    usable_bytes = memory_bytes * USABLE_MEMORY_FRACTION
    plan = ExecutionPlan(
        device,
        world_size,
        bf16=has_bf16 if compute.precision == "auto" else compute.precision == "bf16",
        zero_stage=0,
        offload=compute.offload,
        activation_checkpointing=False,
        accumulation_steps=1,
        micro_batch_tokens=0,
        memory_bytes=memory_bytes,
    )
    if compute.zero is not None:
        zero_stages = [compute.zero]
    elif world_size > 1 or compute.offload:
        zero_stages = list(range(1, model.max_zero_stage + 1))
    else:
        zero_stages = [0]
    node_shard_count = math.gcd(world_size, *node_worker_counts)  # every node then holds a whole number of replicas
    plan = _choose_sharding(plan, model, zero_stages, node_shard_count, max_state_bytes=usable_bytes / 2)

    free_bytes = usable_bytes - plan.estimate_peak_bytes(model)
    should_recompute = compute.activation_checkpointing
    if should_recompute is None:
        should_recompute = free_bytes < 2 * max_sequence_length * plan.estimate_bytes_per_token(model)
    plan = replace(plan, activation_checkpointing=should_recompute and model.layer_count > 0)

    # Sequences are not split, so a micro-batch can exceed its nominal size by one sequence.
    fitting_tokens = int(free_bytes / plan.estimate_bytes_per_token(model)) - max_sequence_length
    default_tokens = max(max_sequence_length, min(fitting_tokens, MAX_MICRO_BATCH_TOKENS[device]))
    accumulation_steps = math.ceil(batch_tokens / (world_size * (compute.micro_batch_tokens or default_tokens)))
    micro_batch_tokens = math.ceil(batch_tokens / (world_size * accumulation_steps))
    return replace(plan, accumulation_steps=accumulation_steps, micro_batch_tokens=micro_batch_tokens)


def _choose_sharding(
    plan: ExecutionPlan,
    model: ModelResourceEstimate,
    zero_stages: list[int],
    node_shard_count: int,
    max_state_bytes: float,
) -> ExecutionPlan:
    """Prefer shards within a node, and then a lower stage. If no state fits, shard over all ranks at the last stage."""
    global_plans = [replace(plan, zero_stage=zero_stage) for zero_stage in zero_stages]
    node_plans = [
        replace(candidate, replica_count=plan.world_size // node_shard_count)
        for candidate in global_plans
        if candidate.has_gradient_partitions
    ]
    for candidate in node_plans + global_plans:
        if candidate.estimate_state_bytes(model) < max_state_bytes:
            return candidate
    return global_plans[-1]
