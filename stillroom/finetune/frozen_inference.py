"""Runs a model that is not being trained over the windows of a stage."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from stillroom.finetune.batches import TaskBatch, TaskBatches
from stillroom.tasks.task import Array, TrainableTask
from stillroom.tasks.windows import WindowDataset, group_by_length

if TYPE_CHECKING:
    from torch import Tensor

    from stillroom.tasks.model import TaskModel
    from stillroom.training.objective import BuildContext

INFERENCE_BATCH_TOKENS = {"cpu": 1024, "cuda": 65536}


def run_inference(
    model: "TaskModel", task: TrainableTask, windows: WindowDataset, window_indices: Array, context: "BuildContext"
) -> Iterator[tuple[TaskBatch, "Tensor", "Tensor"]]:
    """Yield batches of `windows[window_indices]`, grouped by length, with `model`'s outputs and hidden states.

    A batch's `stream_positions` index into `window_indices`. `task` builds the batches and `context` sets the device.
    """
    import torch

    batches = TaskBatches(task, windows, seed=0, batch_tokens=0, get_teacher_outputs=None)
    lengths = windows.offsets[window_indices + 1] - windows.offsets[window_indices]
    for positions in group_by_length(lengths, INFERENCE_BATCH_TOKENS[context.device.type]):
        batch = batches.build_batch(window_indices[positions], positions)
        with torch.no_grad(), torch.autocast(context.device.type, torch.bfloat16, enabled=context.bf16):
            outputs, states = model(batch.input_ids, batch.token_type_ids, batch.lengths)
        context.send_heartbeat()
        yield batch, outputs.cpu(), states.float().cpu()


def embed_windows(
    model: "TaskModel", windows: WindowDataset, task: TrainableTask, window_indices: Array, context: "BuildContext"
) -> "Tensor":
    """Return the outputs of `model` for `windows[window_indices]` in that order. `task` has one output per window."""
    import torch

    batches, outputs, _ = zip(*run_inference(model, task, windows, window_indices, context), strict=True)
    return torch.cat(outputs)[np.argsort(np.concatenate([batch.stream_positions for batch in batches]))]
