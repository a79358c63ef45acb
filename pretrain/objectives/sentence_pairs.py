"""BERT's joint objective: masked language modeling, and next-sentence or sentence-order prediction."""

from typing import Any

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from stillroom.common.storage import StoragePath
from stillroom.models.batch import MaskedBatch
from stillroom.models.encoder import PackedEncoder
from stillroom.models.packing import to_device
from stillroom.pretrain.batching.pairs import IGNORED_PAIR_LABEL
from stillroom.pretrain.objectives.language_modeling import LanguageModelingObjective
from stillroom.training.objective import BuildContext


class SentencePairObjective(LanguageModelingObjective):
    """Adds the sentence-pair loss of a `BertForPreTraining` model to masked language modeling."""

    encoder: PackedEncoder

    def __init__(self, model: PreTrainedModel, tokenizer_path: StoragePath, context: BuildContext) -> None:
        super().__init__(model, tokenizer_path, context)
        self.loss_weights = {"mlm": 1.0, "pair_loss": 1.0}

    def _get_token_term_names(self) -> list[str]:
        return ["mlm"] if self.training else super()._get_token_term_names()

    def count_loss_items(self, batch: MaskedBatch) -> dict[str, int]:
        """Return the numbers of predicted tokens and of labelled pairs in `batch`, by term."""
        pair_count = int((self._get_pair_labels(batch) != IGNORED_PAIR_LABEL).sum())
        return super().count_loss_items(batch) | {"pair_loss": pair_count, "pair_accuracy": pair_count}

    def forward(self, batch: MaskedBatch) -> dict[str, Tensor]:
        """Return the token terms and the pair terms, each summed over `batch`."""
        encoder = self.encoder
        model: Any = encoder.model
        pair_labels = to_device(self._get_pair_labels(batch), self.device)
        cls_positions = np.cumsum(batch.lengths) - batch.lengths
        output_positions = np.concatenate([cls_positions, batch.target_positions])
        token_type_ids = np.zeros_like(batch.input_ids) if batch.token_type_ids is None else batch.token_type_ids
        hidden_states, _ = encoder.encode_tokens(batch.input_ids, batch.lengths, output_positions, token_type_ids)
        cls_states, masked_states = hidden_states.split([len(pair_labels), len(batch.target_positions)])
        sums = encoder.project_to_vocabulary(encoder.apply_head_transform(masked_states), self._build_scorer(batch))
        pair_logits = model.cls.seq_relationship(model.bert.pooler(cls_states[:, None])).float()
        return dict(zip(self._get_token_term_names(), sums, strict=True)) | {
            "pair_loss": F.cross_entropy(pair_logits, pair_labels, ignore_index=IGNORED_PAIR_LABEL, reduction="sum"),
            "pair_accuracy": (pair_logits.argmax(1) == pair_labels).sum(),
        }

    @staticmethod
    def _get_pair_labels(batch: MaskedBatch) -> NDArray[np.int64]:
        """Return the pair labels of `batch`. A dummy batch has one sequence, whose label is ignored."""
        return np.array([IGNORED_PAIR_LABEL]) if batch.pair_labels is None else batch.pair_labels
