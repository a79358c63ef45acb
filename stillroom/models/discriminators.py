"""The models and embeddings of replaced-token detection."""

from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from transformers import DebertaV2Config, DebertaV2Model, DebertaV2PreTrainedModel, PreTrainedModel
from transformers.activations import ACT2FN

SHARED_EMBEDDING_NAMES = ("word_embeddings", "position_embeddings")


class _DebertaDetectionHead(nn.Module):
    """Has the weight names of the head in the published DeBERTa-v3 checkpoints, which transformers ignores."""

    def __init__(self, config: DebertaV2Config) -> None:
        super().__init__()
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.activation = ACT2FN[config.hidden_act]
        self.classifier = nn.Linear(config.hidden_size, 1)

    def forward(self, hidden_states: Tensor, first_token_states: Tensor) -> Tensor:
        features = self.activation(self.dense(self.LayerNorm(hidden_states + first_token_states)))
        return cast(Tensor, self.classifier(features).squeeze(-1))


class DebertaDiscriminatorModel(DebertaV2PreTrainedModel):
    """A DeBERTa with a detection head. transformers loads its files as a `DebertaV2Model`, or with any task's head."""

    def __init__(self, config: DebertaV2Config) -> None:
        super().__init__(config)
        self.deberta = DebertaV2Model(config)
        self.mask_predictions = _DebertaDetectionHead(config)
        self.post_init()  # type: ignore[no-untyped-call]

    @classmethod
    def from_config(cls, config: DebertaV2Config, dtype: torch.dtype) -> Self:
        """Create a model with `config` and `dtype`, as transformers' auto classes do."""
        config.dtype = dtype
        return cls(config)

    def save_pretrained(self, directory: Any) -> None:  # type: ignore[override]
        """Write the model to `directory`, under the name of a class that transformers has."""
        super().save_pretrained(directory)
        self.config.architectures = [DebertaV2Model.__name__]
        self.config.save_pretrained(directory)


def compute_detection_logits(discriminator: PreTrainedModel, hidden_states: Tensor, first_rows: Tensor) -> Tensor:
    """Return, for each row of `hidden_states`, the logit with which `discriminator` takes its token for replaced.

    `first_rows` gives each token the row of the first token of its sequence.
    """
    if isinstance(discriminator, DebertaDiscriminatorModel):
        return cast(Tensor, discriminator.mask_predictions(hidden_states, hidden_states.index_select(0, first_rows)))
    return cast(Tensor, discriminator.get_submodule("discriminator_predictions")(hidden_states))


class DisentangledEmbedding(nn.Embedding):
    """Adds `weight` to a generator's embeddings, to which it passes no gradient (arXiv 2111.09543, section 3.3)."""

    get_shared_embedding: Callable[[], nn.Module]
    """A closure, so that the generator's table does not become a parameter of the discriminator."""

    def forward(self, input: Tensor) -> Tensor:
        """Return the sum of both tables' rows at the ids in `input`."""
        with torch.no_grad():
            shared_rows: Tensor = self.get_shared_embedding()(input)  # ZeRO-3 gathers a table only in its own call.
        return shared_rows + super().forward(input)


def list_shared_embeddings(discriminator: PreTrainedModel, generator: PreTrainedModel) -> list[tuple[Any, Any]]:
    """Return the embedding modules of `discriminator` that have a counterpart in `generator`, each with that one."""
    pairs = [
        (getattr(discriminator.base_model.embeddings, name), getattr(generator.base_model.embeddings, name))
        for name in SHARED_EMBEDDING_NAMES
    ]
    return [pair for pair in pairs if None not in pair]


def disentangle_embeddings(discriminator: PreTrainedModel, generator: PreTrainedModel) -> None:
    """Store the embeddings of `discriminator` as differences from those of `generator`. Its outputs do not change."""
    for embedding, shared_embedding in list_shared_embeddings(discriminator, generator):
        embedding.weight.data -= shared_embedding.weight.data
        embedding.__class__ = DisentangledEmbedding
        embedding.get_shared_embedding = lambda module=shared_embedding: module
