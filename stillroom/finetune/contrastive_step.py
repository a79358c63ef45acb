"""A loss that compares all examples of a step, when they are spread over micro-batches and ranks."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from stillroom.finetune.batches import TaskBatch
from stillroom.models.packing import to_device
from stillroom.training.distributed import DistributedContext


class ContrastiveStep:
    """Collects the outputs for `step_batch`, which holds all the step's windows in stream order, on the device."""

    def __init__(self, step_batch: TaskBatch) -> None:
        self._step_batch = step_batch
        self._step_outputs: Tensor | None = None
        self._is_reduced = False

    def add_outputs(self, batch: TaskBatch, outputs: Tensor) -> Tensor:
        """Store the `outputs` of this rank's micro-batch `batch`. Return the step's outputs so far."""
        if self._step_outputs is None:
            self._step_outputs = outputs.new_zeros(len(self._step_batch.lengths), outputs.shape[1])
        if batch.token_count:
            self._step_outputs.index_copy_(0, self._find_rows(batch, outputs), outputs.detach())
        return self._step_outputs

    def compute_sums(
        self, batch: TaskBatch, outputs: Tensor, compute_loss_sums: Callable[[Tensor, TaskBatch], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Return the fraction of the step's `compute_loss_sums` due to `batch`, with the full gradient for `outputs`.

        The first call is a collective operation. By then, the rank's other micro-batches must have been added.
        """
        step_outputs = self._step_outputs
        if step_outputs is None or not self._is_reduced:
            step_outputs = self.add_outputs(batch, outputs)
            DistributedContext().all_reduce_tensor_(step_outputs)
            self._is_reduced = True
        if not batch.token_count:
            return compute_loss_sums(outputs, batch)
        sums = compute_loss_sums(step_outputs.index_copy(0, self._find_rows(batch, outputs), outputs), self._step_batch)
        fraction = len(outputs) / len(step_outputs)
        return {name: total + (fraction - 1) * total.detach() for name, total in sums.items()}

    def _find_rows(self, batch: TaskBatch, outputs: Tensor) -> Tensor:
        return to_device(np.searchsorted(self._step_batch.stream_positions, batch.stream_positions), outputs.device)
