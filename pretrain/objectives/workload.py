"""The picklable description of a pretraining job. The driver imports this module, so torch is imported lazily."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stillroom.common.node_cache import open_local_copy
from stillroom.common.resource_estimate import ModelResourceEstimate
from stillroom.common.storage import StoragePath
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.source import ModelSource
from stillroom.pretrain.batching.masked_batches import MaskedBatches
from stillroom.pretrain.batching.shards import ShardIndex
from stillroom.pretrain.objectives.config import MlmConfig, PretrainConfig

if TYPE_CHECKING:
    from stillroom.training.objective import BuildContext, Objective


@dataclass(frozen=True)
class MlmDataSpec:
    """A corpus, and how it is batched and masked."""

    corpus: StoragePath
    config: MlmConfig
    seed: int
    batch_tokens: int
    max_sequence_length: int
    typical_length: float
    """The token-weighted mean sequence length."""

    @classmethod
    def from_corpus(cls, corpus: StoragePath, index: ShardIndex, config: MlmConfig, seed: int) -> "MlmDataSpec":
        """Describe the `corpus` directory with shards `index`, batched and masked according to `config` and `seed`."""
        return cls(
            corpus, config, seed, config.batch_tokens, index.max_sequence_length, index.token_weighted_mean_length
        )

    @property
    def predicted_fraction(self) -> float:
        """The fraction of tokens that are predicted: the mask rate, or 1 for a decoder."""
        return self.config.mask_rate or 1

    @property
    def pairs(self) -> str | None:
        """The sentence-pair objective, if any."""
        if isinstance(self.config, PretrainConfig) and self.config.pairs:
            return self.config.pairs
        return None

    @property
    def tokenizer(self) -> StoragePath:
        """The corpus's tokenizer directory."""
        return self.corpus / "tokenizer"

    def build_batch_source(self) -> MaskedBatches:
        """Open the corpus's shards for training and evaluation."""
        return MaskedBatches(
            self.corpus,
            seed=self.seed,
            batch_tokens=self.batch_tokens,
            mask_rate=self.config.mask_rate or None,
            whole_words=self.config.whole_words,
            eval_tokens=self.config.eval_tokens,
            pairs=self.pairs,
        )


@dataclass(frozen=True)
class PretrainWorkload:
    """Pretrains `source` on `data`, or a new model of `dimensions` if `source` is None."""

    data: MlmDataSpec
    source: ModelSource | None
    dimensions: ModelDimensions

    @property
    def resource_estimate(self) -> ModelResourceEstimate:
        """The model's memory and compute requirements on this data."""
        return self.dimensions.estimate_resources(self.data.predicted_fraction, self.data.typical_length)

    @property
    def dropout(self) -> float | None:
        """The rate that replaces the model's dropout rates, if any. A new model has no dropout by default."""
        dropout = self.data.config.dropout_override
        return 0.0 if dropout is None and self.source is None else dropout

    def build_objective(self, context: "BuildContext") -> "Objective[Any]":
        """Create the initial model and its objective for the worker that `context` describes."""
        from transformers import AutoModelForPreTraining

        from stillroom.models.model_io import build_config
        from stillroom.pretrain.objectives.head_warmup import train_head_alone
        from stillroom.pretrain.objectives.initialization import create_initial_model
        from stillroom.pretrain.objectives.language_modeling import LanguageModelingObjective
        from stillroom.pretrain.objectives.sentence_pairs import SentencePairObjective

        auto_model_class = AutoModelForPreTraining if self.data.pairs else None
        head_name = ("sentence-pair head or no " if self.data.pairs else "") + "masked-language-model head"
        with open_local_copy(self.data.tokenizer) as tokenizer_directory:
            config = build_config(self.source, self.dimensions, tokenizer_directory, self.dropout)
            model, has_new_head = create_initial_model(
                self.source, config, tokenizer_directory, context, auto_model_class, head_name
            )
        objective_class = SentencePairObjective if self.data.pairs else LanguageModelingObjective
        objective = objective_class(model, self.data.tokenizer, context)
        if has_new_head and not self.data.pairs:  # with pairs, the masked-language-model head may be a trained one
            train_head_alone(objective, model, self.data.build_batch_source(), self.data.config, context)
        return objective
