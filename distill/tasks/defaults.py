"""Derives the defaults of a task's distillation. docs/tasks.md lists the rules."""

import math

import numpy as np

from stillroom.distill.config import TaskDistillConfig
from stillroom.distill.settings import DistillSettings
from stillroom.finetune.defaults import derive_length_defaults
from stillroom.models.dimensions import ModelDimensions
from stillroom.tasks.task import TrainableTask
from stillroom.tasks.windows import WindowDataset

TARGET_TRANSFER_TOKENS = 800_000
MAX_AUGMENTED_COPIES = 20
DEFAULT_COMMON_TOKEN_COUNT = 6000
TOKEN_PARAMETER_BUDGET = 1.2e13
"""Training tokens times the student's layer parameters: a more heavily pruned student trains for longer."""
MIN_TRAINING_TOKENS = 1e6
MIN_EPOCHS = 2


def get_max_training_tokens(token_count: float, example_count: int) -> float:
    """Return the length beyond which `example_count` examples of `token_count` tokens in total teach little more."""
    return max(MIN_TRAINING_TOKENS, token_count * float(np.clip(math.sqrt(example_count) / 4, 8, 30)))


def get_default_augmentation_count(token_count: float, max_training_tokens: float) -> int:
    """Return the number of augmented copies of each text, for `token_count` in total and `max_training_tokens`."""
    transfer_tokens = min(TARGET_TRANSFER_TOKENS, max_training_tokens / MIN_EPOCHS)
    return int(np.clip(round(transfer_tokens / max(token_count, 1)) - 1, 0, MAX_AUGMENTED_COPIES))


def get_student_learning_rate(student: ModelDimensions, is_unpruned: bool) -> float:
    """Return the default learning rate for `student`. If `is_unpruned`, it is lower, to preserve the pretraining."""
    learning_rate = 6e-4 * math.sqrt(384 / student.hidden * 2 / max(student.layers, 2))
    return learning_rate / 3 if is_unpruned else learning_rate


def resolve_task_distill_defaults(
    settings: DistillSettings,
    task: TrainableTask,
    windows: WindowDataset,
    student: ModelDimensions,
    learning_rate: float,
    max_training_tokens: float,
) -> TaskDistillConfig:
    """Resolve `settings` for training `student` on the `windows` of `task`, by default at `learning_rate`.

    Beyond the first epochs, the default length is at most `max_training_tokens`.
    """
    lengths = windows.training_lengths
    example_count = len(lengths) / task.windows_per_example
    batch_size = float(np.clip(math.sqrt(example_count) / 4, 32 if task.has_contrastive_loss else 8, 2048))
    token_count = np.clip(TOKEN_PARAMETER_BUDGET / student.layer_parameter_count, 1.5e6, 4e6)
    epochs = float(np.clip(min(token_count, max_training_tokens) / lengths.sum(), MIN_EPOCHS, 10))
    defaults = derive_length_defaults(settings, "distill", task, windows, batch_size, epochs) | {
        "learning_rate": learning_rate,
        "temperature": 2.0,
        "schedule": "linear",
        # A text-level prediction tolerates a missing rare word, but a token-level one may have to tag or quote it.
        "vocabulary": "all" if task.output_level == "token" else DEFAULT_COMMON_TOKEN_COUNT,
        "dropout": 0.0,
    }
    return TaskDistillConfig.from_settings(settings, "distill", defaults)
