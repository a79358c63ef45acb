"""Runs a transformers Reformer on packed sequences, one segment of tokens at a time.

Each sequence gets the output that transformers gives it alone. The transformers forward pass trains on one fixed
length only, materializes a full layer's attention, and seeds its random numbers from the operating system.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from stillroom.common.arrays import concatenate_ranges
from stillroom.models.batch import MaskedBatch
from stillroom.models.dropout import apply_dropout
from stillroom.models.encoder import Encoder
from stillroom.models.linear import apply_linear
from stillroom.models.optimized_modules import patch_optimized_modules
from stillroom.models.packing import to_device
from stillroom.models.reversible import BlockSegment, ReversibleBlock, run_reversible_blocks
from stillroom.models.vocabulary_loss import LogitScorer

SEGMENT_TOKENS = {"cpu": 2048, "cuda": 131072}
MASKED_SCORE = -1e9
SELF_ATTENTION_SCORE = -1e4
"""In LSH attention, a token attends to itself only if every other key is masked."""


class ReformerEncoder(Encoder):
    """Runs a Reformer with reversible layers. It has no fast path."""

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        super().__init__(model, device)
        patch_optimized_modules(model, device)

    def score_batch(self, batch: MaskedBatch, scorer: LogitScorer) -> Tensor:
        """Return the sums that `scorer` computes from the logits at `batch.target_positions`."""
        model: Any = self.model
        config, encoder = model.config, model.reformer.encoder
        layout = ChunkLayout(batch.lengths, config.lsh_attn_chunk_length, self.device)
        blocks: list[ReversibleBlock] = []
        for layer, attention_type in zip(encoder.layers, config.attn_layers, strict=True):
            attention_class = LshAttentionBlock if attention_type == "lsh" else LocalAttentionBlock
            blocks.append(attention_class(layer.attention, layout, batch.seed))
            blocks.append(FeedForwardBlock(layer.feed_forward, layout))
        target_positions = to_device(batch.target_positions, self.device)
        hidden_states = encoder.layer_norm(run_reversible_blocks(self._embed_tokens(batch), blocks, target_positions))
        # The transformers model never uses `lm_head.bias`, but ZeRO needs a gradient for every parameter.
        sums: Tensor = model.lm_head.decoder(self._apply_dropout(hidden_states), scorer) + 0 * model.lm_head.bias.sum()
        return sums

    def _embed_tokens(self, batch: MaskedBatch) -> Tensor:
        embeddings: Any = self.model.base_model.embeddings
        positions = concatenate_ranges(np.zeros_like(batch.lengths), batch.lengths)
        axial_indices = divmod(positions, self.model.config.axial_pos_shape[1])
        axial_embeddings = [
            F.embedding(to_device(indices, self.device), weight.flatten(0, 1))
            for indices, weight in zip(axial_indices, embeddings.position_embeddings.weights, strict=True)
        ]
        token_embeddings = embeddings.word_embeddings(to_device(batch.input_ids, self.device))
        return self._apply_dropout(torch.cat(axial_embeddings, 1).add_(token_embeddings))

    def _apply_dropout(self, tensor: Tensor) -> Tensor:
        rate = self.model.config.hidden_dropout_prob
        return apply_dropout(tensor, rate) if rate and self.training else tensor


class ChunkLayout:
    """Sequences of `lengths`, each padded to a multiple of `chunk_length`.

    A chunk attends to itself and to the adjacent chunks of its sequence, wrapping around at the ends.
    """

    def __init__(self, lengths: NDArray[np.int64], chunk_length: int, device: torch.device) -> None:
        self.chunk_length = chunk_length
        self.device = device
        self.token_count = int(lengths.sum())
        chunk_counts = (lengths + chunk_length - 1) // chunk_length
        first_chunks = np.cumsum(chunk_counts) - chunk_counts
        # For each chunk, the first chunk and the chunk count of its sequence.
        self._first_chunks = np.repeat(first_chunks, chunk_counts)[:, None]
        self._chunk_counts = np.repeat(chunk_counts, chunk_counts)[:, None]
        self._padded_indices = to_device(concatenate_ranges(first_chunks * chunk_length, lengths), device)
        self.sequence_indices = to_device(np.repeat(np.arange(len(lengths)), lengths), device)

    def build_token_table(self, token_order: Tensor) -> Tensor:
        """Arrange the token indices in `token_order` as (chunks, chunk_length), with -1 for padding."""
        table = token_order.new_full((len(self._first_chunks) * self.chunk_length,), -1)
        return table.index_copy_(0, self._padded_indices, token_order).view(-1, self.chunk_length)

    def iter_neighbor_indices(self, chunks_before: int, chunks_after: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each segment, yield its input chunks, each query chunk's neighbors in them, and a validity mask.

        A query chunk's neighbors are `chunks_before` preceding chunks, itself, and `chunks_after` following chunks.
        """
        shifts = np.arange(-chunks_before, chunks_after + 1)
        segment_chunk_count = SEGMENT_TOKENS[self.device.type] // self.chunk_length
        for start in range(0, len(self._first_chunks), segment_chunk_count):
            first_chunks = self._first_chunks[start : start + segment_chunk_count]
            chunk_counts = self._chunk_counts[start : start + segment_chunk_count]
            relative_indices = np.arange(start, start + len(first_chunks))[:, None] - first_chunks
            neighbors = first_chunks + (relative_indices + shifts) % chunk_counts
            input_chunks, neighbor_indices = np.unique(neighbors, return_inverse=True)
            is_valid = (chunk_counts > 1) | (shifts == 0)  # A single-chunk sequence does not wrap around.
            yield (
                to_device(input_chunks, self.device),
                to_device(neighbor_indices, self.device),
                to_device(is_valid, self.device),
            )

    @cached_property
    def token_indices(self) -> Tensor:
        """The indices of all packed tokens, in order."""
        return torch.arange(self.token_count, device=self.device)

    @property
    def token_segments(self) -> tuple[Tensor, ...]:
        """`token_indices`, split into segments of `SEGMENT_TOKENS`."""
        return tuple(self.token_indices.split(SEGMENT_TOKENS[self.device.type]))


@dataclass
class FeedForwardBlock:
    """The feed-forward `module` of one layer, as a `ReversibleBlock`."""

    module: nn.Module
    layout: ChunkLayout

    def prepare_forward(self, stream: Tensor) -> None:
        """Do nothing: this block's segments do not depend on `stream`."""

    def iter_segments(self) -> Iterator[BlockSegment]:
        """Yield one segment for each range of consecutive tokens."""
        module: Any = self.module
        return (BlockSegment(indices, indices, module.forward_chunk) for indices in self.layout.token_segments)


class LocalAttentionBlock:
    """The chunked local attention `module` of one layer, as a `ReversibleBlock`."""

    masks_self_attention = False

    def __init__(self, module: nn.Module, layout: ChunkLayout, seed: int) -> None:
        self.module: Any = module
        self.self_attention: Any = module.self_attention
        self.layout = layout
        self.seed = seed
        self.token_orders = [(slice(None), layout.token_indices)]
        """For each group of heads, its slice of the projections and the order in which it chunks the tokens."""

    def prepare_forward(self, stream: Tensor) -> None:
        """Do nothing: the token order does not depend on `stream`."""

    def iter_segments(self) -> Iterator[BlockSegment]:
        """Yield one segment for each group of heads and range of query chunks."""
        chunks_before, chunks_after = self.self_attention.num_chunks_before, self.self_attention.num_chunks_after
        for head_slice, token_order in self.token_orders:
            table = self.layout.build_token_table(token_order)
            for input_chunks, neighbors, is_valid in self.layout.iter_neighbor_indices(chunks_before, chunks_after):
                input_tokens = table[input_chunks]
                query_tokens = input_tokens[neighbors[:, chunks_before]]
                key_tokens = input_tokens[neighbors].masked_fill(~is_valid[..., None], -1).flatten(1)
                real_indices = torch.nonzero(query_tokens.flatten() >= 0)[:, 0]
                mask = self._build_mask(query_tokens[:, :, None], key_tokens[:, None])
                function = partial(self._compute_attention, head_slice, neighbors, mask, real_indices)
                yield BlockSegment(input_tokens.flatten().clamp(0), query_tokens.flatten()[real_indices], function)

    def _build_mask(self, query_tokens: Tensor, key_tokens: Tensor) -> Tensor:
        is_masked = key_tokens < 0
        if self.self_attention.is_decoder:
            is_masked = is_masked | (key_tokens > query_tokens)
        mask = torch.where(is_masked, MASKED_SCORE, 0.0)
        if self.masks_self_attention:
            mask = torch.where(key_tokens == query_tokens, SELF_ATTENTION_SCORE, mask)
        return mask[:, None]

    def _project_inputs(self, normalized: Tensor, head_slice: slice) -> tuple[Tensor, Tensor, Tensor]:
        attention = self.self_attention
        return attention.query(normalized), attention.key(normalized), attention.value(normalized)

    def _compute_attention(
        self, head_slice: slice, neighbors: Tensor, mask: Tensor, real_indices: Tensor, inputs: Tensor
    ) -> Tensor:
        attention = self.self_attention
        query_chunks, head_size = neighbors[:, attention.num_chunks_before, None], attention.attention_head_size
        projections = self._project_inputs(self.module.layer_norm(inputs), head_slice)
        dtype = torch.float32 if inputs.is_cpu else projections[0].dtype
        query, key, value = (
            projection.unflatten(0, (-1, self.layout.chunk_length))
            .index_select(0, chunk_indices.flatten())
            .view(len(neighbors), -1, projection.shape[1] // head_size, head_size)
            .transpose(1, 2)
            .to(dtype)
            for projection, chunk_indices in zip(projections, (query_chunks, neighbors, neighbors), strict=True)
        )
        with torch.autocast("cpu", enabled=False):
            dropout = attention.dropout if attention.training else 0.0
            attended = F.scaled_dot_product_attention(query, key, value, mask.to(dtype), dropout)
        attended = attended.transpose(1, 2).flatten(0, 1).flatten(1).index_select(0, real_indices)
        output_module = self.module.output
        outputs = apply_linear(attended, output_module.dense.weight[:, head_slice].contiguous())
        return F.dropout(outputs, output_module.dropout, output_module.training)


class LshAttentionBlock(LocalAttentionBlock):
    """LSH attention: each head sorts a sequence's tokens by the hash of their shared query-key vectors."""

    masks_self_attention = True

    def prepare_forward(self, stream: Tensor) -> None:
        """Hash the tokens of `stream` with random rotations, and store each head's token order."""
        attention = self.self_attention
        head_count, head_size = attention.num_attention_heads, attention.attention_head_size
        rotation_sizes = [factor // 2 for factor in np.atleast_1d(attention.num_buckets).tolist()]
        generator = torch.Generator().manual_seed(self.seed)
        rotations = torch.randn(head_count, head_size, sum(rotation_sizes), generator=generator).to(stream.device)
        segment_buckets = []
        for indices in self.layout.token_segments:
            queries = attention.query_key(self.module.layer_norm(stream.index_select(0, indices)))
            rotated = queries.view(-1, head_count, head_size).transpose(0, 1) @ rotations
            buckets = self.layout.sequence_indices[indices]  # The most significant digit keeps sequences apart.
            for factor in reversed(rotated.split(rotation_sizes, -1)):
                buckets = buckets * (2 * factor.shape[-1]) + torch.cat([factor, -factor], -1).max(-1).indices
            segment_buckets.append(buckets)
        orders = torch.cat(segment_buckets, 1).argsort(dim=1, stable=True)
        self.token_orders = [
            (slice(head * head_size, (head + 1) * head_size), order) for head, order in enumerate(orders)
        ]

    def _project_inputs(self, normalized: Tensor, head_slice: slice) -> tuple[Tensor, Tensor, Tensor]:
        attention = self.self_attention
        weight = torch.cat([attention.query_key.weight[head_slice], attention.value.weight[head_slice]])
        query, value = apply_linear(normalized, weight).chunk(2, 1)
        key = query * torch.rsqrt(query.square().mean(1, keepdim=True) + 1e-6)
        return query, key, value
