"""The finished run that a recipe's `update_from` names, and what the recipe inherits from it."""

from dataclasses import dataclass
from typing import Any, Self

from stillroom.common.errors import UserError
from stillroom.common.run_layout import FINGERPRINT_FILE
from stillroom.common.storage import StoragePath
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import CleaningSettings, RedactSettings
from stillroom.data.readers.discovery import find_source_files
from stillroom.data.readers.tables import TABLE_FORMATS
from stillroom.models.source import ModelSource
from stillroom.pipeline.column_detection import find_indicator_columns
from stillroom.pipeline.recipe import Recipe
from stillroom.pipeline.stage_directory import StageDirectory
from stillroom.pipeline.sweep.results import SweepResult
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.dataset import TaskDataset
from stillroom.tasks.settings import TaskSettings
from stillroom.tasks.types import get_trainable_task_class

INHERITED_TASK_KEYS = (
    "text",
    "pair",
    "label",
    "names",
    "separator",
    "merge_labels",
    "balance",
    "metric",
    "abstain",
    "max_length",
)
STUDENT_KEY_PREFIXES = ("distill.student", "distill.shared_space")
BASE_MODEL_KEY = "base model"


@dataclass(frozen=True)
class EarlierRun:
    """Read-only access to the output `path` of a run whose fine-tuning has finished."""

    path: StoragePath

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self | None:
        """Return the run that `recipe` updates, if any. Raise `UserError` if it cannot be continued."""
        if recipe.update_from is None:
            return None
        run = cls(path := StoragePath.parse(recipe.update_from))
        if path == StoragePath.parse(recipe.output):
            raise UserError(f"update_from and output are both {path}. An update needs a new `output`")
        if not path.exists():
            raise UserError(f"update_from: the directory {recipe.update_from} does not exist")
        if path.get_info().is_file or not (path / "finetune" / FINGERPRINT_FILE).exists():
            raise UserError(f"update_from: {recipe.update_from} {_explain_missing_teacher(path)}")
        if not run.finetune.has_manifest:
            raise UserError(f"update_from: the fine-tuning in {recipe.update_from} has not finished. Resume it first")
        for name in ("model/config.json", "examples/task.json"):
            if not (path / "finetune" / name).exists():
                raise UserError(f"update_from: {recipe.update_from} lacks finetune/{name}, which an update reads")
        return run

    @property
    def finetune(self) -> StageDirectory:
        """The directory of the stage that produced the teacher and stored the examples."""
        return StageDirectory.from_stored(self.path / "finetune")

    @property
    def student(self) -> StageDirectory | None:
        """The directory of the teacher's student, if its distillation has finished."""
        return self._find_derived_stage("distill", self.finetune)

    @property
    def deployed_model(self) -> StoragePath:
        """The run's last model: its bundle, else its student, else its teacher."""
        source = self.student or self.finetune
        bundle = self._find_derived_stage("export", source) or self._find_derived_stage("export", self.finetune)
        return bundle.path if bundle else source.path / "model"

    @property
    def task_config(self) -> TaskConfig:
        """The task that the examples were stored for."""
        return TaskConfig(**(self.path / "finetune/examples/task.json").read_json()["spec"])

    def load_dataset(self) -> TaskDataset:
        """Return the stored examples. Those of an update include all earlier ones."""
        return TaskDataset.load(self.path / "finetune/examples")

    def describe_lineage(self) -> dict[str, Any]:
        """Return the entries of an update's fingerprint that identify this run and the model that it began with."""
        given = StageDirectory.from_stored(self.path / "pretrain").given | self.finetune.given
        return {
            "the earlier run": self.finetune.identity,
            BASE_MODEL_KEY: given.get(BASE_MODEL_KEY, given.get("model")),
        }

    def find_continued_student(self, fingerprint: dict[str, Any]) -> StageDirectory | None:
        """Return `student`, unless the `fingerprint` of an update's `distill` section asks for a different one."""
        if (student := self.student) is None:
            return None
        requested = {key: value for key, value in fingerprint.items() if key.startswith(STUDENT_KEY_PREFIXES)}
        return student if requested.items() <= student.given.items() else None

    def complete_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with this run's columns, label type and cleaning wherever it does not set its own."""
        if (task := recipe.task) is None:
            return recipe
        self._check_same_task(task)
        config, given = self.task_config, self.finetune.given
        inherited = {key: given[f"task.{key}"] for key in INHERITED_TASK_KEYS if f"task.{key}" in given}
        if "label_type" in get_trainable_task_class(task.kind).dataset_builder.setting_keys:
            inherited["label_type"] = config.label_type
        changes = {key: value for key, value in inherited.items() if key not in task.model_fields_set}
        if len(changes.get("label", ())) > 1:
            _reject_new_label_columns(task.model_copy(update=changes))
        earlier_cleaning = self._load_cleaning(config)
        corpus = recipe.corpus
        if corpus and corpus.redact and earlier_cleaning.redact:
            patterns = earlier_cleaning.redact.patterns | corpus.redact.patterns
            corpus = corpus.model_copy(update={"redact": corpus.redact.model_copy(update={"patterns": patterns})})
            recipe = recipe.model_copy(update={"corpus": corpus})
        changes["cleaning"] = _merge_cleaning(earlier_cleaning, corpus, task.cleaning)
        return recipe.model_copy(update={"task": task.model_copy(update=changes)})

    def _check_same_task(self, settings: TaskSettings) -> None:
        config = self.task_config
        earlier_kind = config.variant or config.kind
        for key, earlier, current in (
            ("kind", earlier_kind, settings.kind),
            ("label_type", config.label_type, settings.label_type or config.label_type),
        ):
            if current != earlier:
                raise UserError(f"task.{key} is `{current}`, but the run in update_from has `{earlier}`")
        if settings.pair and not config.pair:
            raise UserError("task.pair is set, but the run in update_from was trained on single texts")

    def _load_cleaning(self, config: TaskConfig) -> CleaningSettings:
        with ModelSource((self.path / "finetune/model").uri).open_directory() as directory:
            cleaner = Cleaner.load(directory)
        has_span_labels = get_trainable_task_class(config.variant or config.kind).dataset_builder.has_span_labels
        return (cleaner.adapt_to_span_task() if has_span_labels else cleaner).settings

    def _find_derived_stage(self, name: str, source: StageDirectory) -> StageDirectory | None:
        """A stage that was made from another version of `source`, which was later overwritten, does not count."""
        stage = StageDirectory.from_stored(self.path / name)
        return stage if stage.has_manifest and source.identity in stage.given.values() else None


def _reject_new_label_columns(task: TaskSettings) -> None:
    """With a 0/1 column for each label, a further such column could be a new label or other data."""
    known_columns = [*(task.text or []), *(task.pair or []), *(task.label or [])]
    for file in find_source_files(task.to_input_settings(task.train)).files if task.train else []:
        if file.format in TABLE_FORMATS and (names := find_indicator_columns(file, known_columns)):
            raise UserError(
                f"{file.name} has 0/1 columns that are not labels in update_from: {', '.join(map(repr, names))}. "
                f"Set task.label to all label columns. To add these, write {[*(task.label or []), *names]}"
            )


def _merge_cleaning(
    earlier: CleaningSettings, corpus: CleaningSettings | None, requested: CleaningSettings | None
) -> CleaningSettings:
    """Apply the `requested` keys to `earlier`. Redaction patterns accumulate, with those of the `corpus`."""
    changes: dict[str, Any] = {key: getattr(requested, key) for key in requested.model_fields_set} if requested else {}
    merged = earlier.model_copy(update=changes)
    if merged.redact is None:
        return merged
    sections = (section.redact for section in (earlier, corpus, requested) if section and section.redact)
    patterns = {name: pattern for redact in sections for name, pattern in redact.patterns.items()}
    keep = merged.redact.keep if "keep" in merged.redact.model_fields_set else (earlier.redact or merged.redact).keep
    return merged.model_copy(update={"redact": RedactSettings(patterns=patterns, keep=keep)})


def _explain_missing_teacher(path: StoragePath) -> str:
    if path.get_info().is_file:
        return "is a file. Name the `output` directory of the earlier run"
    if sweep := SweepResult.read(path):
        return f"is a sweep. Name its best trial: {sweep.best_output or 'the sweep must finish first'}"
    for ancestor in (path.parent, path.parent.parent):
        if (ancestor / "finetune" / FINGERPRINT_FILE).exists():
            return f"is a part of a run. Name the whole run, which also has the examples to replay: {ancestor}"
    if (path / "pretrain/model").exists():
        return f"has no task. To start from its model, replace update_from by `model: {path / 'pretrain/model'}`"
    return "is not the `output` of a run with a task. To start from a model without its examples, name it in `model`"
