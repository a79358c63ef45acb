"""Int8 quantization settings and calibration."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from stillroom.inference.torch_backend import TorchBackend
from stillroom.tasks.task import Array, Window

MAX_INT8 = 127
MAX_QUANTIZED_WEIGHT = 64
"""Without VNNI, x86 sums two products of a uint8 input and a weight in an int16. 2 x 255 x 64 cannot overflow it."""
RANGE_MARGIN = 1.1
ERROR_SAMPLE_ROWS = 256

type InputRanges = dict[nn.Module, tuple[float, float]]


@dataclass(frozen=True)
class QuantizationConfig:
    """How to quantize a model. No mode makes a text's result depend on the other texts in its batch."""

    input_scaling: Literal["float", "fixed", "by token"] = "float"
    """`fixed` scales a matrix's inputs by their calibrated range, and `by token` by each token's own range."""
    input_ranges: InputRanges = field(default_factory=dict)
    float_modules: frozenset[nn.Module] = frozenset()
    channel_scales: dict[nn.Module, Array] = field(default_factory=dict)
    """With `by token`: a matrix's input channels are divided by these, and its weights multiplied."""


def quantize_rows(matrix: Array, max_value: int) -> tuple[Array, Array]:
    """Return `matrix` as int8 values within ±`max_value`, and the scale of each row."""
    scales = np.maximum(np.abs(matrix).max(1), 1e-12).astype(np.float32) / np.float32(max_value)
    return np.rint(matrix / scales[:, None]).astype(np.int8), scales


def calibrate_model(backend: TorchBackend, windows: list[Window]) -> tuple[InputRanges, list[nn.Module]]:
    """Run `backend` on `windows`. Return each linear layer's input range, and the layers by descending int8 error."""
    input_ranges: InputRanges = {}
    relative_errors: dict[nn.Module, float] = {}

    def record_inputs(linear: nn.Linear, inputs: tuple[Tensor, ...], _: Tensor) -> None:
        rows = inputs[0].flatten(0, -2).float()
        if len(rows):
            low, high = input_ranges.get(linear, (0, 0))
            batch_low, batch_high = RANGE_MARGIN * float(rows.min()), RANGE_MARGIN * float(rows.max())
            input_ranges[linear] = min(low, batch_low), max(high, batch_high)
        if len(rows) > 1 and linear not in relative_errors:
            relative_errors[linear] = _measure_relative_error(rows[:ERROR_SAMPLE_ROWS], linear.weight)

    linears = [module for module in backend.model.modules() if isinstance(module, nn.Linear)]
    hooks = [linear.register_forward_hook(record_inputs) for linear in linears]
    backend.run_windows(windows)
    for hook in hooks:
        hook.remove()
    return input_ranges, sorted(relative_errors, key=relative_errors.__getitem__, reverse=True)


def _measure_relative_error(inputs: Tensor, weight: Tensor) -> float:
    expected = inputs @ weight.T
    actual = fake_quantize(inputs, MAX_INT8) @ fake_quantize(weight, MAX_QUANTIZED_WEIGHT).T
    return float((actual - expected).std(0).norm() / (expected.std(0).norm() + 1e-12))


def fake_quantize(matrix: Tensor, max_value: int) -> Tensor:
    """Return `matrix` rounded as by `quantize_rows` with `max_value`. The gradient passes through unchanged."""
    values = matrix.detach()
    scales = values.abs().amax(-1, keepdim=True).clamp(min=1e-12) / max_value
    return matrix + (torch.round(values / scales) * scales - values)
