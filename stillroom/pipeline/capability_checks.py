"""Rejects, before anything runs, a recipe that asks for something its model's architecture does not support."""

from stillroom.common.errors import UserError
from stillroom.models.architectures import (
    PACKED_ARCHITECTURES,
    TASK_ARCHITECTURES,
    TRACEABLE_MODEL_TYPES,
    is_general_path,
    require_architecture,
)
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.source import ModelSource
from stillroom.pipeline.recipe import Recipe
from stillroom.pretrain.objectives.defaults import uses_token_detection
from stillroom.tasks.types import get_pretraining_task_class, get_task_class


def check_capabilities(recipe: Recipe, dimensions: ModelDimensions) -> None:
    """Raise `UserError` if `recipe` needs a feature that a model of `dimensions` lacks."""
    model_type, pretrain = dimensions.model_type, recipe.pretrain
    if is_general_path(model_type):
        if pretrain or (recipe.distill and not recipe.task):
            get_pretraining_task_class(is_causal=False).check_architecture(model_type)
        if recipe.distill and recipe.distill.losses.relations:
            require_architecture(model_type, PACKED_ARCHITECTURES, "distill.losses.relations")
    else:
        if recipe.export:
            require_architecture(model_type, TASK_ARCHITECTURES, "Export")
        if recipe.distill:
            require_architecture(model_type, PACKED_ARCHITECTURES, "Distillation")
        if recipe.task and model_type not in TASK_ARCHITECTURES:
            raise UserError(
                f"A {model_type} model takes no `task`. Use an encoder, such as {', '.join(TASK_ARCHITECTURES)}"
            )
    if recipe.task:
        get_task_class(recipe.task.kind).check_architecture(model_type)
    if pretrain and pretrain.pairs and model_type != "bert":
        raise UserError(f"pretrain.pairs needs BERT's head for pairs, which {model_type} does not have")
    if pretrain and uses_token_detection(pretrain, dimensions):
        supported = [name for name, spec in PACKED_ARCHITECTURES.items() if spec.discriminator_class_path]
        require_architecture(model_type, supported, "Replaced-token detection")
    if (
        pretrain
        and pretrain.generator
        and (pretrain.objective not in (None, "rtd") or not isinstance(recipe.model, str))
    ):
        raise UserError("pretrain.generator is only for continuing a pretrained model with pretrain.objective: rtd")
    has_learned_positions = dimensions.architecture.position_embeddings_path and isinstance(recipe.model, str)
    if pretrain and pretrain.extend_positions and not has_learned_positions:
        raise UserError("pretrain.extend_positions is for a pretrained model with a table of positions, such as BERT")
    for section, settings in (("pretrain", pretrain), ("distill", recipe.distill)):
        if dimensions.causal and settings and (settings.mask_rate or settings.whole_words):
            raise UserError(f"A decoder masks nothing: remove {section}.mask_rate and {section}.whole_words")
    if recipe.vocabulary and recipe.vocabulary.kind == "kmer":
        if recipe.task and get_task_class(recipe.task.kind).output_level == "token":
            raise UserError("A span can start at any letter, but a k-mer cannot: use vocabulary.kind: characters")
        if any(settings and settings.whole_words for settings in (pretrain, recipe.distill)):
            raise UserError("A sequence of k-mers has no words: remove `whole_words`")
    zero_stage, max_zero_stage = recipe.compute.zero or 0, dimensions.estimate_resources(1, 1).max_zero_stage
    if zero_stage > max_zero_stage:
        raise UserError(f"compute.zero is {zero_stage}, but a {model_type} model takes {max_zero_stage} at most")


def check_exportable(source: ModelSource) -> None:
    """Raise `UserError` if `source` is on the general path and cannot be traced."""
    dimensions = ModelDimensions.from_source(source)
    if is_general_path(dimensions.model_type) and dimensions.model_type not in TRACEABLE_MODEL_TYPES:
        from stillroom.export.tracing import check_traceable

        check_traceable(source, dimensions)
