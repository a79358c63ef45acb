"""The global data order: an endless concatenation of a source's sequences, reshuffled every epoch.

Any range of the stream can be read without reading what precedes it. Each epoch shuffles the shards, then the sequences
within each window of a few shards, so neither memory nor the number of open files grows with the corpus.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillroom.common.arrays import concatenate_ranges
from stillroom.common.hashing import derive_key, generate_permutation, generate_random_bits
from stillroom.common.storage import StoragePath
from stillroom.pretrain.batching.shards import Sequences, Shard, map_shard

SHARDS_PER_WINDOW = 4


@dataclass(frozen=True)
class TokenSpan:
    """Complete sequences, concatenated."""

    ids: NDArray[np.int64]
    lengths: NDArray[np.int64]
    random_bits: NDArray[np.uint64]
    """64 bits per token that depend only on the token's position in the stream."""
    partners: Sequence[NDArray[np.int64]] = ()
    """If requested: for each sequence, another of similar length from the same shuffle window."""

    def split_by_sequence(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        """Split `values`, which has one entry per token, into one array per sequence."""
        return np.split(values, np.cumsum(self.lengths)[:-1])

    @classmethod
    def concatenate_by_length(cls, spans: list["TokenSpan"]) -> "TokenSpan":
        """Merge `spans` with the sequences sorted by length, so that attention can batch those of equal length."""
        lengths = np.concatenate([span.lengths for span in spans])
        order = np.argsort(lengths, kind="stable")
        starts = np.cumsum(lengths) - lengths
        token_order = concatenate_ranges(starts[order], lengths[order])
        ids = np.concatenate([span.ids for span in spans])
        random_bits = np.concatenate([span.random_bits for span in spans])
        partners = [partner for span in spans for partner in span.partners]
        sorted_partners = [partners[index] for index in order] if partners else []
        return cls(ids[token_order], lengths[order], random_bits[token_order], sorted_partners)


@dataclass(frozen=True)
class _ShuffleWindow:
    shards: list[Sequences]
    first_rows: NDArray[np.int64]
    """The window's row index of the first sequence of each shard."""
    order: NDArray[np.int64]
    """The row indices in shuffled order."""
    offsets: NDArray[np.int64]
    """The token offset of each sequence in shuffled order."""

    def read_sequences(self, rows: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        ids = np.empty(lengths.sum(), np.int64)
        shard_indices = np.searchsorted(self.first_rows, rows, "right") - 1
        for shard_index, shard in enumerate(self.shards):
            is_in_shard = shard_indices == shard_index
            starts = shard.offsets[rows[is_in_shard] - self.first_rows[shard_index]]
            ids[np.repeat(is_in_shard, lengths)] = shard.ids[concatenate_ranges(starts, lengths[is_in_shard])]
        return ids

    @cached_property
    def partner_indices(self) -> NDArray[np.int64]:
        """For each index into `order`, the index of the next longer sequence; for the longest, the next shorter."""
        by_length = np.argsort(np.diff(self.offsets), kind="stable")
        second_longest = by_length[max(0, len(by_length) - 2)]
        return np.asarray(np.append(by_length[1:], second_longest)[np.argsort(by_length)])


class TokenStream:
    """The shuffled stream of one split of one source."""

    def __init__(self, corpus: StoragePath, shards: list[Shard], key: int, with_partners: bool = False) -> None:
        """Stream the `shards` of `corpus` in the order that `key` seeds. `with_partners` sets `TokenSpan.partners`."""
        self._corpus = corpus
        self._shards = shards
        self._key = key
        self._with_partners = with_partners
        self.epoch_tokens = sum(shard.tokens for shard in shards)
        self.max_sequence_length = max(shard.longest for shard in shards)
        self._get_epoch = lru_cache(2)(self._shuffle_shards)
        self._get_window = lru_cache(2)(self._shuffle_sequences)

    def read_range(self, start: int, stop: int) -> Iterator[TokenSpan]:
        """Yield the sequences whose last token is in `range(start, stop)`. Adjacent ranges partition the stream."""
        while start < stop:
            epoch, epoch_offset = divmod(start, self.epoch_tokens)
            _, window_offsets = self._get_epoch(epoch)
            window_index = int(np.searchsorted(window_offsets, epoch_offset, "right")) - 1
            window_start = epoch * self.epoch_tokens + int(window_offsets[window_index])
            yield self._read_window(self._get_window(epoch, window_index), window_start, start, stop)
            start = epoch * self.epoch_tokens + int(window_offsets[window_index + 1])

    def _read_window(self, window: _ShuffleWindow, window_start: int, start: int, stop: int) -> TokenSpan:
        first, last = np.searchsorted(window.offsets[1:], [start - window_start, stop - window_start], "right")
        partners: list[NDArray[np.int64]] = []
        if self._with_partners and first < last:
            indices = window.partner_indices[first:last]
            partner_lengths = window.offsets[indices + 1] - window.offsets[indices]
            partner_ids = window.read_sequences(window.order[indices], partner_lengths)
            partners = np.split(partner_ids, np.cumsum(partner_lengths)[:-1])
        offsets = window.offsets[first : last + 1]
        lengths = np.diff(offsets)
        random_bits = generate_random_bits(self._key, window_start + np.arange(offsets[0], offsets[-1]))
        return TokenSpan(window.read_sequences(window.order[first:last], lengths), lengths, random_bits, partners)

    def _shuffle_shards(self, epoch: int) -> tuple[list[list[Shard]], NDArray[np.int64]]:
        """Return the shards of each window of `epoch`, and the windows' token offsets within the epoch."""
        order = generate_permutation(derive_key(self._key, epoch), len(self._shards))
        groups = np.array_split(order, math.ceil(len(order) / SHARDS_PER_WINDOW))
        windows = [[self._shards[index] for index in group] for group in groups]
        return windows, np.cumsum([0, *(sum(shard.tokens for shard in window) for window in windows)])

    def _shuffle_sequences(self, epoch: int, window_index: int) -> _ShuffleWindow:
        windows, _ = self._get_epoch(epoch)
        shards = [map_shard(self._corpus, shard) for shard in windows[window_index]]
        lengths = np.concatenate([shard.lengths for shard in shards])
        order = generate_permutation(derive_key(self._key, epoch, window_index), len(lengths))
        first_rows = np.cumsum([0, *(shard.sequences for shard in windows[window_index])])
        return _ShuffleWindow(shards, first_rows, order, np.concatenate([[0], np.cumsum(lengths[order])]))
