"""The workloads that train a task's student. The driver imports this module, so torch is imported lazily."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from stillroom.common.node_cache import open_local_copy
from stillroom.common.resource_estimate import ModelResourceEstimate
from stillroom.common.storage import StoragePath
from stillroom.distill.config import TaskDistillConfig
from stillroom.distill.settings import StudentSettings
from stillroom.distill.student import is_unpruned
from stillroom.distill.tasks.alignment import AlignedTeacherOutputs, align_tokens
from stillroom.distill.tasks.teacher_cache import STATE_SIZE, TeacherOutputCache
from stillroom.finetune.frozen_inference import embed_windows
from stillroom.finetune.workload import FinetuneWorkload, TaskDataSpec
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.source import ModelSource
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.examples import Example
from stillroom.tasks.sliding_windows import SlidingWindowTask
from stillroom.tasks.task import Array, TrainableTask
from stillroom.tasks.types.embedding import EmbeddingTask

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel

    from stillroom.training.objective import BuildContext, Objective

logger = logging.getLogger(__name__)

MAX_PROPAGATION_NODES = 50_000


@dataclass(frozen=True)
class DistillationDataSpec(TaskDataSpec):
    """Task data whose batches include the teacher's outputs from `teacher_cache_directory`."""

    teacher_data: TaskDataSpec
    """The same examples for the teacher's task. If it has another tokenizer, they are in another directory."""
    teacher_cache_directory: StoragePath

    @cached_property
    def teacher_cache(self) -> TeacherOutputCache:
        """The teacher's outputs for its windows."""
        return TeacherOutputCache(self.teacher_cache_directory, self.teacher_data.task, self.teacher_data.windows)

    def write_alignment(self, task: TrainableTask, teacher_task: TrainableTask, examples: list[Example]) -> None:
        """Store which tokens of `teacher_task` correspond to those of `task` in `examples`, if each has an output."""
        if task.output_level == "token":
            with self._alignment_path.stage_for_write() as path, path.open("wb") as file:
                np.save(file, align_tokens(task, teacher_task, examples))

    @property
    def _alignment_path(self) -> StoragePath:
        return self.stage_directory / "input/alignment.npy"

    @property
    def propagated_logits_path(self) -> StoragePath:
        """The result of label propagation. If this file exists, it replaces the teacher's logits."""
        return self.stage_directory / "input/spread.npy"

    def _get_teacher_output_reader(self) -> Callable[[Array], Array]:
        if self._alignment_path.exists():
            with open_local_copy(self._alignment_path) as path:
                alignment, task = np.asarray(np.load(path, mmap_mode="r")), cast(SlidingWindowTask, self.task)
            return AlignedTeacherOutputs(self.teacher_cache, task, self.windows, alignment).get_rows
        if not self.propagated_logits_path.exists():
            return self.teacher_cache.get_rows
        with open_local_copy(self.propagated_logits_path) as path:
            logits = np.load(path, mmap_mode="r")
        return lambda indices: np.hstack([logits[indices], self.teacher_cache.get_rows(indices)[:, -STATE_SIZE:]])


@dataclass(frozen=True)
class StudentFinetuneWorkload(FinetuneWorkload):
    """Fine-tunes a model that is pruned from `source_dimensions` to `dimensions` as `student` specifies."""

    source_dimensions: ModelDimensions
    student: StudentSettings

    def _build_initial_model(self, tokenizer_directory: Path, context: "BuildContext") -> "PreTrainedModel":
        from stillroom.distill.tasks.initialization import create_random_student, prune_into_student

        data, dimensions, is_random = self.data, self.dimensions, self.student.start == "random"
        if is_unpruned(dimensions, self.source_dimensions) and not is_random:
            return self._load_source_model(dimensions, tokenizer_directory)
        student = create_random_student(self.source, dimensions, data.task, tokenizer_directory, self.dropout)
        if not is_random:
            source = self._load_source_model(self.source_dimensions, tokenizer_directory)
            prune_into_student(source, student, dimensions, data, self.student.keep == "first", context.device)
        return student


@dataclass(frozen=True)
class TaskDistillWorkload(StudentFinetuneWorkload):
    """Trains a student on the cached outputs of the fine-tuned model in `teacher`."""

    data: DistillationDataSpec
    config: TaskDistillConfig
    teacher: StoragePath
    teacher_dimensions: ModelDimensions
    pretrained_teacher: ModelSource | None
    """The teacher before fine-tuning, or None to disable label propagation."""
    original_window_count: int
    """The number of windows that precede the augmented examples."""

    @property
    def resource_estimate(self) -> ModelResourceEstimate:
        """The student's requirements plus the teacher's weights."""
        return replace(super().resource_estimate, frozen_parameter_count=self.teacher_dimensions.parameter_count)

    def build_objective(self, context: "BuildContext") -> "Objective[Any]":
        """Fill the teacher cache, then build the student on `context.device`. All ranks must call this."""
        from stillroom.distill.tasks.objective import TaskDistillObjective

        data = self.data
        data.teacher_cache.compute_missing_shards(self.teacher, context)
        if self.pretrained_teacher and context.should_load_weights:
            self._propagate_labels(self.pretrained_teacher, context)
        initial_model, batches = self.prepare_initial_model(context), data.build_batch_source()
        return TaskDistillObjective(
            self.config,
            initial_model,
            data.task,
            batches,
            data.validation,
            self.head_lr_multiplier,
            context,
            self.selection,
        )

    def _propagate_labels(self, pretrained_teacher: ModelSource, context: "BuildContext") -> None:
        """Store the propagated logits if their validation loss is lower than the teacher's."""
        import torch

        from stillroom.distill.tasks.label_propagation import propagate_labels

        data = self.data
        validation_count = int(data.windows.held_out)  # The validation windows come first.
        node_count = min(self.original_window_count, MAX_PROPAGATION_NODES)
        rows = torch.from_numpy(data.teacher_cache.get_rows(np.arange(len(data.windows.pair_starts))))
        teacher_logits, teacher_states = rows[:, :-STATE_SIZE], rows[:, -STATE_SIZE:]
        targets = torch.tensor(data.windows.targets[:node_count])
        training_labels = targets[:, 0].index_fill(0, torch.arange(validation_count), torch.nan)
        embeddings = self._embed_windows(pretrained_teacher, node_count, context)
        propagated_logits = propagate_labels(teacher_logits, teacher_states, embeddings, training_labels)

        def compute_validation_loss(logits: "Tensor") -> float:
            loss_sum = data.task.compute_loss(logits[:validation_count], targets[:validation_count], np.empty(0))
            return float(loss_sum) / validation_count

        teacher_loss, propagated_loss = map(compute_validation_loss, (teacher_logits, propagated_logits))
        is_better = propagated_loss <= teacher_loss  # Both are 0 without validation labels, where a fold has decided.
        logger.info(
            f"label propagation changes the validation loss from {teacher_loss:.3f} to {propagated_loss:.3f}; "
            + ("using the propagated labels" if is_better else "using the teacher's labels")
        )
        if is_better:
            with data.propagated_logits_path.stage_for_write() as path, path.open("wb") as file:
                np.save(file, propagated_logits.half().numpy())

    def _embed_windows(self, source: ModelSource, window_count: int, context: "BuildContext") -> "Tensor":
        from stillroom.models.model_io import build_config
        from stillroom.tasks.model import TaskModel
        from stillroom.tasks.task_model_io import create_initial_model

        data = self.data.teacher_data
        embedding_config = TaskConfig(kind=EmbeddingTask.kind, max_length=data.config.max_length)
        embedding_task = EmbeddingTask(embedding_config, data.task.tokenizer)
        with open_local_copy(data.tokenizer) as tokenizer_directory:
            config = build_config(source, self.teacher_dimensions, tokenizer_directory, None)
            hf_model = create_initial_model(source, config, embedding_task, tokenizer_directory)
        model = TaskModel(hf_model, embedding_task, context.device).to(context.device).eval()
        return embed_windows(model, data.windows, data.task, np.arange(window_count), context)
