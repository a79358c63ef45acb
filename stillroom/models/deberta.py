"""Runs DeBERTa-v2 and v3 on packed sequences.

The score of query i for key j adds two terms to their product: the query times a position key, and the key times a
position query. Both position vectors are projections of the relative embedding for the distance i - j. transformers
projects and multiplies all relative embeddings for every sequence; here only those within its length are used.
"""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel
from transformers.models.deberta_v2.modeling_deberta_v2 import DisentangledSelfAttention, make_log_bucket_position

from stillroom.models.biased_attention import compute_biased_attention
from stillroom.models.encoder import PackedEncoder
from stillroom.models.packing import Packing, to_device


def compute_relative_embeddings(base_model: Any, length: int) -> tuple[Tensor, Tensor]:
    """Return the relative embeddings of `base_model` that a sequence of `length` uses, and their indices.

    The indices, on the CPU, give the embedding for each query position minus key position, from 1 - `length` up.
    """
    encoder = base_model.encoder
    span = encoder.rel_embeddings.num_embeddings // 2
    distances = torch.arange(1 - length, length)
    if encoder.position_buckets > 0:
        distances = make_log_bucket_position(distances, encoder.position_buckets, encoder.max_relative_positions).long()
    rows = (distances + span).clamp(0, 2 * span - 1)
    device = base_model.embeddings.position_ids.device
    embeddings = encoder.rel_embeddings(torch.arange(int(rows[0]), int(rows[-1]) + 1, device=device))
    return encoder.LayerNorm(embeddings) if "layer_norm" in encoder.norm_rel_ebd else embeddings, rows - rows[0]


def project_relative_embeddings(attention: Any, embeddings: Tensor) -> dict[str, Tensor]:
    """Return the position keys (`c2p`) and position queries (`p2c`) that `attention` makes of `embeddings`.

    Each has the shape (heads, head size, embeddings). A term that the model does not use is left out.
    """
    prefix = "" if attention.share_att_key else "pos_"
    return {
        term: getattr(attention, prefix + name)(embeddings).T.unflatten(0, (attention.num_attention_heads, -1))
        for term, name in (("c2p", "key_proj"), ("p2c", "query_proj"))
        if term in attention.pos_att_type
    }


def get_attention_scale(attention: Any) -> float:
    """Return the factor of all score terms of `attention`."""
    term_count = 1 + len({"c2p", "p2c"}.intersection(attention.pos_att_type))
    return float((attention.attention_head_size * term_count) ** -0.5)


@dataclass(frozen=True)
class _BucketPositions:
    """The relative embeddings that a bucket uses, and the index among them of each (query, key) pair."""

    rows: slice
    indices: Tensor


class _PackedSelfAttention(DisentangledSelfAttention):
    """Takes a `Packing` in place of the attention mask, and the `_BucketPositions` of each of its buckets."""

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        packing: Packing,
        *_: Any,
        relative_pos: list[_BucketPositions],
        rel_embeddings: Tensor | None,
        **__: Any,
    ) -> tuple[Tensor, None]:
        projections = [projection(hidden_states) for projection in (self.query_proj, self.key_proj, self.value_proj)]
        scale, dropout = get_attention_scale(self), self.dropout.p if self.training else 0.0
        tables = {} if rel_embeddings is None else project_relative_embeddings(self, self.pos_dropout(rel_embeddings))
        if "p2c" in tables:
            tables["p2c"] = tables["p2c"] * scale  # For `c2p`, the queries are already scaled.

        def compute_bias(bucket_index: int, query: Tensor, key: Tensor) -> Tensor:
            terms = []
            for term, table in tables.items():
                positions = relative_pos[bucket_index]
                content, indices = (query, positions.indices) if term == "c2p" else (key, positions.indices.T)
                products = torch.einsum("shld,hdr->shlr", content, table[..., positions.rows].to(content.dtype))
                scores = products.gather(3, indices.expand(*products.shape[:2], -1, -1))
                terms.append(scores if term == "c2p" else scores.mT)
            return sum(terms[1:], terms[0]) if terms else query.new_zeros(1, 1, 1, key.shape[2])

        head_count = self.num_attention_heads
        return compute_biased_attention(projections, head_count, packing, scale, dropout, compute_bias), None


class DebertaPackedEncoder(PackedEncoder):
    """Runs a DeBERTa-v2 or v3 `model` on `device`."""

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        super().__init__(model, device)
        for layer in self.layers:
            layer.get_submodule("attention.self").__class__ = _PackedSelfAttention

    def _register_selection_hook(self) -> RemovableHandle | None:
        """The convolution after the first layer needs the states of all tokens."""
        has_convolution = getattr(self.model.config, "conv_kernel_size", 0) > 0
        return None if has_convolution and len(self.layers) == 1 else super()._register_selection_hook()

    def _run_base_model(self, inputs: dict[str, Tensor], packing: Packing) -> Tensor:
        base_model: Any = self.model.base_model
        relative_embeddings, positions = None, []
        if base_model.encoder.relative_attention:
            relative_embeddings, rows = compute_relative_embeddings(base_model, int(packing.lengths.max()))
            positions = [self._locate_positions(rows, bucket.length) for bucket in packing.buckets]
        hidden_states = embeddings = base_model.embeddings(**inputs)
        for index, layer in enumerate(self.layers):
            hidden_states, _ = layer(hidden_states, packing, None, positions, relative_embeddings)
            if index == 0 and base_model.encoder.conv is not None:
                hidden_states = self._apply_convolution(base_model.encoder.conv, embeddings, hidden_states, packing)
        return cast(Tensor, hidden_states)

    def _locate_positions(self, rows_by_distance: Tensor, length: int) -> _BucketPositions:
        center = len(rows_by_distance) // 2
        rows = rows_by_distance[center + 1 - length : center + length]
        indices = to_device((rows - rows[0]).numpy(), self.device).unfold(0, length, 1).flip(1)
        return _BucketPositions(slice(int(rows[0]), int(rows[-1]) + 1), indices)

    def _apply_convolution(self, layer: Any, embeddings: Tensor, hidden_states: Tensor, packing: Packing) -> Tensor:
        """Run DeBERTa-v2's convolution with zeros between the sequences, so that none reads its neighbour."""
        gap, token_count = layer.conv.padding[0], embeddings.shape[1]
        sequence_indices = np.searchsorted(np.cumsum(packing.lengths), np.arange(token_count), side="right")
        indices = to_device(np.arange(token_count) + gap * sequence_indices, self.device)
        spaced_count = token_count + gap * len(packing.lengths)
        spaced = [
            states.new_zeros(1, spaced_count, states.shape[2]).index_copy(1, indices, states)
            for states in (embeddings, hidden_states)
        ]
        return cast(Tensor, layer(*spaced, indices.new_ones(1, spaced_count)).index_select(1, indices))
