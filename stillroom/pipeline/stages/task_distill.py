"""The stage that distills a task's student."""

import tempfile
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stillroom.common.errors import UserError
from stillroom.common.node_cache import open_local_copy
from stillroom.common.storage import StoragePath
from stillroom.distill.config import TaskDistillConfig
from stillroom.distill.settings import DistillSettings, StudentSettings
from stillroom.distill.student import has_same_vocabulary, is_unpruned, resolve_student_dimensions
from stillroom.distill.tasks.defaults import get_student_learning_rate, resolve_task_distill_defaults
from stillroom.distill.tasks.shared_space import add_output_projection
from stillroom.distill.tasks.transfer import collect_unlabelled_examples
from stillroom.distill.tasks.transfer_set import TransferSet
from stillroom.distill.tasks.workload import DistillationDataSpec, TaskDistillWorkload
from stillroom.finetune.selection import SelectionOptions
from stillroom.finetune.workload import TaskDataSpec
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.source import ModelSource
from stillroom.pipeline.model_card import describe_validation_examples
from stillroom.pipeline.stages.finetune import FinetuneStage
from stillroom.pipeline.stages.training import TrainingStage
from stillroom.pipeline.student_search import SIZE_KEYS, StudentPlan, StudentSearch
from stillroom.pretrain.tokenization.build import build_tokenizer
from stillroom.tasks.examples import Example
from stillroom.tasks.task import TrainableTask
from stillroom.tasks.types import get_task_class, load_trainable_task
from stillroom.tasks.windows import WindowDataset
from stillroom.training.job import Job

MAX_UNLABELLED_VALIDATION_EXAMPLES = 500
MAX_EXAMPLES_PER_LABEL_FOR_PROPAGATION = 50
MAX_PROPAGATION_MATRIX_ELEMENTS = 2e8


@dataclass
class TaskDistillStage(TrainingStage[TaskDistillConfig]):
    """Trains a student on the teacher's outputs for labelled, unlabelled and augmented examples."""

    settings: DistillSettings
    teacher: FinetuneStage
    _temporary_directory: tempfile.TemporaryDirectory[str] | None = field(default=None, init=False)

    @property
    def training_settings(self) -> DistillSettings:
        """The `distill` section."""
        return self.settings

    @property
    def origin(self) -> str:
        """The model card's phrase for a student."""
        return "Distilled from a larger model"

    @property
    def pipeline_tag(self) -> str:
        """The Hugging Face name of the task."""
        return self.teacher.pipeline_tag

    @property
    def parent(self) -> FinetuneStage:
        """The stage that produces the teacher."""
        return self.teacher

    @property
    def student_settings(self) -> StudentSettings:
        """How the student is pruned from its initial model."""
        return self.settings.student if isinstance(self.settings.student, StudentSettings) else StudentSettings()

    @cached_property
    def plan(self) -> StudentPlan:
        """The student's source and dimensions. Those of a search are an estimate until the stage has begun."""
        if self._is_searched:
            return self._load_plan() or self._search.estimate_plan()
        source = self.inputs.student_start
        start = self._search.get_source_dimensions(source)
        dimensions = resolve_student_dimensions(
            self.inputs.student, self.teacher.dimensions, start=start, has_task=True
        )
        return StudentPlan(dimensions, source)

    @property
    def source_dimensions(self) -> ModelDimensions:
        """The dimensions of the model that the student is pruned from."""
        dimensions = self._search.get_source_dimensions(self.plan.source)
        return dimensions.with_vocab_size(self.teacher.dimensions.vocab_size if self._shares_tokenizer else 0)

    @property
    def dimensions(self) -> ModelDimensions:
        """The student's dimensions."""
        return self.plan.dimensions.with_vocab_size(self.source_dimensions.vocab_size).with_dropout(
            self.settings.dropout
        )

    @cached_property
    def tokenizer_directory(self) -> StoragePath:
        """The teacher's tokenizer, unless the student's source has another vocabulary."""
        if self._shares_tokenizer:
            return self.teacher.tokenizer_directory
        self._temporary_directory = tempfile.TemporaryDirectory()
        directory, cleaner = Path(self._temporary_directory.name), self.teacher.task_data.model_cleaner
        build_tokenizer(
            directory,
            base=self.plan.source,
            architecture=self.plan.dimensions.model_type,
            settings=None,
            placeholders=[],
            texts=lambda: iter([[example.passage for example in self.validation_examples]]),
            max_length=self.teacher.task.config.max_length,
        )
        cleaner.save(directory)
        return StoragePath.parse(directory)

    @cached_property
    def task(self) -> TrainableTask:
        """The teacher's task with the student's tokenizer, and any layer that maps its vectors to the teacher's."""
        config = self.teacher.task.config
        if self.settings.shared_space and not self._keeps_teacher_space:
            config = add_output_projection(config, self.teacher.dimensions.hidden)
        if self._shares_tokenizer and config == self.teacher.task.config:
            return self.teacher.task
        with open_local_copy(self.tokenizer_directory) as directory:
            return load_trainable_task(config, directory)

    @property
    def validation_examples(self) -> list[Example]:
        """The task's validation examples, or some unlabelled ones if it has none."""
        return self._transfer_set.validation

    @property
    def training_examples(self) -> list[Example]:
        """The labelled and unlabelled training examples, before augmentation."""
        return self._transfer_set.training

    @property
    def windows(self) -> WindowDataset:
        """The tokenized validation, training and augmented examples. A resumed stage keeps those that it stored."""
        if self._has_stored_inputs:
            return WindowDataset.load(self.output_directory / "input/windows")
        return self._transfer_set.encode_windows(self.task)

    def check_inputs(self) -> None:
        """Reject `distill.shared_space` for a task without vectors."""
        if self.settings.shared_space and not get_task_class(self.teacher.task_data.settings.kind).is_bi_encoder:
            raise UserError("distill.shared_space is for an `embed` task, whose student produces vectors")

    def resolve_config(self) -> TaskDistillConfig:
        """Derive the unset `distill` keys from the student and the examples."""
        dimensions, task = self.dimensions, self.task
        learning_rate = get_student_learning_rate(dimensions, is_unpruned(dimensions, self.source_dimensions))
        config = resolve_task_distill_defaults(
            self.settings, task, self.windows, dimensions, learning_rate, self._transfer_set.max_training_tokens
        )
        shared_space = self._keeps_teacher_space if self.settings.shared_space is None else self.settings.shared_space
        values = {
            "student": self.settings.model_dump(mode="json")["student"],
            "plan": self.plan.to_stored() if self._is_searched else {},
            "shared_space": shared_space and task.is_bi_encoder,
        }
        return config.model_copy(update=values)

    def prepare_job(self) -> Job:
        """Also run what needs the trained teacher: the timing of candidate students and the search for substitutes."""
        if self._is_searched and not self.directory.is_current and not self._is_lengthened():
            self._set_plan(self._search.measure_plan())
        if not self._has_stored_inputs:
            self._load_substitutes()
        _release_gpu_memory()
        return super().prepare_job()

    def describe_job(self, job: Job) -> str:
        """Extend the summary of `job` by the student's source, heads and neurons."""
        dimensions, source = self.dimensions, self.plan.source
        origin = (
            "random weights" if self.student_settings.start == "random" else source.name if source else "the teacher"
        )
        return (
            f"{super().describe_job(job)}; {dimensions.active_heads or dimensions.heads} heads and "
            f"{dimensions.intermediate:,} neurons per layer, from {origin}"
        )

    def build_job(self, config: TaskDistillConfig) -> Job:
        """Return the distillation job for `config`."""
        teacher = self.teacher
        workload = TaskDistillWorkload(
            data=self._build_data_spec(config),
            source=self.plan.source or teacher.model,
            dimensions=self.dimensions,
            dropout=config.dropout_override,
            head_lr_multiplier=1,
            source_dimensions=self.source_dimensions,
            student=self.student_settings,
            config=config,
            teacher=teacher.output_directory / "model",
            teacher_dimensions=teacher.dimensions,
            pretrained_teacher=teacher.source if self._should_propagate_labels else None,
            original_window_count=len(self.validation_examples) + len(self.training_examples),
            selection=self._build_selection_options(config),
        )
        return self._create_job(workload, config)

    def _build_selection_options(self, config: TaskDistillConfig) -> SelectionOptions:
        """By default the loss decides, which has less variance than a score and needs no labels."""
        data = self.teacher.task_data
        metric = data.settings.metric if data.dataset.validation else None
        return SelectionOptions((metric or "loss",), config.steps if data.is_scored_on_validation else 0)

    def _describe_evaluation_data(self, resolved: dict[str, Any]) -> str:
        return describe_validation_examples(len(self.validation_examples), self.teacher.task)

    def _write_worker_inputs(self, config: TaskDistillConfig) -> None:
        if self._has_stored_inputs:
            return
        data, transfer_set, teacher = self._build_data_spec(config), self._transfer_set, self.teacher
        if not self._shares_tokenizer:
            data.teacher_data.write_inputs(transfer_set.encode_windows(teacher.task), [], teacher.tokenizer_directory)
            data.write_alignment(self.task, teacher.task, transfer_set.validation + transfer_set.augmented_training)
        data.write_inputs(self.windows, self.validation_examples, self.tokenizer_directory)

    def _build_data_spec(self, config: TaskDistillConfig) -> DistillationDataSpec:
        directory = self.output_directory
        data = TaskDataSpec.from_windows(directory, self.task, self.windows, self.options.seed, config.batch_tokens)
        teacher_directory = directory if self._shares_tokenizer else directory / "input/teacher"
        teacher_data = replace(data, stage_directory=teacher_directory, config=self.teacher.task.config)
        return DistillationDataSpec(
            **vars(data), teacher_data=teacher_data, teacher_cache_directory=self._cache_directory
        )

    def _set_plan(self, plan: StudentPlan) -> None:
        if plan.source != self.plan.source or self.settings.shared_space:
            for name in ("tokenizer_directory", "task", "_shares_tokenizer"):
                vars(self).pop(name, None)
        self.plan = plan

    def _load_plan(self) -> StudentPlan | None:
        """Return the plan with which the stage began, unless the recipe has changed in more than its length."""
        stored = self.directory.stored_fingerprint
        length_keys = {f"distill.{key}" for key in self.settings.LENGTH_KEYS}
        if stored is None or self.directory.find_differences().keys() - length_keys:
            return None
        if plan := stored["resolved"].get("plan"):
            return self._restore_plan(plan)
        for name in ("start", "model"):  # Version 0.4.0 did not store the dimensions that it chose.
            if (self.output_directory / name / "config.json").exists():
                dimensions = ModelDimensions.from_source(ModelSource((self.output_directory / name).uri))
                return self._restore_plan(StudentPlan(dimensions, None).to_stored())
        return None

    def _restore_plan(self, stored: dict[str, Any]) -> StudentPlan:
        source = self.inputs.student_start
        if self.student_settings.start == "auto" and stored["start"] != "teacher":
            source = ModelSource.from_name(stored["start"])
        sizes = {key: stored[key] for key in SIZE_KEYS}
        return StudentPlan(replace(self._search.get_source_dimensions(source), **sizes), source)

    def _load_substitutes(self) -> None:
        teacher, max_new_words = self.teacher, None if self.settings.vocabulary == "all" else self.settings.vocabulary
        self._transfer_set.load_substitutes(teacher.model, teacher.source, max_new_words, self._cache_directory)

    @property
    def _is_searched(self) -> bool:
        return isinstance(self.inputs.student, StudentSettings) and not self.inputs.student.has_dimensions

    @cached_property
    def _search(self) -> StudentSearch:
        return StudentSearch(self.teacher, self.student_settings, self.inputs.student_start, self.validation_examples)

    @cached_property
    def _shares_tokenizer(self) -> bool:
        return self.plan.source is None or has_same_vocabulary(self.plan.source, self.inputs.tokenizer)

    @property
    def _keeps_teacher_space(self) -> bool:
        """Whether the student starts with the teacher's hidden channels."""
        is_slice = self.plan.source is None and self.student_settings.start != "random"
        return is_slice and self.plan.dimensions.hidden == self.teacher.dimensions.hidden

    @property
    def _has_stored_inputs(self) -> bool:
        return self.directory.is_current and (self.output_directory / "input/validation.jsonl").exists()

    @property
    def _cache_directory(self) -> StoragePath:
        return self.teacher.output_directory / f"teachings/{self.teacher.directory.identity}"

    @cached_property
    def _transfer_set(self) -> TransferSet:
        teacher, dataset = self.teacher, self.teacher.task_data.dataset
        seed = teacher.options.seed  # Not `distill.seed`, so that students with other seeds share the teacher's cache.
        corpus_directory = self.corpus.output_directory if self.corpus else None
        unlabelled = collect_unlabelled_examples(
            teacher.task, dataset, corpus_directory, self.settings.unlabelled, seed
        )
        held_out_count = 0 if dataset.validation else min(len(unlabelled) // 10, MAX_UNLABELLED_VALIDATION_EXAMPLES)
        validation = dataset.validation or unlabelled[:held_out_count]
        train = teacher.task_data.training_examples + unlabelled[held_out_count:]
        if not (validation and train):
            raise UserError("There is too little text for the student to learn from. Add a `corpus`, or task.train")
        return TransferSet(teacher.task, validation, train, self.settings.augment, seed)

    @property
    def _should_propagate_labels(self) -> bool:
        config, labelled_count = self.teacher.task.config, len(self.teacher.task_data.dataset.train)
        has_few_labels = (
            labelled_count <= MAX_EXAMPLES_PER_LABEL_FOR_PROPAGATION * len(config.labels)
            and len(self.training_examples) >= 3 * labelled_count
        )
        fits_in_memory = len(self.windows.pair_starts) * len(config.labels) <= MAX_PROPAGATION_MATRIX_ELEMENTS
        is_enabled = self.settings.spread and self.teacher.has_training
        return is_enabled and self.teacher.task.supports_label_propagation and has_few_labels and fits_in_memory


def _release_gpu_memory() -> None:
    """The driver has run models, on a GPU that a worker may share."""
    import torch

    from stillroom.training.memory import release_memory

    if torch.cuda.is_initialized():
        release_memory("cuda")
