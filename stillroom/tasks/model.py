"""`TaskModel`: a task's Hugging Face model, called on a packed batch."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from stillroom.common.fast_path_config import FastPathConfig
from stillroom.models.encoder import PackedEncoder
from stillroom.models.packing import to_device
from stillroom.models.padding import run_padded_groups
from stillroom.tasks.model_spec import PROJECTION_HEAD_NAME
from stillroom.tasks.pooling import pool_tokens
from stillroom.tasks.task import Array, Task

ACTIVATIONS = {"gelu": nn.GELU, "tanh": nn.Tanh, "relu": nn.ReLU}


def get_head_modules(model: PreTrainedModel, task: Task, is_packed: bool) -> list[nn.Module]:
    """Return the leaf modules of `model` that `TaskModel` applies after the encoder and pooling, for `task`.

    Unless it `is_packed`, the model applies the head of its Hugging Face class itself.
    """
    paths = task.get_head_paths(model.config.model_type) if is_packed else None
    modules = [_get_head_module(model, path) for path in paths or ()]
    if is_packed and task.output_level == "mask":
        modules.append(model.get_output_embeddings())
    if hasattr(model, PROJECTION_HEAD_NAME):
        modules.append(model.get_submodule(PROJECTION_HEAD_NAME))
    return [leaf for module in modules for leaf in module.modules() if next(leaf.children(), None) is None]


def _get_head_module(model: PreTrainedModel, path: str) -> nn.Module:
    if path.startswith("config."):
        return cast(nn.Module, ACT2FN[getattr(model.config, path.removeprefix("config."))])
    return ACTIVATIONS[path]() if path in ACTIVATIONS else model.get_submodule(path)


def get_output_layer(model: PreTrainedModel) -> nn.Linear:
    """Return the last linear layer of the head of `model`. CamemBERT registers its head before its encoder."""
    encoder_modules = set(model.base_model.modules())
    return [module for module in model.modules() if isinstance(module, nn.Linear) and module not in encoder_modules][-1]


def has_token_types(hf_config: Any) -> bool:
    """Return whether a model with `hf_config` takes token type ids."""
    return bool(getattr(hf_config, "type_vocab_size", 0) > 1)


class TaskModel(nn.Module):
    """Runs `model` for `task` on `device`: packed if it `can_pack` and the task has head paths for it, else padded.

    `model` is modified in place. The submodule names `inner` and `pooler` are part of the parameter names in stored
    checkpoints.
    """

    def __init__(self, model: PreTrainedModel, task: Task, device: torch.device, can_pack: bool = True) -> None:
        super().__init__()
        is_packed = can_pack and task.get_head_paths(model.config.model_type) is not None
        self.can_split_batches = True
        """Whether a padded model may run one batch in several passes, which ZeRO-3 does not allow."""
        self.task, self.device = task, device
        self.pooling_modes = task.get_pooling_modes(model.config)
        self.has_token_types = has_token_types(model.config) and not task.pools_second_segment
        """Whether the encoder takes token type ids."""
        self.reads_first_token = self.pooling_modes == ("cls",) and not task.pools_second_segment
        """Whether the head needs only the state of each window's first token."""
        self.state_size: int = model.config.hidden_size * max(len(self.pooling_modes), 1)
        """The size of the states that the head reads."""
        self.head = get_head_modules(model, task, is_packed)
        self._compact_token_ids: Array | None = None
        self.inner: PackedEncoder | PreTrainedModel = model
        if is_packed:
            self.inner = PackedEncoder.from_model(model, device)
            self._detach_pooler(model)

    def set_fast_path(self, config: FastPathConfig | None) -> bool:
        """Run a packed encoder on the fast path with `config`, or on the plain path. Return whether it is on."""
        return isinstance(self.inner, PackedEncoder) and self.inner.set_fast_path(config)

    def _detach_pooler(self, model: PreTrainedModel) -> None:
        """The base model would pool only the packed batch's first token, and ZeRO needs every parameter to be used."""
        if (pooler := getattr(model.base_model, "pooler", None)) is not None:
            model.base_model.pooler = None  # type: ignore[assignment]
            self.pooler = pooler if set(pooler.modules()) & set(self.head) else None

    def restrict_embeddings(self, token_ids: Array) -> tuple[nn.Parameter, nn.Parameter]:
        """Keep only the embeddings of the sorted `token_ids` in a packed model, which speeds up the optimizer.

        Returns:
            The full table and the restricted one.
        """
        model = cast(PackedEncoder, self.inner).model
        full_table = cast(nn.Parameter, model.get_input_embeddings().weight)
        embeddings = nn.Embedding.from_pretrained(full_table.detach()[torch.from_numpy(token_ids)], freeze=False)
        model.set_input_embeddings(embeddings)
        self._compact_token_ids = np.searchsorted(token_ids, np.arange(len(full_table)))
        return full_table, embeddings.weight

    def forward(self, input_ids: Array, token_type_ids: Array, lengths: Array) -> tuple[Tensor, Tensor]:
        """Run windows of `lengths`, whose concatenated tokens are `input_ids` and `token_type_ids`.

        Returns:
            The output rows in fp32, and the states that the head read.
        """
        positions = self._find_output_positions(input_ids, lengths)
        encoder_type_ids = token_type_ids if self.has_token_types else None
        head_outputs = None
        if isinstance(self.inner, PackedEncoder):
            if self._compact_token_ids is not None:
                input_ids = self._compact_token_ids[input_ids]
            states = self.inner.encode_tokens(input_ids, lengths, positions, encoder_type_ids)[0]
        else:
            states, padded_outputs = run_padded_groups(
                self.inner, self.run_padded, input_ids, encoder_type_ids, lengths, self.device, self.can_split_batches
            )
            rows = slice(None) if positions is None else to_device(positions, self.device)
            states = states[rows]
            if self.task.has_output_layer:
                head_outputs = padded_outputs[rows] if self.task.output_level == "mask" else padded_outputs
        if self.pooling_modes and not self.reads_first_token:
            is_pooled = token_type_ids if self.task.pools_second_segment else None
            states = pool_tokens(states, lengths, self.pooling_modes, is_pooled)
        outputs = states if head_outputs is None else head_outputs
        for module in self.head:
            outputs = module(outputs)
        return outputs.float(), states

    def run_padded(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the last hidden states of a padded model for `inputs`, and the outputs of its Hugging Face class."""
        model, hidden_states = cast(PreTrainedModel, self.inner), []
        with model.base_model.register_forward_hook(lambda _, __, output: hidden_states.append(output[0])):
            outputs = self.task.run_padded(model, inputs)
        return hidden_states[0], outputs

    def _find_output_positions(self, input_ids: Array, lengths: Array) -> Array | None:
        """None means that the states of all tokens are needed."""
        if self.task.output_level == "mask":
            return np.flatnonzero(input_ids == self.task.mask_id)
        return np.cumsum(lengths) - lengths if self.reads_first_token else None
