"""Reducing the token states of a packed batch to one vector per sequence, as sentence-transformers does."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stillroom.common.arrays import concatenate_ranges
from stillroom.models.packing import to_device
from stillroom.tasks.config import PoolingMode
from stillroom.tasks.task import Array


def pool_tokens(hidden: Tensor, lengths: Array, modes: Sequence[PoolingMode], is_pooled: Array | None = None) -> Tensor:
    """Return fp32 vectors of shape (sequences, len(modes) * hidden size).

    Args:
        hidden: The states of all tokens, of shape (tokens, hidden size).
        lengths: The number of tokens in each sequence.
        modes: The pooling modes, whose results are concatenated.
        is_pooled: For each token, whether it takes part. It must be a non-empty suffix of each sequence. Default: all.
    """
    sequence_indices = np.repeat(np.arange(len(lengths)), lengths)
    positions = concatenate_ranges(np.zeros_like(lengths), lengths)
    if is_pooled is not None:
        token_indices = np.flatnonzero(is_pooled)
        hidden = hidden.index_select(0, to_device(token_indices, hidden.device))
        sequence_indices, positions = sequence_indices[token_indices], positions[token_indices]
    vectors = [_pool_with_mode(hidden.float(), sequence_indices, positions, mode) for mode in modes]
    return vectors[0] if len(vectors) == 1 else torch.cat(vectors, 1)


def _pool_with_mode(hidden: Tensor, sequence_indices: Array, positions: Array, mode: PoolingMode) -> Tensor:
    device, counts = hidden.device, np.bincount(sequence_indices)
    if mode in ("cls", "lasttoken"):
        ends = np.cumsum(counts)
        return hidden.index_select(0, to_device(ends - counts if mode == "cls" else ends - 1, device))
    zeros, indices = hidden.new_zeros(len(counts), hidden.shape[1]), to_device(sequence_indices, device)
    if mode == "max":
        return zeros.scatter_reduce(0, indices[:, None].expand_as(hidden), hidden, "amax", include_self=False)
    divisors = np.sqrt(counts) if mode == "mean_sqrt_len_tokens" else counts
    if mode == "weightedmean":
        hidden = hidden * to_device(positions + 1, device)[:, None]
        divisors = np.bincount(sequence_indices, positions + 1)
    return zeros.index_add(0, indices, hidden) / to_device(divisors.astype(np.float32), device)[:, None]
