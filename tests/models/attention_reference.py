"""A stand-in for the fast path's attention kernel."""

import torch
import torch.nn.functional as F


def compute_dense_attention(query, key, value, starts, ends, scale, dropout, radius, is_causal):
    """The reference for `compute_range_attention`: torch's attention under an explicit (tokens, tokens) mask."""
    tokens = torch.arange(len(query), device=query.device)
    mask = (tokens >= starts[:, None]) & (tokens < ends[:, None])
    if radius is not None:
        mask = mask & ((tokens - tokens[:, None]).abs() <= radius)
    if is_causal:
        mask = mask & (tokens <= tokens[:, None])
    query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale).transpose(0, 1)
