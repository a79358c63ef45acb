"""Sequence boundaries in a packed batch, and the grouping of sequences into padded attention buckets."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ATTENTION_CALL_COST = {"cpu": 1500, "cuda": 500_000}
"""The fixed overhead of one attention call, in the units of `_estimate_attention_cost`."""
MAX_PADDED_LENGTH = {"cpu": 256, "cuda": 1024}

type BatchShape = tuple[int, int]
"""A sequence count and a sequence length."""


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Convert `array` to a tensor on `device`. A CUDA copy is asynchronous."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Bucket(NamedTuple):
    """Consecutive sequences that are padded to one length and processed by one attention call."""

    sequence_count: int
    length: int
    token_mask: Tensor | None
    """True for real tokens, with shape (sequence_count, 1, 1, length); None if there is no padding."""


class _BucketLayout(NamedTuple):
    buckets: list[Bucket]
    packed_indices: Tensor | None
    """For each padded position, the index of its packed token. Padding repeats the previous token."""
    padded_indices: Tensor | None
    """For each packed token, its padded position. Both index tensors are None if there is no padding."""


@dataclass
class StaticPacking:
    """The sequence boundaries on the fast path: for each token, where its sequence starts and ends."""

    starts: Tensor
    ends: Tensor
    is_causal: bool
    query_key_value: tuple[Tensor, ...] | None = None
    """The projections of the layer that records them."""


@dataclass
class Packing:
    """The boundaries of the sequences in one packed batch."""

    lengths: NDArray[np.int64]
    device: torch.device
    is_causal: bool = False
    query_key_value: tuple[Tensor, ...] | None = None
    """The last layer's projections, each (tokens, heads, head size). Set by the forward pass."""

    @cached_property
    def offsets(self) -> Tensor:
        """The cumulative sequence lengths, starting from 0."""
        return to_device(np.concatenate([[0], np.cumsum(self.lengths)]).astype(np.int32), self.device)

    @cached_property
    def _runs(self) -> list[BatchShape]:
        """The shape of each run of consecutive sequences of equal length."""
        return [(len(list(run)), length) for length, run in groupby(self.lengths.tolist())]

    def split_by_length(self, packed: Tensor) -> list[Tensor]:
        """Split `packed` (tokens, heads, size) into a (sequences, heads, length, size) for each equal-length run."""
        return _split_sequences(packed, self._runs)

    def to_buckets(self, packed: Tensor) -> list[Tensor]:
        """Split `packed` (tokens, heads, size) into a padded (sequences, heads, length, size) for each bucket."""
        indices = self._layout.packed_indices
        padded = packed if indices is None else packed.index_select(0, indices)
        return _split_sequences(padded, [(bucket.sequence_count, bucket.length) for bucket in self.buckets])

    def from_buckets(self, bucket_tensors: list[Tensor]) -> Tensor:
        """Concatenate `bucket_tensors` and drop their padding: the inverse of `to_buckets`."""
        padded = torch.cat([tensor.transpose(1, 2).flatten(0, 1) for tensor in bucket_tensors])
        indices = self._layout.padded_indices
        return padded if indices is None else padded.index_select(0, indices)

    @property
    def buckets(self) -> list[Bucket]:
        """The attention buckets, in sequence order."""
        return self._layout.buckets

    @cached_property
    def _layout(self) -> _BucketLayout:
        shapes, device = _merge_runs(self._runs, self.device.type), self.device
        if shapes == self._runs:
            return _BucketLayout([Bucket(*shape, None) for shape in shapes], None, None)
        bucket_ends = np.cumsum([sequence_count for sequence_count, _ in shapes])
        masks = [np.arange(lengths.max()) < lengths[:, None] for lengths in np.split(self.lengths, bucket_ends[:-1])]
        buckets = [
            Bucket(*shape, None if mask.all() else to_device(mask, device)[:, None, None])
            for shape, mask in zip(shapes, masks, strict=True)
        ]
        token_mask = np.concatenate([mask.ravel() for mask in masks])
        packed_indices, padded_indices = token_mask.cumsum() - 1, np.flatnonzero(token_mask)
        return _BucketLayout(buckets, to_device(packed_indices, device), to_device(padded_indices, device))


def _split_sequences(tokens: Tensor, shapes: list[BatchShape]) -> list[Tensor]:
    """Split `tokens` into `shapes`, and discard any trailing padding tokens."""
    sizes = [sequence_count * length for sequence_count, length in shapes]
    *parts, _ = tokens.split([*sizes, len(tokens) - sum(sizes)])
    return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]


def _merge_runs(runs: list[BatchShape], device_type: str) -> list[BatchShape]:
    """Greedily merge consecutive `runs` wherever padding costs less than a separate attention call."""
    shapes = runs[:1]
    for sequence_count, length in runs[1:]:
        previous_count, previous_length = shapes[-1]
        merged_count, merged_length = previous_count + sequence_count, max(previous_length, length)
        separate_cost = _estimate_attention_cost(*shapes[-1]) + _estimate_attention_cost(sequence_count, length)
        padding_cost = _estimate_attention_cost(merged_count, merged_length) - separate_cost
        if merged_length <= MAX_PADDED_LENGTH[device_type] and padding_cost < ATTENTION_CALL_COST[device_type]:
            shapes[-1] = (merged_count, merged_length)
        else:
            shapes.append((sequence_count, length))
    return shapes


def _estimate_attention_cost(sequence_count: int, length: int) -> int:
    """Return the cost in attention scores. Copying one token costs about as much as computing 16 scores."""
    return sequence_count * length * (length + 16)
