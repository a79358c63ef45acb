"""The `pretrain:` section of a recipe."""

from typing import Literal

from pydantic import Field, PositiveInt

from stillroom.training.settings import Fraction, TrainingSettings


class MlmSettings(TrainingSettings):
    """Settings shared by pretraining and language-model distillation."""

    mask_rate: float | None = Field(None, gt=0, lt=1)
    """The fraction of tokens to predict. Evaluation always masks 15%."""
    whole_words: bool = False
    """Mask all of a word's tokens or none."""
    dropout: Fraction | None = None
    """Every dropout rate of the model. Default: the model's rates; 0 from scratch."""
    eval_tokens: PositiveInt = 32768
    """The maximum number of held-out tokens that an evaluation reads from each source."""


class PretrainSettings(MlmSettings):
    """Settings of the pretraining stage."""

    objective: Literal["mlm", "rtd", "contrastive"] | None = None
    """Predict masked tokens, detect replaced ones, or match related texts. Default: [by model](adaptation.md)."""
    generator: str | None = Field(None, min_length=1)
    """For `rtd`: a masked language model's Hub name or directory. Default: the one trained with `model`, or new."""
    pairs: Literal["next", "order"] | None = None
    """For BERT: also predict whether a text's second half is the true `next` one, or the halves are in `order`."""
    extend_positions: bool = False
    """Let `corpus.max_length` go past the positions that `model` has learned."""
