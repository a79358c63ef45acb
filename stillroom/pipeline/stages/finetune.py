"""The stage that produces the task's teacher, by fine-tuning or by adopting a fine-tuned model."""

import logging
import math
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stillroom.common.errors import UserError
from stillroom.common.node_cache import open_local_copy
from stillroom.common.storage import StoragePath
from stillroom.finetune.config import FinetuneConfig
from stillroom.finetune.defaults import compute_chance_level_loss, resolve_finetune_defaults
from stillroom.finetune.selection import SelectionOptions, select_metric_names
from stillroom.finetune.workload import FinetuneWorkload, TaskDataSpec
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.settings import ScratchSettings
from stillroom.models.source import ModelSource
from stillroom.pipeline.folds import read_mean_metrics
from stillroom.pipeline.model_card import describe_cross_validation, describe_validation_examples
from stillroom.pipeline.run_context import RunContext
from stillroom.pipeline.stages.language_model import PretrainStage
from stillroom.pipeline.stages.training import TrainingStage
from stillroom.pipeline.task_data import TaskData
from stillroom.pretrain.batching.vocabulary_info import VocabularyInfo
from stillroom.pretrain.objectives.defaults import resolve_scratch_dimensions
from stillroom.pretrain.tokenization.build import build_tokenizer
from stillroom.pretrain.tokenization.settings import VocabularySettings
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.examples import Example
from stillroom.tasks.replay import mix_update_examples
from stillroom.tasks.settings import FinetuneSettings
from stillroom.tasks.task import TrainableTask
from stillroom.tasks.types import load_trainable_task
from stillroom.tasks.windows import WindowDataset
from stillroom.training.job import Job, StepMetrics
from stillroom.training.metrics import BEST_METRICS_FILE, read_metrics

logger = logging.getLogger(__name__)

TOKENIZER_SAMPLE_SIZE = 100_000
MIN_UPDATE_LR_FACTOR = 0.5


@dataclass
class SupervisedStage(TrainingStage[FinetuneConfig]):
    """Trains a model on the task's labels. The teacher and the baselines derive from it."""

    task_data: TaskData
    vocabulary: VocabularySettings | None
    pretrain: PretrainStage | None
    _temporary_directory: tempfile.TemporaryDirectory[str] | None = field(default=None, init=False)

    @property
    def training_settings(self) -> FinetuneSettings:
        """The training keys of the `task` section."""
        return FinetuneSettings(**self.task_data.settings.model_dump(include={*FinetuneSettings.model_fields}))

    @property
    def origin(self) -> str:
        """The model card's phrase for a fine-tuned model."""
        return "Updated from an earlier model" if self.continues_teacher else "Fine-tuned"

    @property
    def pipeline_tag(self) -> str:
        """The Hugging Face name of the task."""
        return self.task.pipeline_tag

    @property
    def parent(self) -> PretrainStage | None:
        """The stage whose model is fine-tuned."""
        return self.pretrain

    @property
    def source(self) -> ModelSource | None:
        """The initial weights, or None for a model from scratch."""
        return self.pretrain.model if self.pretrain else self.inputs.model

    @property
    def continues_teacher(self) -> bool:
        """Whether the initial model is the teacher of `update_from`, which has already learned the earlier examples."""
        return self.inputs.earlier_run is not None and self.source == self.inputs.model

    @cached_property
    def training_examples(self) -> list[Example]:
        """The examples of one epoch or, if `continues_teacher`, of the whole update."""
        data = self.task_data
        if not self.continues_teacher:
            return data.training_examples
        examples, earlier_count = data.dataset.train, data.dataset.earlier_sizes["train"]
        epochs = data.settings.epochs or self.task.get_default_epochs(len(examples))
        return mix_update_examples(examples, earlier_count, epochs, data.settings, self.options.seed)

    @cached_property
    def tokenizer_directory(self) -> StoragePath:
        """The tokenizer's directory. A resumed stage uses its stored copy: tokenizer training is not deterministic."""
        if self.directory.is_current and (self.output_directory / "input/validation.jsonl").exists():
            return self.output_directory / "input/tokenizer"
        self._temporary_directory = tempfile.TemporaryDirectory()
        directory = Path(self._temporary_directory.name)
        self._write_tokenizer(directory)
        self.task_data.model_cleaner.save(directory)
        return StoragePath.parse(directory)

    @cached_property
    def dimensions(self) -> ModelDimensions:
        """The dimensions of the initial model with the stage's vocabulary."""
        with open_local_copy(self.tokenizer_directory) as directory:
            vocab_size = VocabularyInfo(directory).size
        dimensions = self._get_initial_dimensions(vocab_size)
        return dimensions.with_vocab_size(vocab_size).with_dropout(self.training_settings.dropout)

    @cached_property
    def task(self) -> TrainableTask:
        """The task, with the stage's tokenizer and a maximum length that the model supports."""
        config = self._get_task_config()
        config = config.model_copy(update={"max_length": min(config.max_length, self.dimensions.max_length)})
        with open_local_copy(self.tokenizer_directory) as directory:
            return load_trainable_task(config, directory)

    @property
    def windows(self) -> WindowDataset:
        """The tokenized validation and training examples."""
        return self._encoded_examples[0]

    def check_config(self) -> None:
        """Also reject a `task.metric` that the task does not compute."""
        super().check_config()
        if metric := self.task_data.settings.metric:
            select_metric_names(metric, self.task, self.task_data.dataset.validation, has_rare_labels=False)

    def resolve_config(self) -> FinetuneConfig:
        """Derive the unset training keys from the model and the examples."""
        settings, dataset = self.training_settings, self.task_data.dataset
        if self.continues_teacher and not (settings.steps or settings.tokens):
            settings = settings.model_copy(update={"epochs": 1.0})
        config = resolve_finetune_defaults(settings, self.task, self.windows, self.dimensions, self.source is not None)
        if not self.continues_teacher or settings.learning_rate:
            return config
        new_fraction = 1 - dataset.earlier_sizes["train"] / len(dataset.train)
        factor = max(math.sqrt(new_fraction), MIN_UPDATE_LR_FACTOR)
        return config.model_copy(update={"learning_rate": factor * config.learning_rate})

    def build_job(self, config: FinetuneConfig) -> Job:
        """Return the fine-tuning job for `config`."""
        workload = self._build_workload(self._build_data_spec(config), config)
        workload = replace(workload, selection=self._build_selection_options(config), preparation=config)
        job = self._create_job(workload, config)
        return replace(job, chance_level_loss=compute_chance_level_loss(self.task, self.windows, config.batch_tokens))

    def describe_long_examples(self, count: int) -> str:
        """Return what happens to the `count` examples that exceed the model's input, and how long that could be."""
        max_length, limit = self.task.config.max_length, self.dimensions.max_length
        counts = f"{count:,} examples are longer than {max_length} tokens"
        if self.task.output_level == "token":
            return f"{counts}, and are read in overlapping windows"
        if self.inputs.student_start:
            limit = min(limit, ModelDimensions.from_source(self.inputs.student_start).max_length)
        advice = f"task.max_length can be up to {limit}" if limit > max_length else "The model takes no more"
        return f"{counts}, and are truncated. {advice}"

    def _describe_evaluation_data(self, resolved: dict[str, Any]) -> str:
        dataset = self.task_data.dataset
        if dataset.validation:
            return describe_validation_examples(len(dataset.validation), self.task)
        return describe_cross_validation(dataset, self._read_fold_metrics())

    def _read_fold_metrics(self) -> StepMetrics:
        return read_mean_metrics(self.task_data.list_fold_paths(self.name))

    def _finish_training(self) -> None:
        """A model without validation examples gets the folds' mean metrics as its best ones."""
        if metrics := self._read_fold_metrics():
            last_row = deque(read_metrics(self.output_directory), maxlen=1)[0]
            (self.output_directory / BEST_METRICS_FILE).write_json(last_row | metrics)
        super()._finish_training()

    def _write_worker_inputs(self, config: FinetuneConfig) -> None:
        if long_example_count := self._encoded_examples[1]:
            logger.info(self.describe_long_examples(long_example_count))
        validation = self.task_data.dataset.validation
        self._build_data_spec(config).write_inputs(self.windows, validation, self.tokenizer_directory)

    @cached_property
    def _encoded_examples(self) -> tuple[WindowDataset, int]:
        """The windows, and the number of examples that are longer than one window."""
        return WindowDataset.from_examples(self.task, self.task_data.dataset.validation, self.training_examples)

    def _build_selection_options(self, config: FinetuneConfig) -> SelectionOptions:
        data = self.task_data
        has_rare_labels = len(data.training_examples) > len(data.dataset.train)
        metrics = select_metric_names(data.settings.metric, self.task, data.dataset.validation, has_rare_labels)
        # Few validation examples of an update are new, so they would favour a checkpoint that has learned little.
        keeps_last_step = data.is_scored_on_validation or (self.continues_teacher and not data.settings.metric)
        temperature = self._read_fold_metrics().get("eval/temperature", 1.0)
        return SelectionOptions(metrics, config.steps if keeps_last_step else 0, temperature)

    def _get_task_config(self) -> TaskConfig:
        return self.task_data.dataset.config

    def _build_data_spec(self, config: FinetuneConfig) -> TaskDataSpec:
        return TaskDataSpec.from_windows(
            self.output_directory, self.task, self.windows, self.options.seed, config.batch_tokens
        )

    def _build_workload(self, data: TaskDataSpec, config: FinetuneConfig) -> FinetuneWorkload:
        head_source = self.inputs.model if self.pretrain else None
        return FinetuneWorkload(
            data, self.source, self.dimensions, config.dropout_override, config.head_rate, head_source=head_source
        )

    def _write_tokenizer(self, directory: Path) -> None:
        if self.corpus:
            self.corpus.tokenizer_directory.copy_to(StoragePath.parse(directory))
        else:
            self._build_tokenizer(directory, self.inputs.tokenizer, self.inputs.dimensions.model_type, self.vocabulary)

    def _build_tokenizer(
        self, directory: Path, base: ModelSource | None, architecture: str, vocabulary: VocabularySettings | None
    ) -> None:
        dataset = self.task_data.dataset

        def sample_texts() -> Iterator[list[str]]:
            stride = len(dataset.train) // TOKENIZER_SAMPLE_SIZE + 1
            yield [text for example in dataset.train[::stride] for text in example.texts]

        build_tokenizer(
            directory,
            base=base,
            architecture=architecture,
            settings=vocabulary,
            placeholders=self.task_data.model_cleaner.placeholders,
            texts=sample_texts,
            max_length=dataset.config.max_length,
        )

    def _get_initial_dimensions(self, vocab_size: int) -> ModelDimensions:
        if self.pretrain:
            return self.pretrain.corpus.model_dimensions
        model = self.inputs.initial_model
        if isinstance(model, ScratchSettings):
            return resolve_scratch_dimensions(model, 0, vocab_size, self.task_data.dataset.config.max_length)
        return ModelDimensions.from_source(model)


class FinetuneStage(SupervisedStage):
    """Fine-tunes the pretrained model, or the recipe's model if there is no `pretrain` section."""

    def check_inputs(self) -> None:
        """Read and split the examples, and log their statistics."""
        if self.task_data.fold_index is not None:
            return
        lines = self.task_data.dataset.describe()
        if earlier_run := self.inputs.earlier_run:
            lines.insert(0, f"Updating {earlier_run.path}: its teacher is the `model`, and its examples are kept")
        for line in lines:
            logger.info(line, extra={"stage": "task"})

    def _write_worker_inputs(self, config: FinetuneConfig) -> None:
        self.task_data.store_splits()
        super()._write_worker_inputs(config)


class AdoptedModelStage(FinetuneStage):
    """With `task.finetune: false`, copies the recipe's fine-tuned model as the teacher."""

    @property
    def has_training(self) -> bool:
        """The model is used unchanged."""
        return False

    def run(self, context: RunContext) -> None:
        """Write the examples and the model. `context` is not used."""
        from stillroom.tasks.task_model_io import load_task_model, save_task_model

        source = self.source
        if source is None:
            raise UserError("task.finetune is false, so `model` must name a fine-tuned model")
        if not self.directory.is_current:
            self.directory.clear()
            self.directory.begin(self.training_settings.model_dump(mode="json"))
        self.task_data.store_splits()
        with source.open_directory(include_weights=True) as source_directory:
            model = load_task_model(source_directory, self.task, source.name)
        with (
            open_local_copy(self.tokenizer_directory) as tokenizer_directory,
            (self.output_directory / "model").stage_for_write() as model_directory,
        ):
            save_task_model(model, self.task.config, tokenizer_directory, model_directory)
        logger.info(f"{source.name} is the teacher as it is")
        self.directory.finish()
