"""The stages that train the models with which the report compares the teacher and the student."""

from dataclasses import dataclass
from pathlib import Path

from stillroom.common.storage import StoragePath
from stillroom.distill.settings import StudentSettings
from stillroom.distill.tasks.workload import StudentFinetuneWorkload
from stillroom.finetune.config import FinetuneConfig
from stillroom.finetune.defaults import resolve_finetune_defaults
from stillroom.finetune.workload import FinetuneWorkload, TaskDataSpec
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.source import ModelSource
from stillroom.pipeline.stages.finetune import SupervisedStage
from stillroom.pipeline.stages.task_distill import TaskDistillStage
from stillroom.tasks.config import EmbeddingConfig, TaskConfig
from stillroom.tasks.config_io import read_matching_task_config
from stillroom.tasks.settings import FinetuneSettings


@dataclass
class PretrainedBaseline(SupervisedStage):
    """Fine-tunes a published model directly, with its unextended tokenizer."""

    pretrained_model: ModelSource
    uses_recipe_settings: bool
    """False for a model other than the recipe's, for which the recipe's length and learning rate were not chosen."""

    @property
    def source(self) -> ModelSource:
        """The published model."""
        return self.pretrained_model

    @property
    def training_settings(self) -> FinetuneSettings:
        """The training keys of the `task` section, or the defaults."""
        return super().training_settings if self.uses_recipe_settings else FinetuneSettings()

    def _get_task_config(self) -> TaskConfig:
        """Another model keeps its pooling, projection layers and prompts, instead of getting the teacher's."""
        config, model = super()._get_task_config(), self.pretrained_model
        if self.uses_recipe_settings or config.embedding == EmbeddingConfig():
            return config
        with model.open_directory() as directory:
            existing = read_matching_task_config(directory, model.name, self.task_data.settings)
        existing = existing or TaskConfig(kind=config.kind, max_length=config.max_length)
        return config.model_copy(update={"pooling": existing.pooling, "embedding": existing.embedding})

    def _write_tokenizer(self, directory: Path) -> None:
        model_type = ModelDimensions.from_source(self.pretrained_model).model_type
        self._build_tokenizer(directory, self.pretrained_model, model_type, vocabulary=None)

    def _get_initial_dimensions(self, vocab_size: int) -> ModelDimensions:
        return ModelDimensions.from_source(self.pretrained_model)


class UnadaptedBaseline(PretrainedBaseline):
    """Fine-tunes the recipe's model without its pretraining, as a candidate for the teacher."""

    def check_output(self, overwrite: bool) -> None:
        """The fine-tuning stage's check decides for both stages, so `overwrite` is not needed for this one."""
        super().check_output(overwrite=True)


@dataclass
class NoDistillationBaseline(SupervisedStage):
    """Prunes the model before fine-tuning to the student's dimensions, and trains it on the labels alone."""

    student: TaskDistillStage

    @property
    def continues_teacher(self) -> bool:
        """Pruning discards much of what an earlier teacher has learned, so the model trains on all examples."""
        return False

    @property
    def tokenizer_directory(self) -> StoragePath:
        """The student's tokenizer."""
        return self.student.tokenizer_directory

    @property
    def dimensions(self) -> ModelDimensions:
        """The student's dimensions."""
        return self.student.dimensions

    @property
    def training_settings(self) -> FinetuneSettings:
        """The student's learning rate and dropout."""
        student_config = self.student.resolve_config()
        return FinetuneSettings(
            learning_rate=student_config.learning_rate, dropout=student_config.dropout_override, head_rate=1
        )

    def check_config(self) -> None:
        """Check nothing: the settings are derived from the student, which is not final before it is trained."""

    def resolve_config(self) -> FinetuneConfig:
        """Train for twice the default length of fine-tuning, but on no more tokens than the student."""
        settings, student_config = self.training_settings, self.student.resolve_config()
        default_config = self._resolve_defaults(settings)
        token_count = min(
            2 * default_config.steps * default_config.batch_tokens, student_config.steps * student_config.batch_tokens
        )
        return self._resolve_defaults(settings.model_copy(update={"tokens": float(token_count)}))

    def _resolve_defaults(self, settings: FinetuneSettings) -> FinetuneConfig:
        return resolve_finetune_defaults(settings, self.task, self.windows, self.dimensions, is_pretrained=True)

    def _build_workload(self, data: TaskDataSpec, config: FinetuneConfig) -> FinetuneWorkload:
        source = self.student.plan.source or self.student.teacher.source
        pruning = self.student.student_settings if source else StudentSettings(start="random")
        return StudentFinetuneWorkload(
            data,
            source,
            self.dimensions,
            config.dropout_override,
            1,
            self.student.source_dimensions,
            pruning,
            head_source=self.inputs.model,
        )
