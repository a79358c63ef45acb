"""Derives the fine-tuning defaults from the model and the examples. docs/tasks.md lists the rules."""

import math
from typing import Any

import numpy as np

from stillroom.common.errors import UserError
from stillroom.finetune.config import FinetuneConfig
from stillroom.models.dimensions import ModelDimensions
from stillroom.tasks.settings import FinetuneSettings
from stillroom.tasks.task import TrainableTask
from stillroom.tasks.windows import WindowDataset
from stillroom.training.settings import TrainingSettings

MIN_DEFAULT_STEPS = 100


def resolve_finetune_defaults(
    settings: FinetuneSettings,
    task: TrainableTask,
    windows: WindowDataset,
    dimensions: ModelDimensions,
    is_pretrained: bool,
) -> FinetuneConfig:
    """Resolve `settings` for training a model of `dimensions` on the `windows` of `task`.

    A model that is not pretrained (`is_pretrained`) gets a higher learning rate and three times the epochs.
    """
    example_count = len(windows.training_lengths) / task.windows_per_example
    epochs = task.get_default_epochs(example_count)
    if is_pretrained:
        learning_rate = get_pretrained_learning_rate(task, dimensions)
    else:
        learning_rate = 5e-4 * math.sqrt(256 / dimensions.hidden)
        epochs *= 3
    batch_size = float(np.clip(math.sqrt(example_count) / 3, 32 if task.has_contrastive_loss else 16, 1024))
    defaults = derive_length_defaults(settings, "task", task, windows, batch_size, epochs)
    can_fit_head = task.has_output_layer and task.output_level == "window" and task.windows_per_example == 1
    if settings.fit_head and not can_fit_head:
        raise UserError(f"task.fit_head is for classifiers, not for {task.kind}")
    defaults |= {"learning_rate": learning_rate, "fit_head": is_pretrained and can_fit_head}
    if is_pretrained:
        defaults["hard_negatives"] = task.default_hard_negatives
    is_length_open = not settings.has_length and settings.schedule != "wsd"
    if is_length_open if settings.early_stopping is None else settings.early_stopping:
        epoch_steps = int(windows.training_lengths.sum()) / defaults["batch_tokens"]
        stall_steps = np.clip(epoch_steps, defaults["steps"] / 5, defaults["steps"] / 3)
        defaults["early_stopping_steps"] = math.ceil(stall_steps)
    return FinetuneConfig.from_settings(settings, "task", defaults)


def get_pretrained_learning_rate(task: TrainableTask, dimensions: ModelDimensions) -> float:
    """Return the default learning rate for training a pretrained model of `dimensions` on `task`."""
    return task.base_learning_rate * min(768 / dimensions.hidden, 4)


def derive_length_defaults(
    settings: TrainingSettings,
    section: str,
    task: TrainableTask,
    windows: WindowDataset,
    default_batch_size: float,
    default_epochs: float,
) -> dict[str, Any]:
    """Return `batch_tokens`, `steps` and `warmup_steps` for training on a task's examples.

    Args:
        settings: The values that the user set, which take precedence.
        section: The name of the recipe section, for error messages.
        task: The task, which determines how many windows form one example.
        windows: The tokenized examples.
        default_batch_size: The examples in a step if `settings.batch_tokens` is unset.
        default_epochs: The length if `settings` has none.
    """
    example_lengths = windows.training_lengths.reshape(-1, task.windows_per_example).sum(1)
    max_example_length = int(example_lengths.max())
    default_batch_tokens = round(min(default_batch_size, len(example_lengths)) * example_lengths.mean())
    batch_tokens = settings.batch_tokens or max(default_batch_tokens, max_example_length)
    if batch_tokens < max_example_length:
        raise UserError(
            f"{section}.batch_tokens is {batch_tokens}, but the longest example has {max_example_length} tokens. "
            "It counts tokens, not examples: raise it, or lower task.max_length."
        )
    token_count = settings.tokens or (settings.epochs or default_epochs) * int(example_lengths.sum())
    steps = settings.steps or math.ceil(token_count / batch_tokens)
    if not settings.has_length:
        steps = max(steps, MIN_DEFAULT_STEPS)
    return {"batch_tokens": batch_tokens, "steps": steps, "warmup_steps": min(math.ceil(steps / 10), 2000)}


def compute_chance_level_loss(task: TrainableTask, windows: WindowDataset, batch_tokens: int) -> float:
    """Return the loss on `task` of a model that ignores its input, for steps of `batch_tokens` from `windows`."""
    return task.compute_chance_level_loss(windows.targets, batch_tokens / windows.training_lengths.mean())
