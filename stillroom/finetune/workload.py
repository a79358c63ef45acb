"""What a fine-tuning worker builds. The driver imports this module, so torch is imported only inside methods."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from stillroom.common.node_cache import open_local_copy
from stillroom.common.resource_estimate import ModelResourceEstimate
from stillroom.common.storage import StoragePath
from stillroom.finetune.batches import TaskBatches
from stillroom.finetune.config import FinetuneConfig
from stillroom.finetune.selection import SelectionOptions
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.source import ModelSource
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.dataset import load_examples, write_examples
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Array, TrainableTask
from stillroom.tasks.types import load_trainable_task
from stillroom.tasks.windows import WindowDataset

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from stillroom.training.objective import BuildContext, Objective


@dataclass(frozen=True)
class TaskDataSpec:
    """The examples that the driver writes into a stage's `input/` directory, and how they are batched."""

    stage_directory: StoragePath
    config: TaskConfig
    seed: int
    batch_tokens: int
    max_sequence_length: int
    """The number of tokens in the longest example."""
    typical_length: float
    """The mean window length, weighted by tokens."""

    @classmethod
    def from_windows(
        cls, stage_directory: StoragePath, task: TrainableTask, windows: WindowDataset, seed: int, batch_tokens: int
    ) -> "TaskDataSpec":
        """Describe the `windows` of `task` in `stage_directory`, shuffled by `seed` into steps of `batch_tokens`."""
        lengths = windows.lengths
        max_length = int(lengths.reshape(-1, task.windows_per_example).sum(1).max())
        return cls(
            stage_directory, task.config, seed, batch_tokens, max_length, float(lengths @ lengths / lengths.sum())
        )

    def write_inputs(self, windows: WindowDataset, validation: list[Example], tokenizer: StoragePath) -> None:
        """Store `windows`, the `validation` examples and the `tokenizer` directory, unless an earlier run has."""
        if not self._validation_file.exists():
            windows.save(self.stage_directory / "input/windows")
            tokenizer.copy_to(self.tokenizer)
            write_examples(self._validation_file, validation)  # last, because it marks the inputs as complete

    @property
    def _validation_file(self) -> StoragePath:
        return self.stage_directory / "input/validation.jsonl"

    @property
    def tokenizer(self) -> StoragePath:
        """The directory of the stored tokenizer."""
        return self.stage_directory / "input/tokenizer"

    @cached_property
    def task(self) -> TrainableTask:
        """The task, with the stored tokenizer."""
        with open_local_copy(self.tokenizer) as directory:
            return load_trainable_task(self.config, directory)

    @cached_property
    def windows(self) -> WindowDataset:
        """The stored windows, memory-mapped."""
        return WindowDataset.load(self.stage_directory / "input/windows")

    @property
    def validation(self) -> list[Example]:
        """The stored validation examples."""
        return load_examples(self._validation_file)

    @property
    def clusters_file(self) -> StoragePath:
        """If this file exists, it has the id of each training example's cluster of hard negatives."""
        return self.stage_directory / "input/clusters.npy"

    def build_batch_source(self) -> TaskBatches:
        """Return the batches of the stored windows."""
        cluster_ids = np.load(BytesIO(self.clusters_file.read_bytes())) if self.clusters_file.exists() else None
        get_teacher_outputs = self._get_teacher_output_reader()
        return TaskBatches(self.task, self.windows, self.seed, self.batch_tokens, get_teacher_outputs, cluster_ids)

    def _get_teacher_output_reader(self) -> Callable[[Array], Array] | None:
        return None


@dataclass(frozen=True)
class FinetuneWorkload:
    """Fine-tunes `source` on `data`. Without a `source`, it trains a new model of `dimensions`."""

    data: TaskDataSpec
    source: ModelSource | None
    dimensions: ModelDimensions
    dropout: float | None
    """None keeps the model's dropout rates."""
    head_lr_multiplier: float
    head_source: ModelSource | None = field(default=None, kw_only=True)
    """The model that `source` was pretrained from, which has any head that `source` has lost."""
    selection: SelectionOptions = field(default=SelectionOptions(), kw_only=True)
    preparation: FinetuneConfig | None = field(default=None, kw_only=True)
    """Its `fit_head` and `hard_negatives` are applied before the first step."""

    @property
    def resource_estimate(self) -> ModelResourceEstimate:
        """The model's memory and compute, without the vocabulary head's scratch memory."""
        return replace(self.dimensions.estimate_resources(0, self.data.typical_length), scratch_element_count=0)

    def build_objective(self, context: "BuildContext") -> "Objective[Any]":
        """Return the objective for the device and options in `context`. All ranks must call this."""
        from stillroom.finetune.objective import FinetuneObjective

        directory, data = self.prepare_initial_model(context), self.data
        batches = data.build_batch_source()
        return FinetuneObjective(
            directory, data.task, batches, data.validation, self.head_lr_multiplier, context, self.selection
        )

    def prepare_initial_model(self, context: "BuildContext") -> StoragePath:
        """Return the initial model's directory, once the rank whose `context` loads weights has written it."""
        from stillroom.tasks.task_model_io import save_task_model
        from stillroom.training.distributed import DistributedContext

        directory = self.data.stage_directory / "start"
        if context.should_load_weights:
            with open_local_copy(self.data.tokenizer) as tokenizer_directory, directory.stage_for_write() as staging:
                model = self._build_initial_model(tokenizer_directory, context)
                self._run_frozen_passes(model, context)
                save_task_model(model, self.data.config, tokenizer_directory, staging)
        DistributedContext().barrier()
        return directory

    def _run_frozen_passes(self, model: "PreTrainedModel", context: "BuildContext") -> None:
        """Fit the head and mine the negatives. Neither pass reads more tokens than half of the training does."""
        from stillroom.finetune.head_fitting import fit_output_layer
        from stillroom.finetune.mining import cluster_hard_negatives
        from stillroom.tasks.known_head import find_known_head

        data, config = self.data, self.preparation
        if config is None:
            return
        max_tokens = config.steps * config.batch_tokens // 2
        if config.fit_head:
            known_head = find_known_head(model, data.task, (self.source, self.head_source))
            known_rows = known_head.source_rows if known_head else {}
            # Most rows of a known head are fixed, so a smaller sample is enough.
            fit_output_layer(
                model, data.task, data.windows, max_tokens // 2 if known_rows else max_tokens, context, known_rows
            )
        if config.hard_negatives and data.task.has_contrastive_loss:
            ids = cluster_hard_negatives(model, data.task, data.windows, config.hard_negatives, max_tokens, context)
            with data.clusters_file.stage_for_write() as path, path.open("wb") as file:
                np.save(file, ids)

    def _build_initial_model(self, tokenizer_directory: Path, context: "BuildContext") -> "PreTrainedModel":
        return self._load_source_model(self.dimensions, tokenizer_directory)

    def _load_source_model(self, dimensions: ModelDimensions, tokenizer_directory: Path) -> "PreTrainedModel":
        from stillroom.models.model_io import build_config
        from stillroom.tasks.task_model_io import create_initial_model

        hf_config = build_config(self.source, dimensions, tokenizer_directory, self.dropout)
        return create_initial_model(self.source, hf_config, self.data.task, tokenizer_directory, self.head_source)
