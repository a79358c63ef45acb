"""Exact fp32 matrix products through oneDNN, on processors where it is faster than MKL.

On a CPU PyTorch multiplies with MKL, which uses AVX-512 only on Intel processors. oneDNN, also part of PyTorch,
uses it on every processor that has it, and is then about twice as fast.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillroom.common.processor import read_cpu_info
from stillroom.common.torch_internals import compute_onednn_linear, compute_onednn_weight_gradient

ONEDNN_IS_FASTER = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkldnn.is_available()
    and read_cpu_info().get("vendor_id", "GenuineIntel") != "GenuineIntel"
)
MIN_ONEDNN_ROWS = 32  # With fewer rows, creating the oneDNN kernel costs more than it saves.


def _can_use_onednn(inputs: Tensor) -> bool:
    is_cpu_fp32 = inputs.is_cpu and inputs.dtype == torch.float32
    return ONEDNN_IS_FASTER and is_cpu_fp32 and not torch.is_autocast_enabled("cpu")


def _should_use_onednn(inputs: Tensor) -> bool:
    return _can_use_onednn(inputs) and inputs.numel() >= MIN_ONEDNN_ROWS * inputs.shape[-1] > 0


def compute_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias`. Not differentiable: call it only where autograd is disabled."""
    if not _should_use_onednn(inputs):
        return F.linear(inputs, weight, bias)
    return compute_onednn_linear(inputs, weight, bias)


def compute_weight_gradient(inputs: Tensor, output_gradient: Tensor) -> Tensor:
    """Return `output_gradient.T @ inputs`. oneDNN's backward kernel avoids a transposed copy."""
    if not _should_use_onednn(inputs):
        return output_gradient.T @ inputs
    return compute_onednn_weight_gradient(inputs, output_gradient)


def accumulate_gradients_(
    input_gradient: Tensor, weight_gradient: Tensor, inputs: Tensor, weight: Tensor, output_gradient: Tensor
) -> None:
    """Add the gradients of `inputs @ weight.T`, given `output_gradient`, to `input_gradient` and `weight_gradient`."""
    if _should_use_onednn(inputs):
        input_gradient += compute_linear(output_gradient, weight.T)
        weight_gradient += compute_weight_gradient(inputs, output_gradient)
    else:
        input_gradient.addmm_(output_gradient, weight)
        weight_gradient.addmm_(output_gradient.T, inputs)


class _OneDnnLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return compute_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        flat_inputs, flat_gradient = inputs.flatten(0, -2), output_gradient.flatten(0, -2)
        bias_gradient = flat_gradient.sum(0) if ctx.needs_input_grad[2] else None
        if weight.is_contiguous():
            weight_gradient = compute_weight_gradient(flat_inputs, flat_gradient)
        else:  # GPT-2 stores its weights transposed, and autograd would copy a gradient in the other layout.
            weight_gradient = compute_weight_gradient(flat_gradient, flat_inputs).T
        return compute_linear(output_gradient, weight.T), weight_gradient, bias_gradient


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias`, with autograd support."""
    # The choice must not depend on the row count: every rank must produce its gradients in the same order.
    if not _can_use_onednn(inputs):
        return F.linear(inputs, weight, bias)
    result: Tensor = _OneDnnLinearFunction.apply(inputs, weight, bias)
    return result


class OneDnnLinear(nn.Linear):
    """`nn.Linear`, computed with `apply_linear`."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply the linear map to `input`."""
        return apply_linear(input, self.weight, self.bias)
