"""Recipe settings for a model's size, and for a model that is trained from scratch."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from stillroom.common.settings import Settings
from stillroom.models.architectures import ARCHITECTURES, get_architecture

if TYPE_CHECKING:
    ScratchArchitectureName = str
else:
    ScratchArchitectureName = Literal[*(name for name, spec in ARCHITECTURES.items() if spec.can_train_from_scratch)]


class SizeSettings(Settings):
    """The sizes of a transformer."""

    layers: PositiveInt | None = Field(None, le=256)
    """Transformer layers."""
    hidden: PositiveInt | None = Field(None, le=32768)
    """Width of the hidden states."""
    heads: PositiveInt | None = None
    """Attention heads. It must divide `hidden`."""
    intermediate: PositiveInt | None = None
    """Neurons in each feed-forward block."""

    @model_validator(mode="after")
    def _check_head_count(self) -> Self:
        if self.hidden and self.heads and self.hidden % self.heads:
            raise ValueError(f"{self.heads} heads do not divide a hidden size of {self.hidden}")
        return self


class ScratchSettings(SizeSettings):
    """Omitted sizes are derived from the size of the corpus."""

    architecture: ScratchArchitectureName = "modernbert"
    """The model architecture."""
    causal: bool | None = None
    """Predict the next token instead of masked tokens. Always true for GPT-2; optional for a Reformer."""
    tokenizer: str | None = None
    """A Hub name or directory. Without it, a tokenizer is trained on the corpus."""

    @model_validator(mode="after")
    def _check_causal_mode(self) -> Self:
        if self.is_causal not in get_architecture(self.architecture).causal_modes:
            raise ValueError(f"{self.architecture} is {'never' if self.causal else 'always'} causal")
        return self

    @property
    def is_causal(self) -> bool:
        """`causal`, or the architecture's default if it is omitted."""
        return get_architecture(self.architecture).causal_modes[0] if self.causal is None else self.causal
