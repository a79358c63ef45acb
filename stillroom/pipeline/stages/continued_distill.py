"""The distillation stage that continues a trained student: an earlier run's, or that of the first fold."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from stillroom.distill.config import TaskDistillConfig
from stillroom.distill.tasks.transfer import augment_examples, collect_unlabelled_examples
from stillroom.distill.tasks.transfer_set import TransferSet
from stillroom.finetune.selection import SelectionOptions
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.source import ModelSource
from stillroom.pipeline.folds import read_mean_metrics
from stillroom.pipeline.stage_directory import StageDirectory
from stillroom.pipeline.stages.task_distill import MAX_UNLABELLED_VALIDATION_EXAMPLES, TaskDistillStage
from stillroom.pipeline.student_search import StudentPlan
from stillroom.tasks.config_io import read_task_config
from stillroom.training.job import Job

BUDGET_FRACTION = 0.25
"""The fraction of a new student's default training tokens, and of a large corpus, that a continued one gets."""
MIN_UNLABELLED_EXAMPLES = 10_000
VALIDATION_SEED = -2
"""Recipes have no negative seed, so the validation copies differ from the training copies."""


@dataclass
class ContinuedDistillStage(TaskDistillStage):
    """Trains the model of the stage `previous` further. It keeps its dimensions and its tokenizer."""

    previous: StageDirectory
    fold_student: TaskDistillStage | None
    """The stage that writes `previous`, if that is the first fold of this run."""

    def __post_init__(self) -> None:
        stored = self.previous.stored_fingerprint
        if self.settings.shared_space is None and stored and stored["resolved"].get("shared_space"):
            self.settings = self.settings.model_copy(update={"shared_space": True})

    @property
    def origin(self) -> str:
        """The model card's phrase for a continued student."""
        return "Continued from an earlier student and distilled from a larger model"

    @cached_property
    def plan(self) -> StudentPlan:
        """The previous student, or the plan for it if it has not been trained yet."""
        return self._read_plan()

    def prepare_job(self) -> Job:
        """Start from the previous student, which is trained by now."""
        self._set_plan(self._read_plan())
        return super().prepare_job()

    def resolve_config(self) -> TaskDistillConfig:
        """By default the vocabulary is not trimmed again, which would drop the tokens of the earlier texts."""
        config = super().resolve_config()
        return config.model_copy(update={"vocabulary": "all"}) if self.settings.vocabulary is None else config

    def _read_plan(self) -> StudentPlan:
        if self.fold_student and not self.previous.is_finished:
            return self.fold_student.plan
        source = ModelSource((self.previous.path / "model").uri)
        return StudentPlan(ModelDimensions.from_source(source), source)

    def _build_selection_options(self, config: TaskDistillConfig) -> SelectionOptions:
        options = super()._build_selection_options(config)
        if self.fold_student is None:
            return options
        return replace(options, temperature=read_mean_metrics([self.previous.path]).get("eval/temperature", 1.0))

    def _describe_evaluation_data(self, resolved: dict[str, Any]) -> str:
        if self.teacher.task_data.dataset.validation:
            return super()._describe_evaluation_data(resolved)
        return f"On {len(self.validation_examples):,} augmented copies of the training texts, without labels."

    @property
    def _is_searched(self) -> bool:
        return False

    @property
    def _keeps_teacher_space(self) -> bool:
        """Whether the previous student learned its teacher's vectors without an added projection."""
        if not (self.settings.shared_space and (source := self.plan.source)):
            return False
        with source.open_directory() as directory:
            layers = read_task_config(directory, source.name).embedding.layers
        return len(layers) == len(self.teacher.task.config.embedding.layers)

    @property
    def _should_propagate_labels(self) -> bool:
        """Without labelled validation examples, the first fold has decided whether propagation helps."""
        if self.fold_student and not self.teacher.task_data.dataset.validation:
            return self.previous.has_manifest and (self.previous.path / "input/spread.npy").exists()
        return super()._should_propagate_labels

    @cached_property
    def _transfer_set(self) -> TransferSet:
        teacher, dataset, seed = self.teacher, self.teacher.task_data.dataset, self.teacher.options.seed
        corpus_directory = self.corpus.output_directory if self.corpus else None
        unlabelled = collect_unlabelled_examples(
            teacher.task, dataset, corpus_directory, self.settings.unlabelled, seed
        )
        if self.settings.unlabelled is None:
            unlabelled = unlabelled[: max(round(BUDGET_FRACTION * len(unlabelled)), MIN_UNLABELLED_EXAMPLES)]
        validation = dataset.validation
        if not validation:
            originals = dataset.train[:: len(dataset.train) // MAX_UNLABELLED_VALIDATION_EXAMPLES + 1]
            validation = list(augment_examples(originals, teacher.task, 1, VALIDATION_SEED))
            validation = validation or [example._replace(label=None) for example in originals]
        training = teacher.training_examples + unlabelled
        return TransferSet(teacher.task, validation, training, self.settings.augment, seed, BUDGET_FRACTION)
