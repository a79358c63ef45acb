"""Derives the pretraining defaults from the model and the corpus. docs/training.md lists the rules."""

import math
from typing import Any

from stillroom.common.errors import UserError
from stillroom.models.architectures import get_architecture
from stillroom.models.dimensions import ModelDimensions, check_head_count, choose_head_count
from stillroom.models.settings import ScratchSettings
from stillroom.pretrain.batching.shards import ShardIndex
from stillroom.pretrain.objectives.config import PretrainConfig
from stillroom.pretrain.objectives.settings import MlmSettings, PretrainSettings

HEAD_SIZE = 64
SCRATCH_SIZES = [(3e7, 4, 256), (3e8, 6, 384), (3e9, 12, 512), (math.inf, 22, 768)]
"""(maximum corpus tokens, layers, hidden size)."""


def resolve_scratch_dimensions(
    model: ScratchSettings, token_count: int, vocab_size: int, max_length: int
) -> ModelDimensions:
    """Return the dimensions of a model from scratch.

    Args:
        model: The recipe's `model` section.
        token_count: The size of the corpus, which determines the sizes that `model` leaves unset.
        vocab_size: The size of the tokenizer's vocabulary.
        max_length: The longest sequence, in tokens.
    """
    architecture = get_architecture(model.architecture)
    _, default_layers, default_hidden = next(size for size in SCRATCH_SIZES if token_count <= size[0])
    hidden = model.hidden or default_hidden
    dimensions = ModelDimensions(
        model.architecture,
        layers=model.layers or min(default_layers, architecture.max_default_layers),
        hidden=hidden,
        heads=model.heads or choose_head_count(hidden, HEAD_SIZE, architecture.has_rotary_positions),
        intermediate=model.intermediate or int(hidden * architecture.mlp_ratio),
        vocab_size=vocab_size,
        max_length=max(max_length, architecture.min_position_count),
        attention_dropout=False,
        causal=model.is_causal,
        is_discriminator=architecture.discriminator_class_path is not None,
    )
    check_head_count(dimensions, "model")
    return dimensions


def resolve_pretrain_defaults(
    settings: PretrainSettings, dimensions: ModelDimensions, index: ShardIndex, from_scratch: bool
) -> PretrainConfig:
    """Resolve `settings` for a model of `dimensions`, new if `from_scratch`, and the corpus that `index` describes."""
    if from_scratch:
        epochs = _clamp(20 * dimensions.parameter_count / index.epoch_tokens, 1, 20)
        learning_rate, mask_rate = 1e-3 * math.sqrt(256 / dimensions.hidden), 0.3
    else:
        epochs = get_adaptation_epochs(index.epoch_tokens)
        learning_rate = 1e-4 * math.sqrt(768 / dimensions.hidden)
        mask_rate = 0.3 if dimensions.model_type == "modernbert" else 0.15  # the rate of the original pretraining
    defaults = derive_length_defaults(settings, "pretrain", index, epochs) | {"learning_rate": learning_rate}
    if uses_token_detection(settings, dimensions):
        defaults["objective"], mask_rate = "rtd", 0.15  # as in ELECTRA and DeBERTa-v3
        if from_scratch:
            defaults["learning_rate"] = learning_rate / 2  # ELECTRA-small's rate at a hidden size of 256
    if not dimensions.causal:
        defaults["mask_rate"] = mask_rate
    return PretrainConfig.from_settings(settings, "pretrain", defaults)


def get_adaptation_epochs(epoch_tokens: float) -> float:
    """Return the default number of epochs for adapting a pretrained model on a corpus of `epoch_tokens`."""
    return _clamp(5e7 / epoch_tokens, 1, 3)


def uses_token_detection(settings: PretrainSettings, dimensions: ModelDimensions) -> bool:
    """Return whether `settings` pretrain a model of `dimensions` by replaced-token detection."""
    if settings.objective:
        return settings.objective == "rtd"
    return dimensions.is_discriminator or settings.generator is not None


def derive_length_defaults(
    settings: MlmSettings, section: str, index: ShardIndex, default_epochs: float
) -> dict[str, Any]:
    """Return `batch_tokens`, `steps` and `warmup_steps` for training on a corpus.

    Args:
        settings: The values that the user set, which take precedence.
        section: The name of the recipe section, for error messages.
        index: The corpus's shard index.
        default_epochs: The length if `settings` has none.
    """
    corpus_batch_tokens = 2 ** round(math.log2(_clamp(2 * math.sqrt(index.epoch_tokens), 2048, 1 << 20)))
    batch_tokens = settings.batch_tokens or max(corpus_batch_tokens, 2 * index.max_sequence_length)
    if batch_tokens < index.max_sequence_length:
        raise UserError(
            f"{section}.batch_tokens is {batch_tokens}, but the longest sequence has {index.max_sequence_length} "
            "tokens. It counts tokens, not sequences: raise it, or lower corpus.max_length."
        )
    token_count = settings.tokens or (settings.epochs or default_epochs) * index.epoch_tokens
    steps = settings.steps or math.ceil(token_count / batch_tokens)
    return {"batch_tokens": batch_tokens, "steps": steps, "warmup_steps": min(math.ceil(0.06 * steps), 2000)}


def _clamp(value: float, low: float, high: float) -> float:
    return max(low, min(value, high))
