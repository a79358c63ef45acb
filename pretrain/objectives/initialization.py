"""Creates the model that a pretraining stage starts from."""

import logging
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from stillroom.models.architectures import is_general_path
from stillroom.models.model_io import create_model, load_model
from stillroom.models.source import ModelSource
from stillroom.training.objective import BuildContext

logger = logging.getLogger(__name__)


def create_initial_model(
    source: ModelSource | None,
    config: PreTrainedConfig,
    tokenizer_directory: Path,
    context: BuildContext,
    auto_model_class: Any = None,
    head_name: str = "masked-language-model head",
) -> tuple[PreTrainedModel, bool]:
    """Load `source` as `auto_model_class` (default: a language model), or create a model from `config` if it is None.

    A loaded model is extended to the tokenizer in `tokenizer_directory`. Unless `context.should_load_weights`, the
    model is left uninitialized, because its weights will be overwritten. `head_name` is logged if the head is new.

    Returns:
        The model, and whether it is a loaded encoder with a new head.
    """
    # On the general path a model may store buffers, which are neither broadcast nor checkpointed.
    if source is None or not (context.should_load_weights or is_general_path(config.model_type)):
        return create_model(config, context.should_load_weights, auto_model_class), False
    model, has_head = load_model(source, config, tokenizer_directory, auto_model_class)
    has_new_head = not has_head and context.should_load_weights
    if has_new_head:
        logger.info(f"{source.name} has no {head_name}, so a new one is initialized")
    return model, has_new_head
