"""Runs MPNet on packed sequences. Its attention does not go through transformers' `AttentionInterface`."""

from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder, MPNetSelfAttention

from stillroom.models.biased_attention import compute_biased_attention
from stillroom.models.encoder import PackedEncoder
from stillroom.models.packing import Packing


def compute_distance_biases(base_model: Any, length: int) -> Tensor:
    """Return the bias of the MPNet `base_model` as (heads, 2 * `length` - 1), by ascending key minus query position."""
    table = base_model.encoder.relative_attention_bias
    buckets = MPNetEncoder.relative_position_bucket(torch.arange(1 - length, length))
    return cast(Tensor, table(buckets.to(base_model.embeddings.position_ids.device)).T)


class _PackedSelfAttention(MPNetSelfAttention):
    """Takes a `Packing` in place of the attention mask, and the position bias of each of its buckets."""

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, packing: Packing, biases: list[Tensor], **_: Any
    ) -> tuple[Tensor]:
        projections = [projection(hidden_states) for projection in (self.q, self.k, self.v)]
        scale, dropout = self.attention_head_size**-0.5, self.dropout.p if self.training else 0.0
        context = compute_biased_attention(
            projections, self.num_attention_heads, packing, scale, dropout, lambda index, *_: biases[index]
        )
        return (self.o(context),)


class MPNetPackedEncoder(PackedEncoder):
    """Runs an MPNet `model` on `device`."""

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        super().__init__(model, device)
        for layer in self.layers:
            layer.get_submodule("attention.attn").__class__ = _PackedSelfAttention

    def _run_base_model(self, inputs: dict[str, Tensor], packing: Packing) -> Tensor:
        base_model: Any = self.model.base_model
        hidden_states: Tensor = base_model.embeddings(**inputs)
        max_length = int(packing.lengths.max())
        by_distance = compute_distance_biases(base_model, max_length).float()
        # Row i of a bias matrix is the window of distances that starts at -i.
        biases = [
            by_distance[None, :, max_length - length : max_length + length - 1].unfold(2, length, 1).flip(2)
            for length in (bucket.length for bucket in packing.buckets)
        ]
        for layer in self.layers:
            [hidden_states] = layer(hidden_states, packing, biases)
        return hidden_states
