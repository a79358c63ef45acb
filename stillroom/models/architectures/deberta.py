"""DeBERTa-v2 and DeBERTa-v3, which share the model type `deberta-v2`."""

from dataclasses import replace
from typing import Any

from stillroom.models.architectures.bert import BERT
from stillroom.models.architectures.spec import ModelSizes, PackedArchitectureSpec

V3_CONFIG_ENTRIES = {
    "relative_attention": True,
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}


class DebertaSpec(PackedArchitectureSpec):
    """DeBERTa, whose config repeats the hidden size and the head size."""

    def build_config_entries(self, sizes: ModelSizes) -> dict[str, Any]:
        """Return the entries of a new DeBERTa-v3 with `sizes`."""
        return super().build_config_entries(sizes) | V3_CONFIG_ENTRIES

    def build_resized_entries(self, config: dict[str, Any], sizes: ModelSizes) -> dict[str, Any]:
        """Return the entries of `config` that must follow `sizes`, including the pooler's and the heads' sizes."""
        entries = super().build_resized_entries(config, sizes) | {"pooler_hidden_size": sizes.hidden}
        if "attention_head_size" in config:
            entries["attention_head_size"] = sizes.hidden // sizes.heads
        return entries

    def is_discriminator(self, config: dict[str, Any]) -> bool:
        """Return whether `config` describes a DeBERTa-v3. The published v2 models have a convolution."""
        return not config.get("conv_kernel_size") and "DebertaV2ForMaskedLM" not in (config.get("architectures") or ())


DEBERTA = replace(
    DebertaSpec(**vars(BERT)),
    encoder_class_path="stillroom.models.deberta:DebertaPackedEncoder",
    task_head_paths=BERT.task_head_paths
    | {
        "AutoModelForSequenceClassification": (
            "pooler.dropout",
            "pooler.dense",
            "config.pooler_hidden_act",
            "dropout",
            "classifier",
        )
    },
    query_key_value_paths=tuple(f"attention.self.{name}_proj" for name in ("query", "key", "value")),
    position_projection_paths=("attention.self.pos_query_proj", "attention.self.pos_key_proj"),
    position_embeddings_path=None,
    has_attention_bias=True,
    can_remove_heads=False,
    discriminator_class_path="stillroom.models.discriminators:DebertaDiscriminatorModel",
    default_tokenizer_type="unigram",
    # With `legacy: false`, the head computes the same function, but has no output layer to resize or to chunk.
    required_config_entries={"legacy": True},
    weight_renames={
        r"^lm_predictions\.lm_head\.dense": "cls.predictions.transform.dense",
        r"^lm_predictions\.lm_head\.LayerNorm": "cls.predictions.transform.LayerNorm",
        r"^lm_predictions\.lm_head\.bias": "cls.predictions.bias",
    },
)
