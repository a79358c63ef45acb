"""Builds a recipe's stages and gives each one the earlier stages that it reads."""

import io
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from stillroom.common.storage import StoragePath
from stillroom.distill.settings import DistillSettings
from stillroom.pipeline.artifacts import RunArtifacts
from stillroom.pipeline.earlier_run import EarlierRun
from stillroom.pipeline.fingerprints import EARLIER_STUDENT_KEY, StageLocator, build_stage_directories
from stillroom.pipeline.folds import add_fold_directories, select_fold_directories
from stillroom.pipeline.inputs import Inputs
from stillroom.pipeline.pretraining_objective import is_contrastive_pretraining
from stillroom.pipeline.recipe import Recipe
from stillroom.pipeline.stage_directory import StageDirectory
from stillroom.pipeline.stages.base import Stage
from stillroom.pipeline.stages.baselines import NoDistillationBaseline, PretrainedBaseline, UnadaptedBaseline
from stillroom.pipeline.stages.continued_distill import ContinuedDistillStage
from stillroom.pipeline.stages.contrastive import ContrastivePretrainStage
from stillroom.pipeline.stages.corpus import CorpusStage
from stillroom.pipeline.stages.export import ExportStage
from stillroom.pipeline.stages.finetune import AdoptedModelStage, FinetuneStage
from stillroom.pipeline.stages.language_model import DistillStage, PretrainStage
from stillroom.pipeline.stages.report import ReportStage
from stillroom.pipeline.stages.student_floor import FloorDistillStage
from stillroom.pipeline.stages.task_distill import TaskDistillStage
from stillroom.pipeline.stages.teacher_selection import AdaptedFinetuneStage
from stillroom.pipeline.stages.training import TrainingOptions, TrainingStage
from stillroom.pipeline.task_data import FoldData, TaskData


@dataclass
class Pipeline:
    """A recipe's stages. They are built on first use, which reads the output, so a run must hold its lock by then."""

    recipe: Recipe
    inputs: Inputs
    output: StoragePath
    locate_stage: StageLocator | None = None

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        """Find and check everything that `recipe` reads. Nothing is written."""
        if earlier_run := EarlierRun.from_recipe(recipe):
            recipe = earlier_run.complete_recipe(recipe)
        with redirect_stderr(io.StringIO()):  # hides the Hub's progress bars and transformers' loading messages
            return cls(recipe, Inputs.from_recipe(recipe), StoragePath.parse(recipe.output))

    @cached_property
    def stage_directories(self) -> dict[str, StageDirectory]:
        """The directory of each stage that has a fingerprint, by stage name. Those of folds depend on the examples."""
        if self.task_data and self.task_data.may_have_folds and self.task_data.dataset.folds:
            return add_fold_directories(
                self._recipe_directories, self.task_data.dataset, self.output, self.locate_stage
            )
        return self._recipe_directories

    @cached_property
    def _recipe_directories(self) -> dict[str, StageDirectory]:
        return build_stage_directories(self.recipe, self.inputs, self.output, self.locate_stage)

    @cached_property
    def artifacts(self) -> RunArtifacts:
        """Read-only access to the stages' results."""
        return RunArtifacts(self.recipe, self.inputs, self.output, self.stage_directories)

    @cached_property
    def task_data(self) -> TaskData | None:
        """The task's examples, if the recipe has a task."""
        if not self.recipe.task:
            return None
        return TaskData(
            self.recipe.task,
            self.recipe.corpus,
            self.inputs,
            self._recipe_directories["finetune"],
            get_stage_directories=lambda: self.stage_directories,
        )

    @cached_property
    def corpus_stage(self) -> CorpusStage | None:
        """The corpus stage, if the recipe has a corpus."""
        if not self.recipe.corpus:
            return None
        directory = self.stage_directories["corpus"]
        return CorpusStage(directory, self.inputs, self.recipe.corpus, self.recipe.vocabulary, self.task_data)

    @cached_property
    def training_stages(self) -> dict[str, TrainingStage[Any]]:
        """The stages that produce a Hugging Face model, by name, in execution order."""
        recipe, corpus = self.recipe, self.corpus_stage
        stages: list[TrainingStage[Any]] = []
        pretrain = None
        if corpus and recipe.pretrain:
            directory = self.stage_directories["pretrain"]
            is_contrastive = is_contrastive_pretraining(recipe, self.inputs, directory)
            stage_class = ContrastivePretrainStage if is_contrastive else PretrainStage
            pretrain = stage_class(directory, self.inputs, self._training_options, corpus, recipe.pretrain)
            stages.append(pretrain)
        if self.task_data:
            stages += self._build_fold_stages(self.task_data, pretrain)
            fold_student = next((stage for stage in stages if isinstance(stage, TaskDistillStage)), None)
            stages += self._build_task_stages(self.task_data, pretrain, self.stage_directories, fold_student)
        elif corpus and recipe.distill:
            directory = self.stage_directories["distill"]
            stages.append(DistillStage(directory, self.inputs, self._student_options, corpus, recipe.distill, pretrain))
        by_name = {stage.name: stage for stage in stages}
        return {name: by_name[name] for name in self.stage_directories if name in by_name}

    @cached_property
    def stages(self) -> dict[str, Stage]:
        """Every stage by name, in the order to which `--until` refers."""
        stages: dict[str, Stage] = dict(self.training_stages)
        if self.corpus_stage:
            stages["corpus"] = self.corpus_stage
        if self.recipe.export:
            sources = [self.training_stages[name] for name in ("distill", "finetune", "pretrain") if name in stages]
            stages["export"] = ExportStage(
                self.stage_directories["export"],
                self.inputs,
                self.recipe.export,
                source_stage=sources[0] if sources else None,
                corpus=self.corpus_stage,
                task_data=self.task_data,
            )
        ordered_stages = {name: stages[name] for name in self.stage_directories}
        return ordered_stages | {"report": ReportStage(self.artifacts, self.task_data)}

    def select_stages(self, until: str | None) -> list[Stage]:
        """Return the stages up to and including the one named `until`, or all of them if it is None."""
        stages = list(self.stages.values())
        return stages if until is None else stages[: list(self.stages).index(until) + 1]

    @cached_property
    def _training_options(self) -> TrainingOptions:
        recipe = self.recipe
        return TrainingOptions(recipe.seed, recipe.compute, recipe.wandb, recipe.report.examples)

    @property
    def _student_options(self) -> TrainingOptions:
        distill = self.recipe.distill
        if distill is None or distill.seed is None:
            return self._training_options
        return replace(self._training_options, seed=distill.seed)

    def _build_fold_stages(self, data: TaskData, pretrain: PretrainStage | None) -> list[TrainingStage[Any]]:
        stages: list[TrainingStage[Any]] = []
        for index in range(data.dataset.fold_count if data.may_have_folds else 0):
            directories = select_fold_directories(self.stage_directories, index)
            fold_data = FoldData(
                data.settings,
                data.corpus_settings,
                self.inputs,
                directories["finetune"],
                data,
                fold_index=index,
                get_stage_directories=data.get_stage_directories,
            )
            stages += self._build_task_stages(fold_data, pretrain, directories, fold_student=None)
        return stages

    def _build_student_stage(
        self,
        settings: DistillSettings,
        directory: StageDirectory,
        teacher: FinetuneStage,
        fold_student: TaskDistillStage | None,
    ) -> TaskDistillStage:
        arguments = (directory, self.inputs, self._student_options, self.corpus_stage, settings, teacher)
        if fold_student:
            return ContinuedDistillStage(*arguments, fold_student.directory, fold_student)
        earlier_run = self.inputs.earlier_run
        if EARLIER_STUDENT_KEY in directory.given and earlier_run and earlier_run.student:
            return ContinuedDistillStage(*arguments, earlier_run.student, None)
        return (FloorDistillStage if settings.has_quality_floor else TaskDistillStage)(*arguments)

    def _build_task_stages(
        self,
        data: TaskData,
        pretrain: PretrainStage | None,
        directories: dict[str, StageDirectory],
        fold_student: TaskDistillStage | None,
    ) -> list[TrainingStage[Any]]:
        """Return the stages of `directories` on `data`. A student continues `fold_student`, if there is one."""
        recipe, inputs = self.recipe, self.inputs
        shared = (inputs, self._training_options, self.corpus_stage, data, recipe.vocabulary)
        stages: list[TrainingStage[Any]] = []
        teacher: FinetuneStage
        if inputs.model and (directory := directories.get("baseline-unadapted")):
            unadapted = UnadaptedBaseline(directory, *shared, None, inputs.model, uses_recipe_settings=True)
            teacher = AdaptedFinetuneStage(directories["finetune"], *shared, pretrain, unadapted, task_stages=stages)
            stages.append(unadapted)
        else:
            teacher_class = FinetuneStage if data.settings.finetune else AdoptedModelStage
            teacher = teacher_class(directories["finetune"], *shared, pretrain)
        stages.append(teacher)
        student = None
        if recipe.distill and (directory := directories.get("distill")):
            student = self._build_student_stage(recipe.distill, directory, teacher, fold_student)
            stages.append(student)
        if student and (directory := directories.get("baseline-untaught")):
            stages.append(NoDistillationBaseline(directory, *shared, pretrain, student))
        if inputs.small_model and (directory := directories.get("baseline-small")):
            stages.append(PretrainedBaseline(directory, *shared, None, inputs.small_model, uses_recipe_settings=False))
        return stages
