"""Builds the ONNX graph of a task model, for right-padded batches.

A packed architecture's graph is built from the weights, which takes under a second. Any other model is traced.
"""

from functools import cached_property
from typing import Any

import numpy as np
from onnx import TensorProto
from torch import nn

from stillroom.common.errors import UserError
from stillroom.export.first_token_attention import add_first_token_attention
from stillroom.export.graph import GraphBuilder, to_numpy
from stillroom.export.pooling import add_pooling
from stillroom.export.quantization import QuantizationConfig
from stillroom.export.relative_bias import AttentionBiasBuilder, add_convolution
from stillroom.export.tracing import add_traced_model
from stillroom.models.attention_heads import count_heads
from stillroom.models.encoder import PackedEncoder
from stillroom.tasks.model import TaskModel

OUTPUT_SHAPES: dict[str, list[str | int]] = {
    "window": ["batch", "size"],
    "token": ["batch", "length", "size"],
    "mask": ["masks", "size"],
}
"""By the task's output level."""


def build_onnx_model(model: TaskModel, quantization: QuantizationConfig) -> bytes:
    """Return `model` as a serialized ONNX model, quantized according to `quantization`."""
    graph, task = GraphBuilder(quantization), model.task
    input_names = ["input_ids", "attention_mask", *(["token_type_ids"] if model.has_token_types else [])]
    inputs = {name: graph.add_input(name) for name in input_names}
    positions = graph.add_op("Range", 0, graph.add_op("Gather", graph.add_op("Shape", inputs["input_ids"]), 1), 1)
    if isinstance(model.inner, PackedEncoder):
        encoder = _EncoderBuilder(graph, model.inner, task.config.max_length, inputs, positions)
        value = encoder.build_hidden_states(first_token_only=model.reads_first_token)
        needs_pooling = bool(model.pooling_modes) and not model.reads_first_token
        if task.output_level == "mask":
            is_mask = graph.add_op("Equal", inputs["input_ids"], task.mask_id)
            value = graph.add_op("GatherND", value, graph.add_op("Transpose", graph.add_op("NonZero", is_mask)))
        elif model.reads_first_token:
            value = graph.add_op("Squeeze", value, [1])
    else:
        value, needs_pooling = add_traced_model(graph, model, inputs), not task.has_output_layer
    if needs_pooling:
        pooling_mask = inputs["attention_mask"]
        if task.pools_second_segment:
            pooling_mask = graph.add_op("Mul", pooling_mask, graph.add_input("token_type_ids"))
        value = graph.add_op("Squeeze", add_pooling(graph, value, pooling_mask, positions, model.pooling_modes), [1])
    for module in model.head:
        value = graph.add_module(module, value)
    return graph.serialize_with_output(value, task.output_name, OUTPUT_SHAPES[task.output_level])


class _EncoderBuilder:
    """Adds the embeddings and layers of `encoder` to `graph`, for `inputs` by name and their `positions`."""

    def __init__(
        self, graph: GraphBuilder, encoder: PackedEncoder, max_length: int, inputs: dict[str, str], positions: str
    ) -> None:
        self.graph = graph
        self.architecture = encoder.architecture
        self.layers = list(encoder.layers)
        self.head_count = count_heads(encoder.model)
        self.max_length = max_length
        self.base_model: Any = encoder.model.base_model
        self.first_position = encoder.first_position
        self.input_ids, self.attention_mask = inputs["input_ids"], inputs["attention_mask"]
        self.token_type_ids = inputs.get("token_type_ids")
        self.key_padding_mask = graph.add_op("Cast", self.attention_mask, to=TensorProto.INT32)
        self.positions = positions
        self.bias_builder = AttentionBiasBuilder.create(graph, self.base_model, positions, max_length)

    def build_hidden_states(self, first_token_only: bool) -> str:
        """Return the last hidden states. With `first_token_only`, the last layer computes only the first token."""
        is_rotary = self.architecture.has_rotary_positions
        build_layer = self._build_rotary_layer if is_rotary else self._build_bert_layer
        convolution = getattr(getattr(self.base_model, "encoder", None), "conv", None)
        hidden = embeddings = self._build_embeddings()
        for layer in self.layers:
            is_first_token_only = first_token_only and layer is self.layers[-1]
            hidden = build_layer(layer, hidden, is_first_token_only)
            if convolution is not None and layer is self.layers[0]:
                hidden = self._build_convolution(convolution, embeddings, hidden, is_first_token_only)
        if convolution is not None and not first_token_only:  # Its norm shifts the count that `inspect` relies on.
            self.graph.mark_hidden_states(hidden)
        return self.graph.add_module(self.base_model.final_norm, hidden) if is_rotary else hidden

    def _build_embeddings(self) -> str:
        graph, embeddings = self.graph, self.base_model.embeddings
        hidden = graph.add_embedding_lookup(to_numpy(self.base_model.get_input_embeddings().weight), self.input_ids)
        if self.architecture.has_rotary_positions:
            return graph.add_module(embeddings.norm, hidden)
        if getattr(embeddings, "token_type_embeddings", None) is not None:
            token_type_table = to_numpy(embeddings.token_type_embeddings.weight)
            token_types = graph.add_op("Gather", token_type_table, self.token_type_ids or 0)
            hidden = graph.add_op("Sum", hidden, token_types)
        if embeddings.position_embeddings is not None:
            position_range = slice(self.first_position, self.first_position + self.max_length)
            position_table = to_numpy(embeddings.position_embeddings.weight)[position_range]
            hidden = graph.add_op("Sum", hidden, graph.add_embedding_lookup(position_table, self.positions))
        # DeBERTa projects narrow embeddings before the norm, and ELECTRA after it.
        projections = getattr(embeddings, "embed_proj", None), getattr(self.base_model, "embeddings_project", None)
        for module in (projections[0], embeddings.LayerNorm, projections[1]):
            if module is not None:
                hidden = graph.add_module(module, hidden)
        return hidden

    def _build_convolution(self, convolution: Any, embeddings: str, hidden: str, first_token_only: bool) -> str:
        activations = add_convolution(self.graph, convolution, embeddings, self.attention_mask)
        if first_token_only:
            activations = self._select_first_token(activations)
        return self.graph.add_residual_norm(activations, hidden, convolution.LayerNorm)

    def _build_bert_layer(self, layer: nn.Module, hidden: str, first_token_only: bool) -> str:
        graph, architecture = self.graph, self.architecture
        attention_norm, mlp_norm = map(layer.get_submodule, architecture.norm_paths)
        query_states = self._select_first_token(hidden) if first_token_only else hidden
        context = self._build_bert_attention(layer, hidden, query_states, first_token_only)
        attention_output = graph.add_linear(context, layer.get_submodule(architecture.attention_output_path))
        hidden = graph.add_residual_norm(attention_output, query_states, attention_norm)
        intermediate = graph.add_linear(hidden, layer.get_submodule(architecture.mlp_input_path))
        activations = graph.add_module(_find_activation(layer), intermediate)
        mlp_output = graph.add_linear(activations, layer.get_submodule(architecture.mlp_output_path))
        return graph.add_residual_norm(mlp_output, hidden, mlp_norm)

    def _build_bert_attention(self, layer: nn.Module, hidden: str, query_states: str, first_token_only: bool) -> str:
        graph = self.graph
        query_layer, *key_value_layers = map(layer.get_submodule, self.architecture.query_key_value_paths)
        if not first_token_only:
            queries, keys, values = graph.add_split(graph.add_linear(hidden, query_layer, *key_value_layers), 3)
        else:
            queries = graph.add_linear(query_states, query_layer)
            if type(self.bias_builder) is AttentionBiasBuilder:  # there are no relative positions
                key_layer, value_layer = key_value_layers
                return add_first_token_attention(
                    graph, queries, hidden, self.key_padding_mask, key_layer, value_layer, self.head_count
                )
            keys, values = graph.add_split(graph.add_linear(hidden, *key_value_layers), 2)
        bias = self.bias_builder.add_bias(layer, queries, keys, first_token_only)
        return self._build_attention(queries, keys, values, bias, **self.bias_builder.get_attention_attributes(layer))

    def _build_rotary_layer(self, layer: Any, hidden: str, first_token_only: bool) -> str:
        graph, architecture = self.graph, self.architecture
        attention_norm, mlp_norm = map(layer.get_submodule, architecture.norm_paths)
        projections = map(layer.get_submodule, architecture.query_key_value_paths)
        queries, keys, values = graph.add_split(
            graph.add_linear(graph.add_module(attention_norm, hidden), *projections), 3
        )
        cosines, sines = self._build_rotary_tables(layer.attention_type)
        queries = graph.add_op("RotaryEmbedding", queries, [0], cosines, sines, num_heads=self.head_count)
        keys = graph.add_op("RotaryEmbedding", keys, [0], cosines, sines, num_heads=self.head_count)
        attention_bias = self._sliding_window_bias if layer.attn.sliding_window else None
        context = self._build_attention(queries, keys, values, attention_bias)
        if first_token_only:
            context, hidden = self._select_first_token(context), self._select_first_token(hidden)
        attention_output = graph.add_linear(context, layer.get_submodule(architecture.attention_output_path))
        hidden = graph.add_op("Sum", hidden, attention_output)
        mlp_input = graph.add_module(mlp_norm, hidden)
        intermediate, gates = graph.add_split(
            graph.add_linear(mlp_input, layer.get_submodule(architecture.mlp_input_path)), 2
        )
        gated = graph.add_op("Mul", graph.add_module(_find_activation(layer), intermediate), gates)
        return graph.add_op("Sum", hidden, graph.add_linear(gated, layer.get_submodule(architecture.mlp_output_path)))

    def _build_attention(self, queries: str, keys: str, values: str, bias: str | None, **attributes: float) -> str:
        operands = queries, keys, values, None, self.key_padding_mask, bias
        return self.graph.add_op("MultiHeadAttention", *operands, num_heads=self.head_count, **attributes)

    def _select_first_token(self, value: str) -> str:
        return self.graph.add_op("Gather", value, [0], axis=1)

    @cached_property
    def _position_column(self) -> str:
        return self.graph.add_op("Unsqueeze", self.graph.add_op("Cast", self.positions, to=TensorProto.FLOAT), [1])

    def _build_rotary_tables(self, layer_type: str) -> tuple[str, str]:
        rotary = self.base_model.rotary_emb
        if rotary.rope_type[layer_type] != "default":
            raise UserError(f"A model with {rotary.rope_type[layer_type]} rotary positions cannot be exported")
        angles = self.graph.add_op("Mul", self._position_column, to_numpy(getattr(rotary, f"{layer_type}_inv_freq")))
        return self.graph.add_op("Cos", angles), self.graph.add_op("Sin", angles)

    @cached_property
    def _sliding_window_bias(self) -> str:
        """An additive attention bias that restricts a local layer to its window."""
        graph, positions = self.graph, self._position_column
        distances = graph.add_op("Abs", graph.add_op("Sub", positions, graph.add_op("Transpose", positions)))
        is_outside = graph.add_op("Greater", distances, np.float32(self.base_model.config.sliding_window))
        return graph.add_op("Unsqueeze", graph.add_op("Where", is_outside, np.float32(-1e4), np.float32(0)), [0, 1])


def _find_activation(layer: nn.Module) -> nn.Module:
    leaves = (module for module in layer.modules() if not list(module.children()))
    return next(leaf for leaf in leaves if not isinstance(leaf, nn.Linear | nn.LayerNorm | nn.Dropout | nn.Identity))
