"""Attention over packed sequences, in which each token attends only within its sequence."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from stillroom.common.torch_internals import compute_flash_attention
from stillroom.models.dropout import apply_dropout
from stillroom.models.packing import Packing, StaticPacking, to_device
from stillroom.models.range_attention import compute_range_attention

ATTENTION_IMPLEMENTATION = "stillroom_flat"
BLOCKWISE_MIN_LENGTH_TO_RADIUS = 6
"""Sliding-window attention is computed blockwise for sequences longer than this many window radii."""
CHECK_LENGTHS = (1, 5, 40, 138, 200)
CHECK_TOLERANCE = 0.02


def compute_packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packing: Packing | StaticPacking,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Implement transformers' `AttentionInterface` for the sequences described by `packing`.

    `query`, `key` and `value` have shape (1, heads, tokens, head size); the output is (1, tokens, heads, head size).
    `attention_mask` is unused. On the fast path, only a `module` with `records_projections` stores its projections.
    """
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    radius = None if sliding_window is None else sliding_window - 1  # transformers includes the query token
    if isinstance(packing, Packing) or hasattr(module, "records_projections"):
        packing.query_key_value = (query, key, value)
    options = (scaling, dropout, radius, packing.is_causal)
    if isinstance(packing, StaticPacking):
        output = compute_range_attention(query, key, value, packing.starts, packing.ends, *options)
    elif query.is_cuda and query.dtype == torch.bfloat16 and query.shape[-1] % 8 == 0:
        output = compute_flash_attention(query, key, value, packing.offsets, int(packing.lengths.max()), *options)
    else:
        output = _attend_by_bucket(query, key, value, packing, scaling, dropout, radius)
    return output.unsqueeze(0), None


def check_range_attention(
    head_count: int, head_size: int, sliding_window: int | None, is_causal: bool, device: torch.device
) -> None:
    """Raise `RuntimeError` if the fast path's attention disagrees with the plain path's on random inputs.

    A comparison of whole models can miss this, because a new model's attention barely affects its outputs.
    """
    lengths = np.array(CHECK_LENGTHS)
    ends = np.cumsum(lengths)
    token_starts, token_ends = (to_device(np.repeat(bound, lengths), device) for bound in (ends - lengths, ends))
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    tensors = torch.randn(4, 1, ends[-1], head_count, head_size, generator=torch.Generator().manual_seed(0))
    output_gradient, projections = tensors[0].to(device, dtype), tensors[1:].to(device, dtype).requires_grad_()
    results = []
    for packing in (StaticPacking(token_starts, token_ends, is_causal), Packing(lengths, device, is_causal)):
        query, key, value = projections.transpose(2, 3)
        output, _ = compute_packed_attention(
            nn.Identity(),
            query,
            key,
            value,
            None,
            packing=packing,
            scaling=head_size**-0.5,
            sliding_window=sliding_window,
        )
        results.append(torch.cat([output[None], *torch.autograd.grad(output, projections, output_gradient)]).float())
    actual, expected = (result.detach() for result in results)
    if not (error := float((actual - expected).norm() / expected.norm())) <= CHECK_TOLERANCE:
        raise RuntimeError(f"the attention kernel differs from the plain path's by {error:.1%}")


def _attend_by_bucket(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float, dropout: float, radius: int | None
) -> Tensor:
    # On a CPU, bf16 builds a kernel for each new shape, and is many times slower here than fp32.
    bucketed = (packing.to_buckets(tensor.float() if tensor.is_cpu else tensor) for tensor in (query, key, value))
    with torch.autocast("cpu", enabled=False):
        outputs = [
            _attend_padded(q, k, v, bucket.token_mask, scale, dropout, radius, packing.is_causal)
            for bucket, q, k, v in zip(packing.buckets, *bucketed, strict=True)
        ]
    output = packing.from_buckets(outputs).to(query.dtype)
    padding_count = len(query) - len(output)
    return F.pad(output, (0, 0, 0, 0, 0, padding_count)) if padding_count else output


def _attend_padded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    token_mask: Tensor | None,
    scale: float,
    dropout: float,
    radius: int | None,
    is_causal: bool,
) -> Tensor:
    length = query.shape[2]
    if radius and length > BLOCKWISE_MIN_LENGTH_TO_RADIUS * radius and token_mask is None:
        return _attend_blockwise(query, key, value, scale, dropout, radius)
    mask = None if is_causal else token_mask  # Padding is on the right, so the causal mask already excludes it.
    if radius is not None and length > radius + 1:
        mask = _build_band_mask(length, radius, query.device)
        if token_mask is not None:
            mask = mask & (token_mask | ~token_mask.mT)  # A fully masked padding row would give NaN.
    return _compute_attention(query, key, value, mask, scale, dropout, is_causal)


def _attend_blockwise(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float, radius: int) -> Tensor:
    """Attend each block of `radius` queries to three key blocks, in time and memory linear in the length."""
    sequence_count, head_count, length, _ = query.shape
    padding_count = -length % radius

    def gather_adjacent_blocks(tensor: Tensor) -> Tensor:
        blocks = F.pad(tensor, (0, 0, radius, radius + padding_count)).flatten(0, 1).unflatten(1, (-1, radius))
        return torch.cat([blocks[:, :-2], blocks[:, 1:-1], blocks[:, 2:]], 2)

    token_mask = gather_adjacent_blocks(query.new_ones(1, 1, length, 1, dtype=torch.bool)).mT
    mask = _build_band_mask(3 * radius, radius, query.device)[radius : 2 * radius] & token_mask
    query_blocks = F.pad(query, (0, 0, 0, padding_count)).flatten(0, 1).unflatten(1, (-1, radius))
    key_blocks, value_blocks = gather_adjacent_blocks(key), gather_adjacent_blocks(value)
    output = _compute_attention(query_blocks, key_blocks, value_blocks, mask, scale, dropout, is_causal=False)
    return output.reshape(sequence_count, head_count, length + padding_count, -1)[:, :, :length]


def _compute_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, dropout: float, is_causal: bool
) -> Tensor:
    """Compute scaled dot-product attention, with the faster `apply_dropout` on a CPU."""
    if not dropout or not query.is_cpu:
        return F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale=scale)
    scores = (query * scale) @ key.transpose(2, 3)
    if is_causal:
        scores += scores.new_full(scores.shape[2:], -torch.inf).triu_(1)
    if mask is not None:
        scores += torch.where(mask, 0.0, -torch.inf)
    return apply_dropout(scores.softmax(-1), dropout) @ value


@lru_cache(16)
def _build_band_mask(length: int, radius: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).triu(-radius).tril(radius)


AttentionInterface.register(ATTENTION_IMPLEMENTATION, compute_packed_attention)
