"""Describes an architecture: its config keys and, for packed execution, the paths of its modules."""

from dataclasses import dataclass, field
from typing import Any, Protocol

BERT_SIZE_KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "intermediate": "intermediate_size",
}


PER_LAYER_KEYS = ("layer_types", "attention_window")
"""Config keys that may hold a list with one entry for each layer."""


class ModelSizes(Protocol):
    """The fields of `ModelDimensions` from which an architecture derives its config entries."""

    @property
    def layers(self) -> int: ...
    @property
    def hidden(self) -> int: ...
    @property
    def heads(self) -> int: ...
    @property
    def max_length(self) -> int: ...
    @property
    def causal(self) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class ArchitectureSpec:
    """An architecture's config keys and properties. The defaults are BERT's, and apply to unregistered models."""

    encoder_class_path: str = "stillroom.models.padded_encoder:PaddedEncoder"
    """The `Encoder` subclass used in pretraining, as an import path so that the driver need not import torch."""
    size_keys: dict[str, str] = field(default_factory=BERT_SIZE_KEYS.copy)
    """Maps each size field of `ModelDimensions` to its config key."""
    length_key: str = "max_position_embeddings"
    dropout_keys: tuple[str, ...] = ("hidden_dropout_prob", "attention_probs_dropout_prob")
    position_embeddings_path: str | None = None
    """The learned position embeddings, relative to the base model; None if they cannot be extended."""
    has_padding_offset_positions: bool = False
    """Whether position ids start at `pad_token_id + 1`."""
    has_rotary_positions: bool = False
    has_attention_bias: bool = False
    """Whether relative positions add to the attention scores, which rules out fused kernels and the fast path."""
    has_gated_mlp: bool = False
    is_reversible: bool = False
    can_remove_heads: bool = False
    """Whether a layer's heads can be reordered and removed by slicing its attention matrices alone."""
    causal_modes: tuple[bool, ...] = (False,)
    """The supported values of `model.causal`, with the default first."""
    discriminator_class_path: str | None = None
    """The model class for replaced-token detection, as an import path; None if the architecture has none."""
    required_config_entries: dict[str, Any] = field(default_factory=dict)
    """Config entries with which every model is loaded."""
    weight_renames: dict[str, str] = field(default_factory=dict)
    """Maps patterns of weight names to their new names, for a model that lacks `required_config_entries`."""
    can_train_from_scratch: bool = False
    """Whether `model.architecture` accepts it. The remaining fields are defaults for training from scratch."""
    mlp_ratio: float = 4
    max_default_layers: int = 12
    min_position_count: int = 512
    default_tokenizer_type: str = "bpe"

    @property
    def is_packed(self) -> bool:
        """Whether it runs packed. Otherwise a student can differ from its source only in its number of layers."""
        return isinstance(self, PackedArchitectureSpec)

    def is_discriminator(self, config: dict[str, Any]) -> bool:
        """Return whether the model described by `config` was pretrained by replaced-token detection."""
        return False

    def read_sizes(self, config: dict[str, Any]) -> dict[str, int]:
        """Return the size fields of `ModelDimensions` from the transformers `config`."""
        return {size: config[key] for size, key in self.size_keys.items()}

    def is_causal(self, config: dict[str, Any]) -> bool:
        """Return whether the model described by `config` uses causal attention."""
        return bool(config.get("is_decoder")) or self.causal_modes[0]

    def build_config_entries(self, sizes: ModelSizes) -> dict[str, Any]:
        """Return the config entries, other than `size_keys`, of a new model with `sizes`."""
        return {self.length_key: sizes.max_length}

    def build_resized_entries(self, config: dict[str, Any], sizes: ModelSizes) -> dict[str, Any]:
        """Return the entries of `config`, other than `size_keys`, that change when its model is pruned to `sizes`."""
        entries = {key: config[key][: sizes.layers] for key in PER_LAYER_KEYS if isinstance(config.get(key), list)}
        if embedding_size := config.get("embedding_size"):
            if embedding_size == config["hidden_size"]:
                entries["embedding_size"] = sizes.hidden
            elif embedding_size == sizes.hidden:  # With equal sizes, transformers would drop the trained projection.
                entries["embedding_size"] = embedding_size * 15 // 16
        return entries

    def get_position_offset(self, config: dict[str, Any]) -> int:
        """Return the position id of a sequence's first token under `config`."""
        return config.get("pad_token_id", 1) + 1 if self.has_padding_offset_positions else 0

    def get_max_sequence_length(self, config: dict[str, Any]) -> int:
        """Return the maximum number of input tokens under `config`."""
        return int(config[self.length_key] - self.get_position_offset(config))


@dataclass(frozen=True, kw_only=True)
class PackedArchitectureSpec(ArchitectureSpec):
    """An architecture that runs on packed sequences and can be distilled. Modules are given by submodule path."""

    encoder_class_path: str = "stillroom.models.encoder:PackedEncoder"
    layers_path: str
    """The `ModuleList` of layers, relative to the base model."""
    lm_head_paths: tuple[str, ...]
    """The modules between the last hidden state and the vocabulary projection, in order. `gelu` is the function."""
    task_head_paths: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each transformers auto class, the modules between the last hidden state and the logits.

    `config.KEY` is the activation function that the config names under KEY."""
    shared_head_table_path: str | None = None
    """An embedding table with a column for each head that all layers use, relative to the base model."""
    query_key_value_paths: tuple[str, ...]
    """This path and the following ones are relative to a layer."""
    position_projection_paths: tuple[str, ...] = ()
    """Further linear modules whose outputs are divided among the heads, if the layer has them."""
    attention_output_path: str
    mlp_input_path: str
    mlp_output_path: str
    norm_paths: tuple[str, str]
    """The layer norms of the attention block and of the MLP."""
    post_attention_path: str | None = None
    """The first module after which a layer processes each token independently."""
