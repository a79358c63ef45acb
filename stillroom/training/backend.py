"""AdamW in one process. A single worker without ZeRO needs nothing more; `DeepSpeedBackend` extends it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stillroom.training.config import TrainingConfig
from stillroom.training.execution_plan import ExecutionPlan
from stillroom.training.objective import Objective

WEIGHT = "weight"
MOMENTS = ("exp_avg", "exp_avg_sq")


class TrainingBackend:
    """Trains `objective` with AdamW, as `plan` and `config` specify. Callers see unsharded, named fp32 tensors."""

    def __init__(self, objective: Objective[Any], plan: ExecutionPlan, config: TrainingConfig) -> None:
        self._objective, self._plan, self._clip_norm = objective, plan, config.clip_norm
        parameter_groups = _build_parameter_groups(objective, config.weight_decay)
        self._move_parameters_to_device()
        self._parameters = dict(objective.named_parameters())
        self._optimizer = torch.optim.AdamW(parameter_groups, betas=config.betas, eps=config.epsilon, fused=True)
        self._gradient_norm = torch.zeros(())
        self._backward_count = 0

    def _move_parameters_to_device(self) -> None:
        self._objective.to(self._plan.device)

    def close(self) -> None:
        """Release whatever would keep the model and optimizer from being garbage-collected."""

    def pop_gradient_order_hash(self) -> int:
        """Return a hash of the order of the gradients since the last call, where ranks have to agree on it."""
        return 0

    def forward(self, batch: object) -> dict[str, Tensor]:
        """Run the objective on `batch`, under autocast if the plan uses bf16."""
        with torch.autocast(self._plan.device, torch.bfloat16, self._plan.bf16):
            terms: dict[str, Tensor] = self._objective(batch)
        return terms

    def backward_and_step(self, loss: Tensor, learning_rate: float) -> None:
        """Accumulate the gradient of `loss`, summed over ranks. A step's last call also applies `learning_rate`."""
        loss.backward()
        self._backward_count += 1
        if self._backward_count % self._plan.accumulation_steps == 0:
            self._set_learning_rate(learning_rate)
            self._clip_gradients()
            self._optimizer.step()
            self._optimizer.zero_grad()

    def _set_learning_rate(self, learning_rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate * group["lr_multiplier"]

    def _clip_gradients(self) -> None:
        parameters = [parameter for parameter in self._parameters.values() if parameter.grad is not None]
        self._gradient_norm = compute_total_norm([parameter.grad for parameter in parameters])  # type: ignore[misc]
        if self._clip_norm:
            nn.utils.clip_grads_with_norm_(parameters, self._clip_norm, self._gradient_norm)

    def get_gradient_norm(self) -> Tensor | float:
        """Return the last step's gradient norm before clipping, without waiting for the device."""
        return self._gradient_norm

    def gather_state(self, state_names: tuple[str, ...]) -> Iterator[tuple[str, str, Tensor]]:
        """Yield (parameter name, state name, unsharded tensor) for each of `state_names`: `WEIGHT` or `MOMENTS`.

        Each item may be a collective operation, so every rank must exhaust the iterator.
        """
        for name, parameter in self._parameters.items():
            for state_name in state_names:
                yield name, state_name, self._gather_tensor(parameter, state_name).detach()

    def _gather_tensor(self, parameter: Tensor, state_name: str) -> Tensor:
        if state_name == WEIGHT:
            return parameter
        state = self._optimizer.state[parameter]
        return state[state_name] if state_name in state else torch.zeros_like(parameter)

    def restore_optimizer(self, step: int, read_tensor: Callable[[str, str], Tensor]) -> None:
        """Restore AdamW's state after `step`. `read_tensor(parameter_name, state_name)` returns an unsharded moment.

        Every rank reads the same moments in the same order, so `read_tensor` may be a collective operation.
        """
        self._allocate_moments(step)
        for name, parameter in self._parameters.items():
            for state_name in MOMENTS:
                self._restore_moment(parameter, state_name, read_tensor(name, state_name))

    def _get_optimized_tensors(self) -> list[Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def _allocate_moments(self, step: int) -> None:
        """AdamW would not allocate its state until the first step."""
        for tensor in self._get_optimized_tensors():
            moments = {state_name: torch.zeros_like(tensor) for state_name in MOMENTS}
            self._optimizer.state[tensor] = {"step": torch.tensor(float(step), device=tensor.device), **moments}

    def _restore_moment(self, parameter: Tensor, state_name: str, full_tensor: Tensor) -> None:
        self._optimizer.state[parameter][state_name].copy_(full_tensor)


def compute_total_norm(tensors: list[Tensor]) -> Tensor:
    """Return the L2 norm over all `tensors` as an fp32 scalar on their device."""
    if tensors[0].is_cuda:
        return nn.utils.get_total_norm(tensors)
    # On a CPU, torch sums a norm's squares sequentially in fp32, which is off by 1e-3 for an embedding table.
    row_norms = torch.cat([torch.linalg.vector_norm(tensor, dim=-1).flatten() for tensor in tensors])
    total_norm: Tensor = torch.linalg.vector_norm(row_norms, dtype=torch.float64).float()
    return total_norm


def _build_parameter_groups(objective: Objective[Any], weight_decay: float) -> list[dict[str, Any]]:
    """Group the parameters by weight decay and learning-rate multiplier. Call it before ZeRO-3 flattens them."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for parameter in objective.parameters():
        parameter_decay = weight_decay if parameter.ndim > 1 else 0.0
        groups[parameter_decay, objective.get_lr_multiplier(parameter)].append(parameter)
    return [
        {"params": parameters, "weight_decay": group_decay, "lr_multiplier": lr_multiplier}
        for (group_decay, lr_multiplier), parameters in groups.items()
    ]
