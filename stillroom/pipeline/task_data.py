"""The task's examples, shared by the stages that read them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

from stillroom.common.storage import StoragePath
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import CleaningSettings
from stillroom.data.input_identity import require_unchanged_inputs
from stillroom.pipeline.folds import get_fold_stage_name
from stillroom.pipeline.inputs import Inputs, compute_task_identities
from stillroom.pipeline.stage_directory import StageDirectory
from stillroom.pipeline.task_truncation import resolve_truncation
from stillroom.pretrain.corpus.inputs import build_default_cleaner
from stillroom.pretrain.corpus.settings import CorpusSettings
from stillroom.tasks.balancing import repeat_rare_examples
from stillroom.tasks.dataset import TaskDataset
from stillroom.tasks.dataset_update import build_update_dataset
from stillroom.tasks.examples import Example
from stillroom.tasks.settings import TaskSettings


@dataclass
class TaskData:
    """Reads, cleans and splits the examples once, on first use."""

    settings: TaskSettings
    corpus_settings: CorpusSettings | None
    inputs: Inputs
    finetune_directory: StageDirectory
    fold_index: int | None = field(default=None, kw_only=True)
    """The fold that `dataset` holds out, or None for the examples of the final models."""
    get_stage_directories: Callable[[], dict[str, StageDirectory]] = field(default=dict, kw_only=True)
    """Returns the directories of the run, which include those of the folds."""

    @cached_property
    def cleaner(self) -> Cleaner:
        """The cleaner of `task.cleaning`, which also applies the corpus's patterns, or else the corpus's cleaner."""
        if self.corpus_settings is None:
            return Cleaner(self.settings.cleaning or CleaningSettings())
        if self.settings.cleaning is None:
            return build_default_cleaner(self.corpus_settings)
        return Cleaner(self.settings.cleaning.with_patterns_from(self.corpus_settings))

    @cached_property
    def model_cleaner(self) -> Cleaner:
        """The cleaner that is saved with the model. It keeps the value types that were kept in the examples."""
        value_types = self.dataset.unredacted_types
        return Cleaner(
            self.cleaner.settings.with_kept_types(value_types or ()), predates_name_redaction=value_types is None
        )

    @cached_property
    def dataset(self) -> TaskDataset:
        """The splits that fine-tuning stored when it began, or else new ones from the task's files."""
        if self.finetune_directory.is_current and self._is_stored:
            return TaskDataset.load(self._examples_directory)
        return self._read_dataset()

    def _read_dataset(self) -> TaskDataset:
        inputs = self.inputs
        arguments = (self.settings, self.cleaner, inputs.task_max_length)
        sources, compute_identities = self.settings.get_sources(), partial(compute_task_identities, self.settings)
        with require_unchanged_inputs(sources.values(), self.inputs.task_files, compute_identities):
            if inputs.earlier_run and inputs.existing_task:
                dataset = build_update_dataset(*arguments, inputs.existing_task, inputs.earlier_run.load_dataset())
            else:
                dataset = TaskDataset.from_settings(*arguments, inputs.existing_task)
        resolve_truncation(dataset, self.settings, self.inputs)
        return dataset

    @cached_property
    def training_examples(self) -> list[Example]:
        """The examples of one epoch: the training split, with the examples of rare labels repeated."""
        return repeat_rare_examples(self.dataset.train) if self.settings.balance else self.dataset.train

    @property
    def may_have_folds(self) -> bool:
        """False if the settings alone rule out cross-validation, so that the examples need not be read yet."""
        settings = self.settings
        return settings.finetune and settings.folds != 0 and not (settings.validation and settings.test)

    @property
    def is_scored_on_validation(self) -> bool:
        """Whether the validation examples are a fold's, whose score would be inflated by choosing a checkpoint."""
        return False

    def list_fold_paths(self, stage_name: str) -> list[StoragePath]:
        """Return the directories of the folds that stand in for the validation of the final stage `stage_name`."""
        fold_count = 0 if self.dataset.validation else self.dataset.fold_count
        return list(filter(None, (self.find_fold_path(index, stage_name) for index in range(fold_count))))

    def find_fold_path(self, fold_index: int, stage_name: str) -> StoragePath | None:
        """Return the directory in which the fold `fold_index` repeats the stage `stage_name`, if it does."""
        directory = self.get_stage_directories().get(get_fold_stage_name(fold_index, stage_name))
        return directory.path if directory else None

    def store_splits(self) -> None:
        """Write the splits into the fine-tuning stage's directory, unless they are already there."""
        if not self._is_stored:
            self.dataset.save(self._examples_directory)

    @property
    def _examples_directory(self) -> StoragePath:
        return self.finetune_directory.path / "examples"

    @property
    def _is_stored(self) -> bool:
        return (self._examples_directory / "task.json").exists()


@dataclass
class FoldData(TaskData):
    """The examples of `parent`, of which the fold `fold_index` is held out."""

    parent: TaskData

    @property
    def is_scored_on_validation(self) -> bool:
        """Whether the fold's examples are also the validation examples."""
        return not self.parent.dataset.validation

    def _read_dataset(self) -> TaskDataset:
        return self.parent.dataset.select_fold(self.fold_index or 0)
