"""Creates, loads and saves transformers models."""

import copy
import filecmp
import logging
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.initialization import no_init_weights

from stillroom.common.errors import UserError
from stillroom.data.cleaning.cleaner import upgrade_cleaning_file
from stillroom.models.architectures import get_architecture
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.embedding_extension import extend_embeddings
from stillroom.models.source import ModelSource
from stillroom.models.vocabulary_extension import EXTENSION_FILE

logger = logging.getLogger(__name__)


def read_config(source: ModelSource) -> PreTrainedConfig:
    """Return the transformers config of `source`."""
    with source.open_directory() as directory:
        config: PreTrainedConfig = AutoConfig.from_pretrained(directory)
    return config


def get_language_model_class(config: PreTrainedConfig) -> Any:
    """Return `AutoModelForCausalLM` or `AutoModelForMaskedLM`, whichever matches `config`."""
    is_causal = get_architecture(config.model_type).is_causal(config.to_dict())
    return AutoModelForCausalLM if is_causal else AutoModelForMaskedLM


def log_dropout_rates(config: PreTrainedConfig) -> None:
    """Log the dropout rates with which the model of `config` trains, unless they are all zero."""
    rates = {
        key: getattr(config, key) for key in get_architecture(config.model_type).dropout_keys if hasattr(config, key)
    }
    if any(rates.values()):
        logger.info(", ".join(f"{key} {rate}" for key, rate in rates.items()))


def build_config(
    source: ModelSource | None, dimensions: ModelDimensions, tokenizer_directory: Path, dropout: float | None
) -> PreTrainedConfig:
    """Return the config of `source` resized to `dimensions`, or a new config if `source` is None.

    A new config takes its special token ids from `tokenizer_directory`. `dropout` overrides every dropout rate.
    """
    architecture = dimensions.architecture
    if source is None:
        config = AutoConfig.for_model(
            dimensions.model_type,
            **dimensions.config_entries,
            **_read_special_token_ids(tokenizer_directory, dimensions.causal),
            **architecture.build_config_entries(dimensions),
        )
    else:
        config = read_config(source)
        position_count = dimensions.max_length + architecture.get_position_offset(config.to_dict())
        config.update(architecture.build_resized_entries(config.to_dict(), dimensions))
        config.update(dimensions.config_entries | {architecture.length_key: position_count})
        config.update(architecture.required_config_entries)
    config.vocab_size = dimensions.vocab_size
    if dropout is not None:
        config.update({key: dropout for key in architecture.dropout_keys if hasattr(config, key)})
    return config


def _read_special_token_ids(tokenizer_directory: Path, is_causal: bool) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_directory)
    end_token_id = tokenizer.eos_token_id if is_causal else tokenizer.sep_token_id
    return {
        "pad_token_id": end_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        "cls_token_id": tokenizer.cls_token_id,
        "sep_token_id": tokenizer.sep_token_id,
        "bos_token_id": end_token_id if is_causal else tokenizer.cls_token_id,
        "eos_token_id": end_token_id,
    }


def create_model(
    config: PreTrainedConfig, should_initialize: bool = True, auto_model_class: Any = None
) -> PreTrainedModel:
    """Create an fp32 `auto_model_class` (default: a language model) from `config`.

    If `should_initialize` is false, the weights are uninitialized and use no physical memory until written.
    """
    auto_model_class = auto_model_class or get_language_model_class(config)
    constructor = partial(auto_model_class.from_config, dtype=torch.float32)
    return _construct_model(constructor, copy.deepcopy(config), should_initialize)


def _construct_model(
    constructor: Callable[[Any], PreTrainedModel], config: PreTrainedConfig, should_initialize: bool
) -> PreTrainedModel:
    with nullcontext() if should_initialize else no_init_weights():
        model = constructor(config)
    model.tie_weights()
    return model


def load_model(
    source: ModelSource, config: PreTrainedConfig, tokenizer_directory: Path | None, auto_model_class: Any = None
) -> tuple[PreTrainedModel, bool]:
    """Load `source` in fp32 as `auto_model_class`, and return it with whether its head weights were present.

    Position embeddings are extended to the length in `config`, and token embeddings to the tokens that were added
    in `tokenizer_directory`.
    """
    auto_model_class = auto_model_class or get_language_model_class(config)
    architecture = get_architecture(config.model_type)
    length_key, required_entries = architecture.length_key, architecture.required_config_entries
    load_config, stored_config = copy.deepcopy(config), read_config(source)
    load_config.update({key: getattr(stored_config, key) for key in ("vocab_size", length_key)} | required_entries)
    needs_renames = any(getattr(stored_config, key) != value for key, value in required_entries.items())
    with source.open_directory(include_weights=True) as directory:
        try:
            model, loading_info = auto_model_class.from_pretrained(
                directory,
                config=load_config,
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                key_mapping=architecture.weight_renames if needs_renames else None,
            )
        except Exception as error:  # Each file format and reader raises different exception types.
            raise UserError(f"{source.name} cannot be loaded as an {auto_model_class.__name__}: {error}") from None
        if tokenizer_directory and _has_same_tokenizer(directory, tokenizer_directory):
            tokenizer_directory = None  # The model has already been trained on the added tokens.
    missing_keys = sorted([*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])])
    prefix = _get_base_model_prefix(model)
    if encoder_keys := [key for key in missing_keys if key.startswith(prefix) and "pooler." not in key]:
        raise UserError(f"{source.name} lacks {len(encoder_keys)} of its encoder's weights, such as {encoder_keys[0]}")
    if getattr(config, length_key) != getattr(stored_config, length_key):
        model = _extend_positions(model, getattr(config, length_key))
    if tokenizer_directory is not None:
        extend_embeddings(model, tokenizer_directory)
    return model, not missing_keys


def _has_same_tokenizer(model_directory: Path, tokenizer_directory: Path) -> bool:
    model_file = model_directory / "tokenizer.json"
    return model_file.exists() and filecmp.cmp(model_file, tokenizer_directory / "tokenizer.json", shallow=False)


def _get_base_model_prefix(model: PreTrainedModel) -> str:
    return "" if model.base_model is model else f"{model.base_model_prefix}."


def _extend_positions(model: PreTrainedModel, position_count: int) -> PreTrainedModel:
    """Tile the learned position embeddings to `position_count`, as Longformer does, which preserves local order."""
    config, architecture = copy.deepcopy(model.config), get_architecture(model.config.model_type)
    config.update({architecture.length_key: position_count})
    key = f"{_get_base_model_prefix(model)}{architecture.position_embeddings_path}.weight"
    state_dict, offset = model.state_dict(), architecture.get_position_offset(config.to_dict())
    tiled_indices = offset + torch.arange(position_count - offset) % (len(state_dict[key]) - offset)
    extended = type(model)(config)
    extended.load_state_dict(state_dict | {key: state_dict[key][torch.cat([torch.arange(offset), tiled_indices])]})
    return extended


def save_model(
    template: PreTrainedModel, weights: dict[str, Tensor], tokenizer_directory: Path, output_directory: Path
) -> None:
    """Write a model with the class and config of `template`, `weights`, and the files of `tokenizer_directory`.

    `from_pretrained` loads `output_directory` without this project.
    """
    config = copy.deepcopy(template.config)
    config._attn_implementation = None
    model = _construct_model(type(template), config, should_initialize=False)
    for name, parameter in model.named_parameters():
        parameter.data = weights[name]
    for name, buffer in template.named_buffers():  # ESM's checkpoints store rounded rotary frequencies.
        model.get_buffer(name).data = buffer.cpu()
    model.save_pretrained(output_directory)
    # The extension record applies only to a model that has not been trained on the added tokens.
    ignore = shutil.ignore_patterns(EXTENSION_FILE)
    shutil.copytree(tokenizer_directory, output_directory, dirs_exist_ok=True, ignore=ignore)
    upgrade_cleaning_file(output_directory)
