"""Creating, loading and saving the Hugging Face models of tasks."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from stillroom.common.errors import UserError
from stillroom.data.cleaning.cleaner import upgrade_cleaning_file
from stillroom.models.model_io import create_model, load_model, read_config
from stillroom.models.source import ModelSource
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.known_head import find_known_head
from stillroom.tasks.model import get_output_layer, has_token_types
from stillroom.tasks.task import Task
from stillroom.tasks.types import get_configured_task_class


def get_auto_model_class(task: Task) -> Any:
    """Return the transformers class that loads models for `task`."""
    return getattr(transformers, task.auto_model_class)


def create_initial_model(
    source: ModelSource | None,
    hf_config: PreTrainedConfig,
    task: Task,
    tokenizer_directory: Path,
    head_source: ModelSource | None = None,
) -> PreTrainedModel:
    """Return the model that fine-tuning starts from. It keeps a source's head for the labels that both have.

    Args:
        source: The pretrained model, or None for random weights.
        hf_config: The model's configuration. The task's entries are added to it.
        task: The task.
        tokenizer_directory: The tokenizer, which may have more tokens than `source`.
        head_source: The model to take a head from if `source` has none, as after continued pretraining.
    """
    source_labels = [str(label).casefold() for _, label in sorted((hf_config.id2label or {}).items())]
    hf_config.problem_type = None
    hf_config.update({"num_labels": 2} | task.build_config_entries(task.config))
    if source:
        model, has_head = load_model(source, hf_config, tokenizer_directory, get_auto_model_class(task))
    else:
        model, has_head = create_model(hf_config, auto_model_class=get_auto_model_class(task)), False
    # A head of the right size that was trained for other labels would start with their meanings.
    if has_head and task.config.labels and source_labels != [label.casefold() for label in task.config.labels]:
        has_head = False
        get_output_layer(model).reset_parameters()
    if task.has_output_layer and not has_head:
        _reset_pooler(model)
        unstandardize_output_layer(model, task.config)
        if known_head := find_known_head(model, task, (source, head_source)):
            known_head.copy_to(model, task)
    task.attach_head(model, [candidate for candidate in (source, head_source) if candidate])
    return model


def _reset_pooler(model: PreTrainedModel) -> None:
    """BERT's pooler was trained on next-sentence prediction, and its tanh is saturated."""
    if (pooler := getattr(model.base_model, "pooler", None)) is not None:
        for module in pooler.modules():
            if isinstance(module, nn.Linear):
                module.reset_parameters()


def load_task_model(directory: Path, task: Task, name: str, eager: bool = False) -> PreTrainedModel:
    """Load a model that already has the head for `task`, in evaluation mode.

    Args:
        directory: The local model directory.
        task: The model's task.
        name: Identifies the model in error messages.
        eager: Use eager attention, which can return attention weights.
    """
    source = ModelSource(str(directory))
    hf_config = read_config(source)
    if eager:
        hf_config._attn_implementation = "eager"
    model, has_head = load_model(source, hf_config, None, get_auto_model_class(task))
    if (task.has_output_layer and not has_head) or not task.attach_head(model, [source]):
        raise UserError(f"{name} lacks the weights of its {task.pipeline_tag} head")
    for module in model.modules():
        if hasattr(module, "hash_seed"):  # without a seed, a Reformer hashes differently in every call
            module.hash_seed = 0  # type: ignore[assignment]
    logging.getLogger("transformers.models.reformer").setLevel(logging.ERROR)  # it logs every padded input
    model.eval()
    return model


def standardize_output_layer(model: PreTrainedModel, config: TaskConfig) -> None:
    """Rescale `model` from the labels' units, in which it is saved, to the z-scores of `config`, for training."""
    _rescale_output_layer(model, 1 / config.label_std, -config.label_mean / config.label_std)


def unstandardize_output_layer(model: PreTrainedModel, config: TaskConfig) -> None:
    """Rescale `model` from the z-scores of `config` to the labels' units."""
    _rescale_output_layer(model, config.label_std, config.label_mean)


def _rescale_output_layer(model: PreTrainedModel, factor: float, shift: float) -> None:
    if (factor, shift) != (1, 0):
        layer = get_output_layer(model)
        layer.weight.data, layer.bias.data = layer.weight.data * factor, layer.bias.data * factor + shift


@torch.no_grad()
def save_task_model(model: PreTrainedModel, config: TaskConfig, tokenizer_directory: Path, directory: Path) -> None:
    """Write `model`, its task `config` and the files of `tokenizer_directory` into `directory`.

    transformers, and for an embedding model sentence-transformers, load the result without this project.
    """
    task_class = get_configured_task_class(config)
    model.config.update(task_class.build_config_entries(config))
    task_class.save_model(model, config, directory)
    for name in ("tokenizer.json", "cleaning.json"):
        shutil.copyfile(tokenizer_directory / name, directory / name)
    upgrade_cleaning_file(directory)
    input_names = ["input_ids", "token_type_ids", "attention_mask"]
    if not has_token_types(model.config):
        input_names.remove("token_type_ids")
    tokenizer_config = json.loads((tokenizer_directory / "tokenizer_config.json").read_bytes())
    tokenizer_config |= {"model_max_length": config.max_length, "model_input_names": input_names}
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config, indent=2) + "\n")
