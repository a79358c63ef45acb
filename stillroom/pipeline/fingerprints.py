"""Computes what each stage's result depends on.

The keys, such as "the teacher", are stored and hashed. Renaming one invalidates every existing run.
"""

from collections.abc import Callable
from typing import Any

from stillroom.common.settings import Settings, flatten_dict
from stillroom.common.storage import StoragePath
from stillroom.models.source import ModelSource
from stillroom.pipeline.inputs import Inputs
from stillroom.pipeline.recipe import Recipe
from stillroom.pipeline.stage_directory import MODULES_KEY, StageDirectory
from stillroom.pretrain.corpus.settings import CorpusSettings
from stillroom.tasks.settings import SPLITS
from stillroom.training.settings import TrainingSettings

type Fingerprint = dict[str, Any]

EARLIER_STUDENT_KEY = "the earlier student"
"""Present if the student of an update continues that of the earlier run."""
type StageLocator = Callable[[StageDirectory], StageDirectory]
"""Maps a stage's directory under `output` to the one that the stage uses."""


def build_stage_directories(
    recipe: Recipe, inputs: Inputs, output: StoragePath, locate_stage: StageLocator | None = None
) -> dict[str, StageDirectory]:
    """Return the directory under `output` of each stage of `recipe`, in order, with its fingerprint.

    A fingerprint holds the stage's settings, the identities of its `inputs` and those of earlier stages. It never
    depends on a later stage. `locate_stage` may move a directory elsewhere.
    """
    directories: dict[str, StageDirectory] = {}

    def add_directory(name: str, section: str, fingerprint: Fingerprint) -> str:
        directory = StageDirectory(output / name, fingerprint, section)
        directories[name] = locate_stage(directory) if locate_stage else directory
        return directories[name].identity

    shared: Fingerprint = {"seed": recipe.seed}
    tokenizer = _describe_tokenizer(recipe, inputs)
    if recipe.corpus:
        shared["the corpus"] = add_directory("corpus", "corpus", _describe_corpus(recipe.corpus, inputs) | tokenizer)
    else:
        shared |= tokenizer

    teacher = _describe_initial_model(recipe, inputs)
    if recipe.pretrain:
        pretrain = _describe_settings(recipe.pretrain, "pretrain")
        if recipe.pretrain.generator and inputs.generator:
            pretrain["pretrain.generator"] = inputs.generator.get_identity()
        teacher = {"the teacher": add_directory("pretrain", "pretrain", shared | teacher | pretrain)}
    if recipe.task:
        task = _describe_settings(recipe.task, "task", *SPLITS) | _describe_files(inputs.task_files)
        if inputs.earlier_run:
            task |= inputs.earlier_run.describe_lineage()
        teacher = {"the teacher": add_directory("finetune", "task", shared | teacher | task)}
        if recipe.pretrain and inputs.model:
            add_directory("baseline-unadapted", "task", teacher | _describe_model(inputs.model))
            directories["finetune"] = directories.pop("finetune")  # it runs later, and chooses between the two

    final_model = teacher
    if recipe.distill:
        distill = _describe_settings(recipe.distill, "distill")
        if inputs.student_start:
            key = "distill.student" if isinstance(recipe.distill.student, str) else "distill.student.start"
            distill[key] = inputs.student_start.get_identity()
        if inputs.earlier_run and (student := inputs.earlier_run.find_continued_student(distill)):
            distill[EARLIER_STUDENT_KEY] = student.identity
        final_model = {"the student": add_directory("distill", "distill", shared | teacher | distill)}
    if recipe.export:
        add_directory("export", "export", final_model | _describe_settings(recipe.export, "export"))

    if recipe.report.baselines and recipe.distill:
        add_directory("baseline-untaught", "task", final_model)
    if inputs.small_model:
        add_directory("baseline-small", "task", teacher | _describe_model(inputs.small_model))
    return directories


def _describe_settings(settings: Settings, section: str, *excluded_keys: str) -> Fingerprint:
    excluded = {*excluded_keys, *TrainingSettings.BOOKKEEPING_KEYS}
    return flatten_dict(settings.model_dump(mode="json", exclude_defaults=True, exclude=excluded), section)


def _describe_files(identities: dict[str, str]) -> Fingerprint:
    """Files are identified by their contents, so that a run can be moved or submitted from another machine."""
    return {f"the file {name}": identity for name, identity in identities.items()}


def _describe_corpus(settings: CorpusSettings, inputs: Inputs) -> Fingerprint:
    values = _describe_settings(settings, "corpus") | {"corpus.max_length": inputs.max_length}
    return {key: value for key, value in values.items() if not key.endswith(".files")} | _describe_files(inputs.files)


def _describe_tokenizer(recipe: Recipe, inputs: Inputs) -> Fingerprint:
    identity = inputs.tokenizer.get_identity(include_weights=False) if inputs.tokenizer else None
    fingerprint: Fingerprint = {"the tokenizer": identity or inputs.dimensions.model_type}
    if inputs.dimensions.causal:
        fingerprint["model.causal"] = True
    if recipe.vocabulary is not None:
        fingerprint |= {"vocabulary": "present", **_describe_settings(recipe.vocabulary, "vocabulary")}
    return fingerprint


def _describe_model(model: ModelSource) -> Fingerprint:
    modules_identity = model.get_modules_identity()
    return {"model": model.get_identity()} | ({MODULES_KEY: modules_identity} if modules_identity else {})


def _describe_initial_model(recipe: Recipe, inputs: Inputs) -> Fingerprint:
    if isinstance(recipe.model, str):
        return _describe_model(inputs.model) if inputs.model else {"model": None}
    return _describe_settings(recipe.model, "model", "tokenizer")
