"""The language-modeling objective: predict the masked tokens, or each next token."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from stillroom.common.fast_path_config import FastPathConfig
from stillroom.common.node_cache import open_local_copy
from stillroom.common.storage import StoragePath
from stillroom.models.activation_checkpointing import enable_activation_checkpointing
from stillroom.models.batch import MaskedBatch
from stillroom.models.encoder import Encoder
from stillroom.models.model_io import get_language_model_class, log_dropout_rates, save_model
from stillroom.models.packing import to_device
from stillroom.models.vocabulary_loss import LogitScorer, compute_cross_entropy_
from stillroom.training.objective import BuildContext, Objective


def compute_loss_and_predictions(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the summed cross-entropy against `labels` and each row's top token. Overwrites `logits`."""
    predictions = logits.max(-1).indices
    return compute_cross_entropy_(logits, labels), predictions


def _score_training_chunk(logits: Tensor, labels: Tensor) -> Tensor:
    return compute_cross_entropy_(logits, labels)[None]


def _score_evaluation_chunk(logits: Tensor, labels: Tensor) -> Tensor:
    loss, predictions = compute_loss_and_predictions(logits, labels)
    return torch.stack([loss, (predictions == labels).sum()])


class LanguageModelingObjective(Objective[MaskedBatch]):
    """Trains `model` on cross-entropy at each batch's target positions, and saves it with `tokenizer_path`."""

    def __init__(self, model: PreTrainedModel, tokenizer_path: StoragePath, context: BuildContext) -> None:
        super().__init__()
        self.loss_weights = {"loss": 1.0}
        self.device = context.device
        self._tokenizer_path = tokenizer_path
        if context.activation_checkpointing:
            enable_activation_checkpointing(model)
        log_dropout_rates(model.config)
        self.encoder = Encoder.from_model(model, context.device)
        self.encoder.can_split_batches = context.zero_stage < 3

    def _get_token_term_names(self) -> list[str]:
        """Return the names of the scorer's sums in the current mode."""
        return ["loss"] if self.training else ["loss", "accuracy"]

    def count_loss_items(self, batch: MaskedBatch) -> dict[str, int]:
        """Return the number of predicted tokens in `batch` for each term."""
        return dict.fromkeys(self._get_token_term_names(), len(batch.target_positions))

    def forward(self, batch: MaskedBatch) -> dict[str, Tensor]:
        """Return the loss summed over `batch`, and in evaluation mode the number of correct predictions."""
        sums = self.encoder.score_batch(batch, self._build_scorer(batch))
        return dict(zip(self._get_token_term_names(), sums, strict=True))

    def compute_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Return a perplexity for each loss in `means`, if the model is causal."""
        if get_language_model_class(self.encoder.model.config) is not AutoModelForCausalLM:
            return {}
        return {name.replace("loss", "perplexity"): float(np.exp(means[name])) for name in means if "loss" in name}

    def _build_scorer(self, batch: MaskedBatch) -> LogitScorer:
        function = _score_training_chunk if self.training else _score_evaluation_chunk
        return LogitScorer(function, (to_device(batch.labels, self.device),), is_cross_entropy=self.training)

    def set_fast_path(self, config: FastPathConfig | None) -> bool:
        """Run the encoder on the fast path with `config`, or on the plain path with None."""
        return self.encoder.set_fast_path(config)

    def export_model(self, weights: dict[str, Tensor], directory: Path) -> None:
        """Write the model with `weights`, keyed by this module's parameter names, to `directory`."""
        model_weights = {name: weights[f"encoder.model.{name}"] for name, _ in self.encoder.model.named_parameters()}
        with open_local_copy(self._tokenizer_path) as tokenizer_directory:
            save_model(self.encoder.model, model_weights, tokenizer_directory, directory)
