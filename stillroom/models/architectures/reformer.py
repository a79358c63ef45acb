"""The Reformer, whose config is derived from its maximum length and hidden size."""

import math
from typing import Any

from stillroom.common.errors import UserError
from stillroom.models.architectures.spec import BERT_SIZE_KEYS, ArchitectureSpec, ModelSizes

ATTENTION_CHUNK_LENGTH = 64
MAX_UNFACTORIZED_BUCKET_BITS = 7


class ReformerSpec(ArchitectureSpec):
    """A Reformer with axial positions, in which local and LSH attention layers alternate."""

    def read_sizes(self, config: dict[str, Any]) -> dict[str, int]:
        """Return the sizes in `config`, or raise `UserError` if `ReformerEncoder` cannot run that config."""
        has_one_chunk_length = config["lsh_attn_chunk_length"] == config["local_attn_chunk_length"]
        has_one_hash_round = config["num_hashes"] == 1
        if not (has_one_chunk_length and has_one_hash_round and config["axial_pos_embds"] and config["num_buckets"]):
            raise UserError(
                "A Reformer's config needs axial_pos_embds, num_buckets, num_hashes=1, "
                "and lsh_attn_chunk_length equal to local_attn_chunk_length"
            )
        return super().read_sizes(config | {"num_hidden_layers": len(config["attn_layers"])})

    def build_config_entries(self, sizes: ModelSizes) -> dict[str, Any]:
        """Return the attention and axial position entries of a new Reformer with `sizes`."""
        column_count = max(ATTENTION_CHUNK_LENGTH, 2 ** math.ceil(math.log2(sizes.max_length) / 2))
        row_count = math.ceil(sizes.max_length / column_count)
        chunking = {
            "attn_chunk_length": ATTENTION_CHUNK_LENGTH,
            "num_chunks_before": 1,
            "num_chunks_after": 0 if sizes.causal else 1,
        }
        return {f"{attention}_{key}": value for attention in ("lsh", "local") for key, value in chunking.items()} | {
            "attn_layers": ["lsh" if index % 2 else "local" for index in range(sizes.layers)],
            "attention_head_size": sizes.hidden // sizes.heads,
            "num_buckets": _choose_bucket_count(row_count * column_count),
            "max_position_embeddings": row_count * column_count,
            "axial_pos_shape": [row_count, column_count],
            "axial_pos_embds_dim": [sizes.hidden // 4, sizes.hidden - sizes.hidden // 4],
            "axial_norm_std": 0.02,  # The default of 1 would dominate the token embeddings, whose std is 0.02.
            "hidden_act": "gelu",
            "is_decoder": sizes.causal,
            "use_cache": False,
        }


def _choose_bucket_count(position_count: int) -> int | list[int]:
    """Return about two LSH buckets per chunk, as in the paper; a large count is given as two factors."""
    bits = (2 * position_count // ATTENTION_CHUNK_LENGTH).bit_length() - 1
    if bits <= MAX_UNFACTORIZED_BUCKET_BITS:
        return 1 << bits
    return [1 << (bits // 2), 1 << (bits - bits // 2)]


REFORMER = ReformerSpec(
    encoder_class_path="stillroom.models.reformer:ReformerEncoder",
    size_keys=BERT_SIZE_KEYS | {"intermediate": "feed_forward_size"},
    dropout_keys=("hidden_dropout_prob", "local_attention_probs_dropout_prob", "lsh_attention_probs_dropout_prob"),
    is_reversible=True,
    causal_modes=(False, True),
    can_train_from_scratch=True,
    mlp_ratio=2,
    min_position_count=ATTENTION_CHUNK_LENGTH,
)
