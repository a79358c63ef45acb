"""Every private torch API that Stillroom uses."""

from contextlib import suppress

import torch
from torch import Tensor


def set_recompile_limit(limit: int) -> None:
    """Let `torch.compile` keep `limit` variants of each function."""
    torch._dynamo.config.recompile_limit = limit


def mark_rows_dynamic(tensor: Tensor) -> None:
    """Make `torch.compile` treat the first dimension of `tensor` as dynamic."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def stop_allocating_to_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """End the allocator's use of the graph memory `pool` on `device`, if a failed capture has left it active."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


def compute_onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `rows @ weight.T + bias`, computed by oneDNN and without autograd."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return result


def compute_onednn_weight_gradient(inputs: Tensor, output_gradient: Tensor) -> Tensor:
    """Return `output_gradient.T @ inputs`, computed by oneDNN without a transposed copy."""
    operands = (rows.contiguous().to_mkldnn() for rows in (output_gradient, inputs))
    weight_template = inputs.new_empty(output_gradient.shape[1], inputs.shape[1])
    result: Tensor = torch.ops.aten.mkldnn_linear_backward_weights(*operands, weight_template, False)[0]
    return result


def compute_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    max_length: int,
    scale: float,
    dropout: float,
    radius: int | None,
    is_causal: bool,
) -> Tensor:
    """Run FlashAttention on the sequences at `offsets`. Unlike the public `varlen_attn`, it applies `dropout`.

    `query`, `key` and `value` are (tokens, heads, head size). `radius` limits the distance from a query to its keys.
    """
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        offsets,
        offsets,
        max_length,
        max_length,
        dropout,
        is_causal,
        return_debug_mask=False,
        scale=scale,
        window_size_left=radius,
        window_size_right=radius,
    )[0]
    return output
