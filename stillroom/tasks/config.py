"""`TaskConfig`: what is needed, besides weights and a tokenizer, to build a model's inputs and decode its outputs."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from stillroom.tasks.settings import LabelType

CONFIG_KEY = "stillroom"
"""The key of config.json under which a `TaskConfig` is stored."""

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class ProjectionLayer(BaseModel):
    """A sentence-transformers module that follows pooling. Its input size is the previous layer's output size."""

    type: Literal["Dense", "LayerNorm", "Dropout", "Normalize"]
    out_features: int = 0
    bias: bool = True
    activation: Literal["Identity", "Tanh", "ReLU", "GELU", "Sigmoid"] = "Identity"
    dropout: float = 0.0


class EmbeddingConfig(BaseModel):
    """The parts of a sentence-transformers model other than its encoder and its pooling mode."""

    layers: list[ProjectionLayer] = []
    truncate_dim: int | None = None
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    include_prompt: bool = True
    """Whether the prompt's tokens take part in pooling."""
    do_lower_case: bool = False
    is_symmetric: bool = False
    """Whether both texts of a pair get the default prompt, instead of the query and document prompts."""


class TaskConfig(BaseModel):
    """The stored description of a task. An alias is the field's key in config.json and task.json."""

    model_config = ConfigDict(populate_by_name=True)

    kind: str
    variant: str | None = None
    """The name of a task type that specializes `kind`."""
    max_length: int
    tail_fraction: float = Field(default=0.0, ge=0, le=1)
    """The fraction of a truncated text's tokens that come from its end. The others come from its start."""
    labels: list[str] = []
    label_type: LabelType = "one"
    pooling: PoolingMode | list[PoolingMode] = "mean"
    """How token states are reduced to an embedding. The results of several modes are concatenated."""
    embedding: EmbeddingConfig = EmbeddingConfig()
    text: list[str] | None = None
    """The text columns of the training files."""
    pair: list[str] | None = None
    """The pair columns of the training files."""
    label_mean: float = Field(default=0.0, alias="center")
    label_std: float = Field(default=1.0, alias="spread")
    apply_sigmoid: bool = Field(default=False, alias="is_chance")
    """Whether the single output is a logit, as a cross-encoder's is, and is returned as a probability."""
    may_abstain: bool = False
    """Whether the model may predict that a question has no answer."""
    tags_tokens: bool = False
    """Whether spans may start and end inside a word."""
    mask_token: str | None = None

    @property
    def pooling_modes(self) -> tuple[PoolingMode, ...]:
        """`pooling` as a tuple."""
        return (self.pooling,) if isinstance(self.pooling, str) else tuple(self.pooling)

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, without `embedding` if that has only defaults."""
        excluded = {"embedding"} if self.embedding == EmbeddingConfig() else None
        return self.model_dump(by_alias=True, exclude=excluded)
