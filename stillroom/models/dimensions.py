"""A model's dimensions and the resource estimates derived from them. Does not import torch."""

import json
import math
from dataclasses import dataclass, replace
from typing import Any, Self

from stillroom.common.errors import UserError
from stillroom.common.resource_estimate import ModelResourceEstimate
from stillroom.models.architectures import get_architecture, is_general_path
from stillroom.models.architectures.reformer import ATTENTION_CHUNK_LENGTH
from stillroom.models.architectures.spec import BERT_SIZE_KEYS, ArchitectureSpec
from stillroom.models.source import ModelSource

LOSS_CHUNK_LOGITS = 1 << 24
"""The maximum number of logits that the vocabulary loss materializes on a CPU; 16 times as many on a GPU."""


@dataclass(frozen=True)
class ModelDimensions:
    """The sizes of a transformer. `layers`, `hidden`, `heads` and `intermediate` match the recipe's keys."""

    model_type: str
    layers: int
    hidden: int
    heads: int
    intermediate: int
    vocab_size: int
    max_length: int
    attention_dropout: bool
    """Whether dropout is applied to the attention probabilities."""
    causal: bool = False
    """Whether the model predicts the next token instead of masked tokens."""
    is_discriminator: bool = False
    """Whether the model was pretrained by replaced-token detection, or from scratch is by default."""
    active_heads: int | None = None
    """How many of `heads` pruning has retained, or None for all. A model's config does not record it."""

    @classmethod
    def from_source(cls, source: ModelSource) -> Self:
        """Read the dimensions from the config.json of `source`; raise `UserError` for an unsupported model."""
        with source.open_directory() as directory:
            try:
                return cls._from_config(json.loads((directory / "config.json").read_bytes()), source.name)
            except (FileNotFoundError, ValueError, KeyError) as error:
                raise UserError(
                    f"{source.name} has no config.json that describes an encoder or a GPT-2 ({error!r})"
                ) from None

    @classmethod
    def _from_config(cls, config: dict[str, Any], model_name: str) -> Self:
        architecture = get_architecture(config["model_type"])
        if is_general_path(config["model_type"]):
            config = _complete_config(config, model_name)
        is_causal = architecture.is_causal(config)
        if is_causal not in architecture.causal_modes or config.get("is_encoder_decoder"):
            raise UserError(f"{model_name} is a decoder; the only supported decoders are GPT-2 and the Reformer")
        return cls(
            config["model_type"],
            **architecture.read_sizes(config),
            vocab_size=config["vocab_size"],
            max_length=architecture.get_max_sequence_length(config),
            attention_dropout=any(config.get(key) for key in architecture.dropout_keys if "att" in key),
            causal=is_causal,
            is_discriminator=architecture.is_discriminator(config),
        )

    @property
    def architecture(self) -> ArchitectureSpec:
        """The spec of `model_type`."""
        return get_architecture(self.model_type)

    def with_vocab_size(self, vocab_size: int) -> Self:
        """Return a copy with at least `vocab_size` embeddings. A larger embedding matrix is not shrunk."""
        return replace(self, vocab_size=max(self.vocab_size, vocab_size))

    def with_dropout(self, dropout: float | None) -> Self:
        """Return a copy for a model whose dropout rates are all `dropout`; None keeps the model's rates."""
        return self if dropout is None else replace(self, attention_dropout=dropout > 0)

    @property
    def config_entries(self) -> dict[str, int]:
        """The sizes under this architecture's config keys."""
        return {key: getattr(self, size) for size, key in self.architecture.size_keys.items()}

    @property
    def attention_width(self) -> int:
        """The total size of a layer's active heads."""
        return self.hidden * (self.active_heads or self.heads) // self.heads

    @property
    def layer_parameter_count(self) -> int:
        """The number of weights in the linear modules of all layers."""
        mlp_matrix_count = 3 if self.architecture.has_gated_mlp else 2
        return self.layers * self.hidden * (4 * self.attention_width + mlp_matrix_count * self.intermediate)

    @property
    def parameter_count(self) -> int:
        """The approximate number of parameters, without biases and layer norms."""
        has_position_table = not (self.architecture.has_rotary_positions or self.architecture.is_reversible)
        position_count = self.max_length if has_position_table else 0
        return self.layer_parameter_count + (self.vocab_size + position_count + self.hidden) * self.hidden

    def estimate_forward_flops(self, mask_rate: float, sequence_length: float) -> float:
        """Estimate forward FLOPs per token at `sequence_length`, when a fraction `mask_rate` of tokens is predicted.

        ModernBERT's sliding-window attention is counted as full attention.
        """
        key_count = sequence_length
        if self.architecture.is_reversible:
            key_count = min(sequence_length, 3 * ATTENTION_CHUNK_LENGTH)
        head_products = mask_rate * self.hidden * (self.hidden + self.vocab_size)
        return 2 * (self.layer_parameter_count + head_products + 2 * self.layers * self.hidden * key_count)

    def estimate_resources(self, mask_rate: float, sequence_length: float) -> ModelResourceEstimate:
        """Estimate training memory and FLOPs at `sequence_length`, when a fraction `mask_rate` is predicted."""
        scratch_element_count = LOSS_CHUNK_LOGITS + 2 * self.vocab_size * self.hidden
        forward_flops = self.estimate_forward_flops(mask_rate, sequence_length)
        if self.architecture.is_reversible:
            return ModelResourceEstimate(
                parameter_count=self.parameter_count,
                layer_count=0,
                # The two streams and their gradients, at any depth, and the features of the predicted tokens.
                activations_per_layer=round((5 + 6 * mask_rate) * self.hidden),
                checkpointed_activations_per_layer=0,
                extra_cpu_activations_per_layer=0,
                scratch_element_count=scratch_element_count,
                flops_per_token=4 * forward_flops,
                max_zero_stage=2,
            )
        # The number of tensors of each width that autograd saves in one layer.
        hidden_tensor_count = 12 if self.attention_dropout else 10
        mlp_tensor_count = 4 if self.architecture.has_gated_mlp else 2
        activation_count = hidden_tensor_count * self.hidden + mlp_tensor_count * self.intermediate
        if self.architecture.has_attention_bias:  # The scores and their position terms are materialized.
            activation_count += round(5 * self.heads * sequence_length)
        # The general path materializes the logits of all predicted tokens and their gradient.
        logit_count = 0 if self.architecture.is_packed else round(4 * mask_rate * self.vocab_size / self.layers)
        return ModelResourceEstimate(
            parameter_count=self.parameter_count,
            layer_count=self.layers,
            activations_per_layer=activation_count + logit_count,
            checkpointed_activations_per_layer=self.hidden + logit_count,
            extra_cpu_activations_per_layer=round(3 * self.heads * sequence_length) if self.attention_dropout else 0,
            scratch_element_count=scratch_element_count,
            flops_per_token=3 * forward_flops,
        )


def _complete_config(config: dict[str, Any], model_name: str) -> dict[str, Any]:
    """Add the sizes that `config` omits or spells differently, as transformers reads them."""
    keys = ["vocab_size", "max_position_embeddings", *BERT_SIZE_KEYS.values()]
    if config.keys() >= set(keys) and "auto_map" not in config:
        return config
    from transformers import CONFIG_MAPPING  # takes seconds

    if config["model_type"] not in CONFIG_MAPPING:
        raise UserError(
            f"transformers does not implement the model type {config['model_type']!r} of {model_name}, and Stillroom "
            "runs no code from a model's repository. Use a revision or a copy that was converted for transformers"
        )
    hf_config = CONFIG_MAPPING[config["model_type"]].from_dict(dict(config))
    sizes = {key: getattr(hf_config, key) for key in keys if hasattr(hf_config, key)}
    return {"intermediate_size": 4 * sizes["hidden_size"]} | hf_config.to_dict() | sizes


def choose_head_count(hidden: int, head_size: int, even: bool) -> int:
    """Return the divisor of `hidden` that gives the head size nearest `head_size`; `even` requires an even size."""
    size_multiple = 2 if even else 1
    candidates = [heads for heads in range(1, hidden + 1) if hidden % (heads * size_multiple) == 0]
    return min(candidates, key=lambda heads: abs(math.log(hidden / heads / head_size)), default=1)


def check_head_count(dimensions: ModelDimensions, section: str) -> None:
    """Raise `UserError`, naming the recipe `section`, if the head count of `dimensions` is invalid."""
    hidden, heads = dimensions.hidden, dimensions.heads
    if hidden % heads:
        raise UserError(f"{section}: {heads} heads do not divide a hidden size of {hidden}")
    if dimensions.architecture.has_rotary_positions and hidden // heads % 2:
        raise UserError(f"{section}: rotary positions need an even head size, not {hidden} / {heads}")
