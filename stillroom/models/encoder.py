"""Runs a transformers language model on packed sequences."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from stillroom.common.arrays import concatenate_ranges
from stillroom.common.fast_path_config import FastPathConfig
from stillroom.models.architectures import PACKED_ARCHITECTURES, get_architecture
from stillroom.models.attention import ATTENTION_IMPLEMENTATION
from stillroom.models.batch import MaskedBatch
from stillroom.models.compilation import MIN_DYNAMIC_ROWS, compile_with_dynamic_rows
from stillroom.models.linear import ONEDNN_IS_FASTER
from stillroom.models.optimized_modules import patch_optimized_modules
from stillroom.models.packing import Packing, to_device
from stillroom.models.static_encoder import StaticEncoder
from stillroom.models.vocabulary_loss import LogitScorer

ONEDNN_TOKEN_MULTIPLE = 32
"""oneDNN compiles its kernels for each token count, so training and bf16 batches are padded to a multiple of this."""


class Encoder(nn.Module, ABC):
    """Wraps `model` on `device`. It may change how the model computes, but not its parameters or their names."""

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.device = device
        self.can_split_batches = True
        """Whether a padded encoder may run one batch in several passes, which ZeRO-3 does not allow."""

    @classmethod
    def from_model(cls, model: PreTrainedModel, device: torch.device) -> Self:
        """Wrap `model` in its architecture's encoder class for `device`."""
        encoder_class = pkgutil.resolve_name(get_architecture(model.config.model_type).encoder_class_path)
        return cast(Self, encoder_class(model, device))

    def set_fast_path(self, config: FastPathConfig | None) -> bool:
        """Run on the fast path with `config`, or on the plain path with None. Return whether the fast path is on."""
        return False

    @abstractmethod
    def score_batch(self, batch: MaskedBatch, scorer: LogitScorer) -> Tensor:
        """Return the sums that `scorer` computes from the logits at `batch.target_positions`."""


class TokenEncoder(Encoder):
    """An encoder whose hidden states and head can be computed separately, as distillation needs."""

    needs_projections = False
    """Whether the fast path must set `Packing.query_key_value`, as the packed plain path always does."""

    @abstractmethod
    def encode_tokens(
        self,
        input_ids: NDArray[np.int64],
        lengths: NDArray[np.int64],
        output_positions: NDArray[np.int64] | None = None,
        token_type_ids: NDArray[np.int64] | None = None,
    ) -> tuple[Tensor, Packing]:
        """Return the last hidden states and the packing of `input_ids`, which holds sequences of `lengths`.

        With `output_positions`, only those rows are returned. `token_type_ids` is passed to the model if it is given.
        """

    @abstractmethod
    def apply_head_transform(self, hidden_states: Tensor) -> Tensor:
        """Return the features that `project_to_vocabulary` takes, for `hidden_states`."""

    @abstractmethod
    def project_to_vocabulary(self, features: Tensor, scorer: LogitScorer | None = None) -> Tensor:
        """Return the logits for `features`, or the sums that `scorer` computes from them."""

    def score_batch(self, batch: MaskedBatch, scorer: LogitScorer) -> Tensor:
        """Return the sums that `scorer` computes from the logits at `batch.target_positions`."""
        hidden_states, _ = self.encode_tokens(batch.input_ids, batch.lengths, batch.target_positions)
        return self.project_to_vocabulary(self.apply_head_transform(hidden_states), scorer)


class PackedEncoder(TokenEncoder):
    """Runs a model in `PACKED_ARCHITECTURES` on concatenated sequences, without padding them to one length."""

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        super().__init__(model, device)
        self.architecture = PACKED_ARCHITECTURES[model.config.model_type]
        self.first_position = model.config.pad_token_id + 1 if self.architecture.has_padding_offset_positions else 0
        model.config._attn_implementation = ATTENTION_IMPLEMENTATION
        patch_optimized_modules(model, device)
        self._output_positions: Tensor | None = None
        self._selection_hook = self._register_selection_hook()
        self._static_encoder: StaticEncoder | None = None
        self._compiled_head: Callable[[Tensor], Tensor] | None = None
        self._is_frozen = False

    @property
    def layers(self) -> nn.ModuleList:
        """The model's transformer layers."""
        return cast(nn.ModuleList, self.model.base_model.get_submodule(self.architecture.layers_path))

    def set_fast_path(self, config: FastPathConfig | None) -> bool:
        """Run on the fast path with `config`, or on the plain path with None. Return whether the fast path is on.

        Call it once the model is on its device. Evaluation of a trainable model stays on the plain path.
        """
        self._static_encoder = self._compiled_head = None
        if config is None or self.architecture.has_attention_bias:
            return False
        self._is_frozen = not any(parameter.requires_grad for parameter in self.parameters())
        if self._selection_hook:
            self._selection_hook.remove()  # The static encoder copies the model, and must not copy the hook.
        try:
            base_model = cast(PreTrainedModel, self.model.base_model)
            self._static_encoder = StaticEncoder(base_model, self.architecture, config, self.needs_projections)
        finally:
            self._selection_hook = self._register_selection_hook()
        if config.should_compile:
            self._compiled_head = compile_with_dynamic_rows(self._transform_hidden_states)
        return True

    @property
    def _is_evaluating(self) -> bool:
        return not (self.training or torch.is_grad_enabled() or self._is_frozen)

    def encode_tokens(
        self,
        input_ids: NDArray[np.int64],
        lengths: NDArray[np.int64],
        output_positions: NDArray[np.int64] | None = None,
        token_type_ids: NDArray[np.int64] | None = None,
    ) -> tuple[Tensor, Packing]:
        """Return the last hidden states and the packing of `input_ids`, which holds sequences of `lengths`.

        With `output_positions`, only those rows are returned; on the plain path, most of the last layer then runs
        on them alone. `token_type_ids` is passed to the model if it is given.
        """
        packing = Packing(lengths, self.device, self.architecture.causal_modes[0])
        self._output_positions = None if output_positions is None else to_device(output_positions, self.device)
        position_ids = concatenate_ranges(np.full(len(lengths), self.first_position), lengths)
        inputs = {"input_ids": input_ids, "position_ids": position_ids}
        if token_type_ids is not None:
            inputs["token_type_ids"] = token_type_ids
        if self._static_encoder and not self._is_evaluating:
            hidden_states, *projections = self._static_encoder.encode_tokens(inputs, lengths, self.training)
            packing.query_key_value = tuple(projections) or None
            is_selected = False
        else:
            hidden_states = self._run_plain_path(inputs, packing)
            is_selected = self._selection_hook is not None
        if self._output_positions is None:
            hidden_states = hidden_states[: len(input_ids)]
        elif not is_selected:
            hidden_states = hidden_states.index_select(0, self._output_positions)
        return hidden_states, packing

    def _run_plain_path(self, inputs: dict[str, NDArray[np.int64]], packing: Packing) -> Tensor:
        is_autocast = torch.is_autocast_enabled("cpu")
        should_pad = self.device.type == "cpu" and (is_autocast or (ONEDNN_IS_FASTER and self.training))
        padding_count = -len(inputs["input_ids"]) % ONEDNN_TOKEN_MULTIPLE if should_pad else 0
        tensors = {name: to_device(np.pad(ids, (0, padding_count)), self.device)[None] for name, ids in inputs.items()}
        return self._run_base_model(tensors, packing).squeeze(0)

    def _run_base_model(self, inputs: dict[str, Tensor], packing: Packing) -> Tensor:
        """Return the last hidden states for `inputs`, whose batch dimension is 1."""
        options = {"use_cache": False} if packing.is_causal else {}
        return cast(Tensor, self.model.base_model(**inputs, packing=packing, **options)[0])

    def _register_selection_hook(self) -> RemovableHandle | None:
        if not (path := self.architecture.post_attention_path):
            return None
        return self.layers[-1].get_submodule(path).register_forward_pre_hook(self._select_output_positions)

    def _select_output_positions(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if self._output_positions is None:
            return inputs
        return tuple(tensor.index_select(1, self._output_positions) for tensor in inputs)

    def apply_head_transform(self, hidden_states: Tensor) -> Tensor:
        """Apply the language-model head to `hidden_states`, excluding the vocabulary projection."""
        if self._compiled_head and not self._is_evaluating:
            # Every rank must run the compiled head, even on no rows, or its gradients arrive in another order.
            row_count = len(hidden_states)
            if row_count < MIN_DYNAMIC_ROWS:
                return self._compiled_head(F.pad(hidden_states, (0, 0, 0, MIN_DYNAMIC_ROWS - row_count)))[:row_count]
            return self._compiled_head(hidden_states)
        return self._transform_hidden_states(hidden_states)

    def _transform_hidden_states(self, hidden_states: Tensor) -> Tensor:
        for path in self.architecture.lm_head_paths:
            hidden_states = F.gelu(hidden_states) if path == "gelu" else self.model.get_submodule(path)(hidden_states)
        return hidden_states

    def project_to_vocabulary(self, features: Tensor, scorer: LogitScorer | None = None) -> Tensor:
        """Return the logits for `features`, or the sums that `scorer` computes from them."""
        is_fast = self._static_encoder is not None and not self._is_evaluating
        should_compile = is_fast and self._compiled_head is not None
        return cast(Tensor, self.model.get_output_embeddings()(features, scorer, is_fast, should_compile))
