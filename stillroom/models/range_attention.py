"""The fast path's attention, as a differentiable operator that `torch.compile` and CUDA graphs can hold."""

from typing import Any

import torch
from torch import Tensor

UNLIMITED = -1
FORWARD_TILING = {"BLOCK": 64, "STEP": 64, "num_warps": 4, "num_stages": 2}
QUERY_GRADIENT_TILING = {"BLOCK": 64, "STEP": 64, "num_warps": 4, "num_stages": 2}
KEY_VALUE_GRADIENT_TILING = {"BLOCK": 64, "STEP": 64, "num_warps": 4, "num_stages": 2}


def compute_range_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    ends: Tensor,
    scale: float,
    dropout: float,
    radius: int | None,
    is_causal: bool,
) -> Tensor:
    """Attend each token `i` to the tokens from `starts[i]` up to `ends[i]`, and at most `radius` away.

    `query`, `key`, `value` and the result are (tokens, heads, head size), with a multiple of 128 tokens.
    """
    before = UNLIMITED if radius is None else radius
    after = 0 if is_causal else before
    seed = torch.randint(2**31 - 1, (1,), device=query.device) if dropout else None
    query, key, value = (tensor.to(value.dtype) for tensor in (query, key, value))
    output: Tensor = _run_forward(query, key, value, starts, ends, seed, scale, dropout, before, after)[0]
    return output


def _launch_kernel(kernel: Any, tiling: dict[str, int], buffers: tuple[Tensor, ...], *arguments: Any) -> None:
    """Launch `kernel` on its leading `buffers` and the `arguments` of `_run_forward`."""
    *projections, starts, ends, seed, scale, dropout, before, after = arguments
    token_count, head_count, head_size = projections[0].shape
    projections = [tensor if tensor.stride()[1:] == (head_size, 1) else tensor.contiguous() for tensor in projections]
    kernel[head_count, token_count // tiling["BLOCK"]](
        *buffers,
        *projections,
        starts,
        ends,
        seed,
        *(tensor.stride(0) for tensor in projections),
        token_count,
        scale,
        HEADS=head_count,
        HEAD_SIZE=head_size,
        WIDTH=max(16, 1 << (head_size - 1).bit_length()),
        BEFORE=before,
        AFTER=after,
        DROPOUT=dropout,
        **tiling,
    )


def _allocate_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], len(query), dtype=torch.float32)


def _allocate_gradients(output_gradient: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    shape = output_gradient.shape
    return output_gradient.new_empty(shape), output_gradient.new_empty(shape), output_gradient.new_empty(shape)


@torch.library.custom_op("stillroom::range_attention", mutates_args=())
def _run_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    ends: Tensor,
    seed: Tensor | None,
    scale: float,
    dropout: float,
    before: int,
    after: int,
) -> tuple[Tensor, Tensor]:
    from stillroom.models import attention_kernels  # CPU builds of torch come without Triton.

    outputs = _allocate_outputs(query)
    arguments = (query, key, value, starts, ends, seed, scale, dropout, before, after)
    _launch_kernel(attention_kernels.compute_output, FORWARD_TILING, outputs, *arguments)
    return outputs


@torch.library.custom_op("stillroom::range_attention_backward", mutates_args=())
def _run_backward(
    output_gradient: Tensor,
    output: Tensor,
    log_sums: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    ends: Tensor,
    seed: Tensor | None,
    scale: float,
    dropout: float,
    before: int,
    after: int,
) -> tuple[Tensor, Tensor, Tensor]:
    from stillroom.models import attention_kernels

    query_gradient, key_gradient, value_gradient = _allocate_gradients(output_gradient)
    output_gradient, deltas = output_gradient.contiguous(), torch.empty_like(log_sums)
    arguments = (query, key, value, starts, ends, seed, scale, dropout, before, after)
    buffers = (query_gradient, deltas, output, output_gradient, log_sums)
    _launch_kernel(attention_kernels.compute_query_gradient, QUERY_GRADIENT_TILING, buffers, *arguments)
    buffers = (key_gradient, value_gradient, deltas, output_gradient, log_sums)
    _launch_kernel(attention_kernels.compute_key_value_gradients, KEY_VALUE_GRADIENT_TILING, buffers, *arguments)
    return query_gradient, key_gradient, value_gradient


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.options = inputs[6:]
    ctx.mark_non_differentiable(output[1])


def _compute_gradients(ctx: Any, output_gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_run_backward(output_gradient, *ctx.saved_tensors, *ctx.options), *[None] * 7


_run_forward.register_fake(_allocate_outputs)
_run_backward.register_fake(_allocate_gradients)
_run_forward.register_autograd(_compute_gradients, setup_context=_save_for_backward)
