"""MPNet: RoBERTa's layers, with a learned attention bias for each head and distance."""

from dataclasses import replace

from stillroom.models.architectures.bert import ROBERTA

MPNET = replace(
    ROBERTA,
    encoder_class_path="stillroom.models.mpnet:MPNetPackedEncoder",
    query_key_value_paths=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    attention_output_path="attention.attn.o",
    norm_paths=("attention.LayerNorm", "output.LayerNorm"),
    post_attention_path="attention.LayerNorm",
    has_attention_bias=True,
    can_remove_heads=False,
    shared_head_table_path="encoder.relative_attention_bias",
)
