"""The only module that uses DeepSpeed, including its private APIs. Callers see unsharded, named fp32 tensors."""

import math
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any, override

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.torch_autocast import PARAM_COMM_DTYPE_ATTR_NAME
from deepspeed.utils import (
    groups,
    safe_get_full_fp32_param,
    safe_get_full_optimizer_state,
    safe_set_full_optimizer_state,
    safe_set_local_optimizer_state,
)
from torch import Tensor, nn

from stillroom.training.backend import WEIGHT, TrainingBackend
from stillroom.training.config import TrainingConfig
from stillroom.training.execution_plan import BUCKET_ELEMENTS, ExecutionPlan
from stillroom.training.objective import Objective
from stillroom.training.shard_groups import ShardGroups

NO_CLIPPING = 1e30  # with a threshold of 0, ZeRO might not compute the gradient norm
CLIP_EPSILON = 1e-6  # as in `torch.nn.utils.clip_grad_norm_`

# No compiled DeepSpeed op is used. Probing for them takes a second, and on a CPU DeepSpeed would then build its
# shared-memory op, or crash if there is no compiler.
deepspeed.ops.__compatible_ops__ = {}


def init_communication(timeout: timedelta) -> None:
    """Attach DeepSpeed to the default process group, and apply `timeout` to every group that DeepSpeed creates.

    DeepSpeed communicates over a copy of the default group, which would get torch's default timeout.
    """
    deepspeed.init_distributed(dist.get_backend())
    deepspeed.comm.comm.cdb.new_group = partial(dist.new_group, timeout=timeout)


def _build_deepspeed_config(plan: ExecutionPlan, config: TrainingConfig) -> dict[str, Any]:
    bucket_size = BUCKET_ELEMENTS[plan.device]
    zero_config: dict[str, Any] = {
        "stage": plan.zero_stage,
        "reduce_bucket_size": bucket_size,
        "allgather_bucket_size": bucket_size,
        # With overlap, DeepSpeed blocks the host after each reduction. Stage 1 has only one per step to hide.
        "overlap_comm": plan.device == "cuda" and plan.zero_stage > 1 and plan.shard_count > 1,
        "compute_grad_norm": not plan.has_gradient_partitions,  # DeepSpeed would read the norm back to the host
    }
    if plan.zero_stage == 3:
        zero_config |= {
            "stage3_prefetch_bucket_size": bucket_size,
            "stage3_max_live_parameters": 4 * bucket_size,
            "stage3_max_reuse_distance": 4 * bucket_size,
            "sub_group_size": 4 * bucket_size,
        }
    if plan.offload:
        zero_config["offload_optimizer"] = {"device": "cpu", "pin_memory": plan.device == "cuda"}
    should_deepspeed_clip = plan.zero_stage > 0 and not plan.has_gradient_partitions
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": plan.accumulation_steps,
        "gradient_clipping": (config.clip_norm or NO_CLIPPING) if should_deepspeed_clip else 0,
        # ZeRO ignores this under autocast; see `_set_communication_dtypes`.
        "communication_data_type": "bf16" if plan.bf16 and plan.zero_stage == 0 and plan.world_size > 1 else "fp32",
        "timers": {"throughput": {"enabled": False}},  # the timer would wait for the device twice per micro-batch
        "zero_optimization": zero_config,
        "zero_force_ds_cpu_optimizer": False,
        # Autocast, not DeepSpeed's bf16 mode: weights, accumulated gradients and rotary frequencies stay fp32.
        "torch_autocast": {"enabled": plan.bf16, "dtype": "bfloat16", "lower_precision_safe_modules": []},
    }


def _set_communication_dtypes(objective: Objective[Any], plan: ExecutionPlan) -> None:
    """Make ZeRO send gradients in bf16 if `plan` computes in bf16. It still accumulates micro-batches in fp32."""
    if not plan.bf16 or plan.shard_count == 1:
        return
    for parameter in objective.parameters():
        # Stage 3 also gathers the weights in this dtype. Autocast rounds matrices anyway, but not a norm's weights.
        if plan.zero_stage < 3 or parameter.ndim > 1:
            setattr(parameter, PARAM_COMM_DTYPE_ATTR_NAME, torch.bfloat16)


class DeepSpeedBackend(TrainingBackend):
    """Trains `objective` with AdamW and ZeRO as `plan` and `config` specify, starting from rank 0's weights.

    A collective operation fails after `collective_timeout`.
    """

    def __init__(
        self, objective: Objective[Any], plan: ExecutionPlan, config: TrainingConfig, collective_timeout: timedelta
    ) -> None:
        self._deepspeed_config = _build_deepspeed_config(plan, config)
        init_communication(collective_timeout)
        _set_communication_dtypes(objective, plan)
        super().__init__(objective, plan, config)
        self._shard_groups = ShardGroups(plan.shard_count, collective_timeout) if plan.replica_count > 1 else None
        groups.mpu = None  # DeepSpeed keeps the last engine's in this global
        self._engine, *_ = deepspeed.initialize(
            model=objective, optimizer=self._optimizer, config=self._deepspeed_config, mpu=self._shard_groups
        )
        self._gradient_order: list[int] = []
        self._hooks = []
        if plan.zero_stage == 0:
            self._hooks.append(self._optimizer.register_step_pre_hook(lambda *_: self._clip_gradients()))
        elif plan.world_size > 1:
            for index, parameter in enumerate(self._parameters.values()):
                self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(self._record_gradient, index)))

    @override
    def _move_parameters_to_device(self) -> None:
        """`deepspeed.initialize` moves the parameters, except at stage 3, and broadcasts them in a shard group."""
        if self._plan.replica_count > 1:
            super()._move_parameters_to_device()
            for parameter in self._objective.parameters():
                dist.broadcast(parameter.detach(), src=0)
        elif self._plan.zero_stage == 3:
            # Broadcasts and partitions one parameter at a time, so that only rank 0 ever holds the full model.
            deepspeed.zero.Init(module=self._objective, config_dict_or_path=self._deepspeed_config, dtype=torch.float32)
            for module in self._objective.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, buffer.to(self._plan.device))

    @override
    def close(self) -> None:
        """Remove gradient hooks so that the model and optimizer can be garbage-collected."""
        self._engine.destroy()
        for hook in self._hooks:
            hook.remove()
        if self._shard_groups:
            self._shard_groups.close()

    def _record_gradient(self, parameter_index: int, _: Tensor) -> None:
        self._gradient_order.append(parameter_index)

    @override
    def pop_gradient_order_hash(self) -> int:
        """Return a 32-bit hash of the order in which gradients were computed since the last call.

        It must be equal on all ranks: ZeRO fills its buckets in that order, and would silently sum unrelated gradients.
        """
        order_hash = hash(tuple(self._gradient_order)) % (1 << 32)
        self._gradient_order = []
        return order_hash

    @override
    def forward(self, batch: object) -> dict[str, Tensor]:
        terms: dict[str, Tensor] = self._engine(batch)
        return terms

    @override
    def backward_and_step(self, loss: Tensor, learning_rate: float) -> None:
        self._set_learning_rate(learning_rate)
        self._engine.backward(loss * self._plan.shard_count, scale_wrt_gas=False)  # DeepSpeed averages over its ranks
        if self._plan.has_gradient_partitions and self._engine.is_gradient_accumulation_boundary():
            self._reduce_and_clip_partitions()
        self._engine.step()

    def _reduce_and_clip_partitions(self) -> None:
        """Sum this rank's gradient partitions over the replicas and clip them, without reading from the device.

        ZeRO's backward pass has already waited for its reduction stream. A non-finite step is applied, as at stage 0:
        the trainer reads its norm before any evaluation or checkpoint.
        """
        gradients_by_group: dict[int, list[Tensor]] = self._engine.optimizer.averaged_gradients
        partitions = []
        for group_index in range(len(self._optimizer.param_groups)):
            partition = torch.cat([gradient.flatten() for gradient in gradients_by_group[group_index]])
            gradients_by_group[group_index] = [partition]  # ZeRO's step then has nothing left to flatten
            partitions.append(partition)
        buckets = [bucket for partition in partitions for bucket in partition.split(BUCKET_ELEMENTS[self._plan.device])]
        if self._shard_groups:
            for bucket in buckets:
                self._shard_groups.all_reduce_replicas_(bucket, torch.bfloat16 if self._plan.bf16 else torch.float32)

        bucket_norms = torch.stack([torch.linalg.vector_norm(bucket, dtype=torch.float64) for bucket in buckets])
        squared_norm = bucket_norms.square().sum()
        if self._plan.world_size > 1:
            dist.all_reduce(squared_norm)  # over all ranks, so that every replica clips by a bit-identical factor
        self._gradient_norm = (squared_norm / self._plan.replica_count).sqrt().float()
        if self._clip_norm:
            scale = (self._clip_norm / (self._gradient_norm + CLIP_EPSILON)).clamp(max=1)
            for partition in partitions:
                partition.mul_(scale)

    @override
    def get_gradient_norm(self) -> Tensor | float:
        """Return the last step's gradient norm before clipping, or infinity if DeepSpeed skipped that step."""
        if self._plan.zero_stage == 0 or self._plan.has_gradient_partitions:
            return super().get_gradient_norm()
        gradient_norm: Tensor | float = self._engine.get_global_grad_norm()
        return gradient_norm if self._engine.was_step_applied() else math.inf

    @override
    def gather_state(self, state_names: tuple[str, ...]) -> Iterator[tuple[str, str, Tensor]]:
        self._link_moments()
        return super().gather_state(state_names)

    @override
    def _gather_tensor(self, parameter: Tensor, state_name: str) -> Tensor:
        full_tensor: Tensor
        if state_name == WEIGHT and self._plan.zero_stage == 3:
            full_tensor = safe_get_full_fp32_param(parameter)
        elif state_name != WEIGHT and self._plan.zero_stage > 0:
            full_tensor = safe_get_full_optimizer_state(parameter, state_name)
        else:
            full_tensor = super()._gather_tensor(parameter, state_name)
        return full_tensor

    @override
    def _get_optimized_tensors(self) -> list[Tensor]:
        if self._plan.zero_stage == 3:
            return list(self._engine.optimizer.fp32_partitioned_groups_flat)
        return super()._get_optimized_tensors()

    @override
    def _allocate_moments(self, step: int) -> None:
        super()._allocate_moments(step)
        self._link_moments()

    @override
    def _restore_moment(self, parameter: Tensor, state_name: str, full_tensor: Tensor) -> None:
        if self._plan.zero_stage == 0:
            super()._restore_moment(parameter, state_name, full_tensor)
        elif self._plan.zero_stage < 3:
            safe_set_full_optimizer_state(parameter, full_tensor, state_name)
        else:  # at stage 3, that function fails unless the world size divides the element count
            safe_set_local_optimizer_state(parameter, self._get_local_shard(full_tensor), state_name)

    def _get_local_shard(self, full_tensor: Tensor) -> Tensor:
        """Return this rank's ZeRO-3 partition of `full_tensor`, zero-padded to the common size."""
        shard_size = math.ceil(full_tensor.numel() / self._plan.world_size)
        start = dist.get_rank() * shard_size
        shard = full_tensor.flatten()[start : start + shard_size]
        return nn.functional.pad(shard, (0, shard_size - len(shard)))

    def _link_moments(self) -> None:
        """Map parameters to their moments. Stages 1 and 2 do so after stepping the first group, and miss the others."""
        if self._plan.zero_stage in (1, 2):
            self._engine.optimizer._relink_hp_params_optimizer_state()
