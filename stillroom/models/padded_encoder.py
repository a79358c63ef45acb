"""The general path of a masked language model: its own padded forward pass, with the head on the targets only."""

from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from stillroom.models.encoder import TokenEncoder
from stillroom.models.packing import Packing, to_device
from stillroom.models.padding import replace_forward, run_padded_groups
from stillroom.models.vocabulary_loss import LogitScorer, score_logits


class PaddedEncoder(TokenEncoder):
    """Runs any `AutoModelForMaskedLM` `model` on `device`, without knowing its modules."""

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        super().__init__(model, device)
        self._output_class: Any = None

    def encode_tokens(
        self,
        input_ids: NDArray[np.int64],
        lengths: NDArray[np.int64],
        output_positions: NDArray[np.int64] | None = None,
        token_type_ids: NDArray[np.int64] | None = None,
    ) -> tuple[Tensor, Packing]:
        """Return the last hidden states at `output_positions` of `input_ids`, which holds sequences of `lengths`."""
        [hidden_states] = run_padded_groups(
            self.model, self._run_base_model, input_ids, token_type_ids, lengths, self.device, self.can_split_batches
        )
        if output_positions is not None:
            hidden_states = hidden_states.index_select(0, to_device(output_positions, self.device))
        return hidden_states, Packing(lengths, self.device)

    def _run_base_model(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        output = self.model.base_model(**inputs)
        self._output_class = type(output)
        return [output.last_hidden_state]

    def apply_head_transform(self, hidden_states: Tensor) -> Tensor:
        """Return `hidden_states`: the whole head is applied by `project_to_vocabulary`."""
        return hidden_states

    def project_to_vocabulary(self, features: Tensor, scorer: LogitScorer | None = None) -> Tensor:
        """Return the logits for `features`, or the sums that `scorer` computes from them."""
        # The model's forward pass applies only its head if its base model returns `features` at once.
        output = self._output_class(last_hidden_state=features[None])
        with replace_forward(self.model.base_model, lambda *_, **__: output):
            logits = self.model(input_ids=features.new_zeros(1, len(features), dtype=torch.long)).logits[0]
        return cast(Tensor, logits if scorer is None else score_logits(logits, scorer))
