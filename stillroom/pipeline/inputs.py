"""Finds and validates everything that a recipe reads, before anything is written or started."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import filterfalse
from typing import Self

from stillroom.common.errors import UserError
from stillroom.common.run_layout import OUTPUT_MARKER
from stillroom.common.storage import StoragePath
from stillroom.data.input_identity import compute_file_identity
from stillroom.data.readers.discovery import find_files, find_source_files
from stillroom.data.readers.hub import is_hub_dataset
from stillroom.data.readers.input_file import EncodingError
from stillroom.distill.settings import DistillSettings, StudentSettings
from stillroom.distill.student import (
    resolve_relation_heads,
    resolve_student_dimensions,
    validate_student_vocabulary,
    validate_teacher_head,
)
from stillroom.inference.bundle import is_bundle
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.settings import ScratchSettings
from stillroom.models.source import ModelSource
from stillroom.pipeline.capability_checks import check_capabilities, check_exportable
from stillroom.pipeline.earlier_run import EarlierRun
from stillroom.pipeline.recipe import Recipe
from stillroom.pipeline.stage_directory import MANIFEST_FILE, StageDirectory
from stillroom.pretrain.corpus.inputs import check_inputs, compute_corpus_identities
from stillroom.pretrain.objectives.defaults import resolve_scratch_dimensions, uses_token_detection
from stillroom.pretrain.objectives.detection_workload import find_generator
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.config_io import read_matching_task_config
from stillroom.tasks.settings import TaskSettings
from stillroom.tasks.types import get_task_class

DEFAULT_MAX_LENGTH = 512
STAGES_WITH_HUB_MODELS = ("corpus", "pretrain", "fold-1-finetune", "finetune", "distill", "baseline-small")


@dataclass(frozen=True)
class Inputs:
    """The files and models of a recipe, and the limits that follow from them."""

    names: list[str]
    """Every file pattern, directory and Hub name, as the recipe spells it."""
    files: dict[str, str]
    """The identity of each corpus file."""
    task_files: dict[str, str]
    """The identity of each task split's files."""
    initial_model: ModelSource | ScratchSettings
    tokenizer: ModelSource | None
    """None if a tokenizer is to be trained."""
    student: StudentSettings | ModelSource
    student_start: ModelSource | None
    """The model that the student is or is pruned from, unless that is the teacher."""
    small_model: ModelSource | None
    generator: ModelSource | None
    """The pretrained generator for replaced-token detection, if there is one."""
    dimensions: ModelDimensions
    """Of `initial_model`. From scratch, the sizes that the recipe leaves unset are provisional."""
    max_length: int
    task_max_length: int
    existing_task: TaskConfig | None
    """The task that `model` was already trained for, if it is of the recipe's task type."""
    earlier_run: EarlierRun | None
    """The run that `update_from` names. `initial_model` is its teacher."""

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        """Find and validate the inputs of `recipe`."""
        find_model, task, lengths = _make_model_finder(recipe), recipe.task, _get_requested_lengths(recipe)
        _check_output_is_separate(recipe)
        files = _identify_corpus_files(recipe)
        task_files = compute_task_identities(task) if task else {}

        initial_model: ModelSource | ScratchSettings
        tokenizer: ModelSource | None
        if isinstance(recipe.model, str):
            initial_model = tokenizer = find_model(recipe.model)
        else:
            initial_model = recipe.model
            tokenizer = find_model(recipe.model.tokenizer) if recipe.model.tokenizer else None
        dimensions = _get_checked_dimensions(recipe, initial_model, lengths)
        if recipe.vocabulary and tokenizer:
            recipe.vocabulary.reject_training_keys(tokenizer.name)
        check_capabilities(recipe, dimensions)
        existing_task = None
        if task and isinstance(initial_model, ModelSource):
            existing_task = _read_existing_task(initial_model, task)

        generator = None
        if (
            recipe.pretrain
            and isinstance(initial_model, ModelSource)
            and uses_token_detection(recipe.pretrain, dimensions)
        ):
            generator = find_generator(recipe.pretrain.generator, initial_model, find_model)

        student, student_start = _find_student(recipe.distill, find_model)
        task_length_limits = [(existing_task or dimensions).max_length]
        if student_start:
            task_length_limits.append(ModelDimensions.from_source(student_start).max_length)
        if task:
            task_length_limits.append(get_task_class(task.kind).default_max_length)
        inputs = cls(
            names=recipe.list_input_names(),
            files=files,
            task_files=task_files,
            initial_model=initial_model,
            tokenizer=tokenizer,
            student=student,
            student_start=student_start,
            small_model=find_model(recipe.report.small_model) if recipe.report.baselines else None,
            generator=generator,
            dimensions=dimensions,
            max_length=lengths.get("corpus", min(DEFAULT_MAX_LENGTH, dimensions.max_length)),
            task_max_length=lengths.get("task", min(task_length_limits)),
            existing_task=existing_task,
            earlier_run=EarlierRun.from_recipe(recipe),
        )
        if recipe.distill:
            inputs._check_student(recipe, recipe.distill)
        if recipe.export and (exported_source := student_start or inputs.model):
            check_exportable(exported_source)
        return inputs

    @property
    def model(self) -> ModelSource | None:
        """The recipe's pretrained model, or None if the model is trained from scratch."""
        return self.initial_model if isinstance(self.initial_model, ModelSource) else None

    def _check_student(self, recipe: Recipe, settings: DistillSettings) -> None:
        start_dimensions = None
        if self.student_start:
            start_dimensions = ModelDimensions.from_source(self.student_start)
            lengths = {"task": self.task_max_length} if recipe.task else {"corpus": self.max_length}
            _check_lengths(lengths, start_dimensions, self.student_start.name)
            if not recipe.task:
                validate_student_vocabulary(self.student_start, self.tokenizer)
        # Unset sizes depend on the corpus. In that case the student is validated after the corpus has been built.
        if isinstance(self.initial_model, ModelSource) or (self.initial_model.layers and self.initial_model.hidden):
            student_dimensions = resolve_student_dimensions(
                self.student, self.dimensions, start=start_dimensions, has_task=bool(recipe.task)
            )
            resolve_relation_heads(settings, student_dimensions, self.dimensions)
        if (
            self.model
            and not (recipe.pretrain or recipe.task)
            and settings.losses.logits
            and not self.dimensions.is_discriminator
        ):
            validate_teacher_head(self.model)


def _make_model_finder(recipe: Recipe) -> Callable[[str], ModelSource]:
    """Return a function that resolves a model name, pinned to the Hub commit with which the run began."""
    output = StoragePath.parse(recipe.output)
    fingerprints = [StageDirectory(output / name, {}, name).stored_fingerprint for name in STAGES_WITH_HUB_MODELS]
    stored_identities = [value for fingerprint in filter(None, fingerprints) for value in fingerprint["given"].values()]
    return lambda name: _require_trainable_model(ModelSource.from_name(name, stored_identities), name)


def _require_trainable_model(source: ModelSource, name: str) -> ModelSource:
    """Return `source`, unless it is a run's whole output or a bundle."""
    path = StoragePath.parse(source.name)
    if source.revision is None and (path / OUTPUT_MARKER).exists():
        raise UserError(
            f"{name} is the output of a run, not a model. To continue that run, set `update_from: {name}`; "
            f"to use only one of its models, name a directory such as {name.rstrip('/')}/finetune/model"
        )
    with source.open_directory() as directory:
        if is_bundle(directory):
            run = path.parent if source.revision is None and (path.parent / OUTPUT_MARKER).exists() else "RUN"
            raise UserError(
                f"{name} is a bundle, which has an ONNX graph and no weights to train. To continue the run that "
                f"exported it, set `update_from: {run}`; to use only its teacher, name {run}/finetune/model"
            )
    return source


def _find_student(
    settings: DistillSettings | None, find_model: Callable[[str], ModelSource]
) -> tuple[StudentSettings | ModelSource, ModelSource | None]:
    """Return the values of `Inputs.student` and `Inputs.student_start`."""
    student = settings.student if settings else StudentSettings()
    if isinstance(student, str):
        source = find_model(student)
        return source, source
    return student, find_model(student.start_model_name) if student.start_model_name else None


def _get_checked_dimensions(
    recipe: Recipe, model: ModelSource | ScratchSettings, lengths: dict[str, int]
) -> ModelDimensions:
    if isinstance(model, ScratchSettings):
        dimensions = resolve_scratch_dimensions(model, 0, 0, lengths.get("corpus", DEFAULT_MAX_LENGTH))
        if recipe.pretrain:
            _check_lengths(lengths, dimensions, "the model from scratch")
        return dimensions
    dimensions = ModelDimensions.from_source(model)
    if recipe.pretrain and recipe.pretrain.extend_positions:
        dimensions = replace(dimensions, max_length=max(dimensions.max_length, lengths.get("corpus", 0)))
    can_extend_positions = bool(dimensions.architecture.position_embeddings_path)
    _check_lengths(lengths, dimensions, str(recipe.model), can_extend_positions)
    return dimensions


def compute_task_identities(task: TaskSettings) -> dict[str, str]:
    """Return the identity of the files of each split of `task`."""
    return {
        f"of task.{split}": " ".join(compute_file_identity(file) for file in find_source_files(source).files)
        for split, source in task.get_sources().items()
    }


def _read_existing_task(model: ModelSource, task: TaskSettings) -> TaskConfig | None:
    with model.open_directory() as directory:
        return read_matching_task_config(directory, model.name, task)


def _identify_corpus_files(recipe: Recipe) -> dict[str, str]:
    if not recipe.corpus:
        return {}
    try:
        return check_inputs(recipe.corpus)
    except EncodingError:
        # A finished corpus is not read again, and setting `encoding` would change its fingerprint.
        if not (StoragePath.parse(recipe.output) / "corpus" / MANIFEST_FILE).exists():
            raise
        return compute_corpus_identities(recipe.corpus)


def _check_output_is_separate(recipe: Recipe) -> None:
    """Reject a pattern rooted at the output, which would read the run's results, or one that matches files in it."""
    output = StoragePath.parse(recipe.output)
    has_user_files = bool(output.list_children()) and not (output / OUTPUT_MARKER).exists()
    for source in recipe.list_sources():
        for pattern in filterfalse(is_hub_dataset, source.files):
            pattern_root = StoragePath.parse(re.sub(r"(^|/)(\*|\*\*.*)$", r"\1", pattern) or ".")
            files = []
            if has_user_files and not pattern_root.uri.startswith(f"{output}/"):
                files = find_files(pattern, source.format is not None).files
            if pattern_root == output or any(file.location.uri.startswith(f"{output}/") for file in files):
                raise UserError(f"The text in {pattern} and `output` share a directory. Set a separate `output`.")


def _get_requested_lengths(recipe: Recipe) -> dict[str, int]:
    sections = {"corpus": recipe.corpus, "task": recipe.task}
    return {name: section.max_length for name, section in sections.items() if section and section.max_length}


def _check_lengths(
    lengths: dict[str, int], dimensions: ModelDimensions, model_name: str, can_extend_positions: bool = False
) -> None:
    for section, length in lengths.items():
        if length > dimensions.max_length:
            message = (
                f"{section}.max_length is {length}, but {model_name} takes at most {dimensions.max_length} tokens."
            )
            if can_extend_positions and section == "corpus":
                message += " To train more positions, set pretrain.extend_positions: true"
            raise UserError(message)
