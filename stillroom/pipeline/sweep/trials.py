"""Builds each trial's stages. Trials whose stage has the same fingerprint share its directory."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from stillroom.common.errors import UserError
from stillroom.common.storage import StoragePath
from stillroom.models.source import ModelSource
from stillroom.pipeline.inputs import Inputs
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.recipe import Recipe
from stillroom.pipeline.stage_directory import StageDirectory, hash_fingerprint
from stillroom.pipeline.stages.base import Stage
from stillroom.pipeline.stages.finetune import SupervisedStage
from stillroom.pipeline.stages.training import TrainingStage
from stillroom.pipeline.sweep.grid import TrialSpec
from stillroom.pipeline.sweep.results import format_values
from stillroom.tasks.dataset import TaskDataset
from stillroom.training.settings import TrainingSettings

TRIALS_DIRECTORY = "trials"
IDENTITY_LENGTH = 10
RANKABLE_STAGES = ("pretrain", "finetune", "distill")
VALIDATION_KEYS = (
    "update_from",
    "task",
    *(f"task.{key}" for key in ("kind", "validation", "test", "folds", "label", "label_type", "drop_labels", "metric")),
)
"""These decide what is scored."""
TASK_STUDENT_LOSS_KEYS = ("distill.temperature", "distill.losses")
INPUT_INDEPENDENT_KEYS: dict[str, Any] = {"seed": True} | {
    section: set(TrainingSettings.model_fields) for section in ("pretrain", "task", "distill")
}
"""Recipes that differ only in these keys have the same `Inputs`, so their files are hashed once."""


def build_trial_pipeline(recipe: Recipe, inputs: Inputs) -> Pipeline:
    """Return the pipeline of the trial `recipe` with `inputs`, whose stages are in the sweep's directories."""
    output = StoragePath.parse(recipe.output)
    return Pipeline(recipe, inputs, output, locate_stage=partial(_locate_stage, output))


def name_wandb_runs(recipe: Recipe, label: str) -> Recipe:
    """Return `recipe` with its W&B runs in the sweep's group, and with `label` in their names."""
    group = recipe.wandb.group or StoragePath.parse(recipe.output).name
    name = f"{recipe.wandb.name or group} {label}".strip()
    return recipe.model_copy(update={"wandb": recipe.wandb.model_copy(update={"group": group, "name": name})})


def _get_trial_directory(output: StoragePath, directory: StageDirectory) -> StoragePath:
    return output / TRIALS_DIRECTORY / hash_fingerprint(directory.given)[:IDENTITY_LENGTH]


def _locate_stage(output: StoragePath, directory: StageDirectory) -> StageDirectory:
    """Keep `directory` if a run has finished it in `output`. Otherwise address it by its fingerprint."""
    if directory.is_finished:
        return directory
    return replace(directory, path=_get_trial_directory(output, directory) / directory.path.name)


@dataclass
class Trial:
    """The stages of `pipeline` that the model of `stage_name` needs. `values` are those of the swept keys."""

    values: dict[str, str]
    pipeline: Pipeline
    stage_name: str

    @cached_property
    def ranked_stages(self) -> list[TrainingStage[Any]]:
        """The stages whose validation scores are averaged: `stage_name`, or the folds that validate it."""
        stages, task_data = self.pipeline.training_stages, self.pipeline.task_data
        fold_paths = task_data.list_fold_paths(self.stage_name) if task_data else []
        return [stages[path.name] for path in fold_paths] or [stages[self.stage_name]]

    @cached_property
    def stages(self) -> list[TrainingStage[Any]]:
        """The training stages up to the last ranked one, in execution order."""
        stages = self.pipeline.training_stages
        return list(stages.values())[: list(stages).index(self.ranked_stages[-1].name) + 1]

    @property
    def is_language_model(self) -> bool:
        """Whether the trial is ranked on a corpus's held-out loss rather than on a task."""
        return self.pipeline.recipe.task is None or self.stage_name == "pretrain"

    def count_validation_examples(self) -> int:
        """Return the number of labelled examples that the ranked stages are scored on."""
        stages = (stage if isinstance(stage, SupervisedStage) else stage.parent for stage in self.ranked_stages)
        return sum(len(stage.task_data.dataset.validation) for stage in stages if isinstance(stage, SupervisedStage))

    @property
    def metric_key(self) -> str:
        """The name, after `eval/`, of the ranking metric. `score` is a task's primary metric."""
        task = self.pipeline.recipe.task
        return (task.metric or "score") if task and self.count_validation_examples() else "loss"

    @property
    def directory(self) -> StoragePath:
        """The directory that becomes a complete run if this trial is the best."""
        return _get_trial_directory(self.pipeline.output, self.pipeline.stage_directories[self.stage_name])


@dataclass(frozen=True)
class TrialAssignment:
    """A picklable reference to the stages `stage_names` of the trial with `recipe` and `inputs`."""

    recipe: Recipe
    inputs: Inputs
    stage_names: list[str]

    def build_unfinished_stages(self) -> list[Stage]:
        """Return those of the stages that have not finished."""
        stages = build_trial_pipeline(self.recipe, self.inputs).training_stages
        return [stages[name] for name in self.stage_names if not stages[name].is_finished]


@dataclass
class StageGroup:
    """Consecutive `stages` that exactly these `trials` need. One Tune trial runs them."""

    trials: list[Trial]
    stages: list[TrainingStage[Any]]

    @property
    def label(self) -> str:
        """The swept values that all of `trials` have."""
        first, *others = (trial.values for trial in self.trials)
        return format_values({key: value for key, value in first.items() if all(row[key] == value for row in others)})

    def to_assignment(self) -> TrialAssignment:
        """Return the stages in a form that another process can run, with `label` in the names of their W&B runs."""
        pipeline = self.trials[0].pipeline
        stage_names = [stage.name for stage in self.stages]
        return TrialAssignment(name_wandb_runs(pipeline.recipe, self.label), pipeline.inputs, stage_names)


def select_ranked_stage(recipe: Recipe, until: str | None) -> str:
    """Return the last training stage of `recipe`, up to the stage named `until`."""
    names = recipe.stage_names
    if until is not None and until not in names:
        raise UserError(f"Cannot stop at `{until}`: this recipe's stages are {', '.join(names)}")
    candidates = [name for name in names[: names.index(until) + 1 if until else None] if name in RANKABLE_STAGES]
    if recipe.task and not recipe.task.finetune and "finetune" in candidates:
        candidates.remove("finetune")
    if not candidates:
        raise UserError(f"A sweep ranks trained models, but this recipe trains none up to `{until or names[-1]}`")
    return candidates[-1]


def build_trials(specs: list[TrialSpec], stage_name: str, model_revisions: dict[str, str]) -> list[Trial]:
    """Check the inputs of every trial in `specs`, and return the trials up to `stage_name`. Nothing is written.

    Hub models are pinned to their entries in `model_revisions`, and new ones are added to it.
    """
    trials = []
    inputs_by_key: dict[str, Inputs] = {}
    for spec in specs:
        key = spec.recipe.model_dump_json(exclude=INPUT_INDEPENDENT_KEYS)
        if key not in inputs_by_key:
            try:
                inputs = inputs_by_key[key] = Pipeline.from_recipe(_pin_models(spec.recipe, model_revisions)).inputs
            except UserError as error:
                raise UserError(f"With {format_values(spec.values)}:\n{error}") from None
            for source in vars(inputs).values():
                if isinstance(source, ModelSource) and source.revision and source.name in inputs.names:
                    model_revisions.setdefault(source.name, source.get_identity())
        recipe, inputs = _pin_models(spec.recipe, model_revisions), inputs_by_key[key]
        if inputs.earlier_run:
            recipe = inputs.earlier_run.complete_recipe(recipe)
        trials.append(Trial(spec.values, build_trial_pipeline(recipe, inputs), stage_name))
    return trials


def share_datasets(trials: list[Trial]) -> None:
    """Read the task's examples once for all of `trials` that have the same ones."""
    datasets: dict[tuple[str, int], TaskDataset] = {}
    for pipeline in (trial.pipeline for trial in trials):
        if pipeline.task_data:
            settings = pipeline.recipe.model_dump_json(
                exclude=INPUT_INDEPENDENT_KEYS | {"distill": True, "pretrain": True}
            )
            key = (settings, pipeline.inputs.task_max_length)
            if key not in datasets:
                datasets[key] = pipeline.task_data.dataset
            pipeline.task_data.dataset = datasets[key]


def _pin_models(recipe: Recipe, model_revisions: dict[str, str]) -> Recipe:
    return recipe.map_inputs(lambda name: model_revisions.get(name, name))


def check_trials_are_comparable(trials: list[Trial]) -> None:
    """Raise `UserError` if two of `trials` would train the same model, or be scored on different data."""
    trials_by_directory: dict[StoragePath, Trial] = {}
    for trial in trials:
        if (twin := trials_by_directory.setdefault(trial.directory, trial)) is not trial:
            keys = ", ".join(key for key, value in trial.values.items() if twin.values[key] != value)
            raise UserError(
                f"{format_values(twin.values)} and {format_values(trial.values)} would train the same model in "
                f"{trial.stage_name}: these values of {keys} do not change it"
            )
    first = trials[0]
    task = first.pipeline.recipe.task
    for key in first.values if first.metric_key == "loss" else ():
        is_task_student = first.stage_name == "distill" and not first.is_language_model
        if key.startswith(TASK_STUDENT_LOSS_KEYS) if is_task_student else key == f"{first.stage_name}.objective":
            raise UserError(f"{key} changes the loss by which trials are ranked. Rank them on a `task` with labels")
    if task is None or first.is_language_model:
        if len({trial.pipeline.stage_directories["corpus"].identity for trial in trials}) > 1:
            raise UserError(
                "These trials differ in their corpus or tokenizer, so their held-out losses cannot be compared. "
                "Rank them on a `task`"
            )
        return
    if first.stage_name == "finetune" and not first.count_validation_examples():
        raise UserError("The task has no validation examples, so trials cannot be ranked. Set task.validation")
    for key in first.values:
        if key in VALIDATION_KEYS or (key == "task.train" and not task.validation):
            advice = "Set task.validation" if key == "task.train" else "Give it one value"
            raise UserError(f"{key} changes the validation data or its metric, so trials cannot be ranked. {advice}")


def group_stages(trials: list[Trial]) -> list[list[StageGroup]]:
    """Group the stages of `trials` by the trials that share them. A group depends only on those in earlier lists."""
    trial_indices: dict[StoragePath, list[int]] = defaultdict(list)
    for index, trial in enumerate(trials):
        for stage in trial.stages:
            trial_indices[stage.output_directory].append(index)
    groups_by_depth: dict[int, dict[tuple[int, ...], StageGroup]] = defaultdict(dict)
    for trial in trials:
        stages_by_indices = defaultdict(list)
        for stage in trial.stages:
            stages_by_indices[tuple(trial_indices[stage.output_directory])].append(stage)
        for depth, (indices, stages) in enumerate(stages_by_indices.items()):
            groups_by_depth[depth].setdefault(indices, StageGroup([trials[index] for index in indices], stages))
    return [list(groups.values()) for _, groups in sorted(groups_by_depth.items())]
