"""Making any Hugging Face encoder meet the training loop's requirements."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from stillroom.finetune.batches import TaskBatch
from stillroom.models.padding import pad_inputs
from stillroom.tasks.model_spec import PROJECTION_HEAD_NAME
from stillroom.tasks.task import Task


def convert_unused_parameters_to_buffers(model: PreTrainedModel, task: Task, batch: TaskBatch) -> None:
    """Exclude the parameters of the padded `model` that `task` does not use on `batch`, such as a pooler's.

    ZeRO requires a gradient for every parameter. The projection head is always used, although `model` does not call it.
    """
    inputs = pad_inputs(model, batch.input_ids, None, batch.lengths, torch.device("cpu"))
    used_ids = _find_leaf_ids(task.run_padded(model, inputs))
    for module_name, module in model.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if id(parameter) not in used_ids and not module_name.startswith(PROJECTION_HEAD_NAME):
                delattr(module, name)
                module.register_buffer(name, parameter.detach())


def _find_leaf_ids(output: Tensor) -> set[int]:
    """Return the `id` of each parameter in the autograd graph of `output`, without running a backward pass."""
    visited: set[Any] = set()
    pending: list[Any] = [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return {id(node.variable) for node in visited if hasattr(node, "variable")}
