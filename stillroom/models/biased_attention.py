"""Attention over packed sequences with an additive bias, which architectures with relative positions need."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from stillroom.models.dropout import apply_dropout
from stillroom.models.packing import Packing

type BiasFunction = Callable[[int, Tensor, Tensor], Tensor]
"""Maps a bucket's index, its scaled queries and its keys to a bias of shape (..., heads, length, length)."""


def compute_biased_attention(
    projections: list[Tensor], head_count: int, packing: Packing, scale: float, dropout: float, get_bias: BiasFunction
) -> Tensor:
    """Attend within each sequence of `packing`, and return the concatenated heads as (1, tokens, hidden size).

    Args:
        projections: The queries, keys and values, each of shape (1, tokens, hidden size).
        head_count: The number of attention heads.
        packing: The sequence boundaries. It receives the projections.
        scale: Multiplies the queries.
        dropout: The dropout rate of the attention probabilities.
        get_bias: Returns the bias of each bucket.
    """
    query, key, value = (tensor.squeeze(0).unflatten(1, (head_count, -1)) for tensor in projections)
    packing.query_key_value = (query, key, value)
    # On a CPU, bf16 builds a kernel for each new shape, and is many times slower here than fp32.
    query_buckets, key_buckets, value_buckets = (
        packing.to_buckets(tensor.float() if tensor.is_cpu else tensor) for tensor in (query * scale, key, value)
    )
    outputs = []
    with torch.autocast("cpu", enabled=False):
        for index, bucket in enumerate(packing.buckets):
            bias = get_bias(index, query_buckets[index], key_buckets[index])
            if bucket.token_mask is not None:
                bias = torch.where(bucket.token_mask, bias, -torch.inf)
            outputs.append(_attend(query_buckets[index], key_buckets[index], value_buckets[index], bias, dropout))
    output = packing.from_buckets(outputs).to(query.dtype).flatten(1)
    padding_count = len(query) - len(output)
    return (F.pad(output, (0, 0, 0, padding_count)) if padding_count else output)[None]


def _attend(scaled_query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float) -> Tensor:
    """The fused CPU kernel supports neither dropout nor a gradient for the bias."""
    if not (key.is_cpu and (dropout or bias.requires_grad)):
        return F.scaled_dot_product_attention(scaled_query, key, value, bias.to(key.dtype), dropout, scale=1.0)
    probabilities = (scaled_query @ key.mT).add_(bias).softmax(-1)
    return (apply_dropout(probabilities, dropout) if dropout else probabilities) @ value
