"""The `distill:` section of a recipe."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from stillroom.common.settings import NAME_OR_SECTION, Name, Section, Settings, flatten_dict
from stillroom.models.settings import SizeSettings
from stillroom.pretrain.objectives.settings import MlmSettings

MLM_ONLY_KEYS = ("mask_rate", "whole_words", "eval_tokens", "relation_heads", "losses.relations", "losses.mlm")
TASK_ONLY_KEYS = (
    "augment",
    "unlabelled",
    "spread",
    "vocabulary",
    "shared_space",
    "losses.labels",
    "student.active_heads",
    "student.retention",
)
SMALL_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class StudentSettings(SizeSettings):
    """Dimensions, a speedup or a quality floor. With none, [the default](distillation.md#the-student) applies."""

    active_heads: PositiveInt | None = None
    """With a task: how many of `heads` each layer retains. Default: all."""
    speedup: float | None = Field(None, gt=1)
    """The target speedup over the teacher on one text, from which the dimensions are derived."""
    retention: float | None = Field(None, gt=0, le=1)
    """With a task: the fraction of the teacher's validation score to keep, with the fastest student that does."""
    start: str = Field("auto", min_length=1)
    """The initial weights: the pruned `teacher`, `random` or, with a task, another model's Hub name or directory.
    `auto` is the teacher, or all-MiniLM-L6-v2 where that suits a task's student better."""
    keep: Literal["important", "first"] = "important"
    """Which layers pruning retains: those that change the hidden states most, or the lowest."""

    @model_validator(mode="after")
    def _validate_single_target(self) -> Self:
        if sum(map(bool, (self.speedup, self.retention, self.has_dimensions))) > 1:
            raise ValueError("give `speedup` or `retention` or explicit dimensions, not several")
        return self

    @property
    def has_dimensions(self) -> bool:
        """Whether any dimension is set explicitly."""
        return any(getattr(self, size) for size in (*SizeSettings.model_fields, "active_heads"))

    @property
    def start_model_name(self) -> str | None:
        """`start`, if it names a model."""
        return None if self.start in ("auto", "teacher", "random") else self.start


class LossSettings(Settings):
    """The weight of each term. Omitted weights keep their defaults; 0 disables a term."""

    logits: NonNegativeFloat = 1.0
    """KL divergence from the teacher's predictions."""
    hidden: NonNegativeFloat = 1.0
    """Squared error of the last hidden states, normalised, through a learned projection."""
    relations: NonNegativeFloat = 0.0
    """MiniLMv2's query, key and value relations in the last layer. Not with a task."""
    mlm: NonNegativeFloat = 0.5
    """Cross-entropy with the true tokens. Not with a task."""
    labels: NonNegativeFloat = 0.2
    """The supervised task loss on the labelled examples."""

    @model_validator(mode="after")
    def _validate_nonzero_weight(self) -> Self:
        if not any(self.model_dump(exclude={"labels"}).values()):
            raise ValueError("every weight is 0, so there is nothing to learn from")
        return self


class DistillSettings(MlmSettings):
    """Settings of the distillation stage."""

    student: Annotated[Name | Section[StudentSettings], NAME_OR_SECTION] = StudentSettings()
    """Dimensions, or the Hub name or directory of a smaller model. Without a task it needs the teacher's vocabulary."""
    schedule: Literal["wsd", "linear", "cosine"] | None = None  # type: ignore[assignment]
    """The schedule after warmup. Default: `wsd`, which lets you lengthen a run later; with a task `linear`."""
    losses: LossSettings = LossSettings()
    """The weights of the loss terms."""
    temperature: PositiveFloat | None = None
    """Softens both models' predictions in the `logits` loss. Default: 1; with a task 2."""
    relation_heads: PositiveInt | None = None
    """For the `relations` loss; it must divide both hidden sizes. Default: the largest that does, up to 48."""
    seed: NonNegativeInt | None = Field(None, lt=1 << 63)
    """Overrides the recipe's `seed` for this stage."""
    augment: int | None = Field(None, ge=0, le=1000)
    """With a task: how many augmented copies of each text the teacher labels. Default: fewer for more text."""
    unlabelled: NonNegativeInt | None = None
    """With a task: the maximum number of unlabelled texts. Default: 100 MB; `tag`, `answer` 20 MB."""
    spread: bool = True
    """With few labels and more unlabelled text: correct the teacher's labels by label propagation."""
    vocabulary: NonNegativeInt | Literal["all"] | None = None
    """With a task: how many common tokens to keep besides those used. Default: 6,000; `tag` and `answer` all."""
    shared_space: bool | None = None
    """For `embed`: make the student's vectors match the teacher's. Default: if it keeps the teacher's hidden size."""

    @property
    def has_quality_floor(self) -> bool:
        """Whether a task's student is chosen by its validation score, because neither its size nor its speed is set."""
        return isinstance(self.student, StudentSettings) and not (self.student.speedup or self.student.has_dimensions)

    def validate_applicable_keys(self, has_task: bool) -> None:
        """Raise ValueError for a key that is set but has no effect, given whether the recipe `has_task`."""
        explicit_keys = flatten_dict(self.model_dump(exclude_defaults=True), "distill")
        inapplicable_keys = list(MLM_ONLY_KEYS if has_task else TASK_ONLY_KEYS)
        if not has_task and isinstance(self.student, StudentSettings) and self.student.start_model_name:
            inapplicable_keys.append("student.start")
        for key in inapplicable_keys:
            if f"distill.{key}" in explicit_keys:
                raise ValueError(f"distill.{key} has no effect {'with' if has_task else 'without'} a `task`")


class ReportSettings(Settings):
    """Settings of the report stage."""

    examples: list[Annotated[str, Field(pattern=r"\[MASK\]", max_length=1000)]] = []
    """Texts with a `[MASK]` to fill in; for a decoder, at the end. Default: a few from the held-out documents."""
    baselines: bool = False
    """Also fine-tune the student with no teacher and `small_model`, to compare with."""
    small_model: str = SMALL_MODEL
    """The Hub name or directory of the small model among the baselines."""
    precision: float = Field(0.95, gt=0, lt=1)
    """The target precision at which the report gives the fraction of inputs that can be handled automatically."""
