"""The ONNX form of the attention biases of MPNet and DeBERTa, and of DeBERTa-v2's convolution."""

from typing import Any

import torch
from onnx import TensorProto
from transformers.activations import ACT2FN

from stillroom.export.graph import GraphBuilder, to_numpy
from stillroom.models.deberta import compute_relative_embeddings, get_attention_scale, project_relative_embeddings
from stillroom.models.mpnet import compute_distance_biases


class AttentionBiasBuilder:
    """Adds the relative positions of `base_model` to `graph`. This base class is for a model that has none.

    `positions` holds the integers from 0 to the input length - 1, which is at most `max_length`.
    """

    def __init__(self, graph: GraphBuilder, base_model: Any, positions: str, max_length: int) -> None:
        self.graph, self.base_model, self.positions, self.max_length = graph, base_model, positions, max_length

    @staticmethod
    def create(graph: GraphBuilder, base_model: Any, positions: str, max_length: int) -> "AttentionBiasBuilder":
        """Return the builder for the architecture of `base_model`. The arguments are the constructor's."""
        builder_classes = {"mpnet": _MPNetBiasBuilder, "deberta-v2": _DebertaBiasBuilder}
        builder_class = builder_classes.get(base_model.config.model_type, AttentionBiasBuilder)
        return builder_class(graph, base_model, positions, max_length)

    def add_bias(self, layer: Any, queries: str, keys: str, first_token_only: bool) -> str | None:
        """Return the bias of `layer` for `queries` and `keys`. With `first_token_only`, there is one query."""
        return None

    def get_attention_attributes(self, layer: Any) -> dict[str, float]:
        """Return further attributes of the attention operator of `layer`."""
        return {}

    def _add_distance_indices(self) -> str:
        """Return the matrix of query position - key position + `max_length` - 1."""
        differences = self.graph.add_op("Sub", self.graph.add_op("Unsqueeze", self.positions, [1]), self.positions)
        return self.graph.add_op("Add", differences, self.max_length - 1)


class _MPNetBiasBuilder(AttentionBiasBuilder):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        table = to_numpy(compute_distance_biases(self.base_model, self.max_length).flip(1)[None])
        self._bias = self.graph.add_op("Gather", table, self._add_distance_indices(), axis=2)

    def add_bias(self, layer: Any, queries: str, keys: str, first_token_only: bool) -> str:
        return self.graph.add_op("Gather", self._bias, [0], axis=2) if first_token_only else self._bias


class _DebertaBiasBuilder(AttentionBiasBuilder):
    """The position keys and queries do not depend on the input, so they are constants."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        graph, self._embeddings = self.graph, None
        if self.base_model.encoder.relative_attention:
            self._embeddings, rows_by_distance = compute_relative_embeddings(self.base_model, self.max_length)
            rows = graph.add_op("Gather", to_numpy(rows_by_distance), self._add_distance_indices())
            self._first_row = graph.add_op("ReduceMin", rows, [0, 1], keepdims=0)
            self._row_stop = graph.add_op("Add", graph.add_op("ReduceMax", rows, [0, 1], keepdims=0), 1)
            self._indices = graph.add_op("Sub", rows, self._first_row)

    def get_attention_attributes(self, layer: Any) -> dict[str, float]:
        return {"scale": get_attention_scale(layer.attention.self)}

    def add_bias(self, layer: Any, queries: str, keys: str, first_token_only: bool) -> str | None:
        if self._embeddings is None:
            return None
        graph, attention = self.graph, layer.attention.self
        indices = graph.add_op("Gather", self._indices, [0]) if first_token_only else self._indices
        terms = []
        for term, table in project_relative_embeddings(attention, self._embeddings).items():
            table = table * get_attention_scale(attention)
            if term == "c2p":
                terms.append(self._add_term(queries, table, indices))
            else:
                scores = self._add_term(keys, table, graph.add_op("Transpose", indices))
                terms.append(graph.add_op("Transpose", scores, perm=[0, 1, 3, 2]))
        return graph.add_op("Sum", *terms) if terms else None

    def _add_term(self, content: str, table: torch.Tensor, indices: str) -> str:
        """Multiply each token of `content` with the columns of `table` that its row of `indices` selects."""
        graph, (head_count, head_size, row_count) = self.graph, table.shape
        # Stored by row, so that int8 has a scale for each, and only the rows within the input length are read.
        rows = graph.add_op("Range", self._first_row, self._row_stop, 1)
        vectors = graph.add_embedding_lookup(to_numpy(table.permute(2, 0, 1).reshape(row_count, -1)), rows)
        columns = graph.add_op(
            "Transpose", graph.add_op("Reshape", vectors, [0, head_count, head_size]), perm=[1, 2, 0]
        )
        heads = graph.add_op("Reshape", content, [0, 0, head_count, head_size])
        products = graph.add_op("MatMul", graph.add_op("Transpose", heads, perm=[0, 2, 1, 3]), columns)
        shape = graph.add_op("Concat", graph.add_op("Shape", products, end=2), [1, 1], axis=0)
        return graph.add_op("GatherElements", products, graph.add_op("Expand", indices, shape), axis=3)


def add_convolution(graph: GraphBuilder, layer: Any, embeddings: str, attention_mask: str) -> str:
    """Add to `graph` the activations of DeBERTa-v2's convolution `layer` on `embeddings`, given `attention_mask`."""
    is_token = graph.add_op("Unsqueeze", graph.add_op("Cast", attention_mask, to=TensorProto.FLOAT), [2])
    channels = graph.add_op("Transpose", graph.add_op("Mul", embeddings, is_token), perm=[0, 2, 1])
    conv = layer.conv
    weights = to_numpy(conv.weight), to_numpy(conv.bias)
    output = graph.add_op("Conv", channels, *weights, pads=2 * list(conv.padding), group=conv.groups)
    return graph.add_module(ACT2FN[layer.conv_act], graph.add_op("Transpose", output, perm=[0, 2, 1]))
