"""The recipe: one file that describes a run."""

import difflib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Self, get_args

import yaml
from pydantic import Field, NonNegativeInt, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from stillroom.common.errors import UserError
from stillroom.common.settings import NAME_OR_SECTION, Name, Section, Settings
from stillroom.data.readers.settings import InputSettings
from stillroom.distill.settings import DistillSettings, ReportSettings
from stillroom.export.settings import ExportSettings
from stillroom.models.settings import ScratchSettings
from stillroom.pipeline.recipe_yaml import apply_override, read_recipe_file
from stillroom.pretrain.corpus.settings import CorpusSettings
from stillroom.pretrain.objectives.settings import PretrainSettings
from stillroom.pretrain.tokenization.settings import VocabularySettings
from stillroom.tasks.settings import TaskSettings
from stillroom.training.settings import ComputeSettings
from stillroom.training.tracking.settings import WandbSettings

SECTION_BY_STAGE = {
    "corpus": "corpus",
    "pretrain": "pretrain",
    "finetune": "task",
    "distill": "distill",
    "export": "export",
    "report": "report",
}
SECTIONS = (*SECTION_BY_STAGE.values(), "vocabulary", "compute", "wandb")
MAX_REPORTED_ERRORS = 10


class Recipe(Settings):
    """The top-level keys of a recipe."""

    output: str = Field(min_length=1)
    """Where everything is written: a directory, `s3://` or `gs://`."""
    seed: NonNegativeInt = Field(0, lt=1 << 63)
    """Determines the initial weights, the data order, the masks and dropout."""
    model: Annotated[Name | Section[ScratchSettings], NAME_OR_SECTION]
    """A Hub name (`NAME` or `NAME@REVISION`) or directory to continue from, or a section for a model from scratch."""
    update_from: str | None = Field(None, min_length=1)
    """The `output` of an earlier run to [update](updating.md) with `task.train`. Its teacher replaces `model`."""
    corpus: CorpusSettings | None = None
    """Unlabelled text. A recipe needs this, `task` or both."""
    vocabulary: VocabularySettings | None = None
    """Extends the model's tokenizer, or configures the one that is trained."""
    pretrain: PretrainSettings | None = None
    """Trains the model on the corpus, without labels. `pretrain: {}` runs it with defaults."""
    task: TaskSettings | None = None
    """Fine-tunes the pretrained model, or `model` if there is no `pretrain`."""
    distill: DistillSettings | None = None
    """Trains a smaller student from the fine-tuned model, else from the pretrained one, else from `model`."""
    export: ExportSettings | None = None
    """Turns the last model into a bundle to serve. `export: {}` runs it with defaults."""
    report: ReportSettings = ReportSettings()
    """What the report shows."""
    compute: ComputeSettings = ComputeSettings()
    """The workers."""
    wandb: WandbSettings = WandbSettings()
    """Weights & Biases."""

    @model_validator(mode="before")
    @classmethod
    def _fill_bare_sections(cls, recipe: Any) -> Any:
        """YAML reads `pretrain:` with nothing under it as null, which here means the section's defaults."""
        if not isinstance(recipe, dict):
            return recipe
        return {key: {} if value is None and key in SECTIONS else value for key, value in recipe.items()}

    @model_validator(mode="before")
    @classmethod
    def _select_earlier_teacher(cls, recipe: Any) -> Any:
        if not (isinstance(recipe, dict) and recipe.get("update_from") is not None):
            return recipe
        return recipe | {"model": f"{str(recipe['update_from']).rstrip('/')}/finetune/model"}

    @model_validator(mode="after")
    def _validate_update(self) -> Self:
        if self.update_from and not (self.task and self.task.finetune):
            raise ValueError("update_from needs a `task` that is fine-tuned, with the new examples in task.train")
        if self.task and not self.update_from and (self.task.drop_labels or self.task.replay is not None):
            raise ValueError("task.drop_labels and task.replay have no effect without `update_from`")
        return self

    @field_validator("task")
    @classmethod
    def _validate_task_type(cls, task: TaskSettings | None) -> TaskSettings | None:
        if task:
            from stillroom.tasks.types import validate_task_settings  # imports NumPy

            validate_task_settings(task)
        return task

    @model_validator(mode="after")
    def _validate_stage_dependencies(self) -> Self:
        is_pretrained = isinstance(self.model, str)
        if not self.corpus and not self.task:
            raise ValueError("corpus is missing: give it, or a `task`")
        if not self.corpus and self.pretrain:
            raise ValueError("corpus is missing, and `pretrain` needs one")
        if (self.distill or self.export) and not (self.pretrain or self.task or is_pretrained):
            raise ValueError("an untrained model cannot be distilled or exported: add a `pretrain` or `task` section")
        if self.distill:
            self.distill.validate_applicable_keys(has_task=self.task is not None)
        if self.task and not self.task.finetune and (self.pretrain or self.vocabulary or not is_pretrained):
            raise ValueError("with task.finetune: false, `model` is used unchanged: no `pretrain` and no `vocabulary`")
        if self.report.baselines and not (self.task and self.task.train and self.task.finetune):
            raise ValueError("report.baselines needs a `task` that is fine-tuned")
        return self

    @property
    def stage_names(self) -> list[str]:
        """The stages whose sections the recipe has, in order."""
        return [name for name, section in SECTION_BY_STAGE.items() if getattr(self, section) is not None]

    def list_sources(self) -> list[InputSettings]:
        """Return the settings of every set of files that the recipe reads."""
        corpus_sources = self.corpus.get_sources() if self.corpus else {}
        task_sources = self.task.get_sources() if self.task else {}
        return [*corpus_sources.values(), *task_sources.values()]

    def list_input_names(self) -> list[str]:
        """Return every file pattern, directory and Hub model that the recipe reads."""
        names: list[str] = []

        def record_name(name: str) -> str:
            names.append(name)
            return name

        self.map_inputs(record_name)
        return names

    def map_inputs(self, function: Callable[[str], str]) -> Self:
        """Return a copy with `function` applied to every file pattern, directory and Hub model that it reads."""

        def map_key(section: Settings, key: str) -> Settings:
            return section.model_copy(update={key: function(getattr(section, key))})

        changes: dict[str, Any] = {}
        if self.corpus:
            changes["corpus"] = self.corpus.map_files(function)
        if self.task:
            changes["task"] = self.task.map_files(function)
        if isinstance(self.model, str):
            changes["model"] = function(self.model)
        elif self.model.tokenizer:
            changes["model"] = map_key(self.model, "tokenizer")
        if self.pretrain and self.pretrain.generator:
            changes["pretrain"] = map_key(self.pretrain, "generator")
        if self.distill:
            student = self.distill.student
            if isinstance(student, str):
                changes["distill"] = map_key(self.distill, "student")
            elif student.start_model_name:
                changes["distill"] = self.distill.model_copy(update={"student": map_key(student, "start")})
        if self.report.baselines:
            changes["report"] = map_key(self.report, "small_model")
        return self.model_copy(update=changes)

    def to_yaml(self) -> str:
        """Return the keys that differ from their defaults, as a recipe file.

        An update keeps every key that is set, since an unset one is inherited from the earlier run.
        """
        values = self.model_dump(
            mode="json", exclude_unset=bool(self.update_from), exclude_defaults=not self.update_from
        )
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def load_recipe(source: str | Path | dict[str, Any], overrides: Iterable[str] = ()) -> Recipe:
    """Validate the recipe in `source`, a YAML file or its contents, after applying `key.path=value` `overrides`."""
    contents = source if isinstance(source, dict) else read_recipe_file(Path(source))
    for override in overrides:
        contents = apply_override(contents, override)
    try:
        return Recipe.model_validate(contents)
    except ValidationError as error:
        messages = [_describe_validation_error(details) for details in error.errors()[:MAX_REPORTED_ERRORS]]
        raise UserError("\n".join(dict.fromkeys(messages))) from None


def find_settings_class(annotation: Any) -> type[Settings] | None:
    """Return the settings class inside the type `annotation`, if there is one."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return annotation
    return next(filter(None, map(find_settings_class, get_args(annotation))), None)


def _describe_validation_error(details: ErrorDetails) -> str:
    # pydantic adds the alternatives of a union to the path, such as `<section>` or `constrained-int`.
    path = [part for part in map(str, details["loc"]) if not any(tag in part for tag in ("<", "[", "constrained-"))]
    key = ".".join(path) or "The recipe"
    if details["type"] == "extra_forbidden":
        known_keys = _list_keys(path[:-1])
        if suggestions := difflib.get_close_matches(path[-1].lower(), known_keys, n=1, cutoff=0.5):
            return f"Unknown key {key}. Did you mean {suggestions[0]}?"
        return f"Unknown key {key}. Known: {', '.join(known_keys)}."
    if details["type"] == "missing":
        return f"{key} is missing from the recipe"
    message = f"{key}: {details['msg'].removeprefix('Value error, ')}"
    if details["type"] == "string_type" and isinstance(details["input"], bool):
        return f"{message}. YAML reads yes, no, on, off, true and false as booleans: put the word in quotes"
    if isinstance(details["input"], str | int | float):
        message += f", not {details['input']!r}"
    return message


def _list_keys(path: list[str]) -> list[str]:
    section: type[Settings] = Recipe
    for key in path:
        if key in section.model_fields:
            section = find_settings_class(section.model_fields[key].annotation) or section
    return list(section.model_fields)
