"""Recovers a model that int8 changes too much, by channel smoothing and quantization-aware training.

Smoothing (SmoothQuant) moves the outliers of a matrix's input channels into its weights. The model then runs with
simulated int8 rounding, and is trained to reproduce its own float outputs.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillroom.export.quantization import MAX_INT8, MAX_QUANTIZED_WEIGHT, fake_quantize
from stillroom.models.padding import replace_forward
from stillroom.tasks.model import TaskModel
from stillroom.tasks.task import Array, Window
from stillroom.tasks.windows import build_token_type_ids, flatten_windows, group_by_length

logger = logging.getLogger(__name__)

BATCH_TOKENS = 512
LEARNING_RATE = 2e-5
TRAINING_FLOPS = 1e13
MIN_STEPS, MAX_STEPS = 32, 200
MAX_EPOCHS = 4
HELD_OUT_STRIDE = 8
MAX_HELD_OUT_BATCHES = 8

type ModelInputs = tuple[Array, Array, Array]


class Recovery(NamedTuple):
    """The result of `train_for_quantization`."""

    channel_scales: dict[nn.Module, Array]
    step_count: int
    """0 if training did not lower the error, and was undone."""


@contextmanager
def train_for_quantization(
    model: TaskModel, windows: list[Window], float_modules: frozenset[nn.Module]
) -> Iterator[Recovery]:
    """Train `model` on `windows` for int8 by token, except in `float_modules`. Its weights are restored on exit."""
    linears = [module for module in model.modules() if isinstance(module, nn.Linear) and module not in float_modules]
    frozen_ids = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    # Only linear layers are trained, because a traced graph keeps the other weights as they were when it was traced.
    parameters = [weight for linear in linears for weight in linear.parameters() if id(weight) not in frozen_ids]
    original_weights = [parameter.detach().clone() for parameter in parameters]

    def restore_weights() -> None:
        for parameter, weight in zip(parameters, original_weights, strict=True):
            parameter.data.copy_(weight)

    held_out, training = _split_batches(windows)
    max_steps = np.clip(TRAINING_FLOPS / (6 * BATCH_TOKENS * sum(map(torch.numel, parameters))), MIN_STEPS, MAX_STEPS)
    training = training[: int(max_steps)]
    step_count = min(int(max_steps), MAX_EPOCHS * len(training))
    with _record_channel_scales(linears) as channel_scales, torch.no_grad():
        held_out_targets, training_targets = ([model(*inputs) for inputs in split] for split in (held_out, training))

    @torch.no_grad()
    def measure_error() -> float:
        return float(sum(map(partial(_compute_error, model), held_out, held_out_targets))) / len(held_out)

    try:
        with _simulate_int8(model, channel_scales):
            initial_error = measure_error()
            optimizer = torch.optim.Adam(parameters, LEARNING_RATE)
            for step in range(step_count):
                optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(
                    4 * (step + 1) / step_count, 1 - step / step_count
                )
                index = step % len(training)
                _compute_error(model, training[index], training_targets[index]).backward(inputs=parameters)
                optimizer.step()
                optimizer.zero_grad()
            error = measure_error()
        logger.info(
            f"{step_count} quantization-aware steps change the int8 error from {initial_error:.2g} to {error:.2g}"
        )
        if not error < initial_error:
            restore_weights()
            step_count = 0
        yield Recovery({module: scales.cpu().numpy() for module, scales in channel_scales.items()}, step_count)
    finally:
        restore_weights()


def _split_batches(windows: list[Window]) -> tuple[list[ModelInputs], list[ModelInputs]]:
    """Return shuffled held-out and training batches. A single batch serves as both."""
    groups = group_by_length(np.array([len(window.ids) for window in windows]), BATCH_TOKENS)
    batches = []
    for index in np.random.default_rng(0).permutation(len(groups)):
        ids, lengths, pair_starts = flatten_windows([windows[window_index] for window_index in groups[index]])
        batches.append((ids.astype(np.int64), build_token_type_ids(lengths, pair_starts), lengths))
    held_out_count = min(len(batches) // HELD_OUT_STRIDE + 1, MAX_HELD_OUT_BATCHES)
    return batches[:held_out_count], batches[held_out_count:] or batches


def _compute_error(model: TaskModel, inputs: ModelInputs, targets: tuple[Tensor, Tensor]) -> Tensor:
    """Return the relative squared errors of the outputs and of the states that the head reads, summed."""
    pairs = zip(model(*inputs), targets, strict=True)
    return torch.stack(
        [(actual - target).square().sum() / (target.square().sum() + 1e-12) for actual, target in pairs]
    ).sum()


@contextmanager
def _record_channel_scales(linears: list[nn.Linear]) -> Iterator[dict[nn.Linear, Tensor]]:
    """Yield a dict that holds, on exit, the divisor of each input channel of those `linears` that ran."""
    input_maxima: dict[nn.Linear, Tensor] = {}
    # The graph fuses matrices that read the same tensor, so they share their scales.
    groups: dict[nn.Linear, list[nn.Linear]] = {}
    previous: list[tuple[nn.Linear, Tensor]] = []

    def record_inputs(linear: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        if linear not in groups:
            groups[linear] = groups[previous[0][0]] if previous and previous[0][1] is inputs[0] else []
            groups[linear].append(linear)
        previous[:] = [(linear, inputs[0])]
        maxima = input_maxima.get(linear, inputs[0].new_zeros(linear.weight.shape[1]))
        input_maxima[linear] = torch.vstack([maxima, inputs[0].flatten(0, -2).abs()]).amax(0)

    scales: dict[nn.Linear, Tensor] = {}
    with ExitStack() as stack:
        for linear in linears:
            stack.enter_context(linear.register_forward_pre_hook(record_inputs))
        yield scales
    for linear, group in groups.items():
        weight_maxima = torch.cat([member.weight.detach() for member in group]).abs().amax(0)
        input_range, weight_range = (
            maxima.clamp(min=0.01 * float(maxima.median()) + 1e-8) for maxima in (input_maxima[group[0]], weight_maxima)
        )
        scales[linear] = (input_range / weight_range).sqrt()


@contextmanager
def _simulate_int8(model: TaskModel, channel_scales: dict[nn.Linear, Tensor]) -> Iterator[None]:
    def run_linear(linear: nn.Linear, inputs: Tensor) -> Tensor:
        weight = fake_quantize(linear.weight * channel_scales[linear], MAX_QUANTIZED_WEIGHT)
        return F.linear(fake_quantize(inputs / channel_scales[linear], MAX_INT8), weight, linear.bias)

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                stack.enter_context(module.register_forward_hook(lambda _, __, rows: fake_quantize(rows, MAX_INT8)))
        for linear in channel_scales:
            stack.enter_context(replace_forward(linear, partial(run_linear, linear)))
        yield
