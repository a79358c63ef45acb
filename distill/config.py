"""The resolved configuration of distillation, with and without a task."""

from typing import Any, Literal

from stillroom.distill.settings import LossSettings
from stillroom.pretrain.objectives.config import MlmConfig
from stillroom.training.config import TrainingConfig


class DistillConfig(MlmConfig):
    """`DistillSettings` with the defaults applied, for a language model."""

    losses: LossSettings
    temperature: float
    relation_heads: int = 0
    """0 if the `relations` loss is disabled."""


class TaskDistillConfig(TrainingConfig):
    """`DistillSettings` with the defaults applied, for a task model."""

    losses: LossSettings
    temperature: float
    vocabulary: int | Literal["all"]
    shared_space: bool = False
    student: str | dict[str, Any]
    """The recipe's value, with the defaults of the version that began the stage."""
    plan: dict[str, Any] = {}
    """The dimensions and the source that a search chose for the student. It has no recipe key."""
