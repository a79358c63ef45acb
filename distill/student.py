"""Resolve and validate the student's dimensions and settings before training starts."""

import math
from dataclasses import replace

from stillroom.common.errors import UserError
from stillroom.distill.config import DistillConfig
from stillroom.distill.settings import DistillSettings, StudentSettings
from stillroom.distill.speed import select_dimensions_for_speedup
from stillroom.models.architectures import PACKED_ARCHITECTURES, is_general_path, require_architecture
from stillroom.models.dimensions import ModelDimensions, check_head_count, choose_head_count
from stillroom.models.source import ModelSource
from stillroom.pretrain.batching.shards import ShardIndex
from stillroom.pretrain.objectives.defaults import derive_length_defaults

MAX_RELATION_HEADS = 48
SPEEDUP_MARGIN = 1.12
"""The latency model can overestimate a speedup by about 10%."""


def resolve_student_dimensions(
    student: StudentSettings | ModelSource,
    teacher: ModelDimensions,
    length: float = 64,
    start: ModelDimensions | None = None,
    has_task: bool = False,
) -> ModelDimensions:
    """Return the dimensions of `student`, or raise UserError if it cannot learn from `teacher`.

    `length` is the typical token count of a text, and `start` the model to prune; default: `teacher`. If the recipe
    `has_task`, a student without explicit dimensions is only validated here, and chosen by a search.
    """
    start = start or teacher
    if isinstance(student, ModelSource):
        dimensions = ModelDimensions.from_source(student)
    elif student.speedup and not has_task:
        speedup = student.speedup * SPEEDUP_MARGIN
        dimensions = select_dimensions_for_speedup(speedup, teacher, start, length, is_classifier=False)
    else:
        dimensions = _complete_dimensions(student, start)

    if not is_general_path(dimensions.model_type):
        require_architecture(dimensions.model_type, PACKED_ARCHITECTURES, "Distillation")
    elif not isinstance(student, ModelSource) and replace(dimensions, layers=start.layers) != start:
        raise UserError(
            f"A {start.model_type} student can only have fewer layers than its source: "
            "remove hidden, heads and intermediate from distill.student"
        )
    if dimensions.causal != teacher.causal:
        raise UserError("One of the teacher and the student is a decoder, and the other is not")
    if isinstance(student, ModelSource):
        _check_upper_bounds(dimensions, teacher, "the teacher", () if has_task else ("hidden",))
    else:
        source_name = "the teacher" if start == teacher else "distill.student.start"
        _check_upper_bounds(dimensions, start, source_name, ("layers", "hidden", "intermediate"))
    check_head_count(dimensions, "distill.student")
    if dimensions.active_heads and not dimensions.architecture.can_remove_heads:
        raise UserError(f"distill.student.active_heads: the heads of a {dimensions.model_type} model cannot be removed")
    if (dimensions.active_heads or 0) > dimensions.heads:
        raise UserError(
            f"distill.student.active_heads is {dimensions.active_heads}, but it has {dimensions.heads} heads"
        )
    return dimensions


def is_unpruned(student: ModelDimensions, source: ModelDimensions) -> bool:
    """Return whether `student` has all the layers, channels, heads and neurons of `source`."""
    return student.config_entries == source.config_entries and student.attention_width == source.attention_width


def _check_upper_bounds(
    student: ModelDimensions, source: ModelDimensions, source_name: str, fields: tuple[str, ...]
) -> None:
    for field in fields:
        size, max_size = getattr(student, field), getattr(source, field)
        if size > max_size:
            raise UserError(f"distill.student has {field} = {size}, more than {source_name}'s {max_size}")


def _complete_dimensions(student: StudentSettings, source: ModelDimensions) -> ModelDimensions:
    """Default to a third of `source`'s layers and, if `source` is the teacher, to half of its heads."""
    head_size = source.hidden // source.heads
    keeps_width = student.start_model_name or not source.architecture.is_packed
    default_hidden = source.hidden if keeps_width else max(source.heads // 2, 1) * head_size
    hidden = student.hidden or default_hidden
    return replace(
        source,
        layers=student.layers or math.ceil(source.layers / 3),
        hidden=hidden,
        heads=student.heads or choose_head_count(hidden, head_size, source.architecture.has_rotary_positions),
        active_heads=student.active_heads,
        intermediate=student.intermediate or math.ceil(source.intermediate * hidden / source.hidden),
    )


def resolve_relation_heads(settings: DistillSettings, student: ModelDimensions, teacher: ModelDimensions) -> int | None:
    """Return a head count that divides the hidden sizes of `student` and `teacher`; None if `settings` needs none."""
    if not settings.losses.relations:
        return None
    require_architecture(student.model_type, PACKED_ARCHITECTURES, "distill.losses.relations")
    divisor = math.gcd(student.hidden, teacher.hidden)
    if settings.relation_heads and divisor % settings.relation_heads:
        raise UserError(f"distill.relation_heads must divide both {student.hidden} and {teacher.hidden}")
    max_heads = max(1, min(MAX_RELATION_HEADS, student.hidden // 8))
    return settings.relation_heads or max(heads for heads in range(1, max_heads + 1) if divisor % heads == 0)


def resolve_distill_defaults(
    settings: DistillSettings, student: ModelDimensions, teacher: ModelDimensions, index: ShardIndex
) -> DistillConfig:
    """Resolve `settings` for distilling `teacher` into `student` on the corpus that `index` describes."""
    epochs = max(1, min(2e8 / index.epoch_tokens, 5))
    learning_rate = 1.8e-3 * math.sqrt(256 / student.hidden * 2 / max(student.layers, 2))
    if isinstance(settings.student, str):  # a lower rate preserves a named student's pretraining
        learning_rate /= 3
    defaults = derive_length_defaults(settings, "distill", index, epochs)
    defaults |= {"learning_rate": learning_rate, "temperature": 1.0, "schedule": "wsd"}
    if not student.causal:
        defaults["mask_rate"] = 0.3
    settings = settings.model_copy(update={"relation_heads": resolve_relation_heads(settings, student, teacher)})
    return DistillConfig.from_settings(settings, "distill", defaults)


def has_same_vocabulary(student: ModelSource, tokenizer: ModelSource | None) -> bool:
    """Return whether `student` maps tokens to the same ids as the teacher's `tokenizer`."""
    from transformers import AutoTokenizer

    def load_vocabulary(source: ModelSource) -> dict[str, int]:
        with source.open_directory() as directory:
            return dict(AutoTokenizer.from_pretrained(directory).get_vocab())

    return tokenizer is not None and load_vocabulary(student) == load_vocabulary(tokenizer)


def validate_student_vocabulary(student: ModelSource, tokenizer: ModelSource | None) -> None:
    """Raise UserError unless the language model `student` has the vocabulary of the teacher's `tokenizer`."""
    if not has_same_vocabulary(student, tokenizer):
        raise UserError(
            f"The student {student.name} has another vocabulary than the teacher. "
            "Name a model with the same tokenizer, set dimensions in distill.student, or add a `task`."
        )


def validate_teacher_head(teacher: ModelSource) -> None:
    """Raise UserError if `teacher` has no trained language-model head."""
    from stillroom.models.model_io import load_model, read_config

    _, has_head = load_model(teacher, read_config(teacher), tokenizer_directory=None)
    if not has_head:
        raise UserError(
            f"{teacher.name} has no masked-language-model head, so its logits are random. "
            "Add a `pretrain` section to train one, or set distill.losses.logits to 0."
        )
