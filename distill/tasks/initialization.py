"""The initial weights of a task's student."""

import copy
from pathlib import Path

import torch
from transformers import PreTrainedModel

from stillroom.distill.depth_pruning import initialize_by_depth
from stillroom.distill.importance import measure_importance
from stillroom.distill.pruning import initialize_from_teacher, select_teacher_layers
from stillroom.distill.tasks.reconstruction import reconstruct_student
from stillroom.finetune.batches import TaskBatch, TaskBatches
from stillroom.finetune.workload import TaskDataSpec
from stillroom.models.attention_heads import keep_first_heads
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.encoder import PackedEncoder
from stillroom.models.model_io import build_config
from stillroom.models.source import ModelSource
from stillroom.tasks.task import Task
from stillroom.tasks.task_model_io import create_initial_model

IMPORTANCE_TOKENS = 4096
RECONSTRUCTION_TOKENS = 12_288


def create_random_student(
    source: ModelSource | None,
    dimensions: ModelDimensions,
    task: Task,
    tokenizer_directory: Path,
    dropout: float | None,
) -> PreTrainedModel:
    """Return a model for `task` with random weights, `dimensions`, `dropout` and the rest of the config of `source`.

    Without a `source`, the special token ids come from `tokenizer_directory`.
    """
    config = build_config(source, dimensions, tokenizer_directory, dropout)
    student = create_initial_model(None, config, task, tokenizer_directory)
    if dimensions.active_heads:
        keep_first_heads(student, dimensions.active_heads, dimensions.heads)
    return student


def prune_into_student(
    source: PreTrainedModel,
    student: PreTrainedModel,
    dimensions: ModelDimensions,
    data: TaskDataSpec,
    keep_first_layers: bool,
    device: torch.device,
) -> None:
    """Overwrite `student`, which has `dimensions`, with a pruning of `source`, calibrated on `data` on `device`.

    With `keep_first_layers`, the lowest layers are retained instead of the most important ones.
    """
    if not dimensions.architecture.is_packed:
        initialize_by_depth(student, source)
        return
    source_encoder = PackedEncoder.from_model(source, device).to(device).eval()
    importance = measure_importance(source_encoder, [_sample_batch(data, IMPORTANCE_TOKENS)])
    channels = initialize_from_teacher(student, dimensions, source_encoder, importance, keep_first_layers)
    layers = select_teacher_layers(source, importance, dimensions.layers, keep_first_layers)
    # An encoder replaces its model's module classes and attention function, which must not be saved.
    encoder = PackedEncoder.from_model(copy.deepcopy(student), device).to(device).eval()
    batch = _sample_batch(data, RECONSTRUCTION_TOKENS)
    reconstruct_student(encoder, source_encoder, layers, channels, dimensions.active_heads, batch)
    student.load_state_dict(encoder.model.state_dict())


def _sample_batch(data: TaskDataSpec, token_count: int) -> TaskBatch:
    """Return up to `token_count` tokens of the training examples of `data`. They depend on no seed."""
    batch_tokens = max(min(token_count, int(data.windows.training_lengths.sum())), data.max_sequence_length)
    batches = TaskBatches(data.task, data.windows, seed=0, batch_tokens=batch_tokens, get_teacher_outputs=None)
    return batches.get_training_batch(1, 0, 1)
