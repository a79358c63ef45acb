"""The GPU fast path of a packed encoder: static shapes, a bf16 residual stream, compilation and CUDA graphs."""

import copy
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from stillroom.common.fast_path_config import FastPathConfig
from stillroom.models.architectures.spec import PackedArchitectureSpec
from stillroom.models.attention import check_range_attention
from stillroom.models.compilation import compile_static
from stillroom.models.cuda_graphs import GraphedModule
from stillroom.models.packing import StaticPacking, to_device


class StaticEncoder:
    """Runs `base_model`, of `architecture`, on batches that are padded to the capacities of `config`.

    It modifies a copy that shares the parameters, so `base_model` itself remains the plain path. With
    `returns_projections`, the last layer's queries, keys and values are returned too.
    """

    def __init__(
        self,
        base_model: PreTrainedModel,
        architecture: PackedArchitectureSpec,
        config: FastPathConfig,
        returns_projections: bool,
    ) -> None:
        self._config, self._device = config, base_model.device
        sizes = architecture.read_sizes(base_model.config.to_dict())
        radius = getattr(base_model.config, "sliding_window", None)
        for sliding_window in [None] if radius is None else [None, radius + 1]:
            head_size, is_causal = sizes["hidden"] // sizes["heads"], architecture.causal_modes[0]
            check_range_attention(sizes["heads"], head_size, sliding_window, is_causal, self._device)
        self._module = _StaticModule(base_model, architecture, config.should_compile, returns_projections)
        self._run_module = GraphedModule(self._module) if config.should_use_cuda_graphs else self._module
        self._is_trainable = any(parameter.requires_grad for parameter in base_model.parameters())

    def encode_tokens(
        self, inputs: dict[str, NDArray[np.int64]], lengths: NDArray[np.int64], is_training: bool
    ) -> tuple[Tensor, ...]:
        """Return the last hidden states for `inputs`, which hold sequences of `lengths`, and any projections.

        The results include the padding rows. `is_training` enables dropout.
        """
        if self._module.training != is_training:
            self._module.train(is_training)
        ends = np.cumsum(lengths)
        token_count = int(ends[-1])
        capacity = self._config.get_capacity(token_count)
        rows = np.zeros((2 + len(inputs), capacity), np.int64)
        rows[:, :token_count] = [np.repeat(ends - lengths, lengths), np.repeat(ends, lengths), *inputs.values()]
        # Each padding token is a dummy sequence of its own. No loss term reads it, so its gradient is zero.
        rows[0, token_count:] = np.arange(token_count, capacity)
        rows[1, token_count:] = rows[0, token_count:] + 1
        self._module.input_names = list(inputs)
        # A pass without gradients must draw the same dropout masks, so it runs the same compiled code.
        needs_gradients = torch.is_grad_enabled()
        with torch.set_grad_enabled(self._is_trainable):
            outputs: tuple[Tensor, ...] = self._run_module(to_device(rows, self._device))
        return outputs if needs_gradients else tuple(output.detach() for output in outputs)


class _StaticModule(nn.Module):
    """Maps one (inputs, capacity) tensor of sequence starts, sequence ends and `input_names` to hidden states."""

    def __init__(
        self,
        base_model: PreTrainedModel,
        architecture: PackedArchitectureSpec,
        should_compile: bool,
        returns_projections: bool,
    ) -> None:
        super().__init__()
        shared_tensors = {id(tensor): tensor for tensor in chain(base_model.parameters(), base_model.buffers())}
        model: Any = copy.deepcopy(base_model, shared_tensors)
        model.pooler = None
        # GPT-2 would read token ids back to the host to look for padding.
        model.warn_if_padding_and_no_attention_mask = lambda *_: None
        self.input_names: list[str] = []
        self._is_causal = architecture.causal_modes[0]
        for module in model.modules():
            if type(module) is nn.LayerNorm:
                module.__class__ = _AutocastLayerNorm
        layers = model.get_submodule(architecture.layers_path)
        layers[0].register_forward_pre_hook(lambda _, inputs: (_cast_to_autocast_dtype(inputs[0]), *inputs[1:]))
        if returns_projections:
            for module in layers[-1].modules():
                module.records_projections = True
        if should_compile:
            embeddings = [model.embeddings] if hasattr(model, "embeddings") else []
            for module in [*embeddings, *layers]:
                module.forward = compile_static(module.forward)
        self.model = model
        self.train(base_model.training)

    def forward(self, rows: Tensor) -> tuple[Tensor, ...]:
        starts, ends, *inputs = rows
        packing = StaticPacking(starts, ends, self._is_causal)
        named_inputs = {name: ids[None] for name, ids in zip(self.input_names, inputs, strict=True)}
        options = {"use_cache": False} if self._is_causal else {}
        hidden_states = self.model(**named_inputs, packing=packing, **options)[0].squeeze(0)
        return hidden_states, *(packing.query_key_value or ())


class _AutocastLayerNorm(nn.LayerNorm):
    """Normalizes in fp32 as autocast does, but returns bf16, which keeps the residual stream in bf16."""

    def forward(self, input: Tensor) -> Tensor:
        return _cast_to_autocast_dtype(super().forward(input))


def _cast_to_autocast_dtype(tensor: Tensor) -> Tensor:
    device_type = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else tensor
