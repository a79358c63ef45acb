"""Decides whether a recipe's pretraining is contrastive."""

from stillroom.common.errors import UserError
from stillroom.models.source import ModelSource
from stillroom.pipeline.inputs import Inputs
from stillroom.pipeline.recipe import Recipe
from stillroom.pipeline.stage_directory import StageDirectory
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.config_io import read_task_config
from stillroom.tasks.sentence_transformers_io import list_modules

MASKING_KEYS = ("mask_rate", "whole_words", "pairs", "generator")


def is_contrastive_pretraining(recipe: Recipe, inputs: Inputs, directory: StageDirectory) -> bool:
    """Return whether the `pretrain` section of `recipe`, whose stage writes `directory`, is contrastive.

    By default it is for a sentence-transformers model in `inputs`, unless a setting or a student needs masked tokens.
    A stage that has begun keeps its objective.
    """
    settings = recipe.pretrain
    if settings is None:
        return False
    masking_keys = [key for key in MASKING_KEYS if getattr(settings, key)]
    has_language_model_student = bool(recipe.distill and not recipe.task)
    if directory.is_current:
        is_contrastive = was_contrastive(directory)
    elif settings.objective:
        is_contrastive = settings.objective == "contrastive"
    else:
        return not (masking_keys or has_language_model_student) and read_encoder_config(inputs.model) is not None
    if not is_contrastive:
        return False
    if inputs.model is None or inputs.dimensions.causal:
        raise UserError("pretrain.objective is contrastive, so `model` must name a pretrained encoder")
    if masking_keys:
        raise UserError(f"pretrain.{masking_keys[0]} has no effect with the contrastive objective")
    if has_language_model_student:
        raise UserError(
            "`distill` without a `task` needs a masked language model, but pretraining is contrastive. "
            "Add a task (`kind: embed` needs no labels), or set pretrain.objective: mlm"
        )
    return True


def was_contrastive(directory: StageDirectory) -> bool:
    """Return whether the pretraining stage in `directory` has begun with the contrastive objective."""
    stored = directory.stored_fingerprint
    return stored is not None and stored["resolved"].get("objective") == "contrastive"


def read_encoder_config(model: ModelSource | None) -> TaskConfig | None:
    """Return the task of `model` if it is a sentence-transformers encoder whose modules are all supported."""
    if model is None:
        return None
    with model.open_directory() as directory:
        try:
            return read_task_config(directory, model.name) if len(list_modules(directory)) > 1 else None
        except UserError:
            return None
