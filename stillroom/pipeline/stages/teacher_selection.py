"""The fine-tuning stage after adaptation, whose teacher is the better of the adapted and the unadapted model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from stillroom.common.storage import StoragePath
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.source import ModelSource
from stillroom.pipeline.stages.base import Stage
from stillroom.pipeline.stages.finetune import FinetuneStage, SupervisedStage
from stillroom.pipeline.teacher_choice import TeacherChoice
from stillroom.tasks.task import TrainableTask
from stillroom.training.job import Job
from stillroom.training.metrics import BEST_METRICS_FILE

logger = logging.getLogger(__name__)


@dataclass
class AdaptedFinetuneStage(FinetuneStage):
    """Fine-tunes the adapted model, and replaces it by the model of `unadapted` if that is better on validation.

    Once replaced, `source`, `tokenizer_directory`, `dimensions` and `task` describe the unadapted model.
    """

    unadapted: SupervisedStage
    """Runs before this stage."""
    task_stages: Sequence[Stage] = field(repr=False, compare=False)
    """All stages of the task, this one included. Their cached values may depend on the teacher's tokenizer."""

    @property
    def source(self) -> ModelSource | None:
        """The weights that the teacher was fine-tuned from."""
        return self.unadapted.source if self._is_replaced else super().source

    @property
    def tokenizer_directory(self) -> StoragePath:
        """The directory of the teacher's tokenizer."""
        return self.unadapted.tokenizer_directory if self._is_replaced else super().tokenizer_directory

    @property
    def dimensions(self) -> ModelDimensions:
        """The teacher's dimensions."""
        return self.unadapted.dimensions if self._is_replaced else super().dimensions

    @property
    def task(self) -> TrainableTask:
        """The task, with the teacher's tokenizer."""
        return self.unadapted.task if self._is_replaced else super().task

    def prepare_job(self) -> Job:
        """Also discard the unadapted model's metrics, if a resumed or lengthened stage had already copied them."""
        job = super().prepare_job()
        if (choice := TeacherChoice.load(self.output_directory)) and not choice.is_adapted:
            (self.output_directory / BEST_METRICS_FILE).delete()
        return job

    def _finish_training(self) -> None:
        """Choose the teacher, and write the manifest."""
        choice = self._compare_models()
        if choice:
            choice.save(self.output_directory)
            logger.info(choice.describe())
        if choice and not choice.is_adapted:
            (self.output_directory / "model").delete()
            for name in ("model", BEST_METRICS_FILE):
                (self.unadapted.output_directory / name).copy_to(self.output_directory / name)
        super()._finish_training()
        if choice and not choice.is_adapted:
            for stage in self.task_stages:
                _clear_cached_properties(stage)

    def _compare_models(self) -> TeacherChoice | None:
        """With cross-validation the first fold chooses, so that the scores of the others are not inflated."""
        data = self.task_data
        if data.fold_index != 0 and (first_fold := data.find_fold_path(0, "finetune")):
            return TeacherChoice.load(first_fold)
        paths = [stage.output_directory / BEST_METRICS_FILE for stage in (self, self.unadapted)]
        if not all(path.exists() for path in paths):
            return None
        return TeacherChoice.from_best_metrics(*(path.read_json() for path in paths))

    @cached_property
    def _is_replaced(self) -> bool:
        choice = TeacherChoice.load(self.output_directory) if self.directory.is_finished else None
        return choice is not None and not choice.is_adapted


def _clear_cached_properties(instance: Any) -> None:
    for base_class in type(instance).__mro__:
        for name, member in vars(base_class).items():
            if isinstance(member, cached_property):
                vars(instance).pop(name, None)
