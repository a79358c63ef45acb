"""Fits a new output layer on the frozen encoder, so that its random weights cannot distort the pretrained features."""

import copy
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stillroom.finetune.frozen_inference import run_inference
from stillroom.tasks.model import TaskModel, get_output_layer
from stillroom.tasks.task import Array, TrainableTask
from stillroom.tasks.task_model_io import unstandardize_output_layer
from stillroom.tasks.windows import WindowDataset
from stillroom.training.objective import BuildContext

MAX_WINDOWS = 4096
MAX_TOKENS = 250_000
MAX_OUTPUTS = 1000
"""With more labels, the sample would lack most of them."""
L2_PENALTY = 0.25
"""For features of unit mean square norm. It leaves the training loss high enough for the encoder to learn from."""
MAX_ITERATIONS = 50


def fit_output_layer(
    model: PreTrainedModel,
    task: TrainableTask,
    windows: WindowDataset,
    max_tokens: int,
    context: BuildContext,
    known_rows: Collection[int] = (),
) -> None:
    """Set the output layer of `model` to the minimum of the L2-regularized loss of `task`, a window-level task.

    The features come from one pass, on the device of `context`, over at most `max_tokens` of the training `windows`.
    The `known_rows` are already trained and stay fixed; the others are then fitted as offsets from their values.
    """
    layer = get_output_layer(model)
    rows = torch.tensor([row for row in range(layer.out_features) if row not in known_rows], dtype=torch.long)
    if not 0 < len(rows) <= MAX_OUTPUTS or layer.bias is None:
        return
    window_indices = _sample_windows(windows, min(max_tokens, MAX_TOKENS))
    features, targets, lengths = _compute_features(model, task, windows, window_indices, context)
    if not known_rows:
        layer.weight.data, layer.bias.data = torch.zeros_like(layer.weight), torch.zeros_like(layer.bias)
    initial_outputs = layer(features).detach()
    mean = features.mean(0)
    # Scaling by the variance alone would give huge weights for an encoder whose states are all alike.
    scale = features.square().sum(1).mean().sqrt().clamp(min=1e-3)
    features = (features - mean) / scale
    weight, bias = (torch.zeros_like(parameter[rows], requires_grad=True) for parameter in (layer.weight, layer.bias))
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=MAX_ITERATIONS, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        context.send_heartbeat()
        # The penalty on the bias keeps a label that the sample lacks from being pushed to minus infinity.
        penalty = L2_PENALTY / 2 * (weight.square().sum() + bias.square().sum())
        outputs = initial_outputs.index_add(1, rows, features @ weight.T + bias)
        loss = (task.compute_loss(outputs, targets, lengths) + penalty) / len(features)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    offsets = weight.detach() / scale
    layer.weight.data = layer.weight.data.index_add(0, rows, offsets)
    layer.bias.data = layer.bias.data.index_add(0, rows, bias.detach() - offsets @ mean)
    unstandardize_output_layer(model, task.config)


def _sample_windows(windows: WindowDataset, max_tokens: int) -> Array:
    """Return the indices of random training windows of at most `max_tokens` in total, and at least one."""
    order = np.random.default_rng(0).permutation(len(windows.training_lengths))[:MAX_WINDOWS]
    count = np.searchsorted(np.cumsum(windows.training_lengths[order]), max_tokens, "right")
    indices: Array = order[: max(count, 1)] + int(windows.held_out)
    return indices


def _compute_features(
    model: PreTrainedModel, task: TrainableTask, windows: WindowDataset, window_indices: Array, context: BuildContext
) -> tuple[Tensor, Tensor, Array]:
    """Return the inputs of the output layer, their targets, and the lengths of their windows."""
    frozen = copy.deepcopy(model)  # `TaskModel` modifies its model
    get_output_layer(frozen).forward = nn.Identity().forward  # type: ignore[method-assign]
    task_model = TaskModel(frozen, task, context.device).to(context.device).eval()
    batches, features, _ = zip(*run_inference(task_model, task, windows, window_indices, context), strict=True)
    targets = torch.from_numpy(np.concatenate([batch.targets for batch in batches]))
    return torch.cat(features), targets, np.concatenate([batch.lengths for batch in batches])
